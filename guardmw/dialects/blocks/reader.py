"""The app's side of a reply. A frame's notes are its parts."""

from abc import abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

from msgspec import Struct

from guardmw.dialects.base import DONE, Reader
from guardmw.dialects.kept import DeltaMembers
from guardmw.events import (
    RECORD_BYTES,
    Activity,
    AppError,
    ArgumentsDelta,
    ArgumentsEnd,
    Call,
    Event,
    StreamEnd,
    StructuredCall,
    TextDelta,
)
from guardmw.wire.framing import Frame
from guardmw.wire.jsonio import JSON, as_arguments, load_event

DONE_KIND = DONE.decode()  # not part of either API, but gateways add it and clients stop at it
_ACTIVITY = Activity()


class Timing(Enum):
    """When a part may go on to the client."""

    IN_ORDER = auto()  # once those before it have gone
    OPENING = auto()  # with its block's first text, since a block that holds only a call is left out
    TEXT = auto()  # once the guard has passed its text
    CLOSING = auto()  # once the guard holds none of its block's text
    AFTER_GUARD = auto()  # when the guard gives its event back
    CALL = auto()  # never: it marks the place of a call, which is written when the guard sends it


IN_ORDER, OPENING, TEXT, CLOSING, AFTER_GUARD, CALL = Timing


class Block(Struct, eq=False):
    """One of the app's blocks. The client may see it as several, or not at all."""

    opening: JSON  # the app's event that opened it, or that should have
    is_text: bool = False
    call: Call | None = None
    held_parts: list["Part"] = []  # other events about its call, which are sent with the call


class IndexedBlock(Block):
    """A block of Messages, or a step of Interactions."""

    has_arguments: bool = False
    opening_arguments: str = ""  # that its call opened with. They count only if no delta brings any
    unknown: tuple[DeltaMembers, DeltaMembers] | None = None  # of its call's events, and of their `delta`


class BlockCall(StructuredCall):
    """A call that is one of the app's blocks."""

    has_end_event: bool = True
    block: Block | None = None


B = TypeVar("B", bound=Block)


def block_of(call: Call | None, kind: type[B]) -> B | None:
    """None for a call that the app did not structure."""
    return call.block if isinstance(call, BlockCall) and isinstance(call.block, kind) else None


class Part(Struct):
    """One of the API's own events: a frame's, or one that a larger frame implies.

    `response.completed` with an item that was never announced gives `response.output_item.added` too.
    """

    kind: str
    data: JSON
    timing: Timing = IN_ORDER
    block: Any = None
    event: Event | None = None  # what the guard was told of it
    frame: Frame | None = None  # if `data` is all of that frame's value
    raw: bytes = b""  # the frame's bytes, on the last of its parts


