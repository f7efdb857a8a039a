"""OpenAI Responses."""

import re
from typing import Any

from guardmw.dialects.base import Dialect, Reader, Writer, bypass_by_tool_choice
from guardmw.dialects.blocks.writer import block_writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.jsonio import MAX_ITEMS
from guardmw.dialects.responses.builder import ResponsesBuilder
from guardmw.dialects.responses.items import TOOL_ITEMS, read_item_tools
from guardmw.dialects.responses.reader import ResponsesReader
from guardmw.dialects.tools import ToolReader, read_allowed_tools
from guardmw.request import Request

_PROMPT_SOURCES = ("input", "prompt", "previous_response_id", "conversation")
_TOOL_ITEM_NAMES = [f'"{kind}"'.encode() for kind in TOOL_ITEMS]


class Responses(Dialect):
    """`POST /v1/responses`."""

    name = "responses"
    prompt_members = ("instructions", "input")
    tool_members = ("tools",)
    members = (
        *("model", "stream", "background", "instructions", "tool_choice", "parallel_tool_calls"),
        *_PROMPT_SOURCES,
        *tool_members,
    )
    document_member = b'"output"'
    signature = re.compile(rb'"type": ?"response\.(?:created|in_progress|queued)"|"object": ?"response"')

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        if not any(map(body.has, _PROMPT_SOURCES)) and not (body.has("model") and body.has("instructions")):
            return None
        request = Request(
            model=body.text("model"),
            stream=bool(body.option("stream")),
            wants_usage=True,
            allowed_tools=read_allowed_tools(body),
            parallel_calls=body.option("parallel_tool_calls") is not False,
            resumable=bool(body.option("background")),
        )
        tools = ToolReader(request, max_tools)
        tools.read_list(body, "tools")
        if body.mentions(*_TOOL_ITEM_NAMES):
            for item in body.children("input", ("type", "tools"), MAX_ITEMS):
                read_item_tools(item, tools)
        request.expects_calls = tools.found_named and body.option("tool_choice") != "none"
        return request

    def reader(self, request: Request, streamed: bool) -> Reader:
        return ResponsesReader(request, streamed)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return block_writer(ResponsesBuilder(request), streamed, parsed)

    def bypass_vllm_parser(self, body: RequestBody) -> dict[str, Any]:
        if body.option("background") and not body.option("stream"):  # its reply is fetched past the guard
            return {}
        return bypass_by_tool_choice(body)
