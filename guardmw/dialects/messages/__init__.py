"""Anthropic Messages."""

import re
from typing import Any

from guardmw.dialects.base import Dialect, Reader, Writer
from guardmw.dialects.blocks.writer import block_writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.jsonio import JSON, MAX_ITEMS, as_object, dumps
from guardmw.dialects.messages.builder import MessagesBuilder, error_members
from guardmw.dialects.messages.reader import MessagesReader
from guardmw.dialects.tools import ToolReader
from guardmw.request import Request

_BLOCK_MEMBERS = ("type", "tool", "tool_changes")


def _read_added_tools(body: RequestBody, tools: ToolReader) -> None:
    """Read the `tool_addition` blocks of the messages, also those that a compaction has kept."""
    for message in body.children("messages", ("content",), MAX_ITEMS):
        for block in message.children("content", _BLOCK_MEMBERS, MAX_ITEMS):
            for change in (block, *block.children("tool_changes", _BLOCK_MEMBERS, MAX_ITEMS)):
                tool = change.child("tool", ("definition",))
                if tool and change.text("type") == "tool_addition":
                    tools.read_one(tool, "definition")


class Messages(Dialect):
    """`POST /v1/messages`."""

    name = "messages"
    prompt_members = ("system", "messages")
    tool_members = ("tools",)
    members = ("model", "max_tokens", "stream", "tool_choice", "fallbacks", *prompt_members, *tool_members)
    document_member = b'"content"'
    signature = re.compile(
        rb'"type": ?"message_start"|^(?=.*"type": ?"message")(?=.*"model":)(?=.*"content": ?\[)', re.DOTALL
    )

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        if not (body.is_array("messages") and (body.has("model") or body.has("max_tokens"))):
            return None
        choice = as_object(body.option("tool_choice"))
        request = Request(
            model=body.text("model"),
            stream=bool(body.option("stream")),
            wants_usage=True,
            parallel_calls=not choice.get("disable_parallel_tool_use"),
            may_fall_back=body.json("fallbacks") not in (b"", b"[]"),
        )
        tools = ToolReader(request, max_tools)
        tools.read_list(body, "tools")
        if body.mentions(b'"tool_addition"'):
            _read_added_tools(body, tools)
        request.expects_calls = tools.found_named and choice.get("type") != "none"
        return request

    def reader(self, request: Request, streamed: bool) -> Reader:
        return MessagesReader(streamed)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return block_writer(MessagesBuilder(request), streamed, parsed)

    def bypass_vllm_parser(self, body: RequestBody) -> dict[str, Any]:
        # vLLM turns this into a Chat request, but has no way here to keep special tokens.
        choice = as_object(body.option("tool_choice"))
        if body.has("tool_choice") and choice.get("type") != "auto":
            return {}
        return {"tool_choice": {**choice, "type": "none"}}

    def error_body(self, status: int, code: str, message: str, details: JSON | None = None) -> bytes:
        return dumps({"type": "error", **error_members(status, code, message, details)})
