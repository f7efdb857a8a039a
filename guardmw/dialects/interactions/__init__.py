"""Gemini's Interactions API."""

import re
from collections.abc import Iterator
from typing import Any

from guardmw.dialects.base import Dialect, Reader, Writer
from guardmw.dialects.blocks.writer import block_writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.history import Entry, PastCall, PastResult, Role, as_result
from guardmw.dialects.interactions.builder import USAGE_KEYS, InteractionsBuilder, error_members
from guardmw.dialects.interactions.reader import InteractionsReader
from guardmw.dialects.prompts import message_texts
from guardmw.dialects.tools import ToolReader, declarations
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_objects, as_text, dumps

_PROMPT_SOURCES = ("input", "previous_interaction_id", "continuation_token")
_SPEAKERS = {"user_input": Role.USER, "model_output": Role.MODEL}
_TOOL_SOURCES = ("computer_use", "tool_search")  # which bring functions that the request does not list


def _client_tools(body: RequestBody) -> RequestBody:
    """The `tools` that the client runs, with those that are added in mid-conversation."""
    added = (tool for step in body.children("input") for tool in step.values("added_tools"))
    tools = [
        tool
        for tool in as_objects([*body.values("tools"), *added])
        if tool.get("type") in (None, "function", "computer_use") or tool.get("execution") == "client"
    ]
    return RequestBody({"tools": tools})


def _has_mcp_servers(body: RequestBody) -> bool:
    return any(tool.text("type") == "mcp_server" for tool in body.children("tools"))


def _with_text(content: Any, note: str) -> Any:
    """A result that is an object becomes its JSON."""
    if isinstance(content, list):
        return [*content, {"type": "text", "text": note}]
    return f"{as_arguments(content)}\n\n{note}"


class Interactions(Dialect):
    """`POST /v1beta/interactions`."""

    name = "interactions"
    prompt_members = ("system_instruction", "input")
    tool_members = ("tools",)
    members = ("model", "agent", "stream", "store", "background", "cached_content", *_PROMPT_SOURCES)
    # A call opens with `{}` for its arguments, and the SDK does not raise at an error that follows.
    releases = ("call", "reply")
    history_member = "input"
    reply_member = "interaction"
    usage_keys = USAGE_KEYS
    document_member = b'"steps"'
    signature = re.compile(
        rb'"event_type": ?"interaction\.created"'
        rb'|^(?=.*"steps": ?\[)(?=.*"(?:total_input_tokens|interaction)")',
        re.DOTALL,
    )

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        if not ((body.has("model") or body.has("agent")) and any(map(body.has, _PROMPT_SOURCES))):
            return None
        config, formats = as_object(body.option("generation_config")), body.values("response_format")
        stream, background = bool(body.option("stream")), bool(body.option("background"))
        request = Request(
            model=body.text("model") or body.text("agent"),
            stream=stream,
            wants_usage=True,
            needs_call_ids=True,
            thinking=True if config.get("thinking_level") else None,
            wants_json=any(one.get("mime_type") == "application/json" for one in as_objects(formats)),
            history_on_server=body.has("previous_interaction_id"),
            resumable=background,
            has_mcp_servers=_has_mcp_servers(body),
            # A stream gives its id first, and the server would keep the failed attempt under that id.
            may_be_retried=(body.option("store") is False or not stream)
            and not (background or body.has("agent") or body.has("continuation_token"))
            and body.has("input"),
        )
        tools, declared = ToolReader(request, max_tools), _client_tools(body)
        tools.read_list(declared, "tools")
        allowed = as_object(as_object(choice := config.get("tool_choice")).get("allowed_tools"))
        request.allowed_tools = set(map(as_text, RequestBody(allowed).values("tools"))) or None
        mode = allowed.get("mode", choice)
        request.expects_calls = tools.found_named and mode != "none"
        request.requires_call = tools.found_named and mode == "any"
        request.lists_all_tools = not (
            body.has("agent")
            or body.has("cached_content")
            or (request.history_on_server and not body.has("tools"))
            or any(tool.text("type") in _TOOL_SOURCES for tool in declared.children("tools"))
        )
        return request

    def without_prompts(self, body: RequestBody) -> JSON:
        kept = super().without_prompts(body)
        kept |= {"continuation_token": ""} if body.has("continuation_token") else {}  # it can hold the text
        if (tools := declarations(_client_tools(body), "tools")) or body.has("tools"):
            kept["tools"] = [*tools, {"type": "mcp_server"}] if _has_mcp_servers(body) else tools
        config = (body.child("generation_config") or RequestBody({})).only(["tool_choice", "thinking_level"])
        formats = [{"mime_type": one.get("mime_type")} for one in as_objects(body.values("response_format"))]
        return kept | {"generation_config": config, "response_format": formats}

    def prompt_texts(self, body: RequestBody) -> Iterator[str]:
        yield from super().prompt_texts(body)
        for step in as_objects(body.values("input")):
            result = step.get("result")
            yield from message_texts([as_arguments(result) if isinstance(result, dict) else result])

    def reader(self, request: Request, streamed: bool) -> Reader:
        return InteractionsReader(streamed)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return block_writer(InteractionsBuilder(request, parsed), streamed, parsed)

    def read_entries(self, message: JSON) -> Iterator[Entry]:
        kind = as_text(message.get("type"))
        if kind == "function_call":
            yield PastCall.of(message.get("id"), message.get("name"), message.get("arguments"))
        elif kind == "function_result":
            yield PastResult(as_text(message.get("call_id")), as_result(message.get("result")))
        elif kind in _SPEAKERS:
            yield _SPEAKERS[kind]

    def ends_with_user(self, body: RequestBody) -> bool:
        last = body.values("input")[-1:]
        return bool(last) and as_object(last[0]).get("type") not in ("function_result", "model_output")

    def with_note(self, body: RequestBody, note: str) -> bytes:
        """`input` is a text, some contents, or steps."""
        if (text := body.text("input")) is not None:
            return body.replace(input=_with_text(text, note))
        steps = body.values("input")
        for place, step in reversed([*enumerate(map(as_object, steps))]):
            if step.get("type") in ("function_result", "user_input"):
                key = "content" if step["type"] == "user_input" else "result"
                steps[place] = {**step, key: _with_text(step.get(key, []), note)}
                return body.replace(input=steps)
        return body.replace(input=_with_text(steps, note))

    def error_body(self, status: int, code: str, message: str, details: JSON | None = None) -> bytes:
        return dumps(error_members(code, message, details))
