"""The one path from the app's bytes to the client's.

bytes -> Framing -> frame -> Reader -> events -> Guard -> events -> Writer -> bytes
"""

import re
from itertools import groupby

from guardmw.core.deadlines import Times
from guardmw.core.guard import Guard
from guardmw.core.limits import Limits
from guardmw.core.steps import PAUSE, Steps
from guardmw.dialects.base import Reader, Writer
from guardmw.dialects.framing import BOM, Document, EventStream, Frame
from guardmw.dialects.jsonio import MAX_ITEMS, TooManyItems, as_object
from guardmw.events import CallDelta, Event, ReasoningDelta, StreamEnd, TextDelta
from guardmw.settings import or_infinity
from guardmw.violations import Reason, Violation

# Up to here a chunk is dealt with where it arrives, since a hop to a thread would cost more.
_INLINE_BYTES = 2048
# So is a chunk of a few lines up to here, which is one event. A larger frame takes three steps.
_LARGE_FRAME_BYTES = 64 * 1024
_FEW_LINES = 8

_DATA_STARTS = (b"{", b"[", b"data:")  # of a stray line that some client might read
_PING_NAMES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_PING_DATA = re.compile(
    rb'\s*(?:|\{\}|\[DONE\]|%b|\{"type": ?"(?:%b)"\})\s*' % ((b"|".join(_PING_NAMES),) * 2)
)
_WORD = re.compile(r"[\w/-]{0,128}")


class Attempt:
    """One answer of the app, as a stream or as one document. What the client gets gathers in `output`."""

    def __init__(
        self,
        framing: EventStream | Document,
        reader: Reader,
        guard: Guard,
        writer: Writer,
        limits: Limits,
        times: Times,
        steps: Steps,
    ) -> None:
        self.framing = framing
        self.streamed = isinstance(framing, EventStream)
        self.guard = guard
        self.output: list[bytes] = []
        self.now = 0.0  # when the shell last called
        self.recognised = False  # a frame had the dialect's shape
        self.unknown_events = 0
        self.has_stray_text = False
        self.document: bytes | None = None  # the app's own, once it has all come
        self._reader = reader
        self._writer = writer
        self._limits = limits
        self._times = times
        self._steps = steps
        self._deferred = steps.deferred
        self._passed = guard.outputs
        self._event_limit = or_infinity(limits.settings.max_event_bytes)
        self._inline_bytes = 0 if limits.settings.offload == "thread" else _INLINE_BYTES
        self._ordinary_bytes = min(_LARGE_FRAME_BYTES, self._event_limit)
        self._unwritten: Frame | None = None  # read, and not yet through the guard
        self._last_unknown = 0  # a hash
        self._last: Frame | None = None  # what was left when the body ended
        self._cut_event = b""  # the same, if it is unreadable; an ending of ours replaces it

    @property
    def held_bytes(self) -> int:
        return (
            self.framing.pending + self._reader.held_bytes + self.guard.held_bytes + self._writer.held_bytes
        )

    def feed(self, data: bytes, is_slice: bool = False) -> None:
        if len(data) + self.framing.pending > self._inline_bytes and not is_slice and self._is_heavy(data):
            self._feed_in_slices(data, 0)
            return
        for frame in self.framing.feed(data):
            if self._deferred or len(frame.raw) > self._ordinary_bytes:
                self._steps.then(self._measure_and_take, frame)
            else:
                self._take_frame(frame)
        if self.framing.pending > self._event_limit:
            self._steps.then(self._limits.check, Reason.EVENT_BYTES, self.framing.pending, self._event_limit)

    def _is_heavy(self, data: bytes) -> bool:
        if not self.streamed:  # a document is only collected
            return False
        if not self._inline_bytes or len(data) + self.framing.pending > _LARGE_FRAME_BYTES:
            return True
        return len(data) > _INLINE_BYTES and data.count(b"\n") + data.count(b"\r") > _FEW_LINES

    def _feed_in_slices(self, data: bytes, start: int) -> None:
        end = start + _INLINE_BYTES
        self._steps.wait_for(PAUSE)
        self._steps.then(self.feed, data[start:end], is_slice=True)
        if end < len(data):
            self._steps.then(self._feed_in_slices, data, end)

    def _measure_and_take(self, frame: Frame) -> None:
        size = len(frame.raw)
        self._limits.check(Reason.EVENT_BYTES, size, self._event_limit)
        if size > _LARGE_FRAME_BYTES:
            self._steps.wait_for(PAUSE)
        self._steps.then(self._take_frame, frame)

    def _take_frame(self, frame: Frame) -> None:
        try:
            events = self._reader.read(frame) if frame.data is not None else None
        except RecursionError:  # it may hold a call, and some client could read it
            self._limits.violate(Violation(Reason.DEPTH, detail="an event is nested too deeply to read"))
            events = None
        except TooManyItems:
            raise Violation(
                Reason.HELD_BYTES, detail=f"the reply has a list of over {MAX_ITEMS} items"
            ) from None
        if events is None:
            self._pass_unread(frame)
            return
        self.recognised = True
        self._unwritten = frame
        self.guard.take(events)
        if self._deferred:
            self._steps.then(self._write_frame, frame, events)
        else:
            self._write_frame(frame, events)

    def _write_frame(self, frame: Frame, events: list[Event]) -> None:
        self._unwritten = None
        passed, times = self._passed, self._times
        if passed == events or (len(passed) > 1 and _join(passed) == events):
            data = self._writer.forward(frame, events)
        else:
            data = self._writer.write(frame, passed)
        passed.clear()
        if events:
            times.idle_since, times.has_token = self.now, True
            times.holding_since = 0.0 if data else times.holding_since or self.now
        if data:
            self.output.append(data)

    def write_rest(self) -> None:
        """Write what the guard has let out between frames, or had passed of a frame when it tripped."""
        frame, self._unwritten = self._unwritten, None
        if frame or self._passed:
            self.output.append(self._writer.write(frame, _join(self._passed)))
        self._passed.clear()

    # What is not in the dialect

    def _pass_unread(self, frame: Frame) -> None:
        """Forward a frame that is not of the dialect. Clients ignore most of these, so guarding goes on."""
        if frame is self._last and not isinstance(frame.value, dict):
            self._cut_event = frame.raw
            return
        refuses = self._limits.settings.on_unknown == "refuse"
        if _is_filler(frame) or (self.document and not refuses and _is_status(frame.value)):
            pass
        elif frame.data is None and not frame.raw.lstrip().startswith(_DATA_STARTS):
            self.has_stray_text = True
            if refuses and self._limits.enforces(Reason.UNKNOWN_REPLY):
                return
        else:
            if refuses:
                self._limits.violate(Violation(Reason.UNKNOWN_REPLY))
            self.unknown_events += 1
            if (digest := hash(frame.data or frame.raw)) != self._last_unknown:
                self._last_unknown = digest
                self._times.idle_since = self.now  # something new, such as the app's place in a queue
        self.output.append(frame.raw)

    @property
    def is_foreign(self) -> bool:
        """Whether something has come, and none of it in the dialect."""
        return not self.recognised and (self.has_stray_text or self.unknown_events > 0)

    # The end

    def close(self, orderly: bool) -> None:
        """The app has no more to say. `orderly`: it ended the body, rather than just returning."""
        if self.held_bytes > _LARGE_FRAME_BYTES or not self._inline_bytes:
            self._steps.wait_for(PAUSE)
        self._steps.then(self._close_stream if self.streamed else self._close_document, orderly)

    def _close_document(self, orderly: bool) -> None:
        self.document = body = self.framing.close()
        self._measure_and_take(Frame(body, body))
        self._steps.then(self._flush_document)

    def _flush_document(self) -> None:
        if self.recognised:
            self.guard.close(StreamEnd())
            self._steps.then(self._flush)

    def _close_stream(self, orderly: bool) -> None:
        assert isinstance(self.framing, EventStream)
        # Clients discard an event that lacks its blank line, but not all of them, so it is guarded too.
        tail = self.framing.close()
        self._last = self.framing.parse(tail + b"\n\n") if tail else None
        if self._last:
            self._take_frame(self._last)
        self._steps.then(self.guard.take, self._reader.read_end() if orderly else [])
        self._steps.then(self.guard.close, None)
        self._steps.then(self._flush)

    def _flush(self) -> None:
        self.write_rest()
        written = b"".join(filter(None, [*self.output, self._writer.flush(), self._cut_event]))
        is_as_it_came = self._last and written.endswith(
            self._last.raw
        )  # but for the blank line that we added
        self.output[:] = [written[:-2] if is_as_it_came else written]


