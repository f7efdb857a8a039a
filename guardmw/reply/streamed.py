"""A reply that comes as server-sent events."""

from contextlib import suppress

from guardmw.dialects.codec import Codec
from guardmw.guard.jobs import SCAN_SLICE, Steps
from guardmw.parts import Content, Fragment, Part, Thought
from guardmw.reply.base import Reply
from guardmw.reply.lane import Lane
from guardmw.settings import Settings
from guardmw.sse import HEAD_BYTES, EventTooLarge, Frame, Framer
from guardmw.trips import APP_ERROR, APP_ERROR_MESSAGE

# Up to here a chunk is decoded where it arrives, since a hop to a thread would cost more.
_INLINE_BYTES = 2048
_FRAMING_SLICE = 64 * 1024
_APP_ERROR_NOTE = {"reason": APP_ERROR, "limit": None, "seen": None, "tool": None}


class StreamedReply(Reply):
    streamed = True

    def __init__(self, settings: Settings, codec: Codec, parse: bool) -> None:
        super().__init__(settings, codec, parse)
        self._framer = Framer(self._event_limit)
        self._lane: Lane | None = None
        self._lane_bytes = min(_INLINE_BYTES, self._event_limit)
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
        heavy = len(data) + self._framer.pending > _INLINE_BYTES
        self.lane = None
        if tried_lane:
            self._drop_lane()
        for start in range(0, len(data), _FRAMING_SLICE):
            if not (
                self.recognised
                or self._bypassed
                or self._framer.could_be_events(data[start : start + HEAD_BYTES])
            ):
                self._bypass()
            if self._bypassed:
                self._outbox.append(data[start:])
                return
            if heavy:
                yield None
            try:
                for frame in self._framer.feed(data[start : start + _FRAMING_SLICE]):
                    if not self._take_in_lane(frame):
                        yield from self._take_frame(frame)
                    if heavy:
                        yield None
            except EventTooLarge as error:
                if not self.foreign:
                    self._check_event(error.size)
                self._bypass()
        if not self._framer.pending:
            self.lane = self._lane

    def _take_frame(self, frame: Frame) -> Steps:
        if len(frame.raw) > self._largest:
            self._largest = len(frame.raw)
            self._check_event(self._largest)
        # Framing, decoding and encoding a large event each take long enough to be a step.
        pause = [None] if len(frame.raw) > _FRAMING_SLICE else []
        yield from pause
        if (parts := self._read(frame)) is not None:
            yield from pause
            yield from self.guard.take(parts)
            yield from pause
            self._write()
            self._learn(frame, parts)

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
        if (path := self.guard.short_path(parts[0])) and codec.may_skip(path.forwards):
            # Some servers change every frame in some other way too. Then try only now and again.
            self._wasted_lanes += 1
            if self._wasted_lanes < 16 or self._wasted_lanes % 32 == 0:
                most = min(self._lane_bytes, len(frame.raw) + SCAN_SLICE)
                with suppress(LookupError):
                    self._lane = Lane(frame.raw, codec, most, path, self._retell)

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
        if self.held > _INLINE_BYTES:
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
