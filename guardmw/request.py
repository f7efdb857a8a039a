"""What the guard needs to know of a request, in any dialect."""

import secrets
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from msgspec import Struct

from guardmw.events import Call
from guardmw.states import CallState
from guardmw.violations import NAME_CHARACTERS
from guardmw.wire.decoding import decode_schema


class Tool(Struct):
    """A declared tool. Tools of one name in several namespaces share one of these."""

    schema: bytes = b""  # as JSON; empty if the request gave none
    description: str | None = None
    free_text: bool = False
    is_hosted: bool = False  # the server runs it
    schema_by_namespace: dict[str | None, bytes] = {}  # None is the top level


class Declaration(Struct, gc=False):
    """What one entry of a request tells the model of a tool."""

    name: str
    namespace: str | None
    description: str | None
    schema: bytes
    free_text: bool = False
    grammar: str | None = None  # of its free text


def qualified_names(tools: Mapping[str, Tool]) -> dict[str, tuple[str, str]]:
    """The name and namespace behind each unambiguous spelling such as `crm.lookup` or `crm__lookup`."""
    meanings: dict[str, tuple[str, str] | None] = {}
    for name, tool in tools.items():
        for namespace in tool.schema_by_namespace:
            if namespace and len(namespace) + len(name) <= NAME_CHARACTERS:
                for spelling in (f"{namespace}.{name}", f"{namespace.removesuffix('__')}__{name}"):
                    meanings[spelling] = None if spelling in meanings else (name, namespace)
    return {spelling: meaning for spelling, meaning in meanings.items() if meaning and spelling not in tools}


