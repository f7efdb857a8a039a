"""Matches the guard's outputs to the app's events.

The guard answers late: it keeps a "<" until it knows that no marker follows. So events wait here, in order,
and go on unchanged if their text comes back. Only text that comes back as something else is written anew.
"""

from collections import deque
from collections.abc import Sequence

from guardmw.dialects.blocks.reader import Event, Role
from guardmw.dialects.blocks.writer import Writer
from guardmw.parts import Content, Failure, Finish, Output, Release, Terminator, Thought

# Longer than any marker. What the guard holds beyond this is most likely a call, so its events are let go.
_PATIENCE = 48
_MOST_WAITING = 64  # events


def _text(event: Event) -> str:
    return event.part.text if isinstance(event.part, Content) else ""


class Relay:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.waiting: deque[Event] = deque()
        self._gone: list[bytes] = []  # the app's bytes, which go out while the reply is unaltered
        self._passed = ""  # text from the guard that does not yet fill the next delta
        self._latest_text: Event | None = None
        self.adrift = False  # the guard may hold text whose events were let go

    def write(self, events: Sequence[Event], outputs: Sequence[Output], unchanged: bool = False) -> None:
        if not (events or outputs):  # a token of a structured call
            return
        if not self.waiting and len(events) == 1 and events[0].role is Role.TEXT:
            if unchanged:  # a token of prose
                self._forward(events[0])
                return
            if self._writer.altered and not outputs:  # a token of a call in the text
                self._latest_text, self.adrift = events[0], True
                return
        self.waiting += events
        self._writer.altered |= any(event.role is Role.CALL for event in events)
        self._forward_while(Role.PLAIN)
        for output in outputs:
            self._take(output)
            self._forward_while(Role.PLAIN)
        if self.waiting:
            self._review()

    def settle(self) -> None:
        """Stop waiting for the guard."""
        self._force(len(self.waiting))

    def take(self) -> bytes:
        gone, writer = self._gone, self._writer
        if not (gone or writer.queue):
            return b""
        self._gone = []
        if writer.altered or (gone and not gone[-1]):  # half a frame has no bytes of its own
            writer.altered = True
            return writer.encode()
        writer.skip()
        return b"".join(gone)

    def _take(self, output: Output) -> None:
        if isinstance(output, Content):
            self._take_text(output.text)
        elif isinstance(output, Release):
            self._make_way(output)
            self._writer.write_call(output)
        elif (position := self._first(Role.ECHO)) is not None and self._answers(output, position):
            self._force(position)
            event = self.waiting.popleft()
            if (isinstance(output, Finish) and output.breach) or (
                isinstance(output, Thought) and output != event.part
            ):
                self._writer.altered = True
            self._forward(event, output)
            self._writer.ended |= isinstance(output, Terminator | Failure)
        elif isinstance(output, Thought):
            self._let_text_go()
            self._writer.write_thought(output.text)

    def _answers(self, output: Output, position: int) -> bool:
        return type(output) is type(self.waiting[position].part)

    def _take_text(self, text: str) -> None:
        self._passed += text
        while self._passed:
            position = self._first(Role.TEXT, Role.ECHO)
            expected = "" if position is None else _text(self.waiting[position])
            if position is not None and expected and self._passed.startswith(expected):
                self._passed = self._passed[len(expected) :]
                for _ in range(position + 1):
                    self._forward(self.waiting.popleft())
            elif expected.startswith(self._passed):
                return
            else:
                self._let_text_go()

    def _make_way(self, release: Release) -> None:
        if release.call.origin is None:
            self._let_text_go()
            return
        for position, event in enumerate(self.waiting):
            if event.block is release.call.origin and event.role is Role.CALL:
                self._force(position + 1)
                return
            if event.role is Role.ECHO:
                return

    def _review(self) -> None:
        """Decide what goes on waiting for the next frame."""
        writer, waiting = self._writer, self.waiting
        if (position := self._first(Role.ECHO)) is not None:  # the guard tripped before it got this far
            writer.altered = True
            while len(waiting) > position:
                waiting.pop()
        if len(waiting) > _MOST_WAITING or self._first(Role.CALL) is not None:
            self.settle()
        held = sum(len(_text(event)) for event in waiting) - len(self._passed)
        if held > (0 if writer.altered else _PATIENCE):
            self._let_text_go()
        roles = [Role.PLAIN]
        if not self.adrift:
            roles.append(Role.CLOSING)
        if not writer.request.parsed:
            roles.append(Role.OPENING)
        self._forward_while(*roles)

    def _first(self, *roles: Role) -> int | None:
        return next((position for position, event in enumerate(self.waiting) if event.role in roles), None)

    def _forward_while(self, *roles: Role) -> None:
        while self.waiting and self.waiting[0].role in roles:
            self._forward(self.waiting.popleft())

    def _force(self, count: int) -> None:
        """Forward the first `count` events, except for text that the guard has not passed."""
        events = [self.waiting.popleft() for _ in range(count)]
        if any(event.role is Role.TEXT for event in events):
            events = self._without_text(events)
        for event in events:
            self._forward(event)

    def _let_text_go(self) -> None:
        """Give up on matching the text that is waiting, as far as the next block of another kind."""
        count = self._first(Role.ECHO, Role.CALL)
        events = [self.waiting.popleft() for _ in range(len(self.waiting) if count is None else count)]
        self.waiting.extendleft(reversed(self._without_text(events)))

    def _without_text(self, events: list[Event]) -> list[Event]:
        """Write what the guard has passed of the text in `events`, and return the rest of them."""
        self._writer.altered = self.adrift = True
        texts = [event for event in events if event.role is Role.TEXT]
        self._latest_text = texts[0] if texts else self._latest_text
        if self._passed:
            self._writer.write_text(self._passed, self._latest_text)
            self._passed = ""
        self._latest_text = texts[-1] if texts else self._latest_text
        # The writer opens a block when there is text to put in it.
        return [event for event in events if event.role not in (Role.TEXT, Role.OPENING)]

    def _forward(self, event: Event, output: Output | None = None) -> None:
        if event.role is Role.TEXT:
            self._latest_text, self.adrift = event, False
        if event.role is not Role.CALL:
            self._writer.forward(event, output)
            self._gone.append(event.raw)