def _is_filler(frame: Frame) -> bool:
    """Whether a frame can hold no call: a comment, a home-made ping, or the app's own error."""
    if frame.data is None:
        line = frame.raw.removeprefix(BOM).lstrip()
        return bool(line.startswith(b":") or frame.name or frame.other_lines or _PING_DATA.fullmatch(line))
    if _PING_DATA.fullmatch(frame.data) or (frame.name in _PING_NAMES and len(frame.data) < _INLINE_BYTES):
        return True
    return bool(as_object(frame.value).get("error"))


def _is_status(document: object) -> bool:
    """Whether a whole reply is a flat object of single words, such as `{"ok": true}`. No model wrote that."""
    values = document.values() if isinstance(document, dict) else [[]]
    return all(
        _WORD.fullmatch(value) if isinstance(value, str) else isinstance(value, int | None)
        for value in values
    )


def _run_of(event: Event) -> object:
    if isinstance(event, (TextDelta, ReasoningDelta)):
        return type(event), event.choice
    return event.call if isinstance(event, CallDelta) else object()


def _join(events: list[Event]) -> list[Event]:
    """Join again, in place, what was cut into slices for scanning."""
    joined: list[Event] = []
    for _, group in groupby(events, _run_of):
        first, *rest = run = list(group)
        if rest and isinstance(first, (TextDelta, ReasoningDelta)):
            texts = (event.text for event in run if isinstance(event, (TextDelta, ReasoningDelta)))
            first = type(first)(first.choice, "".join(texts))
        elif rest and isinstance(first, CallDelta):
            pieces = [event for event in run if isinstance(event, CallDelta)]
            first = CallDelta(
                first.call, "".join(piece.arguments for piece in pieces), first.first, pieces[-1].last
            )
        joined.append(first)
    events[:] = joined
    return events
