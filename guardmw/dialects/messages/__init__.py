"""Anthropic Messages."""

from collections.abc import Iterator

from guardmw.dialects.blocks.codecs import BlockDocument, BlockStream
from guardmw.dialects.body import Body
from guardmw.dialects.codec import Codec, Dialect, Note
from guardmw.dialects.jsonio import as_object, dumps
from guardmw.dialects.messages.reader import MessagesReader
from guardmw.dialects.messages.writer import MessagesWriter, error_members
from guardmw.dialects.prompts import message_texts, tool_texts
from guardmw.dialects.tools import read_tools
from guardmw.parts import Request


class Messages(Dialect):
    name = "messages"
    members = ("model", "max_tokens", "stream", "system", "messages", "tools", "tool_choice")

    def read_request(self, body: Body) -> Request | None:
        if not (body.is_array("messages") and (body.has("model") or body.has("max_tokens"))):
            return None
        tools = read_tools(body)
        return Request(
            model=body.text("model"),
            stream=bool(body.option("stream")),
            tools=tools,
            expects_calls=bool(tools) and as_object(body.option("tool_choice")).get("type") != "none",
            wants_usage=True,
        )

    def prompt_texts(self, body: Body) -> Iterator[str]:
        yield from message_texts(body.values("system"))
        yield from message_texts(body.values("messages"))
        yield from tool_texts(body.values("tools"))

    def stream_codec(self, request: Request) -> Codec:
        return BlockStream(MessagesWriter(request, MessagesReader()))

    def document_codec(self, request: Request) -> Codec:
        return BlockDocument(MessagesWriter(request, MessagesReader()), self)

    def bypass_vllm_parser(self, body: Body) -> bytes | None:
        # vLLM turns this into a Chat request, but has no way here to keep special tokens.
        choice = as_object(body.option("tool_choice"))
        if body.has("tool_choice") and choice.get("type") != "auto":
            return None
        return body.replace(tool_choice={**choice, "type": "none"})

    def error_body(self, status: int, code: str, message: str, note: Note | None = None) -> bytes:
        return dumps({"type": "error", **error_members(status, code, message, note)})
