"""The writers of a reply made of blocks, streamed and whole."""

from collections.abc import Sequence

from guardmw.dialects.base import DocumentWriter, Writer, details_member
from guardmw.dialects.blocks.builder import Builder
from guardmw.dialects.blocks.pending import PendingParts
from guardmw.dialects.blocks.reader import DONE_KIND, Part
from guardmw.events import Ending, Event
from guardmw.wire.framing import Frame
from guardmw.wire.jsonio import JSON


class BlockStreamWriter(Writer[list[Part]]):
    """Sends each frame's parts through `PendingParts` to the dialect's builder."""

    def __init__(self, builder: Builder, pending: PendingParts) -> None:
        self._builder = builder
        self._pending = pending

    @property
    def held_bytes(self) -> int:  # type: ignore[override]
        size = self._builder.held_bytes
        for part in self._pending.waiting:
            size += len(part.raw)
        return size

    def forward(self, frame: Frame[list[Part]], events: Sequence[Event]) -> bytes:
        parts = frame.notes
        if events and len(parts) == 1 and self._pending.passes_at_once(parts[0]):
            return frame.raw
        return self.write(frame, events)

    def may_repeat(self, frame: Frame[list[Part]]) -> bool:
        # `write` takes a frame's parts away, so a frame that still has its part has passed at once.
        return bool(frame.notes) and self._builder.may_repeat(frame.notes[0])

    def write(self, frame: Frame[list[Part]] | None, events: Sequence[Event]) -> bytes:
        parts = frame.notes if frame else []
        if not events and (not parts or (len(parts) == 1 and self._pending.drops_at_once(parts[0]))):
            return b""
        if frame and parts:
            if self._builder.ended and parts[0].kind == DONE_KIND:
                return frame.raw
            frame.notes = []  # each part may refer to the frame, and a cycle would keep both
            parts[-1].raw = frame.raw
            for part in parts:
                if part.data is frame.value:
                    part.frame = frame
        self._pending.add(parts, events)
        return self._pending.take_bytes()

    def flush(self) -> bytes:
        self._pending.flush()
        return self._pending.take_bytes()

    def start_over(self, usage: JSON) -> bytes:
        self._pending.start_over()
        self._builder.start_over(usage)
        return self._pending.take_bytes()

    def keep_alive(self) -> bytes:
        if self._builder.ended:
            return b""
        self._pending.start_rewriting()
        self._builder.write_keep_alive()
        return self._pending.take_bytes()

    def end(self, ending: Ending) -> bytes:
        owed = self.flush()
        if self._builder.ended:
            return owed
        self._pending.start_rewriting()
        self._builder.write_ending(ending)
        self._builder.ended = True
        return owed + self._pending.take_bytes()


def block_writer(builder: Builder, streamed: bool, parsed: bool) -> Writer:
    def render(frame: Frame[list[Part]], events: Sequence[Event], details: JSON | None) -> JSON:
        """Build a whole reply as if it were streamed, and add up the events."""
        pending.add(frame.notes, events)
        pending.flush()
        if not (details or builder.rewriting):
            return dict(frame.value)
        if details and not builder.ended:
            builder.write_ending(Ending(details))
        return builder.document() | details_member(events, details)

    pending = PendingParts(builder, parsed)
    return BlockStreamWriter(builder, pending) if streamed else DocumentWriter(render)
