"""What the guard needs to know of a request, in any dialect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec


@dataclass(slots=True)
class Tool:
    """A declared tool. Tools of one name in several namespaces share one of these."""

    schema: bytes = b""  # as JSON; empty if the request gave none
    description: str | None = None
    free_text: bool = False
    schemas: dict[str | None, bytes] = field(default_factory=dict)  # by namespace; None is the top level


@dataclass(slots=True)
class Request:
    """A request, as its dialect has read it."""

    model: str | None = None
    stream: bool = True
    choices: int = 1
    wants_usage: bool = False
    prompt_tokens: int | None = None  # filled in when there is a tokenizer

    tools: dict[str, Tool] = field(default_factory=dict)
    tool_count: int = 0  # of declarations, named or not
    namespaces: set[str] = field(default_factory=set)  # these list their tools
    toolsets: set[str] = field(default_factory=set)  # these do not, so any member counts as declared
    allowed_tools: set[str] | None = None  # the names to which `tool_choice` narrows the tools
    expects_calls: bool = False  # calls may be parsed from the reply's text
    parallel_calls: bool = True
    legacy_functions: bool = False  # the reply has room for one call only

    may_fall_back: bool = False  # another model may take over in mid-reply, which voids the calls so far
    resumable: bool = False  # the client may come back for the events after a given number
    replaced_members: dict[str, Any] = field(default_factory=dict)  # as the client sent them, for BACKEND

    def declares(self, name: str, namespace: str | None) -> bool:
        return (name in self.tools or namespace in self.toolsets) and self.allows(name, namespace)

    def needs_arguments(self, name: str) -> bool:
        """Whether the tool's schema requires any."""
        schema = ToolSchemas(self.tools).get(name)
        return isinstance(schema, dict) and bool(schema.get("required"))

    def allows(self, name: str, namespace: str | None) -> bool:
        return self.allowed_tools is None or name in self.allowed_tools or namespace in self.allowed_tools


class ToolSchemas(Mapping[str, Any]):
    """Each tool's schema, decoded when a parser first asks for it."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self._tools = tools
        self._decoded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._decoded:
            try:
                self._decoded[name] = msgspec.json.decode(self._tools[name].schema)
            except (ValueError, msgspec.DecodeError, RecursionError):
                self._decoded[name] = None
        return self._decoded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __iter__(self) -> Iterator[str]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)
