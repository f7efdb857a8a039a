"""Matches the guard's answers to the app's parts.

The guard answers late: of the delta `a <` it passes `a `, and keeps `<` in case a marker follows.
So parts wait here, in order, and go on unchanged if all their text comes back. Only text that comes back
as something else is written anew.
"""

from collections import deque
from collections.abc import Sequence

from guardmw.dialects.blocks.builder import Builder
from guardmw.dialects.blocks.reader import (
    AFTER_GUARD,
    CALL,
    CLOSING,
    IN_ORDER,
    OPENING,
    TEXT,
    BlockCall,
    Part,
    Timing,
)
from guardmw.events import AppError, CallDelta, Event, Finish, ReasoningDelta, StreamEnd, TextDelta

# Longer than any marker. What the guard holds beyond this is most likely a call, so its deltas are dropped.
_MAX_HELD_CHARACTERS = 48
_MAX_WAITING_PARTS = 64
_IN_ORDER, _IN_ORDER_OR_CLOSING = (IN_ORDER,), (IN_ORDER, CLOSING)


def _text(part: Part) -> str:
    return part.event.text if isinstance(part.event, TextDelta) else ""


class PendingParts:
    """The parts that have been read and not yet handed to the builder."""

    def __init__(self, builder: Builder, parsed: bool) -> None:
        self.waiting: deque[Part] = deque()
        self._builder = builder
        self._parsed = parsed
        self._forwarded: list[bytes] = []  # the app's bytes, which go out unless the reply is being rewritten
        self._passed = ""  # text from the guard that does not yet fill the next delta
        self._latest_text: Part | None = None
        self._deltas_dropped = False  # so the guard may hold text that no waiting part accounts for

    def passes_at_once(self, part: Part) -> bool:
        """Whether a delta that the guard has passed whole can go out as the app's own bytes."""
        if self.waiting or not self._builder.try_append(part):
            return False
        if part.timing is TEXT:
            self._latest_text, self._deltas_dropped = part, False
        return True

    def drops_at_once(self, part: Part) -> bool:
        """Whether a part of which the guard has passed nothing is just more text of a call."""
        if self.waiting or part.timing is not TEXT or not self._builder.rewriting:
            return False
        self._latest_text, self._deltas_dropped = part, True
        return True

    def add(self, parts: Sequence[Part], events: Sequence[Event]) -> None:
        """Take a frame's parts, and the events that the guard has let out since the last frame."""
        for part in parts:
            self.waiting.append(part)
            self._builder.note(part)
            if part.timing is CALL:
                self.start_rewriting()
        # A block's closing event goes out now, unless held text or a released call must go first.
        self._forward_while(_IN_ORDER if events or self._deltas_dropped else _IN_ORDER_OR_CLOSING)
        for event in events:
            self._take(event)
            if self.waiting:
                self._forward_while(_IN_ORDER)
        if self.waiting:
            self._forward_or_keep()

    def flush(self) -> None:
        """Stop waiting for the guard."""
        self._forward_first(len(self.waiting))

    def start_over(self) -> None:
        """The parts of another attempt follow."""
        self.start_rewriting()
        self.flush()
        self._latest_text, self._deltas_dropped = None, False

    def start_rewriting(self) -> None:
        """From here on the client's blocks may differ from the app's."""
        self._builder.rewriting = True

    def take_bytes(self) -> bytes:
        forwarded, builder = self._forwarded, self._builder
        self._forwarded = []
        if forwarded and not forwarded[-1]:  # only part of a frame has gone, so its bytes cannot be reused
            self.start_rewriting()
        if builder.rewriting:
            return builder.encode_queue()
        builder.drop_queue()
        return b"".join(forwarded)

    def _take(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            self._take_text(event.text)
        elif isinstance(event, CallDelta):
            self._forward_before_call(event)
            self._builder.write_call(event)
        elif (position := self._first(AFTER_GUARD)) is not None and self._answers(event, position):
            self._forward_first(position)
            part = self.waiting.popleft()
            if event != part.event:
                self.start_rewriting()
            self._forward(part, event)
            self._builder.ended |= isinstance(event, (StreamEnd, AppError))
        elif isinstance(event, ReasoningDelta):
            self._drop_deltas()
            self._builder.write_reasoning(event.text)
        elif isinstance(event, Finish):
            self._builder.write_finish()

    def _answers(self, event: Event, position: int) -> bool:
        return type(event) is type(self.waiting[position].event)

    def _take_text(self, text: str) -> None:
        self._passed += text
        while self._passed:
            position = self._first(TEXT, AFTER_GUARD)
            expected = "" if position is None else _text(self.waiting[position])
            if position is not None and expected and self._passed.startswith(expected):
                self._passed = self._passed[len(expected) :]
                for _ in range(position + 1):
                    self._forward(self.waiting.popleft())
            elif expected.startswith(self._passed):
                return
            else:
                self._drop_deltas()

    def _forward_before_call(self, delta: CallDelta) -> None:
        """Send on what the app put before a call."""
        if not isinstance(delta.call, BlockCall):
            self._drop_deltas()
            return
        for position, part in enumerate(self.waiting):
            if part.block is delta.call.block and part.timing is CALL:
                self._forward_first(position + 1)
                return
            if part.timing is AFTER_GUARD:
                return

    def _forward_or_keep(self) -> None:
        """Decide what goes on waiting for the next frame."""
        waiting = self.waiting
        if (position := self._first(AFTER_GUARD)) is not None:  # the guard tripped before it got this far
            self.start_rewriting()
            while len(waiting) > position:
                waiting.pop()
        if len(waiting) > _MAX_WAITING_PARTS or self._first(CALL) is not None:
            self.flush()
        if not waiting:
            return
        held = sum(len(_text(part)) for part in waiting) - len(self._passed)
        if held > (0 if self._builder.rewriting else _MAX_HELD_CHARACTERS):
            self._drop_deltas()
        timings = [IN_ORDER]
        if not self._deltas_dropped:
            timings.append(CLOSING)
        if not (self._parsed or self._builder.rewriting):  # or else a call may have to go before it
            timings.append(OPENING)
        self._forward_while(timings)

    def _first(self, *timings: Timing) -> int | None:
        for position, part in enumerate(self.waiting):
            if part.timing in timings:
                return position
        return None

    def _forward_while(self, timings: Sequence[Timing]) -> None:
        while self.waiting and self.waiting[0].timing in timings:
            self._forward(self.waiting.popleft())

    def _forward_first(self, count: int) -> None:
        """Forward the first `count` parts, except for text that the guard has not passed."""
        if not count:
            return
        parts = [self.waiting.popleft() for _ in range(count)]
        if TEXT in [part.timing for part in parts]:
            parts = self._write_passed_text(parts)
        for part in parts:
            self._forward(part)

    def _drop_deltas(self) -> None:
        """Give up on matching the text that is waiting, as far as the next block of another kind."""
        count = self._first(AFTER_GUARD, CALL)
        parts = [self.waiting.popleft() for _ in range(len(self.waiting) if count is None else count)]
        self.waiting.extendleft(reversed(self._write_passed_text(parts)))

    def _write_passed_text(self, parts: list[Part]) -> list[Part]:
        """Write what the guard has passed of the text in `parts`, and return the rest of them."""
        self.start_rewriting()
        self._deltas_dropped = True
        texts = [part for part in parts if part.timing is TEXT]
        self._latest_text = texts[0] if texts else self._latest_text
        if self._passed:
            self._builder.write_text(self._passed, self._latest_text)
            self._passed = ""
        self._latest_text = texts[-1] if texts else self._latest_text
        # The builder opens a block when there is text to put in it.
        return [part for part in parts if part.timing not in (TEXT, OPENING)]

    def _forward(self, part: Part, event: Event | None = None) -> None:
        if part.timing is TEXT:
            self._latest_text, self._deltas_dropped = part, False
        if part.timing is not CALL:
            self._builder.forward(part, event)
            self._forwarded.append(part.raw)
