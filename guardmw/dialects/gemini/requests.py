"""Reads a Gemini request."""

import re
from collections.abc import Iterator
from typing import Any

from guardmw.dialects.body import RequestBody
from guardmw.dialects.gemini.spelling import get, spellings
from guardmw.dialects.history import Entry, PastCall, PastResult, Speaker
from guardmw.dialects.jsonio import (
    JSON,
    TooManyItems,
    as_arguments,
    as_object,
    as_objects,
    as_text,
    dumps,
    load_event,
)
from guardmw.request import Request, Tool

_MAX_CANDIDATES = 8  # the API's own limit
_LIMITS = frozenset({"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"})
_TOOL_CONFIG, _GENERATION_CONFIG = spellings("toolConfig"), spellings("generationConfig")
OPTIONS = (*_TOOL_CONFIG, *_GENERATION_CONFIG)
_DECLARATIONS, _JSON_SCHEMA = spellings("functionDeclarations"), spellings("parametersJsonSchema")
_CANDIDATE_COUNT, _CALLING_CONFIG = spellings("candidateCount"), spellings("functionCallingConfig")
_MIME_TYPE = spellings("responseMimeType")
_GENERATION_OPTIONS = (*_CANDIDATE_COUNT, *_MIME_TYPE)


def read_request(body: RequestBody, max_tools: float) -> Request:
    request = Request(wants_usage=True)
    for member in _GENERATION_CONFIG:
        if config := body.child(member):
            count = next(filter(None, map(config.option, _CANDIDATE_COUNT)), 1)
            request.choices = min(count, _MAX_CANDIDATES) if isinstance(count, int) and count > 0 else 1
            request.wants_json = "application/json" in map(config.text, _MIME_TYPE)
    _read_tools(body, request, max_tools)
    calling = get(get(body.only(_TOOL_CONFIG), "toolConfig"), "functionCallingConfig")
    mode, names = as_text(get(calling, "mode")).upper(), get(calling, "allowedFunctionNames")
    if names and isinstance(names, list):
        request.allowed_tools = set(map(as_text, names))
    request.expects_calls = bool(request.tools) and mode != "NONE"
    request.requires_call = bool(request.tools) and mode == "ANY"
    request.may_be_retried = request.choices == 1 and body.is_array("contents")
    return request


def without_prompts(body: RequestBody) -> JSON:
    tools = [tool.only(_DECLARATIONS) for tool in body.children("tools")]
    kept: JSON = {"contents": [], "tools": tools}
    for names, members in ((_GENERATION_CONFIG, _GENERATION_OPTIONS), (_TOOL_CONFIG, _CALLING_CONFIG)):
        kept |= {name: config.only(members) for name in names if (config := body.child(name))}
    return kept


def _read_tools(body: RequestBody, request: Request, limit: float) -> None:
    only = body.child("tools")
    for group in [only] if only else body.children("tools"):
        for member in _DECLARATIONS:
            for function in group.children(member):
                request.tool_count += 1
                if request.tool_count > limit:
                    raise TooManyItems
                schema = b"".join(map(function.json, _JSON_SCHEMA))
                if not schema and (schema := function.json("parameters")):
                    schema = dumps(_as_json_schema(load_event(schema)))
                if name := function.text("name"):
                    request.tools[name] = Tool(
                        schema, function.text("description"), schema_by_namespace={None: schema}
                    )


def _as_json_schema(schema: Any) -> Any:
    """`parameters` is in OpenAPI's terms, with types in capitals and large numbers as strings."""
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
    if kind := as_text(converted.get("type")).lower():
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


def with_note(body: RequestBody, note: str) -> bytes:
    """A turn of results may hold nothing else, so after one the note is a turn of its own."""
    contents = body.values("contents")
    last = as_object(contents[-1]) if contents else {}
    if last and next(read_content(last)) is Speaker.USER:
        parts = last.get("parts")
        contents[-1] = {**last, "parts": [*(parts if isinstance(parts, list) else [parts]), {"text": note}]}
    else:
        contents.append({"role": "user", "parts": [{"text": note}]})
    return body.replace(contents=contents)
