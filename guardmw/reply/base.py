"""What streamed and whole replies have in common: a guard between the two halves of a codec."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby

from guardmw.dialects.codec import Codec
from guardmw.guard.guard import Guard
from guardmw.guard.jobs import Steps
from guardmw.guard.limits import or_infinity
from guardmw.parts import Content, Output, Part, Release, Thought
from guardmw.reply.lane import Lane
from guardmw.settings import Settings
from guardmw.sse import Frame
from guardmw.trips import Breach, Reason, breach_from

_PINGS = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")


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
