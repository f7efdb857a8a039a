"""A JSON request, or an object in one. A member that is null or of another type reads as missing."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from guardmw.wire.decoding import Data, decode_verbatim
from guardmw.wire.jsonio import JSON, as_objects, dumps

# Every dialect reads this, as a request for a whole reply that says nothing else.
BLANK_REQUEST = b'{"model":"?","stream":false,"messages":[],"input":[],"contents":[],"prompt":""}'

# The members with switches for the model's thinking. The first that is set wins, as in vLLM and SGLang.
_SWITCHES = {
    "chat_template_kwargs": ("enable_thinking", "thinking", "thinking_mode", "reasoning_effort"),
    "thinking": ("type", "effort"),
    "reasoning": ("effort", "enabled"),
}
THINKING_MEMBERS = (*_SWITCHES, "reasoning_effort", "enable_thinking", "think")
_OFF = (False, "none", "off", "disabled", "between_tools")


class RequestBody:
    """A decoded object, which keeps the text of its values if it is written again."""

    __slots__ = ("_members", "data")

    def __init__(self, source: Data | JSON) -> None:
        """Raise ValueError unless `source` is a JSON object, and whatever `decode_verbatim` raises."""
        self.data: Data = b""  # the JSON that it was decoded from
        if not isinstance(source, dict):
            self.data = source
            if b"\0" in source[:4]:  # apps in Python read UTF-16 and UTF-32 too
                source = source.decode(json.detect_encoding(source), "replace").encode()
            source = decode_verbatim(source)
        if not isinstance(source, dict):
            raise ValueError("the request is not a JSON object")
        self._members: JSON = source

    def has(self, name: str) -> bool:
        return self._members.get(name) is not None

    def is_array(self, name: str) -> bool:
        return isinstance(self._members.get(name), list)

    def option(self, name: str) -> Any:
        """A member of any type."""
        return self._members.get(name)

    def text(self, name: str) -> str | None:
        return value if isinstance(value := self._members.get(name), str) else None

    def json(self, name: str) -> bytes:
        """A member as JSON. Empty if it is missing."""
        return dumps(self._members[name]) if self.has(name) else b""

    def only(self, names: Iterable[str]) -> JSON:
        """Those of these members that it has."""
        return {name: self._members[name] for name in names if self.has(name)}

    def without(self, names: Collection[str]) -> JSON:
        """All its other members."""
        return {name: value for name, value in self._members.items() if name not in names}

    def child(self, name: str) -> "RequestBody | None":
        return RequestBody(value) if isinstance(value := self._members.get(name), dict) else None

    def children(self, name: str) -> Iterator["RequestBody"]:
        """The objects in an array."""
        return map(RequestBody, as_objects(self._members.get(name)))

    def values(self, name: str) -> list[Any]:
        """A new list of an array's items; or of any other member, as the only item."""
        value = self._members.get(name)
        return [*value] if isinstance(value, list) else [] if value is None else [value]

    def thinking(self) -> bool | None:
        """Whether the request turns thinking on. None if it leaves that to the server."""
        values: list[object] = []
        for member, names in _SWITCHES.items():
            if switches := self.child(member):
                values += map(switches.option, names)
        values += (value for value in map(self.option, THINKING_MEMBERS) if isinstance(value, bool | str))
        return next((value not in _OFF for value in values if value is not None), None)

    def only_switches(self) -> JSON:
        """`THINKING_MEMBERS` with nothing but their switches, since a template's arguments may be prompts."""
        found = {member: self.child(member) for member in _SWITCHES}
        return {member: switches.only(_SWITCHES[member]) for member, switches in found.items() if switches}

    def replace(self, **changes: Any) -> bytes:
        """The whole body, with some members set."""
        return dumps(self._members | changes)