class Request(Struct):
    """A request, as its dialect has read it."""

    model: str | None = None
    is_assumed: bool = False  # its body could not be read, so nothing is known of it
    stream: bool = True
    choices: int = 1
    wants_usage: bool = False
    thinking: bool | None = None  # whether it turns the model's thinking on or off, if it does either
    prompt_tokens: int | None = None  # filled in when there is a tokenizer

    tools: dict[str, Tool] = {}
    tool_count: int = 0  # of declarations, named or not
    declarations: list[Declaration] = []  # the named ones
    namespaces: dict[str, str | None] = {}  # these list their tools; each with its description
    toolsets: set[str] = set()  # these do not, so any member counts as declared
    lists_all_tools: bool = True  # false if some cannot be seen; then any name is declared
    is_for_agent: bool = False  # the server runs an agent, so it is normal that its own tools are not listed
    allowed_tools: set[str] | None = None  # the names to which `tool_choice` narrows the tools
    outer_allow_tools: list[tuple[str, ...]] = []  # the ALLOW_TOOLS of other guards in the same client
    expects_calls: bool = False  # calls may be parsed from the reply's text
    requires_call: bool = False  # `tool_choice` leaves the model no other answer
    wants_json: bool = False  # its answer is to be JSON, which may rightly have the shape of a call
    parallel_calls: bool = True
    legacy_functions: bool = False  # the reply has room for one call only

    call_id_prefix: str = "call_"
    needs_call_ids: bool = False  # the client must get a distinct id for each call, whatever the app sent
    _given_ids: dict[Call, str] = {}
    _id_holders: dict[tuple[int, str | None], Call] = {}  # by choice and id

    history_on_server: bool = False  # it goes on from turns that it does not repeat
    turns_handed_back: int = 0  # in a row, at the end of its history
    repeated_calls: frozenset[bytes] = frozenset()  # the fingerprints that MAX_REPEATED_TURNS stops
    pending_calls: tuple[tuple[str, bytes], ...] = ()  # the id and fingerprint of each that has no result yet
    forbids_storing: bool = False  # so the server keeps nothing of the reply
    ends_with_user: bool = False  # and not with a result, after which silence may be meant
    has_note: bool = False  # the app has been sent it again, with a note that the client does not know of
    has_mcp_servers: bool = False  # the server itself may call their tools, which may change things
    may_be_retried: bool = False  # sending it again would not disturb what the server keeps of it

    may_fall_back: bool = False  # another model may take over in mid-reply, which voids the calls so far
    resumable: bool = False  # the client may come back for the events after a given number
    echoed_members: dict[str, Any] = {}  # members of the request that an ending must repeat
    replaced_members: dict[str, Any] = {}  # the client's values of the members that BACKEND rewrote

    @property
    def schemas(self) -> "ToolSchemas":
        return ToolSchemas(self.tools)

    @property
    def names_a_tool(self) -> bool:
        """Whether `tool_choice` names a tool or narrows the tools."""
        return self.allowed_tools is not None

    def id_for(self, call: Call) -> str:
        """The id that the hook and the client both get: the app's, unless that is missing or taken."""
        if call not in self._given_ids:
            holder = self._id_holders.get((call.choice, call.id))
            is_free = holder is None or holder.state is CallState.WITHHELD
            id = call.id if call.id and is_free else self.call_id_prefix + secrets.token_hex(12)
            self._given_ids[call], self._id_holders[call.choice, id] = id, call
        return self._given_ids[call]

    def schema_of(self, name: str, namespace: str | None) -> bytes:
        """As JSON. Empty if the request gives none."""
        tool = self.tools.get(name)
        if tool is None or namespace in self.toolsets:
            return b""
        return tool.schema_by_namespace.get(namespace, tool.schema)

    def resolve(self, call: Call) -> None:
        """Set a text call's namespace and `free_text`. Split a name like `crm.lookup` or `crm__lookup`."""
        tool = self.tools.get(call.tool)
        if tool and None not in tool.schema_by_namespace:
            call.namespace = next(iter(tool.schema_by_namespace), None)
        elif not tool and (meaning := qualified_names(self.tools).get(call.name)):
            call.name, call.namespace = meaning
            tool = self.tools[call.name]
        call.free_text = bool(tool and tool.free_text)

    def namespaces_of(self, name: str, namespace: str | None) -> Collection[str | None]:
        """Those that a call may mean. With none of its own, that is any in which its tool is declared."""
        tool = self.tools.get(name)
        if tool and namespace is None and None not in tool.schema_by_namespace:
            return None, *tool.schema_by_namespace
        return (namespace,)

    def may_rename(self, call: Call, name: str) -> bool:
        """A call keeps its namespace and its kind of input, so the new tool must have the same."""
        tool = self.tools.get(name)
        if tool is None or name == call.tool or not tool.schema_by_namespace:
            return True
        return call.namespace in tool.schema_by_namespace and call.free_text == tool.free_text

    def declares(self, name: str, namespace: str | None) -> bool:
        is_listed = name in self.tools or namespace in self.toolsets or not self.lists_all_tools
        return is_listed and self.allows(name, namespace)

    def allows(self, name: str, namespace: str | None) -> bool:
        return self.allowed_tools is None or name in self.allowed_tools or namespace in self.allowed_tools


class ToolSchemas(Mapping[str, Any]):
    """Each tool's schema, by its plain and its qualified names, decoded when a parser first asks for it."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self._tools = tools
        self._decoded: dict[str, Any] = {}

    @cached_property
    def _qualified(self) -> dict[str, tuple[str, str]]:
        return qualified_names(self._tools)

    def __getitem__(self, name: str) -> Any:
        if name not in self._decoded:
            if name in self._tools:
                schema = self._tools[name].schema
            else:
                plain_name, namespace = self._qualified[name]
                schema = self._tools[plain_name].schema_by_namespace[namespace]
            self._decoded[name] = decode_schema(schema)
        return self._decoded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tools or name in self._qualified

    def __iter__(self) -> Iterator[str]:
        yield from self._tools
        yield from self._qualified

    def __len__(self) -> int:
        return len(self._tools) + len(self._qualified)
