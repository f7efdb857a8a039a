"""OpenAI Chat Completions."""

import re
from typing import Any

from guardmw.dialects.base import Dialect, Reader, Writer, bypass_by_tool_choice
from guardmw.dialects.body import RequestBody
from guardmw.dialects.chat.reader import ChatDocumentReader, ChatStreamReader
from guardmw.dialects.chat.writer import ChatDocumentWriter, ChatStreamWriter
from guardmw.dialects.choices import read_options
from guardmw.dialects.tools import ToolReader, read_allowed_tools
from guardmw.request import Request


class Chat(Dialect):
    """`POST /v1/chat/completions`."""

    name = "chat"
    prompt_members = ("messages",)
    tool_members = ("tools", "functions")
    members = (
        *("model", "stream", "stream_options", "n", "tool_choice", "function_call", "parallel_tool_calls"),
        *prompt_members,
        *tool_members,
    )
    document_member = b'"choices"'
    signature = re.compile(
        rb'"object": ?"chat\.completion|"choices": ?\[\s*\{[^{]{0,200}"(?:delta|message)":'
    )

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        if not body.is_array("messages"):
            return None
        request = read_options(body)
        tools = ToolReader(request, max_tools)
        tools.read_list(body, "tools")
        if tools.found_named:
            request.expects_calls = body.option("tool_choice") != "none"
            request.allowed_tools = read_allowed_tools(body)
            request.parallel_calls = body.option("parallel_tool_calls") is not False
        else:
            tools.read_list(body, "functions")
            request.legacy_functions = tools.found_named
            request.expects_calls = tools.found_named and body.option("function_call") != "none"
        return request

    def reader(self, request: Request, streamed: bool) -> Reader:
        return ChatStreamReader(request) if streamed else ChatDocumentReader(request)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return ChatStreamWriter(request) if streamed else ChatDocumentWriter()

    def bypass_vllm_parser(self, body: RequestBody) -> dict[str, Any]:
        return bypass_by_tool_choice(body)