class BlockReader(Reader[list[Part]]):
    """Turns the app's JSON into `events` for the guard and `parts` for the writer."""

    type_member: ClassVar[str] = "type"  # of an event

    def __init__(self, streamed: bool) -> None:
        self.events: list[Event] = []
        self.parts: list[Part] = []
        self.frame = Frame(b"")
        self._streamed = streamed
        self._recognised = False
        self._counted_frame: Frame[list[Part]] | None = None

    @abstractmethod
    def recognises(self, kind: str) -> bool:
        """Whether an event of this type shows that the stream is in this dialect."""

    @abstractmethod
    def read_event(self, kind: str, data: JSON) -> None: ...

    @abstractmethod
    def read_document(self, document: JSON) -> bool:
        """False if it does not have this dialect's shape."""

    def read(self, frame: Frame[list[Part]]) -> list[Event] | None:
        self.frame = frame
        self.events = []
        self.parts = frame.notes = []
        frame.value = data = load_event(frame.data)
        kind = data.get(self.type_member) if type(data) is dict else None
        if not (type(kind) is str and self._recognised):
            return self._read_first_or_untyped(frame)
        self.read_event(kind, data)
        return self.events

    def _read_first_or_untyped(self, frame: Frame[list[Part]]) -> list[Event] | None:
        data = frame.value
        if not isinstance(data, dict):
            if not (self._recognised and frame.data and frame.data.startswith(DONE)):
                return None
            frame.value = {}
            self.add_after_guard(DONE_KIND, frame.value, event=StreamEnd())
        elif not self._streamed:
            return self.events if self.read_document(data) else None
        else:
            kind = data.get(self.type_member)
            if not isinstance(kind, str):
                kind = "error" if data.get("error") else (frame.name or b"").decode(errors="replace")
            if not (kind and (self._recognised or self.recognises(kind))):
                return None
            self._recognised = True
            self.read_event(kind, data)
        return self.events

    def add(self, kind: str, data: JSON, timing: Timing = IN_ORDER, block: Block | None = None) -> None:
        self.parts.append(Part(kind, data, timing, block))

    def add_text(self, kind: str, data: JSON, block: Block, text: Any) -> None:
        if text and type(text) is str:
            event = TextDelta(0, text)
            self.events.append(event)
            self.parts.append(Part(kind, data, TEXT, block, event))
        else:
            self.add(kind, data, block=block)

    def add_after_guard(
        self, kind: str, data: JSON, block: Block | None = None, event: Event = _ACTIVITY
    ) -> None:
        self.events.append(event)
        self.parts.append(Part(kind, data, AFTER_GUARD, block, event))
        if block and block.call:
            self.count_record()

    def add_error(self, kind: str, data: JSON) -> None:
        raises = not self._streamed or (self.frame.name == b"error" and bool(data.get("error")))
        self.add_after_guard(kind, data, event=AppError(raises))

    def add_call(self, block: Block, call: BlockCall) -> None:
        block.call, call.block = call, block
        self.events.append(ArgumentsDelta(call, ""))
        self.parts.append(Part("", {}, CALL, block))

    def count_record(self) -> None:
        """Count one more thing from this frame that stays in memory, and the frame's size once."""
        is_new = self._streamed and self._counted_frame is not self.frame
        self.held_bytes += RECORD_BYTES + (len(self.frame.raw) if is_new else 0)
        self._counted_frame = self.frame


class IndexedReader(BlockReader):
    """Follows the app's blocks by their `index`."""

    kinds: ClassVar[frozenset[str]]  # of the events that it recognises
    delta_members: ClassVar[tuple[str, ...]]  # the known ones of a call's `delta`

    def __init__(self, streamed: bool) -> None:
        super().__init__(streamed)
        self._blocks: dict[int | None, IndexedBlock] = {}
        self._unclosed_calls: dict[IndexedBlock, Call] = {}

    def recognises(self, kind: str) -> bool:
        return kind in self.kinds

    def _open_call(self, block: IndexedBlock, call: BlockCall, arguments: Any = None) -> None:
        block.opening_arguments = as_arguments(arguments or None)
        self._unclosed_calls[block] = call
        self.add_call(block, call)

    def _keep_unknown(self, block: IndexedBlock, data: JSON, delta: JSON) -> None:
        block.unknown = of_event, of_delta = block.unknown or (
            DeltaMembers(self.type_member, "index", "delta"),
            DeltaMembers(*self.delta_members),
        )
        self.held_bytes += of_event.add(data) + of_delta.add(delta)

    def _close_call(self, block: IndexedBlock, cut: bool = False, is_proven: bool = False) -> None:
        """`is_proven`: the reply's status is known, so `cut` can be relied on."""
        if call := self._unclosed_calls.pop(block, None):
            if block.opening_arguments and not block.has_arguments:
                # A server would close this object even if it was cut.
                block.has_arguments, call.needs_normal_stop = True, not is_proven
                self.events.append(ArgumentsDelta(call, block.opening_arguments))
            block.opening_arguments = ""
            self.events.append(ArgumentsEnd(call, cut))

    def _close_calls(self) -> None:
        for block in list(self._unclosed_calls):
            self._close_call(block)
