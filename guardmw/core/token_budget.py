"""MAX_COMPLETION_TOKENS, and the count for the usage in an ending."""

from guardmw.core.context import ReplyContext
from guardmw.core.steps import SLICE
from guardmw.tokens import TokenCounter, Tokenizer
from guardmw.violations import Reason

_SMALLEST_SLICE = 8


class TokenBudget:
    """The completion tokens of all choices together, as a server bills them."""

    def __init__(self, tokenizer: Tokenizer, context: ReplyContext) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._limit = context.settings.max_completion_tokens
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
        if self._limit is not None:
            self._context.check(Reason.COMPLETION_TOKENS, self.total(), self._limit)

    def total(self) -> int:
        return sum(counter.total() for counter in self._counters.values())

    def slice_size(self) -> int:
        """Small slices near the limit, so that a long text is cut where a stream of tokens would be."""
        if self._limit is None or not self._context.enforces(Reason.COMPLETION_TOKENS):
            return SLICE
        return max(_SMALLEST_SLICE, (self._limit - self._count) // 2)
