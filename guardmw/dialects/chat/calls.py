"""A choice's tool calls on the wire: telling them apart on the way in, numbering them on the way out."""

from enum import Enum, auto
from typing import Any

from msgspec import field

from guardmw.dialects.base import Reader, only_signatures
from guardmw.events import ArgumentsDelta, Call, CallDelta, Event, StructuredCall
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_text, dumps, without

CALL_KEYS = ("tool_calls", "function_call")
_ENTRY_KEYS = frozenset({"index", "id", "type"})
_FUNCTION_ENTRY_KEYS = _ENTRY_KEYS | {"function"}
_FUNCTION_KEYS = frozenset({"name", "arguments"})
_LEGACY_SLOT = "function_call"

Slot = int | str | None  # an entry's `index`


class Source(Enum):
    """Where a list of entries stands."""

    DELTA = auto()
    MESSAGE_IN_CHUNK = auto()  # which may only repeat the deltas
    WHOLE_MESSAGE = auto()  # where each entry is a call of its own


DELTA, MESSAGE_IN_CHUNK, WHOLE_MESSAGE = Source


class _ChatCall(StructuredCall):
    """A call, with what the app has sent of it besides its name and arguments."""

    index: Slot = None  # of its first entry
    # Its choice's calls that have new unknown members. The reader adds to it; the writer empties it.
    updated: "set[_ChatCall]" = field(default_factory=set)
    slot: Slot = None  # the index of its latest entry
    last_chunk: int = 0  # the number of the chunk that had that entry
    source: Source = DELTA  # of its first entry
    listed: int = 0  # a hash of its arguments, as that entry or the latest `message` had them
    has_arguments: bool = False
    came_whole: bool = False  # its first entry had all the arguments
    unsent: JSON = field(default_factory=dict)  # unknown members, such as Gemini's thought signature


def _merge(target: JSON, source: JSON) -> None:
    for key, value in source.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _merge(target[key], value)
        elif value is not None or key not in target:
            target[key] = value


def _keys(free_text: bool) -> tuple[str, str]:
    """The member of an entry that has the name, and the member in there that has the arguments."""
    return ("custom", "input") if free_text else ("function", "arguments")


def has_values(value: Any) -> bool:
    """Not so for padding, such as a `function_call` with an empty name and empty arguments."""
    return any(value.values()) if isinstance(value, dict) else bool(value)


def _unknown_members(entry: JSON, carrier: str, arguments_key: str) -> JSON:
    extras = without(entry, *_ENTRY_KEYS, carrier)
    for key in ("function", "custom"):
        if has_values(extras.get(key)):  # a second call in one entry would go out unchecked
            del extras[key]
    if unknown := without(as_object(entry.get(carrier)), "name", arguments_key):
        extras[carrier] = unknown
    return extras


