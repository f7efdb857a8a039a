"""Tool declarations, in the shapes of all the dialects."""

from collections.abc import Iterator, Mapping
from typing import Any

from guardmw.dialects.body import Body
from guardmw.dialects.jsonio import loads
from guardmw.parts import Tool

_MEMBERS = ("name", "description", "parameters", "input_schema", "function", "custom", "tools")


def _declarations(body: Body, member: str) -> Iterator[tuple[str | None, Body]]:
    for entry in body.children(member, _MEMBERS):
        if entry.is_array("tools"):  # a namespace of the Responses API
            yield from ((entry.text("name"), inner) for inner in entry.children("tools", _MEMBERS))
        else:
            yield None, entry.child("function", _MEMBERS) or entry.child("custom", _MEMBERS) or entry


def read_tools(body: Body, member: str = "tools") -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for namespace, entry in _declarations(body, member):
        if name := entry.text("name"):
            schema = entry.json("parameters") or entry.json("input_schema")
            if name not in tools or not namespace:
                namesakes = tools[name].namespaced if name in tools else {}
                tools[name] = Tool(schema, entry.text("description"), namesakes)
            if namespace:
                tools[name].namespaced[namespace] = schema
    return tools


def as_chat_tools(tools: Mapping[str, Tool]) -> list[dict[str, Any]]:
    """What a custom parser is built with: one shape, whatever the request's dialect."""
    declarations = []
    for name, tool in tools.items():
        function = {"name": name, "description": tool.description, "parameters": loads(tool.schema)}
        given = {key: value for key, value in function.items() if value is not None}
        declarations.append({"type": "function", "function": given})
    return declarations
