"""Gemini's declarations of tools, and its own kind of schema."""

import re
from typing import Any

from msgspec import Raw

from guardmw.dialects.body import RequestBody
from guardmw.dialects.gemini.spelling import as_list, enum_name, get
from guardmw.request import Declaration, Request, Tool
from guardmw.wire.jsonio import (
    JSON,
    TooManyItems,
    as_object,
    as_objects,
    as_text,
    dumps,
    load_event,
)

_LIMITS = frozenset({"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"})
# In the order of their numbers.
_TYPES = ("TYPE_UNSPECIFIED", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL")


def read_tools(body: RequestBody, request: Request, limit: float) -> None:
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
