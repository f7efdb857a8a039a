"""One reply, from the app's bytes to the client's. Nothing here waits or does I/O.

    app bytes -> sse -> codec.read -> guard -> codec.write -> client bytes

`feed`, `settle` and `close` return steps to drive (see guard/jobs.py), and `take` gives the output so far.
Any exception from them, or from driving a job, goes to `end`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from guardmw.dialects.codec import Codec
from guardmw.guard.guard import Guard
from guardmw.guard.jobs import SCAN_SLICE, Steps
from guardmw.guard.limits import or_infinity
from guardmw.lane import Lane
from guardmw.parts import Content, Fragment, Output, Part, Release, Thought
from guardmw.settings import Settings
from guardmw.sse import EventTooLarge, Frame, Framer
from guardmw.trips import APP_ERROR, APP_ERROR_MESSAGE, Breach, Reason, breach_from

# Up to here a chunk is decoded where it arrives, since a hop to a thread would cost more.
INLINE_BYTES = 2048
_FRAMING_SLICE = 64 * 1024
_HEAD_BYTES = 4096
_PINGS = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_APP_ERROR_NOTE = {"reason": APP_ERROR, "limit": None, "seen": None, "tool": None}


def _is_filler(frame: Frame) -> bool:
    """Whether a frame is a comment or a home-made ping, which says nothing of the stream's shape."""
    return frame.data is None or frame.event in _PINGS or frame.data.strip() in (b"", b"{}", *_PINGS)


def _kind(output: Output) -> object:
    if isinstance(output, Content | Thought):
        return type(output), output.choice
    return output.call if isinstance(output, Release) else object()


def _coalesce(outputs: Sequence[Output]) -> list[Output]:
    """Join what was cut into slices for scanning."""
    joined: list[Output] = []
    for _, group in groupby(outputs, _kind):
        first, *rest = run = list(group)
        if rest and isinstance(first, Content | Thought):
            first = type(first)(
                first.choice, "".join(o.text for o in run if isinstance(o, Content | Thought))
            )
        elif rest and isinstance(first, Release):
            pieces = [output for output in run if isinstance(output, Release)]
            first = Release(first.call, "".join(o.arguments for o in pieces), first.first, pieces[-1].last)
        joined.append(first)
    return joined


