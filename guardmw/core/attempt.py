"""The one path from the app's bytes to the client's.

bytes -> Framing -> frame -> Reader -> events -> Guard -> events -> Writer -> bytes

For a repeat, `LastToken` takes the place of the framing and the reader.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from guardmw.core.calls.parsers import Parsers
from guardmw.core.calls.queue import release_for
from guardmw.core.context import ReplyContext
from guardmw.core.guard import Guard
from guardmw.core.limits.deadlines import Times
from guardmw.core.limits.large_chunks import LARGE_FRAME_BYTES, LargeChunks, largest_small_chunk
from guardmw.core.limits.monitor import TokenBudget
from guardmw.core.opening import AppExit
from guardmw.core.retry.preamble import Preamble
from guardmw.core.steps import PAUSE, Steps
from guardmw.core.unknown import UnknownFrames
from guardmw.dialects.base import Dialect, Writer
from guardmw.dialects.last_token import LastToken, Token
from guardmw.events import Ending, Event, StreamEnd, TextDelta, merge_adjacent
from guardmw.violations import Reason, Violation
from guardmw.wire.framing import Document, Frame, StreamFraming
from guardmw.wire.http import End, Head, Output, for_another_body


class RetryHooks(Protocol):
    """Joins the attempts of one reply. A protocol, because `Retries`, which does so, imports this module."""

    preamble: Preamble

    def begin(self, earlier: "Attempt", events: Sequence[Event]) -> bytes:
        """The next attempt has its first readable frame. Return the bytes that must precede that frame."""

    def edit(self, frame: Frame | None, events: list[Event], streamed: bool, is_last: bool = False) -> None:
        """Change, in place, what is about to be written. `is_last`: no more text follows."""


class Shared(NamedTuple):
    """What all the attempts of a reply work with. What the client may have goes to `output`."""

    dialect: Dialect
    context: ReplyContext
    tokens: TokenBudget | None
    times: Times
    output: deque[Output]
    on_wait: Callable[[], None]  # hears when a call begins to wait for silence
    retry_hooks: RetryHooks | None = None


class Attempt:
    """One answer of the app, as a stream or a document. `earlier` is the failed attempt that it replaces."""

    def __init__(self, shared: Shared, head: Head, streamed: bool, earlier: "Attempt | None") -> None:
        dialect, context, tokens, self._times, self._output, on_wait, self._retry_hooks = shared
        settings, request = context.settings, context.request
        parsers = Parsers(settings, request, dialect.has_calls)
        self.context = context
        self.head = head
        self.streamed = streamed
        self.steps = Steps()
        self.deferred = self.steps.deferred
        self.framing: StreamFraming | Document = (
            dialect.stream_framing()
            if streamed
            else Document(dialect.document_member if request.stream else None)
        )
        self.reader = dialect.reader(request, streamed)
        release = release_for(settings, dialect, streamed, bool(self._retry_hooks) or request.may_fall_back)
        self.guard = Guard(context, self.steps, parsers, tokens, release, on_wait)
        self.writer: Writer = (
            earlier.writer
            if earlier and earlier.streamed == streamed
            else dialect.writer(request, streamed, parsers.parses_text)
        )
        self.unknown = UnknownFrames(context)
        self.recognised = False  # a frame had the dialect's shape
        self.exit: AppExit | None = None
        self.is_finished = False  # the app has ended it, and all of the output is ready
        # What `FailedAttempt` searches for the usage and the finish, if this attempt fails:
        self.chunk = b""  # the app's latest chunk, until all its steps have run
        self.unwritten: Frame | None = None  # the frame that is in the guard now
        self.waiting_events: Sequence[Event] = ()  # that frame's events, if its write was deferred

        self._earlier = earlier
        self._shared_output = self._output
        self._passed = self.guard.passed
        self._final_output: deque[Output] = deque()  # takes the place of `output` at the end
        self._document = b""  # the app's own, once it has all come
        self._last_frame: Frame | None = None  # what was left when the body ended
        self._cut_event = b""  # the last frame, if it was cut short; sent only if we write no ending
        self._last_token = LastToken(self.framing, self.reader, self.writer)
        # A later attempt's frames get the first attempt's id and time, so `LastToken` must not skip them.
        self._is_first = earlier is None
        self._small_bytes = largest_small_chunk(settings)

    @property
    def held_bytes(self) -> int:
        return (
            self.framing.pending_bytes
            + self.reader.held_bytes
            + self.guard.held_bytes
            + self.writer.held_bytes
        )

    @property
    def is_unrecognised(self) -> bool:
        """Whether something has come, and none of it in the dialect."""
        return not self.recognised and (self.unknown.has_stray_text or self.unknown.events > 0)

    def is_another_protocol(self, says_stream: bool) -> bool:
        """Whether an ending of ours would only garble what has come."""
        framing = self.framing
        if not isinstance(framing, StreamFraming) or framing.saw_event:
            return False
        return self.is_unrecognised and not (says_stream and framing.is_between_lines)

    def keep_alive(self, as_event: bool) -> bytes:
        framing = self.framing
        if not isinstance(framing, StreamFraming) or (self.is_unrecognised and not framing.saw_event):
            return b""
        if as_event:
            self._last_token.forget()
        return (as_event and self.writer.keep_alive()) or framing.comment()

    def feed(self, data: bytes) -> None:
        pending, last = self.framing.pending_bytes, self._last_token
        if len(data) + pending > self._small_bytes:
            LargeChunks(self.framing, self.steps, self.context, self._take_frames).feed(data)
        elif last.token and not pending and (token := last.read(data)):
            self._take_repeat(data, token)
        else:
            self._take_frames(self.framing.feed(data))

    def feed_later(self, data: bytes, app_exit: AppExit | None) -> None:
        """Add steps for this chunk, and for the end if the app has left."""
        self.chunk, self.exit = data, app_exit
        if data:
            self.steps.add_last(partial(self.feed, data))
        if app_exit:
            self.steps.add_last(partial(self._close, app_exit))

    def _take_frames(self, frames: list[Frame]) -> None:
        for frame in frames:
            if self.deferred:
                self.steps.then(self._take_frames, [frame])
                continue
            if self._last_token.token:
                if token := self._last_token.read(frame.raw):
                    self._take_repeat(frame.raw, token)
                    continue
                self._last_token.forget()
            try:
                events = self.reader.read(frame) if frame.data is not None else None
            except RecursionError:  # the frame may hold a call that a client can decode
                self.context.violate(Violation(Reason.DEPTH, detail="an event is nested too deeply to read"))
                events = None
            if events is None:
                self._pass_unknown(frame)
                continue
            self.unwritten = frame
            if not self.recognised:
                self.begin(events)
            self.guard.take(events)
            if self.deferred:
                self._write_later(frame, events)
            elif self._write_frame(frame, events) and len(events) == 1 and self._is_first:
                self._last_token.remember(frame, events[0])

    def _take_repeat(self, raw: bytes, token: Token) -> None:
        """Guard a repeat. Its frame is decoded only if its own bytes cannot go out at once."""
        events: list[Event] = [token]
        last, hooks = self._last_token, self._retry_hooks
        try:
            self.guard.take(events)
        except Exception:
            self.unwritten = last.read_in_full(raw)
            raise
        if self.deferred:
            self.unwritten = last.read_in_full(raw)
            self._write_later(self.unwritten, events)
        elif self._passed != events or (hooks and hooks.preamble.is_holding):
            self._write_frame(last.read_in_full(raw), events)
        else:
            if hooks and type(token) is TextDelta:
                hooks.preamble.keep_text(token.text)
            last.pass_on(raw, token)
            self._passed.clear()
            times = self._times
            times.idle_since, times.has_token, times.holding_since = times.now, True, 0.0
            self._output.append(raw)

    def begin(self, events: list[Event]) -> None:
        """Take the first readable `events`. From here on there is no going back to a failed attempt."""
        if self._retry_hooks and self._earlier and (data := self._retry_hooks.begin(self._earlier, events)):
            self._output.append(data)
        self.recognised, self._earlier = True, None

    def _write_later(self, frame: Frame, events: list[Event]) -> None:
        self.waiting_events = events
        self.steps.then(self._write_late, frame, events)

    def _write_late(self, frame: Frame, events: list[Event]) -> None:
        self.waiting_events = ()
        self._write_frame(frame, events)

    def _write_frame(self, frame: Frame, events: list[Event]) -> bool:
        """Write what the guard has passed of a frame's `events`. Return whether it passed them unchanged."""
        self.unwritten = None
        passed = self._passed
        if hooks := self._retry_hooks:
            if frame.is_routine and self._is_first and not hooks.preamble.is_holding:
                hooks.preamble.keep(passed)
            else:
                hooks.edit(frame, passed, self.streamed)
        if is_unchanged := passed == events or (len(passed) > 1 and merge_adjacent(passed) == events):
            data = frame.raw if frame.is_routine else self.writer.forward(frame, events)
        else:
            data = self.writer.write(frame, passed)
        passed.clear()
        if events:
            times = self._times
            times.idle_since = times.now
            times.has_token = True
            times.holding_since = 0.0 if data else times.holding_since or times.now
        if data:
            self._output.append(data)
        return is_unchanged

    def _pass_unknown(self, frame: Frame) -> None:
        if self._earlier:
            return  # the failed attempt may yet resume, so nothing of this one may go out
        if frame is self._last_frame and self.streamed and not isinstance(frame.value, dict):
            self._cut_event = frame.raw
            return
        if frame.value is None and frame.data and frame.data.startswith(b"{"):  # broken JSON
            self.guard.lose_event()
        events = self.unknown.events
        if self.unknown.admit(frame):
            self._output.append(frame.raw)
        if self.unknown.events > events and self.unknown.is_new(frame):
            self._times.idle_since = self._times.now

    def settle(self) -> None:
        self.guard.settle()
        self.steps.then(self._write_passed)

    def _write_passed(self) -> None:
        """Write what the guard has let out between frames, or had passed of a frame when it tripped."""
        self._last_token.forget()
        frame, self.unwritten = self.unwritten, None
        if self._retry_hooks:
            self._retry_hooks.edit(frame, self._passed, self.streamed, self._output is self._final_output)
        if (frame or self._passed) and (data := self.writer.write(frame, merge_adjacent(self._passed))):
            self._output.append(data)
        self._passed.clear()

    def write_text_before_fault(self) -> None:
        """Send what the guard had passed when the attempt failed. The frame at fault stays unwritten."""
        if self.streamed and all(type(event) is TextDelta for event in self._passed):
            frame, self.unwritten = self.unwritten, None
            self._write_passed()
            self.unwritten = frame
        if data := self.take_final_output():
            self._shared_output.append(data)

    # The end. From here on the output gathers, for `take_final_output`.

    @property
    def was_broken_off(self) -> bool:
        """Whether the app has left in a way that calls for the error ending."""
        if self.streamed:
            return self.exit is AppExit.RAISED and not self.is_unrecognised and self.context.ending != "auto"
        return self.exit is not AppExit.ENDED

    def _close(self, app_exit: AppExit) -> None:
        self._output = self._final_output
        if not self.was_broken_off:
            if self.held_bytes > LARGE_FRAME_BYTES or self.context.settings.offload == "thread":
                self.steps.wait_for(PAUSE)
            self.steps.then(self._take_last_frame)
            self.steps.then(self._take_end, app_exit is AppExit.ENDED)
        elif self.streamed:
            self.guard.close_after_crash()
            self.steps.then(self._write_passed)

    def _take_last_frame(self) -> None:
        rest = self.framing.take_pending()
        if isinstance(self.framing, Document):
            self._document, self._last_frame = rest, self.framing.parse(rest)
        elif rest:  # clients discard an event that lacks its blank line, but not all of them
            self._last_frame = self.framing.parse(rest + self.framing.terminator)
        if self._last_frame:
            self.steps.then(self._take_frames, [self._last_frame])

    def _take_end(self, orderly: bool) -> None:
        # Until it is recognised, a later attempt leaves the writer to the one that failed.
        if self.recognised or (self.streamed and not self._earlier):
            self.guard.take(self.reader.read_end() if orderly else [])
            breaks_off = not orderly and self.context.ending == "auto"
            if breaks_off:
                # The half event may be part of a withheld call, and no client could use it.
                self._cut_event = b""
            self.steps.then(self.guard.close, None if self.streamed else StreamEnd(), breaks_off)
            self.steps.then(self._flush)

    def _flush(self) -> None:
        if self.is_unrecognised:
            self.context.check_unknown_reply()
        self._write_passed()
        written, last = self.take_final_output(self.writer.flush(), self._cut_event), self._last_frame
        # `_take_last_frame` added a terminator. It comes off again if that frame went out unchanged.
        if last and isinstance(self.framing, StreamFraming) and written.endswith(last.raw):
            written = written.removesuffix(self.framing.terminator)
        self._output.append(written)
        self.is_finished = True

    def last_output(self) -> list[Output]:
        """For an attempt that `is_finished`."""
        data = self.take_final_output()
        # If the app left its body open, so do we, and the server aborts as it would without us.
        end = End(data) if self.exit is AppExit.ENDED else data
        if self.streamed:
            return [end]
        return [self.head if data == self._document else for_another_body(self.head, len(data)), end]

    def end_for_trip(self, violation: Violation) -> None:
        self._output = self._final_output
        self.guard.end_for_trip(violation)
        self._write_passed()

    def end(self, ending: Ending) -> bytes:
        return self.take_final_output(self.writer.end(ending))

    def take_final_output(self, *more: bytes) -> bytes:
        pieces = [piece for piece in (*self._final_output, *more) if piece and isinstance(piece, bytes)]
        self._final_output.clear()
        return b"".join(pieces)

    def free(self) -> None:
        self.steps.clear()
        self.guard.free()
