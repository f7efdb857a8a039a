"""The client's side of a reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from guardmw import sse
from guardmw.dialects.blocks.reader import JSON, Event, Reader, as_index
from guardmw.dialects.codec import Note
from guardmw.dialects.jsonio import dumps
from guardmw.parts import Output, Release, Request, Usage
from guardmw.sse import Frame


class Writer(ABC):
    """Knows what the client has seen, and queues the events that follow from that.

    Until the reply is `altered` it only keeps track: its queue is skipped, and the app's own bytes go out.
    """

    def __init__(self, request: Request, reader: Reader) -> None:
        self.request = request
        self.reader = reader
        self.altered = False
        self.ended = False
        self.held = 0
        self.block_count = 0
        self.queue: list[tuple[str, JSON, JSON, Frame | None]] = []

    @abstractmethod
    def forward(self, event: Event, output: Output | None = None) -> None:
        """Pass on one of the app's events. `output` is its part, as the guard gave that back."""

    @abstractmethod
    def write_text(self, text: str, like: Event | None) -> None:
        """Write text that is not exactly one of the app's deltas, as a delta `like` the latest."""

    @abstractmethod
    def write_thought(self, text: str) -> None:
        """Write reasoning that a parser found in the text."""

    @abstractmethod
    def write_call(self, release: Release) -> None: ...

    @abstractmethod
    def end_softly(self, note: Note, usage: Usage | None) -> None: ...

    @abstractmethod
    def end_with_error(self, message: str, note: Note) -> None: ...

    @abstractmethod
    def document(self) -> JSON:
        """The reply that the queued events add up to."""

    def keeps_place(self, event: Event) -> bool:
        """Whether more deltas like `event` could reach the client without passing through here."""
        return False

    def number(self, kind: str, data: JSON) -> JSON:
        """The members that place an event in the stream. It is called for each event, in order."""
        return {}

    def next_index(self, suggested: Any) -> int:
        # While the client gets the app's bytes it gets the app's indexes, gaps and all.
        index = self.block_count if self.altered else max(self.block_count, as_index(suggested) or 0)
        self.block_count = index + 1
        return index

    def emit(self, kind: str, /, **members: Any) -> None:
        self.queue.append((kind, {"type": kind}, members, None))

    def pass_on(self, event: Event, changes: JSON | None = None) -> None:
        self.queue.append((event.kind, event.data, changes or {}, event.frame))

    def queued(self) -> Iterator[JSON]:
        return ({**data, "type": kind, **changes} for kind, data, changes, _ in self.queue)

    def skip(self) -> None:
        for kind, data, _, frame in self.queue:
            if frame:
                self.number(kind, data)
        self.queue.clear()

    def encode(self) -> bytes:
        written = []
        for kind, data, changes, frame in self.queue:
            changed = {**data, **changes, **self.number(kind, data)}
            if frame is None:
                written.append(sse.encode(dumps({"type": kind, **changed}), kind.encode()))
            elif changed == data:
                written.append(frame.raw)
            else:
                name = frame.event and (changes["type"].encode() if "type" in changes else frame.event)
                written.append(sse.encode(dumps(changed), name, frame.other_lines))
        self.queue.clear()
        return b"".join(written)
