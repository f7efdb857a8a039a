"""Tool declarations, in the shapes of all the dialects."""

import math
import re
from collections.abc import Mapping
from typing import Any

from guardmw.dialects.body import RequestBody
from guardmw.request import Declaration, Request, Tool, qualified_names
from guardmw.wire.jsonio import TooManyItems, loads

_MEMBERS = (
    *("type", "name", "description", "parameters", "input_schema"),
    *("function", "custom", "definition", "tools", "server_label", "execution"),
)
_MODES = ("auto", "none", "required", "any")  # of a `tool_choice` that names no tool
_HOSTED_TOOLS = (  # as their types begin
    *("web_search", "web_fetch", "file_search", "image_generation"),
    *("code_interpreter", "code_execution", "tool_search_tool", "advisor"),
)
_TOOLSET_TYPE = re.compile(r"(\w+)_toolset_\d+")  # as in Anthropic's `computer_toolset_20260801`

# Tools without a name that the client runs, by type, and the name that limits and policy know them by.
BUILT_IN_TOOLS = {
    **dict.fromkeys(("computer_use", "computer_use_preview"), "computer"),
    **{name: name for name in ("computer", "shell", "local_shell", "apply_patch", "tool_search")},
}


class ToolReader:
    """Adds declarations to a request. Raises TooManyItems once there are over `limit` of them."""

    def __init__(self, request: Request, limit: float = math.inf) -> None:
        self._request = request
        self._limit = limit
        self.found_named = False  # a tool that a model can call by writing its name
        self.found_client_search = False  # a tool whose results declare more tools

    def read_list(self, body: RequestBody, member: str, namespace: str | None = None) -> None:
        for entry in body.children(member):
            self._read_entry(entry, namespace)

    def read_one(self, body: RequestBody, member: str) -> None:
        if entry := body.child(member):
            self._read_entry(entry, None)

    def read_choice(self, body: RequestBody, member: str) -> None:
        """Read `tool_choice`, or the older `function_call`, once the tools have been read."""
        request, choice = self._request, body.child(member)
        mode = choice.text("type") if choice else body.text(member)
        if choice and mode not in _MODES:
            request.allowed_tools, mode = self._read_named(choice)
        request.expects_calls = self.found_named and mode != "none"
        request.requires_call = self.found_named and mode in ("required", "any")

    def _read_named(self, choice: RequestBody) -> tuple[set[str] | None, str | None]:
        """The names that a choice allows, and its mode. A choice spells a tool as a declaration does."""
        named, kind = Request(), choice.text("type") or ""
        reader, mode = ToolReader(named), "required"
        if kind == "allowed_tools":
            choice = choice.child("allowed_tools") or choice  # Chat nests it
            reader.read_list(choice, "tools")
            mode = choice.text("mode") or "auto"
        else:
            reader._read_entry(choice, None)
            if not (named.tools or named.toolsets or kind.startswith(_HOSTED_TOOLS)):
                return None, None
        qualified = qualified_names(self._request.tools)
        return {qualified.get(name, (name,))[0] for name in named.tools} | named.toolsets, mode

    def _read_entry(self, entry: RequestBody, namespace: str | None) -> None:
        request = self._request
        request.tool_count += 1
        if request.tool_count > self._limit:
            raise TooManyItems
        entry = entry.child("definition") or entry
        kind = entry.text("type") or ""
        tool = entry.child("function") or entry.child("custom") or entry
        name = tool.text("name")
        request.has_mcp_servers |= kind.startswith("mcp")
        if entry.is_array("tools") and namespace is None:
            request.namespaces[name or ""] = entry.text("description")
            self.read_list(entry, "tools", name or "")
        elif name:
            self._add(name, namespace or None, tool, kind == "custom")
            request.tools[name].is_hosted = kind.startswith(_HOSTED_TOOLS)
        elif kind in BUILT_IN_TOOLS:
            request.tools.setdefault(BUILT_IN_TOOLS[kind], Tool())
            self.found_client_search |= kind == "tool_search" and entry.text("execution") == "client"
        elif kind == "video_read":  # one declaration for two kinds of call
            request.tools.update(video_read=Tool(), video_metadata=Tool())
        elif toolset := entry.text("server_label") or _toolset_of(kind):
            request.toolsets.add(toolset)

    def _add(self, name: str, namespace: str | None, entry: RequestBody, is_custom: bool) -> None:
        schema = entry.json("parameters") or entry.json("input_schema")
        description = entry.text("description")
        free_text = is_custom and not schema  # Anthropic's "custom" tools have a schema
        format = entry.child("format")
        grammar = (format.child("grammar") or format).text("definition") if format else None  # Chat nests it
        self._request.declarations.append(
            Declaration(name, namespace, description, schema, free_text, grammar)
        )
        tool = self._request.tools.setdefault(name, Tool())
        # A parser sees the one at the top level, or else the first.
        if not (tool.schema_by_namespace and namespace):
            tool.schema, tool.description, tool.free_text = schema, description, free_text
        tool.schema_by_namespace[namespace] = schema
        self.found_named = True


def _toolset_of(kind: str) -> str | None:
    found = _TOOLSET_TYPE.fullmatch(kind[:256])
    return found[1] if found else None


def declarations(body: RequestBody, member: str) -> list[dict[str, Any]]:
    """A list of tools with only the members that we read. Others can hold an MCP server's credentials."""
    return [entry.only(_MEMBERS) for entry in body.children(member)]


def asks_for_json(body: RequestBody | None, member: str) -> bool:
    """Whether a member such as `response_format` has a type other than plain text."""
    format = body and body.child(member)
    return format is not None and format.text("type") != "text"


def as_chat_tools(tools: Mapping[str, Tool]) -> list[dict[str, Any]]:
    """What a custom parser is built with: one shape, whatever the request's dialect."""
    chat_tools = []
    for name, tool in tools.items():
        function = {"name": name, "description": tool.description, "parameters": loads(tool.schema)}
        given = {key: value for key, value in function.items() if value is not None}
        chat_tools.append({"type": "function", "function": given})
    return chat_tools
