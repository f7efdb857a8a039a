"""OpenAI Chat Completions."""

from collections.abc import Iterator

from guardmw.dialects.body import Body
from guardmw.dialects.chat.document import ChatDocument
from guardmw.dialects.chat.stream import ChatStream
from guardmw.dialects.choices import read_options
from guardmw.dialects.codec import Codec, Dialect
from guardmw.dialects.prompts import message_texts, tool_texts
from guardmw.dialects.tools import read_tools
from guardmw.parts import Request


class Chat(Dialect):
    name = "chat"
    members = (
        *("model", "stream", "stream_options", "n", "messages"),
        *("tools", "tool_choice", "functions", "function_call"),
    )

    def read_request(self, body: Body) -> Request | None:
        if not body.is_array("messages"):
            return None
        request = read_options(body)
        if tools := read_tools(body):
            request.tools = tools
            request.expects_calls = body.option("tool_choice") != "none"
        elif functions := read_tools(body, "functions"):
            request.tools = functions
            request.expects_calls = body.option("function_call") != "none"
            request.single_call = True
        return request

    def prompt_texts(self, body: Body) -> Iterator[str]:
        yield from message_texts(body.values("messages"))
        yield from tool_texts(body.values("tools"))
        yield from tool_texts(body.values("functions"))

    def stream_codec(self, request: Request) -> Codec:
        return ChatStream(request)

    def document_codec(self, request: Request) -> Codec:
        return ChatDocument(request, self)

    def bypass_vllm_parser(self, body: Body) -> bytes | None:
        if body.has("tool_choice") and body.option("tool_choice") != "auto":
            return None
        return body.replace(tool_choice="none", skip_special_tokens=False)
