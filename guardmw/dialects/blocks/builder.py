"""The reply as the client sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from guardmw.dialects.blocks.reader import Part
from guardmw.events import CallDelta, Ending, Event
from guardmw.request import Request
from guardmw.wire.framing import Frame, encode_event
from guardmw.wire.jsonio import JSON, as_index, dumps


class Builder(ABC):
    """Knows which blocks the client has seen, and queues the API's events that follow from that.

    Until it is `rewriting` it only keeps track: its queue is dropped, and the app's own bytes go out.
    """

    type_member: ClassVar[str] = "type"  # of an event

    def __init__(self, request: Request) -> None:
        self.request = request
        self.rewriting = False
        self.ended = False
        self.held_bytes = 0
        self.block_count = 0
        # The type, the members, the changes to those, and the frame that the members came in.
        self.queue: list[tuple[str, JSON, JSON, Frame | None]] = []

    @abstractmethod
    def note(self, part: Part) -> None:
        """Learn what an ending would need of a part, such as the reply's id. It may never be forwarded."""

    @abstractmethod
    def try_append(self, part: Part) -> bool:
        """If this delta extends an open block unchanged, record it and return True."""

    def may_repeat(self, part: Part) -> bool:
        """Whether a run of deltas like this one may be appended as one, with all of their text."""
        return False

    @abstractmethod
    def forward(self, part: Part, event: Event | None = None) -> None:
        """Pass on one of the app's parts. `event` is its event, as the guard gave that back."""

    @abstractmethod
    def write_text(self, text: str, like: Part | None) -> None:
        """Write text that matches none of the app's deltas. `like` is a delta to use as the template."""

    @abstractmethod
    def write_reasoning(self, text: str) -> None:
        """Write reasoning that a parser found in the text."""

    @abstractmethod
    def write_call(self, delta: CallDelta) -> None: ...

    def write_finish(self) -> None:  # noqa: B027
        """The client has calls, and the app is ending the stream without a stop reason."""

    @abstractmethod
    def start_over(self, usage: JSON) -> None:
        """As `Writer.start_over`."""

    @abstractmethod
    def write_keep_alive(self) -> None: ...

    @abstractmethod
    def write_ending(self, ending: Ending) -> None: ...

    @abstractmethod
    def document(self) -> JSON:
        """The reply that the queued events add up to."""

    def number_queue(self) -> None:  # noqa: B027
        """Give the queued events their places in the stream, if the API numbers them."""

    def next_index(self, suggested: Any) -> int:
        # While the client gets the app's bytes it gets the app's indexes, gaps and all.
        index = self.block_count if self.rewriting else max(self.block_count, as_index(suggested) or 0)
        self.block_count = index + 1
        return index

    def emit(self, kind: str, /, **members: Any) -> None:
        self.queue.append((kind, {self.type_member: kind}, members, None))

    def pass_on(self, part: Part, changes: JSON | None = None) -> None:
        self.queue.append((part.kind, part.data, changes or {}, part.frame))

    def queued(self) -> Iterator[JSON]:
        return ({**data, self.type_member: kind, **changes} for kind, data, changes, _ in self.queue)

    def drop_queue(self) -> None:
        """The app's own bytes go out in place of the queued events."""
        self.queue.clear()

    def encode_queue(self) -> bytes:
        self.number_queue()
        written = []
        for kind, data, changes, frame in self.queue:
            changed = {**data, **changes}
            if frame is None:
                written.append(encode_event(dumps({self.type_member: kind, **changed}), kind.encode()))
            elif changed == data:
                written.append(frame.raw)
            else:
                name = frame.name and (changes["type"].encode() if "type" in changes else frame.name)
                written.append(encode_event(dumps(changed), name, frame.other_lines))
        self.queue.clear()
        return b"".join(written)
