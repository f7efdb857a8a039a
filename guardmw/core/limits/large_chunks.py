"""Keeps a large chunk of the app's from blocking the event loop, and applies MAX_EVENT_BYTES."""

from collections.abc import Callable

from guardmw.core.context import ReplyContext
from guardmw.core.steps import PAUSE, Steps
from guardmw.settings import Settings, or_infinity
from guardmw.violations import Reason
from guardmw.wire.framing import Document, Frame, Framing

# Up to here a chunk is dealt with where it arrives, since a hop to a thread would cost more.
_INLINE_BYTES = 2048
# A chunk of a few lines is probably one event, and stays there up to this size.
LARGE_FRAME_BYTES = 64 * 1024
_FEW_LINES = 8


def largest_small_chunk(settings: Settings) -> float:
    """With the unfinished frame before it. A chunk up to this size needs none of the care here."""
    return 0 if settings.offload == "thread" else min(_INLINE_BYTES, or_infinity(settings.max_event_bytes))


class LargeChunks:
    """Feeds a chunk to the framing, in a thread and in slices if it is heavy, and measures each frame."""

    def __init__(
        self,
        framing: Framing,
        steps: Steps,
        context: ReplyContext,
        take_frames: Callable[[list[Frame]], None],
    ) -> None:
        self._framing = framing
        self._steps = steps
        self._context = context
        self._take_frames = take_frames
        self._is_document = type(framing) is Document
        self._event_limit = or_infinity(context.settings.max_event_bytes)

    def feed(self, data: bytes, start: int = 0) -> None:
        end = len(data)
        if start or self._is_heavy(data):
            end = start + _INLINE_BYTES
            self._steps.wait_for(PAUSE)
        self._steps.then(self._take_slice, data[start:end])
        if end < len(data):
            self._steps.then(self.feed, data, end)

    def _is_heavy(self, data: bytes) -> bool:
        if self._is_document:  # which is only collected
            return False
        is_large = len(data) + self._framing.pending_bytes > LARGE_FRAME_BYTES
        if is_large or self._context.settings.offload == "thread":
            return True
        return len(data) > _INLINE_BYTES and data.count(b"\n") + data.count(b"\r") > _FEW_LINES

    def _take_slice(self, data: bytes) -> None:
        steps = self._steps
        for frame in self._framing.feed(data):
            steps.then(self._check_size, len(frame.raw))
            if len(frame.raw) > LARGE_FRAME_BYTES:
                steps.wait_for(PAUSE)
            steps.then(self._take_frames, [frame])
        steps.then(self._check_size, self._framing.pending_bytes)

    def _check_size(self, size: int) -> None:
        if size > self._event_limit or self._is_document:  # `guardmw replay` shows how near a document came
            self._context.check(Reason.EVENT_BYTES, size, self._event_limit)