class Reply(ABC):
    """What streamed and whole replies have in common."""

    streamed: bool
    lane: Lane | None = None  # for the next chunk, if there is one

    def __init__(self, settings: Settings, codec: Codec, parse: bool) -> None:
        self.guard = Guard(settings, codec.request, self.streamed, parse)
        self.recognised = False  # something had the dialect's shape
        self.foreign = False  # so far, all that came had another shape
        self.progressed = False  # a token came; the driver resets this
        self.closed = False  # by the app, and all of it is written
        self.ended = False  # by us
        self.breach: Breach | None = None  # what ended it, unless that was an exception in the app
        self.changed = True  # until the output is known to be the app's own bytes
        self.failed = False  # with the error ending
        self._codec = codec
        self._event_limit = or_infinity(settings.max_event_bytes)
        self._unwritten: list[Part] | None = None  # the parts of a frame that is read and not yet written
        self._outbox: list[bytes] = []

    @property
    def held(self) -> int:
        return self.guard.held + self._codec.held

    @property
    def has_output(self) -> bool:
        return any(self._outbox)

    @abstractmethod
    def feed(self, data: bytes, tried_lane: bool = False) -> Steps:
        """Take a chunk of the app's body. `tried_lane`: the driver has offered it to `lane` in vain."""

    @abstractmethod
    def close(self, orderly: bool) -> Steps:
        """The app has no more to say. `orderly`: it ended the body, rather than just returning."""

    def take(self) -> bytes:
        data = b"".join(self._outbox)
        self._outbox.clear()
        return data

    def end(self, cause: Exception) -> None:
        """End the reply for a breach, or for a bug of ours, which harms this reply alone."""
        if self.ended or self.closed:
            return
        self.ended, self.lane = True, None
        guard = self.guard
        breach = cause if isinstance(cause, Breach) else breach_from(Reason.INTERNAL_ERROR, cause)
        self.breach = breach.with_traceback(None)
        guard.limits.notices.append(breach)
        usage = None
        try:
            guard.abandon(breach)
            self._write()
            usage = guard.usage()
            if not guard.is_error(breach):
                self._outbox.append(self._codec.soft_ending(breach.note(), usage))
                return
        except Exception as error:
            if breach.reason != Reason.INTERNAL_ERROR:
                guard.limits.notices.append(breach := breach_from(Reason.INTERNAL_ERROR, error))
        self.failed = True
        self._outbox.append(self._codec.error_ending(str(breach), breach.note(), usage))

    def release(self) -> None:
        """Free what `held` counted. Only the output is wanted now, though the app may run on for long."""
        self.guard.release()
        self.lane = self._unwritten = None
        vars(self).pop("_codec", None)  # it may be gone already

    def _decode(self, frame: Frame) -> list[Part] | None:
        try:
            return None if frame.data is None else self._codec.read(frame)
        except RecursionError:  # it may hold a call, and some client could read it
            self.guard.limits.breach(Breach(Reason.DEPTH, detail="an event is nested too deeply to read"))
            return None

    def _read(self, frame: Frame) -> list[Part] | None:
        """Decode a frame. One that is not in our dialect goes out as it is."""
        parts = self._decode(frame)
        if parts is None:
            self.foreign = not self.recognised and (self.foreign or not _is_filler(frame))
            self._outbox.append(frame.raw)
        else:
            self.recognised, self.foreign = True, False
            self.progressed |= bool(parts)
            self._unwritten = parts
        return parts

    def _write(self) -> None:
        pending = self.guard.outputs
        outputs = _coalesce(pending) if len(pending) > 1 else pending[:]
        pending.clear()
        parts, self._unwritten = self._unwritten, None
        if parts is not None:
            if data := self._codec.write(outputs, unchanged=outputs == parts):
                self._outbox.append(data)
        elif outputs:
            self._outbox.append(self._codec.insert(outputs))

    def _check_event(self, size: int) -> None:
        self.guard.limits.check(Reason.EVENT_BYTES, size, self._event_limit)


