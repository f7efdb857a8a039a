"""One choice of a reply: its text, its reasoning and its calls."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from guardmw.guard.holding import HeldCall, Holding
from guardmw.guard.jobs import SCAN_SLICE, SLICE, Steps
from guardmw.guard.raw import BuiltInCalls, RawCalls
from guardmw.guard.runaways import TokenBudget, Watch
from guardmw.guard.structured import StructuredCalls
from guardmw.parts import Content, Fragment, Thought

# Takes one token, and says whether that was all there was to do. If not, the guard must be given its part.
TokenTaker = Callable[[str], bool]


class ShortPath(NamedTuple):
    take: TokenTaker
    forwards: bool  # the client gets these tokens
    # If given, a token in which this finds nothing may be taken later, joined to others. Any other is a part.
    find_marker: Callable[[str], object] | None = None


_NO_MARKER = re.compile("(?!)").match


class Choice:
    def __init__(self, holding: Holding, raw: RawCalls | None, budget: TokenBudget | None) -> None:
        self._new_watch = partial(Watch, holding.limits, budget)
        self._content = self._new_watch()
        self._thought = self._new_watch()
        self._begun = False  # a token taker has already done the first half of the next part
        self.holding = holding
        self.raw = raw
        self.structured = StructuredCalls(holding)
        self.incomplete = False  # it ended inside something that counts as a call

    @property
    def held(self) -> int:
        return self.holding.held + (self.raw.held if self.raw else 0)

    def _slices(self, text: str, watch: Watch, most: int) -> Iterator[str]:
        if self._begun:
            self._begun = False
            yield text
            return
        start = 0
        while piece := text[start : start + min(most, watch.slice_size())]:
            watch.feed(piece)
            yield piece
            start += len(piece)

    def take_text(self, part: Content | Thought) -> Steps:
        watch, raw = (self._content, self.raw) if isinstance(part, Content) else (self._thought, None)
        most = raw.slice_size if raw else SLICE
        for piece in self._slices(part.text, watch, most):
            if raw:
                yield from raw.feed(piece)
            else:
                self.holding.outputs.append(type(part)(part.choice, piece))
            if len(part.text) > most:
                yield None

    def watch_text(self, text: str) -> Steps:
        for _ in self._slices(text, self._thought, SLICE):
            if len(text) > SLICE:
                yield None

    def take_fragment(self, part: Fragment) -> Steps:
        held = self.structured.find(part.call, bool(part.arguments))
        held.watch = held.watch or self._new_watch()
        if self._begun:
            self._begun = False
        else:
            for piece in self._slices(part.arguments, held.watch, SCAN_SLICE):
                self.structured.add(held, piece)
                if len(part.arguments) > SCAN_SLICE:
                    yield None
        self.structured.note_whole(held)

    def close(self, cut: bool) -> Steps:
        self._content.close()
        self._thought.close()
        if raw := self.raw:
            yield from raw.close(cut)
            self.raw, self.incomplete = None, raw.incomplete
        yield from self.structured.close(cut)

    def short_path(self, part: Content | Thought | Fragment) -> ShortPath | None:
        """For more tokens like the `part` just taken."""
        if self.structured.lingering:
            return None
        if isinstance(part, Fragment):
            held = self.structured.find(part.call, bool(part.arguments))
            plain = held.call.name == held.cleared_name and not (held.shown or held.approved or held.withheld)
            return ShortPath(self._argument_taker(held), False) if plain else None
        if isinstance(part, Thought) or self.raw is None:
            watch = self._content if isinstance(part, Content) else self._thought
            return ShortPath(watch.feed, True, _NO_MARKER if watch.can_wait else None)
        if not isinstance(raw := self.raw, BuiltInCalls) or (raw.open and raw.open.shown):
            return None
        if raw.open:
            return ShortPath(self._parsing_taker(raw.hold_token), False)
        return ShortPath(self._parsing_taker(raw.pass_token), True)

    def _parsing_taker(self, parse: TokenTaker) -> TokenTaker:
        watch = self._content.feed

        def take(text: str) -> bool:
            watch(text)
            if parse(text):
                return True
            self._begun = True
            return False

        return take

    def _argument_taker(self, held: HeldCall) -> TokenTaker:
        assert held.watch
        watch, scan, call = held.watch.feed, held.scan, held.call

        def take(text: str) -> bool:
            watch(text)
            scan(text)
            self._begun = call.whole
            return not call.whole

        return take
