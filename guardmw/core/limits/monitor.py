"""Checks on everything that a choice generates, whatever it turns out to be."""

from collections import defaultdict
from collections.abc import Callable

from guardmw.core.context import ReplyContext
from guardmw.core.limits.repetition import RepetitionDetector, first_batch
from guardmw.core.steps import PAUSE, SLICE, Steps
from guardmw.parsers.identify import FormatSpotter
from guardmw.tokens import TokenCounter, Tokenizer
from guardmw.violations import Reason

_SMALLEST_SLICE = 8


class TokenBudget:
    """The completion tokens of all choices together, as a server bills them. An ending reports them."""

    def __init__(self, tokenizer: Tokenizer, context: ReplyContext) -> None:
        self._context = context
        self._limit = context.settings.max_completion_tokens
        self._counters = defaultdict[object, TokenCounter](lambda: TokenCounter(tokenizer))
        self._count = 0

    def spend(self, source: object, text: str) -> None:
        counter = self._counters[source]
        before = counter.counted
        self._count += counter.feed(text) - before
        # The text after the last safe cut is not counted yet, but is at least one more token.
        if self._limit is not None and self._count >= self._limit:
            self.check()

    def check(self) -> None:
        if self._limit is not None:
            self._context.check(Reason.COMPLETION_TOKENS, self.total(), self._limit)

    def total(self) -> int:
        return sum(counter.total() for counter in self._counters.values())

    def slice_size(self) -> int:
        """Small slices near the limit, so that a long text is cut where a stream of tokens would be."""
        if self._limit is None or not self._context.enforces(Reason.COMPLETION_TOKENS):
            return SLICE
        return max(_SMALLEST_SLICE, (self._limit - self._count) // 2)


class TextMonitor:
    """Watches one continuous text: a choice's content or reasoning, or a structured call's arguments."""

    __slots__ = (
        "_batch",
        "_context",
        "_detector",
        "_largest",
        "_limit",
        "_max_slice",
        "_spotter",
        "_tokens",
        "_unsearched",
        "slice_size",
    )

    def __init__(
        self,
        context: ReplyContext,
        tokens: TokenBudget | None,
        max_slice: int = SLICE,
        spotter: FormatSpotter | None = None,
    ) -> None:
        """`max_slice` is the most text that the event loop may be given at once."""
        self._context = context
        self._tokens = tokens
        self._limit = limit = context.settings.max_repetition_bytes  # None once there is no need to search
        self._detector: RepetitionDetector | None = None
        self._unsearched = ""
        self._batch = first_batch(limit) if limit else SLICE
        self._max_slice = max_slice
        self._spotter = spotter
        # No more than the limit, so that a call before a loop is never in the slice that trips.
        self._largest = limit if limit and limit < max_slice else max_slice
        self.slice_size = min(self._largest, tokens.slice_size()) if tokens else self._largest

    def feed(self, text: str) -> None:
        """Take up to `slice_size` characters."""
        if self._tokens:
            self._tokens.spend(self, text)
            self.slice_size = min(self._largest, self._tokens.slice_size())
        self._unsearched = text = self._unsearched + text
        if len(text) >= self._batch:
            self._search()

    def _search(self) -> None:
        text, self._unsearched, limit = self._unsearched, "", self._limit
        if self._spotter:
            self._spotter.feed(text)
        if limit:
            self._detector = detector = self._detector or RepetitionDetector(limit)
            run, self._batch = detector.feed(text), detector.batch
            if run:
                self._limit = self._detector = None  # if the reason is shadowed, once is enough
                self._context.check(Reason.REPETITION, run, limit)

    def in_slices(self, text: str, take: Callable[[str], None], steps: Steps, start: int = 0) -> None:
        """Give `take` a longer text a slice at a time. It is for `take` to feed each slice."""
        while start < len(text) and not steps.deferred:
            piece = text[start : start + self.slice_size]
            start += len(piece)
            take(piece)
            if len(text) > self._max_slice:
                steps.wait_for(PAUSE)
        if start < len(text):
            steps.then(self.in_slices, text, take, steps, start)

    def close(self) -> None:
        if self._spotter and self._unsearched:
            self._spotter.feed(self._unsearched)
        self._spotter = None
        if detector := self._detector:  # a text shorter than its first batch cannot pass the limit
            self._search()
            if self._limit:
                self._context.check(Reason.REPETITION, detector.longest, self._limit)
        self._limit = self._detector = None
