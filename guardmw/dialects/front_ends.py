"""What the protocols between an agent's back end and its front end share.

One reply has many turns of the model, and the server runs its own tools between them. Each event means one
thing, and the reader leaves that in `frame.parts`. An event of a call means nothing to the writer, which
writes all of a call's events once the guard has passed it.
"""

from abc import abstractmethod
from collections.abc import Sequence

from guardmw.dialects.base import Reader, Writer
from guardmw.events import RECORD_BYTES, Activity, Call, CallDelta, Event, Finish, ReasoningDelta, TextDelta
from guardmw.states import CallState
from guardmw.wire.framing import Frame, encode_event
from guardmw.wire.jsonio import JSON, as_text, dumps, loads

_OPEN_BYTES = 256  # to remember one open part
_UNSENT = frozenset(CallState) - {CallState.SENT, CallState.WITHHELD, CallState.MALFORMED}


def encode(event: JSON) -> bytes:
    return encode_event(dumps(event))


def decoded(arguments: str) -> object:
    """None if they are not whole JSON."""
    return loads(arguments.encode(errors="backslashreplace"))


def read_token(kind: type[TextDelta | ReasoningDelta], frame: Frame) -> list[Event]:
    text = frame.value.get("delta")
    frame.parts = event = kind(0, text) if text and type(text) is str else Activity()
    return [event]


class FrontEndReader(Reader):
    """Follows the calls of a run by their ids. Once a call has its result, another may take its id."""

    def __init__(self) -> None:
        self._calls: dict[str, list[Call]] = {}  # more than one, if the app sends a call again
        self._answered: set[str] = set()
        self._running: set[str] = set()

    @property
    def awaits_tool(self) -> bool:  # type: ignore[override]
        return bool(self._running)

    def call_with(self, id: str) -> Call | None:
        return self._calls[id][-1] if id in self._calls else None

    def has_result(self, id: str) -> bool:
        return id in self._answered

    def open_call(self, id: str, name: str, origin: object) -> Call:
        if id in self._answered:
            self._answered.remove(id)
            for earlier in self._calls.pop(id):
                earlier.id_was_reused = True
        call = Call(0, name, id or None, awaits_arguments=True, origin=origin)
        self._calls.setdefault(id, []).append(call)
        return call

    def release_ids(self) -> list[Call]:
        """Let later calls take the ids of all so far. Return the calls that had no result."""
        unanswered = self._calls.keys() - self._answered
        self._answered |= unanswered
        return [call for id in unanswered for call in self._calls[id]]

    def keep(self, frame: Frame) -> None:
        """Count an event that stays with its call: as bytes, and decoded."""
        self.held_bytes += 2 * len(frame.raw)

    def note_running(self, id: str) -> None:
        self.held_bytes += RECORD_BYTES + len(id) if id not in self._running else 0
        self._running.add(id)

    def forget_running(self) -> None:
        self.held_bytes -= sum(RECORD_BYTES + len(id) for id in self._running)
        self._running.clear()

    def read_result(self, frame: Frame, is_final: bool = True) -> list[Event]:
        id = as_text(frame.value.get("toolCallId"))
        if is_final and id in self._running:
            self._running.remove(id)
            self.held_bytes -= RECORD_BYTES + len(id)
        if is_final and id in self._calls:
            self._answered.add(id)
        frame.parts = event = Activity(begins=True, origin=self.call_with(id))
        return [event]


class FrontEndWriter(Writer):
    """Passes each event on as it is, except that a result waits for its call."""

    def __init__(self) -> None:
        self._results: dict[Call, list[bytes]] = {}
        # In order: the type that closes each thing, its id, and the subagent within which that id holds.
        self.open: dict[tuple[str, str, str], None] = {}

    def note_open(self, closer: str, id: str, owner: str = "") -> None:
        self.held_bytes += 0 if (closer, id, owner) in self.open else len(id) + len(owner) + _OPEN_BYTES
        self.open[closer, id, owner] = None

    def note_closed(self, closer: str, id: str, owner: str = "") -> None:
        self.held_bytes -= len(id) + len(owner) + _OPEN_BYTES if (closer, id, owner) in self.open else 0
        self.open.pop((closer, id, owner), None)

    @abstractmethod
    def note(self, event: JSON) -> None:
        """The client is getting this event of the app's."""

    @abstractmethod
    def write_call(self, delta: CallDelta) -> bytes: ...

    @abstractmethod
    def write_finish(self, frame: Frame, finish: Finish) -> bytes:
        """The app's own last event, when the guard has withheld a call."""

    def write(self, frame: Frame | None, events: Sequence[Event]) -> bytes:
        written = b""
        for event in events:
            if type(event) is CallDelta:
                results = self._results.pop(event.call, [])
                self.held_bytes -= sum(map(len, results))
                written += self.write_call(event) + b"".join(results)
            elif frame and type(event) is Finish and type(frame.parts) is Finish:
                written += (
                    self.write_finish(frame, event) if event.violation else self.forward(frame, [event])
                )
            elif frame and event == frame.parts:
                written += self.forward(frame, [event])
        return written

    def forward(self, frame: Frame, events: Sequence[Event]) -> bytes:
        meaning = frame.parts
        if meaning is None:
            return b""
        if type(meaning) is Activity and meaning.origin and meaning.origin.state in _UNSENT:
            self._results.setdefault(meaning.origin, []).append(frame.raw)
            self.held_bytes += len(frame.raw)
            return b""
        self.note(frame.value)
        return frame.raw
