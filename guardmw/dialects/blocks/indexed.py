"""The client's side of an API whose blocks each have a start, deltas and a stop, all with an `index`."""

from abc import abstractmethod
from typing import ClassVar

from guardmw.dialects.blocks.builder import Builder
from guardmw.dialects.blocks.reader import Block, Part
from guardmw.events import Call, Event, ReasoningDelta
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_object


class IndexedBuilder(Builder):
    """Numbers the client's blocks without gaps, and closes each once."""

    start_kind: ClassVar[str]
    delta_kind: ClassVar[str]
    stop_kind: ClassVar[str]
    body_member: ClassVar[str]  # of a start
    text_type: ClassVar[str]  # of a delta

    def __init__(self, request: Request, text: JSON, thinking: JSON) -> None:
        """`text` and `thinking` are the bodies of the blocks that we open."""
        super().__init__(request)
        self._indexes: dict[Block | Call, int] = {}  # of the latest block that the client saw for each
        self._open: dict[Block | Call, int] = {}
        self._own: Block | None = None  # prose that we opened, and close when anything else opens
        self._text = Block({self.body_member: text}, is_text=True)  # the latest text block
        self._thinking = Block({self.body_member: thinking})
        self._usage: JSON = {}  # the app's latest
        self._started = False
        self._is_continued = False  # by a later attempt, whose opening the client does not need

    @abstractmethod
    def _forward_lifecycle(self, part: Part, event: Event | None) -> None:
        """Pass on a part that belongs to no block."""

    @abstractmethod
    def _emptied(self, block: Block, body: JSON) -> JSON:
        """The body of a start, without what the reader has spelled out as deltas."""

    @abstractmethod
    def _reasoning_delta(self, text: str) -> JSON: ...

    def try_append(self, part: Part) -> bool:
        return part.kind == self.delta_kind and self._open.get(part.block, -1) == part.data.get("index")

    def may_repeat(self, part: Part) -> bool:
        return True

    def forward(self, part: Part, event: Event | None = None) -> None:
        block = part.block
        if block is None:
            self._forward_lifecycle(part, event)
        elif block.call:
            if block.call not in self._indexes:
                block.held_parts.append(part)
            elif block.call in self._open and part.kind != self.stop_kind:
                self.pass_on(part, {"index": self._open[block.call]})
        elif part.kind == self.start_kind:
            self._open_block(block, part)
        elif part.kind == self.stop_kind:
            self._close(block, part)
        else:
            changes: JSON = {"index": self._index_of(block)}
            if isinstance(event, ReasoningDelta) and event != part.event:
                changes["delta"] = {**part.data["delta"], **self._reasoning_delta(event.text)}
            self.pass_on(part, changes)

    def write_text(self, text: str, like: Part | None) -> None:
        like = like or Part(self.delta_kind, {"delta": {"type": self.text_type}}, block=self._text)
        changes = {"index": self._index_of(like.block), "delta": {**like.data["delta"], "text": text}}
        self.pass_on(Part(self.delta_kind, like.data), changes)

    def write_reasoning(self, text: str) -> None:
        self._close(self._text)
        if self._thinking not in self._open:
            self._open_block(self._thinking)
        self.emit(self.delta_kind, index=self._open[self._thinking], delta=self._reasoning_delta(text))

    def start_over(self, usage: JSON) -> None:
        self._close_all()
        self._is_continued, self._usage = self._started, usage

    def _open_call(self, call: Call, block: Block | None, members: JSON) -> JSON:
        """Return the body of its start, which is the app's with these `members`."""
        if block is None:
            self._close(self._text)
        opening = block.opening if block else {}
        body = {**as_object(opening.get(self.body_member)), **members}
        self._begin(call, Part(self.start_kind, opening), body)
        for part in block.held_parts if block else ():
            self.forward(part)
        return body

    def _close_call(self, call: Call, block: Block | None) -> None:
        parts = block.held_parts if block else ()
        self._close(call, next((part for part in parts if part.kind == self.stop_kind), None))

    def _index_of(self, block: Block) -> int:
        """Text that goes on after a call gets a new block."""
        if block not in self._open and (block.is_text or block not in self._indexes):
            self._open_block(block)
        return self._indexes[block]

    def _open_block(self, block: Block, part: Part | None = None) -> None:
        body = self._emptied(block, as_object(block.opening.get(self.body_member)))
        self._text = block if block.is_text else self._text
        self._begin(block, part or Part(self.start_kind, block.opening), body)
        if part is None:
            self._own = block

    def _begin(self, key: Block | Call, part: Part, body: JSON) -> None:
        if self._own:
            self._close(self._own)
        self._indexes[key] = self._open[key] = index = self.next_index(part.data.get("index"))
        self.pass_on(part, {"index": index, self.body_member: body})

    def _close(self, key: Block | Call, part: Part | None = None) -> None:
        if key in self._open:
            self.pass_on(part or Part(self.stop_kind, {}), {"index": self._open.pop(key)})

    def _close_all(self) -> None:
        for key in list(self._open):
            self._close(key)
