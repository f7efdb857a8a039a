"""Anthropic Messages."""

import re
from collections.abc import Iterator
from typing import Any

from guardmw.dialects.base import Dialect, Reader, Writer, model_in_path
from guardmw.dialects.blocks.writer import block_writer
from guardmw.dialects.body import THINKING_MEMBERS, RequestBody
from guardmw.dialects.history import Entry, PastCall, PastResult, as_result, speaker_of
from guardmw.dialects.messages.builder import MessagesBuilder, error_members
from guardmw.dialects.messages.conversation import MessagesConversation, MessagesTranscript
from guardmw.dialects.messages.reader import MessagesReader
from guardmw.dialects.tools import ToolReader, asks_for_json
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_object, as_objects, as_text, dumps


def _added_tools(body: RequestBody) -> Iterator[RequestBody]:
    """Those of the messages' `tool_addition` blocks, also of the ones that a compaction has kept."""
    for message in body.children("messages"):
        for block in message.children("content"):
            for change in (block, *block.children("tool_changes")):
                tool = change.child("tool")
                if tool and change.text("type") == "tool_addition":
                    yield tool


class Messages(Dialect):
    """`POST /v1/messages`."""

    name = "messages"
    prompt_members = ("system", "messages")
    tool_members = ("tools",)
    members = (
        "model",
        "max_tokens",
        "stream",
        "tool_choice",
        "fallbacks",
        "output_config",
        "thread",
        *THINKING_MEMBERS,
        *prompt_members,
        *tool_members,
    )
    transcript = MessagesTranscript
    conversation = MessagesConversation
    reply_member = "message"
    usage_keys = ("", "output_tokens")  # the input's count came in `message_start`
    document_member = b'"content"'
    signature = re.compile(
        rb'"type": ?"message_start"|^(?=.*"type": ?"message")(?=.*"model":)(?=.*"content": ?\[)', re.DOTALL
    )

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        if not (body.is_array("messages") and (body.has("model") or body.has("max_tokens"))):
            return None
        choice = body.child("tool_choice")
        # The server takes the tools of a continued thread from the request that created it.
        continues_thread = as_object(body.option("thread")).get("type") == "continue"
        request = Request(
            model=body.text("model"),
            stream=bool(body.option("stream")),
            wants_usage=True,
            parallel_calls=not (choice and choice.option("disable_parallel_tool_use")),
            thinking=body.thinking(),
            lists_all_tools=not continues_thread,
            history_on_server=continues_thread,
            wants_json=asks_for_json(body.child("output_config"), "format"),
            may_fall_back=body.json("fallbacks") not in (b"", b"[]"),
            may_be_retried=not body.has("thread"),  # which goes on from the first attempt's id, and only once
            has_mcp_servers=bool(body.values("mcp_servers")),
            call_id_prefix="toolu_",
            needs_call_ids=True,
        )
        tools = ToolReader(request, max_tools)
        tools.read_list(body, "tools")
        for tool in _added_tools(body):
            tools.read_one(tool, "definition")
        tools.read_choice(body, "tool_choice")
        return request

    def read_path(self, path: str, request: Request) -> None:
        request.model = request.model or model_in_path(path)

    def without_prompts(self, body: RequestBody) -> JSON:
        kept = super().without_prompts(body)
        kept |= {"mcp_servers": [{}]} if body.values("mcp_servers") else {}  # without their credentials
        added = [tool.only(["definition"]) for tool in _added_tools(body)]
        return kept | {"tools": [*kept.get("tools", ()), *added]} if added else kept

    def reader(self, request: Request, streamed: bool) -> Reader:
        return MessagesReader(streamed)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return block_writer(MessagesBuilder(request), streamed, parsed)

    def read_entries(self, message: JSON) -> Iterator[Entry]:
        yield speaker_of(message)
        for block in as_objects(message.get("content")):
            if block.get("type") == "tool_use":
                yield PastCall.of(block.get("id"), block.get("name"), block.get("input"))
            elif block.get("type") == "tool_result":
                yield PastResult(as_text(block.get("tool_use_id")), as_result(block.get("content")))

    def bypass_vllm_parser(self, body: RequestBody) -> dict[str, Any]:
        # vLLM turns this into a Chat request, but has no way here to keep special tokens.
        choice = as_object(body.option("tool_choice"))
        if body.has("tool_choice") and choice.get("type") != "auto":
            return {}
        return {"tool_choice": {**choice, "type": "none"}}

    def error_body(self, status: int, code: str, message: str, details: JSON | None = None) -> bytes:
        return dumps({"type": "error", **error_members(status, code, message, details)})
