"""Google's Gemini API, and Vertex AI's. The path names the model, and says whether the reply is streamed."""

import re
from collections.abc import Iterator
from typing import Any

from guardmw.dialects.base import Dialect, DocumentWriter, Reader, Writer, model_in_path
from guardmw.dialects.body import RequestBody
from guardmw.dialects.gemini import replies
from guardmw.dialects.gemini.conversation import GeminiTranscript, parts_with_note
from guardmw.dialects.gemini.spelling import as_list, both_cases, enum_name, get
from guardmw.dialects.gemini.tools import read_tools
from guardmw.dialects.history import Entry, PastCall, PastResult, Role
from guardmw.request import Request
from guardmw.wire.framing import BlankLineEventStream
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_objects, as_text, dumps

_MAX_CANDIDATES = 8  # the API's own limit
_MODES = ("MODE_UNSPECIFIED", "AUTO", "ANY", "NONE")  # by number
_OPTIONS = (*both_cases("toolConfig"), *both_cases("generationConfig"), *both_cases("cachedContent"))
_GENERATION_OPTIONS = ("candidateCount", "responseMimeType", "thinkingConfig")


def _is_thinking(config: Any) -> bool | None:
    if (budget := get(config, "thinkingBudget")) is not None:
        return budget not in (0, "0")
    return True if get(config, "thinkingLevel") else None


def _only(members: Any, *names: str) -> JSON:
    return {name: value for name in names if (value := get(members, name)) is not None}


class Gemini(Dialect):
    """`POST .../models/MODEL:streamGenerateContent?alt=sse`, and `:generateContent`."""

    name = "gemini"
    prompt_members = ("contents", "systemInstruction", "system_instruction")
    tool_members = ("tools",)
    members = (*prompt_members, *tool_members, *_OPTIONS)
    stream_framing = BlankLineEventStream
    releases = ("call", "reply")
    history_member = "contents"
    transcript = GeminiTranscript
    document_member = b'"candidates"'
    identity_members = ("responseId",)
    usage_keys = replies.USAGE_KEYS
    usage_member = "usageMetadata"
    unknown_hint = "have clients ask for a stream with ?alt=sse"
    signature = re.compile(rb'"candidates": ?\[\s*\{[^{]{0,200}"content":')

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        if not body.has("contents"):
            return None
        request, options = Request(wants_usage=True), body.only(_OPTIONS)
        config = get(options, "generationConfig")
        count = get(config, "candidateCount")
        request.choices = min(count, _MAX_CANDIDATES) if isinstance(count, int) and count > 0 else 1
        request.wants_json = get(config, "responseMimeType") == "application/json"
        request.thinking = _is_thinking(get(config, "thinkingConfig"))
        request.lists_all_tools = not get(options, "cachedContent")  # the request may not repeat the cache's
        read_tools(body, request, max_tools)
        calling = get(get(options, "toolConfig"), "functionCallingConfig")
        mode = as_text(enum_name(get(calling, "mode"), _MODES)).upper()
        if names := get(calling, "allowedFunctionNames"):
            request.allowed_tools = set(map(as_text, as_list(names)))
        request.expects_calls = bool(request.tools) and mode != "NONE"
        request.requires_call = bool(request.tools) and mode == "ANY"
        request.may_be_retried = request.choices == 1 and body.is_array("contents")
        return request

    def without_prompts(self, body: RequestBody) -> JSON:
        options = body.only(_OPTIONS)
        return {
            "contents": [],
            "tools": [_only(group, "functionDeclarations", "computerUse") for group in body.values("tools")],
            "generationConfig": _only(get(options, "generationConfig"), *_GENERATION_OPTIONS),
            "toolConfig": _only(get(options, "toolConfig"), "functionCallingConfig"),
            **_only(options, "cachedContent"),
        }

    def read_path(self, path: str, request: Request) -> None:
        request.model = model_in_path(path)
        request.stream = not path.rstrip("/").lower().endswith(":generatecontent")

    def reader(self, request: Request, streamed: bool) -> Reader:
        return replies.CandidatesReader(request, streamed)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return replies.GeminiStreamWriter(request) if streamed else DocumentWriter(replies.render)

    def read_entries(self, message: JSON) -> Iterator[Entry]:
        parts = as_objects(message.get("parts"))
        results = [result for part in parts if (result := as_object(get(part, "functionResponse")))]
        if not results:
            yield Role.MODEL if message.get("role") == "model" else Role.USER
        yield from (PastResult(as_text(result.get("name")), result.get("response")) for result in results)
        for part in parts:
            if name := as_text((call := as_object(get(part, "functionCall"))).get("name")):
                yield PastCall(name, name, as_arguments(call.get("args") or {}))

    def ends_with_user(self, body: RequestBody) -> bool:
        last = as_objects(body.values("contents")[-1:])
        return bool(last) and next(self.read_entries(last[0])) is Role.USER

    def with_note(self, body: RequestBody, note: str) -> bytes:
        """A turn of results may hold nothing else, so there the note goes inside the last result."""
        contents = body.values("contents")
        for at in reversed(range(len(contents))):
            content = as_object(contents[at])
            if (parts := as_objects(as_list(content.get("parts")))) and content.get("role") != "model":
                contents[at] = {**content, "parts": parts_with_note(parts, note)}
                break
        return body.replace(contents=contents)

    def error_body(self, status: int, code: str, message: str, details: JSON | None = None) -> bytes:
        return dumps(replies.error_object(status, message, details))
