"""A choice's tool calls on the wire: telling them apart on the way in, numbering them on the way out."""

from dataclasses import dataclass, field
from typing import Any

from guardmw.dialects.codec import new_id
from guardmw.dialects.jsonio import as_arguments, as_object, as_objects, as_text, dumps
from guardmw.parts import Call, Fragment, Release, Request

JSON = dict[str, Any]

CALL_KEYS = ("tool_calls", "function_call")
_LEGACY_SLOT = "function_call"


@dataclass
class _Origin:
    legacy: bool = False
    id: str = ""  # the app's, which may not be unique
    has_arguments: bool = False
    first_arguments: int = 0  # a hash, if they came with the name
    unsent: JSON = field(default_factory=dict)  # unknown members, such as Gemini's thought signature


def _merge(target: JSON, source: JSON) -> None:
    for key, value in source.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _merge(target[key], value)
        elif value is not None or key not in target:
            target[key] = value


def _keys(free_text: bool) -> tuple[str, str]:
    return ("custom", "input") if free_text else ("function", "arguments")


class Calls:
    def __init__(self, choice: int, request: Request) -> None:
        self._choice = choice
        self._legacy = request.single_call  # whether calls parsed from text go out as `function_call`
        self._declared = request.tools
        self._slots: dict[int | str | None, Call] = {}  # the latest call at each of the app's indexes
        self._by_id: dict[str, Call] = {}
        self._latest: Call | None = None
        self._positions: dict[Call, int] = {}  # in the client's list
        self._names_sent: dict[Call, str] = {}
        self.finish_reason: str | None = None  # what a normal stop becomes
        self.held = 0
        self.plain = False  # the last delta read held nothing but more arguments

    def read(self, message: JSON, whole: bool = False) -> list[Fragment]:
        """Read a delta, or with `whole` a message in which every entry is a call of its own."""
        self.plain = True
        fragments: list[Fragment] = []
        for entry in as_objects(message.get("tool_calls")):
            slot = entry.get("index")
            slot = slot if isinstance(slot, int | str) else None
            fragments += self._read_entry(entry, slot, fragments, whole)
        if function := as_object(message.get("function_call")):
            fragments += self._read_entry({"function": function}, _LEGACY_SLOT, fragments, whole)
        return fragments

    def _read_entry(
        self, entry: JSON, slot: int | str | None, earlier: list[Fragment], whole: bool
    ) -> list[Fragment]:
        free_text = bool(entry.get("custom"))
        carrier, arguments_key = _keys(free_text)
        function = as_object(entry.get(carrier))
        name, call_id = as_text(function.get("name")), as_text(entry.get("id"))
        arguments = as_arguments(function.get(arguments_key))
        extras = {k: v for k, v in entry.items() if k not in ("index", "id", "type", "function", "custom")}
        if unknown := {k: v for k, v in function.items() if k not in ("name", arguments_key)}:
            extras[carrier] = unknown

        call = None if whole else self._continued(slot, call_id, name, arguments, earlier)
        if call is None:
            if not (name or call_id or arguments or any(extras.values())):
                return []  # padding that some servers put on every chunk
            call = Call(self._choice, free_text=free_text, origin=_Origin(legacy=slot == _LEGACY_SLOT))
            call.origin.first_arguments = hash(arguments) if arguments.rstrip().endswith("}") else 0
        if call_id and not call.origin.id:
            call.origin.id, call.id = call_id, None if call_id in self._by_id else call_id
            self._by_id[call_id] = call
            self._keep(call_id)
        # A name may come in pieces, but only before the arguments, and a repeat is not a piece.
        if name and name != call.name and not (call.name and call.origin.has_arguments):
            call.name += name
            self._keep(name)
        if extras and (any(extras.values()) or extras.keys() - call.origin.unsent.keys()):
            self._keep(extras)
        _merge(call.origin.unsent, extras)
        if isinstance(slot, str) and slot not in self._slots:
            self._keep(slot)
        call.origin.has_arguments |= bool(arguments)
        self._slots[slot] = self._latest = call
        self.plain &= not name or bool(call_id)  # a bare name may begin the next call
        return [Fragment(call, arguments)]

    def _keep(self, value: Any) -> None:
        self.held += len(dumps(value))
        self.plain = False

    def _continued(
        self, slot: int | str | None, call_id: str, name: str, arguments: str, earlier: list[Fragment]
    ) -> Call | None:
        """The call that an entry adds to, if any. Servers omit indexes, reuse them and repeat names."""
        call = self._latest if slot is None else self._slots.get(slot)
        if call_id in self._by_id and (slot is None or call) and not (call and call_id == call.origin.id):
            call = self._by_id[call_id]
        if call is None:
            return None
        origin: _Origin = call.origin
        if call_id and origin.id and call_id != origin.id:
            return None if name or call.whole else call  # some servers mint an id for every fragment
        if not name or not call.name:
            return call
        if name != call.name:
            is_piece = call.name + name in self._declared or not self._declared.keys() & {call.name, name}
            return call if is_piece and not origin.has_arguments else None
        follows = (call.whole and arguments.strip()) or any(fragment.call is call for fragment in earlier)
        if call_id and origin.id:
            # Under one id this may be the same call told again, which must not run twice.
            follows = follows and origin.first_arguments not in (0, hash(arguments))
        return None if follows else call

    def write(self, release: Release, indexed: bool = True) -> JSON:
        """The member of a delta or message that carries `release`."""
        call = release.call
        origin: _Origin = call.origin or _Origin(legacy=self._legacy)
        carrier, arguments_key = _keys(call.free_text)
        function = {arguments_key: release.arguments}
        # Accumulators join repeated strings, so nothing is sent twice.
        if name := call.name.removeprefix(self._names_sent.get(call, "")):
            function = {"name": name, **function}
            self._names_sent[call] = call.name
        entry: JSON = {carrier: function}
        if release.first:
            entry = {"id": call.id or new_id("call_"), "type": carrier, **entry}
        _merge(entry, origin.unsent)
        origin.unsent = {}
        self.finish_reason = "function_call" if origin.legacy else "tool_calls"
        if origin.legacy:
            return {"function_call": function}
        position = self._positions.setdefault(call, len(self._positions))
        return {"tool_calls": [{"index": position, **entry} if indexed else entry]}

    def write_late_members(self) -> list[JSON]:
        """Deltas for unknown members that came after their call had gone out."""
        late = [call for call in self._positions if call.origin and any(call.origin.unsent.values())]
        return [self.write(Release(call, "", first=False, last=False)) for call in late]
