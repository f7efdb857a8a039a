"""OpenAI Responses."""

from collections.abc import Iterator

from guardmw.dialects.blocks.codecs import BlockDocument, BlockStream
from guardmw.dialects.body import Body
from guardmw.dialects.codec import Codec, Dialect
from guardmw.dialects.prompts import message_texts, tool_texts
from guardmw.dialects.responses.items import BUILT_IN_TOOLS
from guardmw.dialects.responses.reader import ResponsesReader
from guardmw.dialects.responses.writer import ResponsesWriter
from guardmw.dialects.tools import read_tools
from guardmw.parts import Request, Tool

_PROMPT_SOURCES = ("input", "prompt", "previous_response_id", "conversation")


class Responses(Dialect):
    name = "responses"
    members = ("model", "stream", "instructions", "tools", "tool_choice", "background", *_PROMPT_SOURCES)

    def read_request(self, body: Body) -> Request | None:
        if not any(map(body.has, _PROMPT_SOURCES)) and not (body.has("model") and body.has("instructions")):
            return None
        tools = read_tools(body)
        types = (tool.text("type") for tool in body.children("tools", ("type",)))
        built_in = {BUILT_IN_TOOLS[kind]: Tool() for kind in types if kind in BUILT_IN_TOOLS}
        return Request(
            model=body.text("model"),
            stream=bool(body.option("stream")),
            tools=built_in | tools,
            expects_calls=bool(tools) and body.option("tool_choice") != "none",
            wants_usage=True,
        )

    def prompt_texts(self, body: Body) -> Iterator[str]:
        yield from message_texts(body.values("instructions"))
        yield from message_texts(body.values("input"))
        yield from tool_texts(body.values("tools"))

    def stream_codec(self, request: Request) -> Codec:
        return BlockStream(ResponsesWriter(request, ResponsesReader()))

    def document_codec(self, request: Request) -> Codec:
        return BlockDocument(ResponsesWriter(request, ResponsesReader()), self)

    def bypass_vllm_parser(self, body: Body) -> bytes | None:
        if body.option("background") and not body.option("stream"):  # its reply is fetched past the guard
            return None
        if body.has("tool_choice") and body.option("tool_choice") != "auto":
            return None
        return body.replace(tool_choice="none", skip_special_tokens=False)
