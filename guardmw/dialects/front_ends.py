"""What the protocols between an agent's back end and its front end share.

One reply has many turns of the model, and the server runs its own tools between them. Each event means one
thing, which is its frame's notes. An event of a call has no notes, since the writer writes all of a call's
events once the guard has passed the call.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from guardmw.dialects.base import Reader, Writer, details_member
from guardmw.dialects.kept import Kept
from guardmw.events import RECORD_BYTES, Activity, Call, CallDelta, Event, Finish, ReasoningDelta, TextDelta
from guardmw.states import CallState
from guardmw.wire.framing import Frame, encode_event
from guardmw.wire.jsonio import JSON, as_text, dumps

FrontEndFrame = Frame[Event | None]
C = TypeVar("C", bound=Call)

_OPEN_BYTES = 256  # to remember one open part
_UNSENT = frozenset(CallState) - {CallState.SENT, CallState.WITHHELD, CallState.MALFORMED}


def call_answered_by(frame: FrontEndFrame) -> Call | None:
    """The call whose result the frame has, if any."""
    meaning = frame.notes
    return meaning.about if isinstance(meaning, Activity) and isinstance(meaning.about, Call) else None


def encode(event: JSON) -> bytes:
    return encode_event(dumps(event))


def kept_size(frame: FrontEndFrame) -> int:
    """Of an event that stays with its call: as bytes, and decoded."""
    return 2 * len(frame.raw)


def read_as(frame: FrontEndFrame, event: Event) -> list[Event]:
    """Tell both the guard and the writer what a frame means."""
    frame.notes = event
    return [event]


def read_token(kind: type[TextDelta | ReasoningDelta], frame: FrontEndFrame) -> list[Event]:
    text = frame.value.get("delta")
    frame.notes = event = kind(0, text) if text and type(text) is str else Activity()
    return [event]


class FrontEndReader(Reader[Event | None], Generic[C]):
    """Follows the calls of a run by their ids. Once a call has its result, another may take its id."""

    def __init__(self) -> None:
        self._calls: dict[str, list[C]] = {}  # more than one, if the app sends a call again
        self._answered: set[str] = set()
        self._running = Kept[str, None](self)

    @property
    def awaits_tool(self) -> bool:  # type: ignore[override]
        return bool(self._running)

    def call_with(self, id: str) -> C | None:
        return self._calls[id][-1] if id in self._calls else None

    def has_result(self, id: str) -> bool:
        return id in self._answered

    def open_call(self, call: C, id: str) -> C:
        call.id, call.awaits_arguments = id or None, True
        if id in self._answered:
            self._answered.remove(id)
            for earlier in self._calls.pop(id):
                earlier.id_was_reused = True
        self._calls.setdefault(id, []).append(call)
        return call

    def release_ids(self) -> list[C]:
        """Let later calls take the ids of all so far. Return the calls that had no result."""
        unanswered = self._calls.keys() - self._answered
        self._answered |= unanswered
        return [call for id in unanswered for call in self._calls[id]]

    def note_running(self, id: str) -> None:
        self._running.put(id, None, RECORD_BYTES + len(id))

    def forget_running(self) -> None:
        for id in list(self._running):
            self._running.take(id)

    def read_result(self, frame: FrontEndFrame, is_final: bool = True) -> list[Event]:
        id = as_text(frame.value.get("toolCallId"))
        if is_final:
            self._running.take(id)
        if is_final and id in self._calls:
            self._answered.add(id)
        return read_as(frame, Activity(begins=True, about=self.call_with(id)))


class FrontEndWriter(Writer[Event | None]):
    """Passes each event on as it is, except that a result waits for its call."""

    def __init__(self) -> None:
        self._results = Kept[Call, bytearray](self)
        # In order: the type that closes each thing, its id, and the subagent within which that id holds.
        self.open = Kept[tuple[str, str, str], None](self)

    def note_open(self, closer: str, id: str, owner: str = "") -> None:
        self.open.put((closer, id, owner), None, len(id) + len(owner) + _OPEN_BYTES)

    def note_closed(self, closer: str, id: str, owner: str = "") -> None:
        self.open.take((closer, id, owner))

    @abstractmethod
    def note(self, event: JSON) -> None:
        """The client is getting this event of the app's."""

    @abstractmethod
    def write_call(self, delta: CallDelta) -> bytes: ...

    @abstractmethod
    def with_details(self, event: JSON, details: JSON) -> JSON:
        """The app's own last event, with the member that says why the guard has withheld a call."""

    def write(self, frame: FrontEndFrame | None, events: Sequence[Event]) -> bytes:
        written = b""
        for event in events:
            if type(event) is CallDelta:
                written += self.write_call(event) + (self._results.take(event.call) or b"")
            elif frame and type(event) is Finish and type(frame.notes) is Finish:
                self.note(frame.value)
                details = details_member([event])
                written += encode(self.with_details(frame.value, details)) if details else frame.raw
            elif frame and event == frame.notes:
                written += self.forward(frame, [event])
        return written

    def forward(self, frame: FrontEndFrame, events: Sequence[Event]) -> bytes:
        if frame.notes is None:
            return b""
        if (call := call_answered_by(frame)) and call.state in _UNSENT:
            results = self._results.get(call, bytearray())
            results += frame.raw
            self._results.put(call, results, len(results))
            return b""
        self.note(frame.value)
        return frame.raw
