"""Reads a Gemini request."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from guardmw.dialects.body import RequestBody
from guardmw.dialects.gemini.spelling import enum_name, get, key_in, spellings
from guardmw.dialects.history import Entry, PastCall, PastResult, Speaker, append_note
from guardmw.request import Declaration, Request, Tool
from guardmw.wire.jsonio import (
    JSON,
    TooManyItems,
    as_arguments,
    as_object,
    as_objects,
    as_text,
    dumps,
    load_event,
)

_NOTE_MEMBER = "guardmw_note"
_MAX_CANDIDATES = 8  # the API's own limit
_LIMITS = frozenset({"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"})
_MODES = ("MODE_UNSPECIFIED", "AUTO", "ANY", "NONE")  # by number, as are the types
_TYPES = ("TYPE_UNSPECIFIED", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL")
OPTIONS = (*spellings("toolConfig"), *spellings("generationConfig"), *spellings("cachedContent"))
_GENERATION_OPTIONS = ("candidateCount", "responseMimeType", "thinkingConfig")


def read_request(body: RequestBody, max_tools: float) -> Request:
    request, options = Request(wants_usage=True), body.only(OPTIONS)
    config = get(options, "generationConfig")
    count = get(config, "candidateCount")
    request.choices = min(count, _MAX_CANDIDATES) if isinstance(count, int) and count > 0 else 1
    request.wants_json = get(config, "responseMimeType") == "application/json"
    request.thinking = _is_thinking(get(config, "thinkingConfig"))
    request.lists_all_tools = not get(options, "cachedContent")  # the request may not repeat the cache's
    _read_tools(body, request, max_tools)
    calling = get(get(options, "toolConfig"), "functionCallingConfig")
    mode = as_text(enum_name(get(calling, "mode"), _MODES)).upper()
    if names := get(calling, "allowedFunctionNames"):
        request.allowed_tools = set(map(as_text, as_list(names)))
    request.expects_calls = bool(request.tools) and mode != "NONE"
    request.requires_call = bool(request.tools) and mode == "ANY"
    request.may_be_retried = request.choices == 1 and body.is_array("contents")
    return request


def as_list(value: Any) -> list[Any]:
    """The API takes a lone item for a list of one."""
    return value if isinstance(value, list) else [value]


def _is_thinking(config: Any) -> bool | None:
    if (budget := get(config, "thinkingBudget")) is not None:
        return budget not in (0, "0")
    return True if get(config, "thinkingLevel") else None


def without_prompts(body: RequestBody) -> JSON:
    options = body.only(OPTIONS)
    return {
        "contents": [],
        "tools": [_only(group, "functionDeclarations", "computerUse") for group in body.values("tools")],
        "generationConfig": _only(get(options, "generationConfig"), *_GENERATION_OPTIONS),
        "toolConfig": _only(get(options, "toolConfig"), "functionCallingConfig"),
        **_only(options, "cachedContent"),
    }


def _only(members: Any, *names: str) -> JSON:
    return {name: value for name in names if (value := get(members, name)) is not None}


def _read_tools(body: RequestBody, request: Request, limit: float) -> None:
    for group in body.values("tools"):
        if get(group, "computerUse") is not None:  # the server declares functions such as `click_at`
            request.lists_all_tools = False
        for function in as_objects(as_list(get(group, "functionDeclarations"))):
            request.tool_count += 1
            if request.tool_count > limit:
                raise TooManyItems
            if name := as_text(function.get("name")):
                schema, description = _schema_of(function), as_text(function.get("description")) or None
                request.tools[name] = Tool(schema, description, schema_by_namespace={None: schema})
                request.declarations.append(Declaration(name, None, description, schema))


def _schema_of(function: JSON) -> bytes:
    if (schema := get(function, "parametersJsonSchema")) is None:
        schema = _as_json_schema(function.get("parameters"))
    return b"" if schema is None else dumps(schema)


def _as_json_schema(schema: Any) -> Any:
    """`parameters` is in OpenAPI's terms, with types in capitals and large numbers as strings."""
    if isinstance(schema, Raw):  # a property with the name of bulk, such as `logprobs`
        schema = load_event(bytes(schema))
    if not isinstance(schema, dict):
        return schema
    converted: JSON = {}
    for key, value in schema.items():
        key = re.sub("_([a-z])", lambda letter: letter[1].upper(), key) if "_" in key else key
        if key in ("properties", "defs", "$defs"):
            members = {name: _as_json_schema(member) for name, member in as_object(value).items()}
            converted[key] = members
        elif key == "anyOf":
            converted[key] = list(map(_as_json_schema, as_objects(value)))
        elif key in _LIMITS and as_text(value).isdecimal():
            converted[key] = int(value[:18])
        elif value is not None:
            converted["$ref" if key == "ref" else key] = _as_json_schema(value) if key == "items" else value
    if kind := as_text(enum_name(converted.get("type"), _TYPES)).lower():
        converted["type"] = kind
        if kind == "type_unspecified":
            del converted["type"]
        elif kind != "string":
            converted.pop("enum", None)  # whose values are strings, whatever the type
    return {"anyOf": [converted, {"type": "null"}]} if converted.pop("nullable", False) else converted


def read_content(content: JSON) -> Iterator[Entry]:
    parts = as_objects(content.get("parts"))
    results = [result for part in parts if (result := as_object(get(part, "functionResponse")))]
    if not results:
        yield Speaker.MODEL if content.get("role") == "model" else Speaker.USER
    yield from (PastResult(as_text(result.get("name")), result.get("response")) for result in results)
    for part in parts:
        if name := as_text((call := as_object(get(part, "functionCall"))).get("name")):
            yield PastCall(name, name, as_arguments(call.get("args") or {}))


def ends_with_user(body: RequestBody) -> bool:
    return any(next(read_content(last)) is Speaker.USER for last in as_objects(body.values("contents")[-1:]))


def with_note(body: RequestBody, note: str) -> bytes:
    """As `history.with_note`. A turn of results may hold nothing else, so there the note goes in the last."""
    contents = body.values("contents")
    for at in reversed(range(len(contents))):
        content = as_object(contents[at])
        if (parts := as_objects(as_list(content.get("parts")))) and content.get("role") != "model":
            contents[at] = {**content, "parts": _parts_with_note(parts, note)}
            break
    return body.replace(contents=contents)


def _parts_with_note(parts: list[JSON], note: str) -> list[JSON]:
    last, key = parts[-1], key_in(parts[-1], "functionResponse")
    if result := as_object(last.get(key)):
        response = _response_with_note(as_object(result.get("response")), note)
        return [*parts[:-1], {**last, key: {**result, "response": response}}]
    if isinstance(last.get("text"), str):
        return [*parts[:-1], {**last, "text": append_note(last["text"], note)}]
    return [*parts, {"text": note}]


def _response_with_note(response: JSON, note: str) -> JSON:
    """Where a response has `error` or `output`, the API takes that member for the whole result."""
    for key in ("error", "output"):
        if isinstance(value := response.get(key), str):
            return {**response, key: append_note(value, note)}
        if isinstance(value, dict):
            return {**response, key: {**value, _NOTE_MEMBER: note}}
    return {**response, _NOTE_MEMBER: note}
