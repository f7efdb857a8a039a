"""OpenAI Responses."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, ClassVar

from guardmw.dialects import history
from guardmw.dialects.base import Dialect, Reader, Writer, bypass_by_tool_choice
from guardmw.dialects.blocks.writer import block_writer
from guardmw.dialects.body import THINKING_MEMBERS, RequestBody
from guardmw.dialects.history import Entry, PastCall, PastResult, as_result, speaker_of
from guardmw.dialects.responses.builder import ResponsesBuilder, usage_member
from guardmw.dialects.responses.conversation import ResponsesConversation, ResponsesTranscript
from guardmw.dialects.responses.items import CALL_TYPES, TOOL_ITEMS, only_declarations, read_item_tools
from guardmw.dialects.responses.reader import ResponsesReader
from guardmw.dialects.tools import ToolReader, asks_for_json
from guardmw.events import Usage
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_object, as_text

_PROMPT_SOURCES = ("input", "prompt", "previous_response_id", "conversation")


def _is_kept(body: RequestBody) -> bool:
    """Whether the server would keep a failed attempt, or run again a tool that the user has approved."""
    if any(map(body.option, ("previous_response_id", "conversation", "store", "background"))):
        return True
    items = map(as_object, reversed(body.values("input")))
    latest = takewhile(lambda item: item.get("role") != "assistant", items)
    return any(item.get("type") == "mcp_approval_response" for item in latest)


def _tool_items(body: RequestBody) -> Iterator[RequestBody]:
    return (item for item in body.children("input") if item.text("type") in TOOL_ITEMS)


class Responses(Dialect):
    """`POST /v1/responses`."""

    name = "responses"
    prompt_members = ("instructions", "input")
    tool_members = ("tools",)
    members = (
        *("model", "stream", "background", "instructions", "tool_choice", "parallel_tool_calls", "text"),
        *_PROMPT_SOURCES,
        *THINKING_MEMBERS,
        *tool_members,
    )
    transcript = ResponsesTranscript
    conversation = ResponsesConversation
    echoed_defaults: ClassVar[JSON] = {
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "max_tool_calls": None,
        "instructions": None,
        "text": None,
    }
    history_member = "input"
    reply_member = "response"
    document_member = b'"output"'
    signature = re.compile(rb'"type": ?"response\.(?:created|in_progress|queued)"|"object": ?"response"')

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        if not any(map(body.has, _PROMPT_SOURCES)) and not (body.has("model") and body.has("instructions")):
            return None
        request = Request(
            model=body.text("model"),
            stream=bool(body.option("stream")),
            wants_usage=True,
            needs_call_ids=True,
            thinking=body.thinking(),
            history_on_server=body.has("previous_response_id") or body.has("conversation"),
            parallel_calls=body.option("parallel_tool_calls") is not False,
            wants_json=asks_for_json(body.child("text"), "format"),
            resumable=bool(body.option("background")),
            forbids_storing=body.option("store") is False,
            may_be_retried=not _is_kept(body),
        )
        tools = ToolReader(request, max_tools)
        tools.read_list(body, "tools")
        for item in _tool_items(body):
            read_item_tools(item, tools)
        tools.read_choice(body, "tool_choice")
        # A stored prompt has tools of its own. Stored turns do not pass on their `tools`, but their items may
        # declare some: the results of the client's tool search, or all the tools of a client that lists none.
        may_inherit = request.history_on_server and (tools.found_client_search or not body.has("tools"))
        request.lists_all_tools = not (body.has("prompt") or may_inherit)
        return request

    def without_prompts(self, body: RequestBody) -> JSON:
        kept = super().without_prompts(body) | {"input": list(map(only_declarations, _tool_items(body)))}
        return kept | {"prompt": {}} if body.has("prompt") else kept

    def reader(self, request: Request, streamed: bool) -> Reader:
        return ResponsesReader(request, streamed)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return block_writer(ResponsesBuilder(request), streamed, parsed)

    def read_entries(self, message: JSON) -> Iterator[Entry]:
        kind, call_id = as_text(message.get("type")), as_text(message.get("call_id"))
        if kind in CALL_TYPES:
            yield PastCall.of(call_id, message.get("name"), message.get(CALL_TYPES[kind][1]))
        elif kind.endswith("_call_output"):
            yield PastResult(call_id, as_result(message.get("output")))
        elif "role" in message:
            yield speaker_of(message)

    def ends_with_user(self, body: RequestBody) -> bool:
        return bool(body.text("input")) or super().ends_with_user(body)

    def with_note(self, body: RequestBody, note: str) -> bytes:
        return history.with_note(body, "input", note, "input_text")

    def usage_of(self, counted: Usage) -> JSON:
        return usage_member(counted)

    def bypass_vllm_parser(self, body: RequestBody) -> dict[str, Any]:
        if body.option("background") and not body.option("stream"):  # its reply is fetched past the guard
            return {}
        return bypass_by_tool_choice(body)