class StreamedReply(Reply):
    streamed = True

    def __init__(self, settings: Settings, codec: Codec, parse: bool) -> None:
        super().__init__(settings, codec, parse)
        self._framer = Framer(self._event_limit)
        self._lane: Lane | None = None
        self._lane_bytes = min(INLINE_BYTES, self._event_limit)
        self._wasted_lanes = 0
        self._largest = 0
        self._bypassed = False

    @property
    def held(self) -> int:
        return super().held + self._framer.pending

    def release(self) -> None:
        super().release()
        self._lane = None
        self._framer.close()

    def keep_alive(self) -> bytes:
        return self._framer.keep_alive()

    def feed(self, data: bytes, tried_lane: bool = False) -> Steps:
        heavy = len(data) + self._framer.pending > INLINE_BYTES
        self.lane = None
        if tried_lane:
            self._drop_lane()
        for start in range(0, len(data), _FRAMING_SLICE):
            if not (
                self.recognised
                or self._bypassed
                or self._framer.could_be_events(data[start : start + _HEAD_BYTES])
            ):
                self._bypass()
            if self._bypassed:
                self._outbox.append(data[start:])
                return
            if heavy:
                yield None
            try:
                for frame in self._framer.feed(data[start : start + _FRAMING_SLICE]):
                    if len(frame.raw) > self._largest:
                        self._largest = len(frame.raw)
                        self._check_event(self._largest)
                    if not self._take_in_lane(frame) and (parts := self._read(frame)) is not None:
                        yield from self.guard.take(parts)
                        self._write()
                        self._learn(frame, parts)
                    if heavy:
                        yield None
            except EventTooLarge as error:
                if not self.foreign:
                    self._check_event(error.size)
                self._bypass()
        if not self._framer.pending:
            self.lane = self._lane

    def _bypass(self) -> None:
        """This is not a stream of ours, so it is not ours to hold back or cut."""
        self._bypassed = self.foreign = True
        self._outbox.append(self._framer.close())

    def _take_in_lane(self, frame: Frame) -> bool:
        if self._lane is None or frame.data is None:
            return False
        if not self._lane.feed(frame.raw):
            self._drop_lane()
            return False
        self.progressed = True
        if self._lane.forwards:
            self._outbox.append(frame.raw)
        return True

    def _drop_lane(self) -> None:
        lane, self.lane, self._lane = self._lane, None, None
        if lane and lane.used:
            self._wasted_lanes = 0
            lane.catch_up()

    def _learn(self, frame: Frame, parts: list[Part]) -> None:
        codec = self._codec
        if not (codec.token_key and len(parts) == 1 and isinstance(parts[0], Content | Thought | Fragment)):
            return
        if (taker := self.guard.token_taker(parts[0])) and codec.may_skip(forwarded=taker[1]):
            # Some servers change every frame in some other way too. Then try only now and again.
            self._wasted_lanes += 1
            if self._wasted_lanes < 16 or self._wasted_lanes % 32 == 0:
                most = min(self._lane_bytes, len(frame.raw) + SCAN_SLICE)
                with suppress(LookupError):
                    self._lane = Lane(frame.raw, codec, most, *taker, retell=self._retell)

    def _retell(self, raw: bytes, forwarded: bool) -> None:
        parts = self._codec.read(self._framer.parse(raw)) or []
        passed = [part for part in parts if forwarded and isinstance(part, Content | Thought)]
        self._codec.write(passed, unchanged=forwarded)  # the client has had these bytes, or gets none

    def end(self, cause: Exception) -> None:
        try:
            self._drop_lane()
        except Exception as error:
            cause = error
        super().end(cause)

    def settle(self) -> Steps:
        """The app has been silent for a while after a whole call, so nothing more of it is coming."""
        self._drop_lane()
        yield from self.guard.settle()
        self._write()

    def close(self, orderly: bool) -> Steps:
        self._drop_lane()
        if self.held > INLINE_BYTES:
            yield None
        # Clients discard an event that lacks its blank line, but not all of them, so it is guarded too.
        tail = self._framer.close()
        frame = self._framer.parse(tail + b"\n\n")
        parts = self._decode(frame)
        if parts is not None:
            self.recognised, self._unwritten = True, parts
            yield from self.guard.take(parts)
            self._write()
        yield from self.guard.take(self._codec.end_of_body() if orderly else [])
        yield from self.guard.close(None, whole=False)
        self._write()
        self._outbox.append(self._codec.flush())
        written = self.take()
        if parts is None:
            written += tail
        elif written.endswith(frame.raw):
            written = written[:-2]
        self._outbox.append(written)
        self.closed = True

    def crash(self) -> Steps:
        """The app raised. The client gets the error ending, whatever else it has had."""
        self._drop_lane()
        if self.foreign:
            self._outbox.append(self._framer.close())
            return
        self.guard.needs_error = True
        yield from self.guard.close(None, whole=False)
        self._write()
        self.ended = self.failed = True
        self._outbox.append(self._codec.error_ending(APP_ERROR_MESSAGE, _APP_ERROR_NOTE, self.guard.usage()))


class WholeReply(Reply):
    """A reply that is not streamed. It is collected, and then guarded as one frame."""

    streamed = False

    def __init__(self, settings: Settings, codec: Codec, parse: bool) -> None:
        super().__init__(settings, codec, parse)
        self._body = bytearray()

    @property
    def held(self) -> int:
        return super().held + len(self._body)

    def feed(self, data: bytes, tried_lane: bool = False) -> Steps:
        self._check_event(len(self._body) + len(data))
        self._body += data
        yield from ()

    def close(self, orderly: bool) -> Steps:
        yield None
        body, self._body = bytes(self._body), bytearray()
        if (parts := self._read(Frame(body, body))) is not None:
            yield from self.guard.take(parts)
            yield from self.guard.close(None, whole=True)
            self._write()
            self._outbox.append(document := self._codec.flush())
            self.changed = document != body
        else:
            self.changed = False
        self.closed = True

    def release(self) -> None:
        super().release()
        self._body = bytearray()

    def end(self, cause: Exception) -> None:
        self._body = bytearray()
        if not (self.recognised or self.ended):  # there is no document to end softly
            self.guard.needs_error = True
        super().end(cause)
