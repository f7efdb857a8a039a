"""Checks on everything that a choice generates, whatever it turns out to be."""

from guardmw.guard.jobs import SLICE
from guardmw.guard.limits import Limits
from guardmw.guard.repetition import RepetitionDetector
from guardmw.tokens import TokenCounter, Tokenizer
from guardmw.trips import Reason

_SMALLEST_SLICE = 8


class TokenBudget:
    """The completion tokens of all choices together, as a server bills them."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._limits = limits
        self._limit = limits.settings.max_completion_tokens
        self._counters: dict[object, TokenCounter] = {}
        self._counts: dict[object, int] = {}
        self._count = 0

    def spend(self, source: object, text: str) -> None:
        if source not in self._counters:
            self._counters[source], self._counts[source] = TokenCounter(self._tokenizer), 0
        count = self._counters[source].feed(text)
        self._count += count - self._counts[source]
        self._counts[source] = count
        # The text after the last safe cut is not counted yet, but is at least one more token.
        if self._limit is not None and self._count >= self._limit:
            self.check()

    def check(self) -> None:
        self._limits.check(Reason.COMPLETION_TOKENS, self.total(), self._limit)

    def total(self) -> int:
        return sum(counter.total() for counter in self._counters.values())

    def slice_size(self) -> int:
        """Small slices near the limit, so that a long text is cut where a stream of tokens would be."""
        if self._limit is None or not self._limits.enforces(Reason.COMPLETION_TOKENS):
            return SLICE
        return min(SLICE, max(_SMALLEST_SLICE, (self._limit - self._count) // 2))


class Watch:
    """One continuous text: a choice's content or reasoning, or a structured call's arguments."""

    __slots__ = ("_budget", "_detector", "_limit", "_limits")

    def __init__(self, limits: Limits, budget: TokenBudget | None) -> None:
        self._limits = limits
        self._budget = budget
        self._limit = limits.settings.max_repetition_bytes
        self._detector = RepetitionDetector(self._limit) if self._limit else None

    def feed(self, text: str) -> bool:
        """Raises a Breach, or returns True so as to serve as a token taker."""
        if self._budget:
            self._budget.spend(self, text)
        if self._detector and (run := self._detector.feed(text)):
            self._found(run)
        return True

    @property
    def can_wait(self) -> bool:
        """Whether nothing here can end the reply, so that tokens may go out before they are fed."""
        return not (self._budget or (self._detector and self._limits.enforces(Reason.REPETITION)))

    def close(self) -> None:
        if detector := self._detector:
            if run := detector.flush():
                self._found(run)
            else:
                self._limits.check(Reason.REPETITION, min(detector.longest, self._limit or 0), self._limit)
        self._detector = None

    def _found(self, run: int) -> None:
        self._detector = None  # if the reason is shadowed, once is enough
        self._limits.check(Reason.REPETITION, run, self._limit)

    def slice_size(self) -> int:
        # Under the limit, so that a call before a loop is never in the slice that trips.
        size = min(SLICE, self._limit or SLICE)
        return min(size, self._budget.slice_size()) if self._budget else size