class CallReader:
    """Finds the call that each entry belongs to. Servers omit indexes, reuse them and repeat names."""

    def __init__(self, choice: int, request: Request, owner: Reader) -> None:
        self._owner = owner  # which counts whatever is kept here
        self._chunks = 0
        self._choice = choice
        self._declared = request.tools
        self._slots: dict[Slot, _ChatCall] = {}  # the latest call at each of the app's indexes
        self._by_id: dict[str, _ChatCall] = {}
        self._latest: _ChatCall | None = None
        self._updated: set[_ChatCall] = set()
        self._calls: list[_ChatCall] = []

    def read(self, member: JSON, source: Source, events: list[Event]) -> None:
        """Add an event for each entry of a delta or a message."""
        self._chunks += 1
        entries = member.get("tool_calls")
        if type(entries) is not list:
            entries = [entries]
        if member.get("function_call"):
            entries = [*entries, {"index": _LEGACY_SLOT, "function": member["function_call"]}]
        for position, entry in enumerate(entries):
            if type(entry) is not dict:
                continue
            if source is MESSAGE_IN_CHUNK:
                event = self._read_listed(entry, position)
            else:
                event = (source is DELTA and self._more_arguments(entry)) or self._identify(entry, source)
            if event:
                events.append(event)

    def _more_arguments(self, entry: JSON) -> ArgumentsDelta | None:
        """Nearly every entry is `{"index": 0, "function": {"arguments": "..."}}`, for the latest call."""
        function, call = entry.get("function"), self._latest
        if call and len(entry) == 2 and type(function) is dict and len(function) == 1:
            arguments = function.get("arguments")
            if type(arguments) is str and call.has_arguments and entry.get("index", ()) == call.slot:
                return ArgumentsDelta(call, arguments)
        return None

    def _read_listed(self, entry: JSON, position: int) -> ArgumentsDelta | None:
        """A chunk's `message` may list all the calls so far, and may have more of one than the deltas had."""
        function = as_object(entry.get("function")) or as_object(entry.get("custom"))
        name, call_id = as_text(function.get("name")), as_text(entry.get("id"))
        arguments = as_arguments(function.get("arguments", function.get("input")))
        call = self._by_id.get(call_id) or (self._calls[position] if position < len(self._calls) else None)
        if call is None or name != call.name:
            return self._identify(entry, MESSAGE_IN_CHUNK)
        is_other_id = bool(call_id and call.id and call_id != call.id)
        if is_other_id and call.source is not DELTA:
            return self._identify(entry, MESSAGE_IN_CHUNK)
        listed, call.listed = call.listed, hash(arguments)
        if listed == call.listed:
            return None
        if not call.has_arguments or not (call.is_finished or call.source is DELTA):
            call.has_arguments = bool(arguments)
            return ArgumentsDelta(call, arguments)
        if not call.is_finished or (call_id and not is_other_id and call.id):
            return None
        event = self._identify(entry, MESSAGE_IN_CHUNK)
        if event:
            event.call.copy_of = call
        return event

    def _identify(self, entry: JSON, source: Source) -> ArgumentsDelta | None:
        """Find or make the call that an entry is about, and note what it says beside the arguments."""
        slot = entry.get("index")
        if not isinstance(slot, (int, str)):
            slot = None
        # Some servers send both members on every entry, and leave one empty.
        free_text = has_values(entry.get("custom")) and not has_values(entry.get("function"))
        carrier, arguments_key = _keys(free_text)
        function = as_object(entry.get(carrier))
        name, call_id = as_text(function.get("name")), as_text(entry.get("id"))
        arguments = as_arguments(function.get(arguments_key))
        is_plain = entry.keys() <= _FUNCTION_ENTRY_KEYS and function.keys() <= _FUNCTION_KEYS
        extras = None if is_plain else _unknown_members(entry, carrier, arguments_key)

        call = self._continued(slot, call_id, name, arguments) if source is DELTA else None
        if call is None:
            if not (name or call_id or arguments or (extras and any(map(has_values, extras.values())))):
                return None  # padding that some servers put on every chunk
            came_whole = arguments.rstrip().endswith("}") and arguments.strip() != "{}"
            call = _ChatCall(self._choice, free_text=free_text, exclusive=slot == _LEGACY_SLOT, index=slot)
            call.updated, call.source = self._updated, source
            call.listed, call.came_whole = hash(arguments), came_whole
            earlier = self._slots.get(slot) if source is DELTA and slot is not None and not call_id else None
            if earlier and earlier.name == name and earlier.last_chunk != self._chunks:
                call.copy_of = earlier  # neither an index nor an id tells the two apart
            self._calls.append(call)
        if call_id and not call.id:
            call.id, self._by_id[call_id] = call_id, call
            self._owner.held_bytes += len(call_id)
        # A name may come in pieces, but only before the arguments, and a repeat is not a piece.
        if name and name != call.name and not (call.name and call.has_arguments):
            call.name += name
            self._owner.held_bytes += len(name)
        if extras and call.free_text != free_text:  # the call's own member is empty here, and not unknown
            extras.pop(_keys(call.free_text)[0], None)
        if extras:
            if any(extras.values()) or extras.keys() - call.unsent.keys():
                self._owner.held_bytes += len(dumps(extras))
            _merge(call.unsent, extras)
            self._updated.add(call)
        if isinstance(slot, str) and slot not in self._slots:
            self._owner.held_bytes += len(slot)
        call.has_arguments |= bool(arguments)
        call.slot, call.last_chunk = slot, self._chunks
        self._slots[slot] = self._latest = call
        return ArgumentsDelta(call, arguments)

    def _continued(self, slot: Slot, call_id: str, name: str, arguments: str) -> _ChatCall | None:
        """The call that a delta's entry adds to, if any.

        That is the one with its id, or else the latest at its index, unless the entry has another id and
        a name, another name, or the same name again after the arguments have closed.
        """
        call = self._latest if slot is None else self._slots.get(slot)
        if call_id in self._by_id and (slot is None or call) and not (call and call_id == call.id):
            call = self._by_id[call_id]
        if call is None:
            return None
        if call_id and call.id and call_id != call.id:
            return None if name or call.is_finished else call  # some servers mint an id for every fragment
        if not name or not call.name:
            return call
        if name != call.name:
            is_piece = call.name + name in self._declared or not self._declared.keys() & {call.name, name}
            return call if is_piece and not call.has_arguments else None
        starts_another = (call.is_finished and arguments.strip()) or call.last_chunk == self._chunks
        # A repeated id starts a new call only if the first came whole. The guard drops an equal call later.
        return None if starts_another and (call.came_whole or not (call_id and call.id)) else call


class CallWriter:
    """Gives each call that goes out a position, and an id of its own."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._indexes: dict[Call, int] = {}
        self._names_sent: dict[Call, str] = {}
        self.updated: set[_ChatCall] = set()
        self.finish_reason = "tool_calls"

    def write(self, delta: CallDelta, streamed: bool = True) -> JSON:
        """The member of a delta or message that carries a call."""
        call = delta.call
        notes = call if isinstance(call, _ChatCall) else _ChatCall(call.choice, updated=self.updated)
        if isinstance(call.stands_in_for, _ChatCall):
            notes.unsent = only_signatures(call.stands_in_for.unsent)
        carrier, arguments_key = _keys(call.free_text)
        function = {arguments_key: delta.arguments}
        # Accumulators join repeated strings, so nothing is sent twice.
        if name := call.tool.removeprefix(self._names_sent.get(call, "")):
            function = {"name": name, **function}
            self._names_sent[call] = call.tool
        entry: JSON = {carrier: function}
        if delta.first:
            self.updated = notes.updated
            entry = {"id": self._request.id_for(call), "type": carrier, **entry}
        _merge(entry, notes.unsent)
        notes.unsent = {}
        if call.exclusive:
            self.finish_reason = "function_call"
            return {"function_call": function}
        # SDKs use a streamed index as a list position. For the first call, -1 is as good as 0.
        position = -1 if notes.index == -1 and not self._indexes else len(self._indexes)
        index = self._indexes.setdefault(call, position) if streamed else notes.index
        return {"tool_calls": [entry if index is None else {"index": index, **entry}]}

    def write_late_members(self) -> list[JSON]:
        """Deltas for unknown members that came after their call had gone out."""
        deltas = []
        while self.updated:
            call = self.updated.pop()
            if call in self._indexes and any(call.unsent.values()):
                deltas.append(self.write(CallDelta(call, "", first=False, last=False)))
        return deltas
