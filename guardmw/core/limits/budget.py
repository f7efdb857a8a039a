"""MAX_HELD_BYTES: what all the requests of one middleware hold together."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from guardmw.settings import or_infinity
from guardmw.violations import Reason, Violation

_NO_LOCK = nullcontext()
_YIELD_BYTES = 32 * 1024
_SMALLEST_CREDIT = 8 * 1024  # bytes between memory counts; a token's event is a few hundred

# A holder of memory is identified by the callback that evicts it.
Holder = Callable[[Violation], None]


class MemoryBudget:
    """Keeps the total under the limit, at the cost of the largest holder. With a `lock`, threads share it."""

    def __init__(
        self,
        limit: int | None,
        on_change: Callable[[int], None],
        lock: AbstractContextManager[object] = _NO_LOCK,
    ) -> None:
        self._lock = lock
        self.total = 0
        self.limit = or_infinity(limit)
        self._on_change = on_change
        self._sizes: dict[Holder, int] = {}

    def allowance(self) -> float:
        """What a holder may take before its next charge, so that all together stay near the limit."""
        return (self.limit - self.total) / (8 + 2 * len(self._sizes))

    def charge(self, holder: Holder, size: int) -> None:
        """Record what `holder` holds now. Over the limit, the largest holders are called."""
        with self._lock:
            self._set(holder, size)
            while self.total > self.limit:
                largest = max(self._sizes, key=self._sizes.__getitem__)
                violation = Violation(Reason.HELD_BYTES, self.limit, self.total)
                self._set(largest, 0)
                largest(violation)

    def _set(self, holder: Holder, size: int) -> None:
        change = size - self._sizes.pop(holder, 0)
        if size:
            self._sizes[holder] = size
        if change:
            self.total += change
            self._on_change(change)


class Account:
    """One reply's share of the budget. Counting what it holds takes a while, so that is done now and then."""

    def __init__(self, budget: MemoryBudget, holder: Holder) -> None:
        self.size = 0
        self.credit = -1  # how many more of the app's bytes may come before the next count
        self._budget = budget
        self._holder = holder
        self._granted = self._since_yield = 0
        self._is_evicted = False

    def _evict(self, violation: Violation) -> None:
        self._is_evicted = True
        self._holder(violation)

    def charge(self, size: int) -> None:
        """Record what is held now. The next count is due before that can have doubled."""
        self.size = size
        # A reply in another thread learns late of its eviction. Counting it again would evict one more.
        self._budget.charge(self._evict, 0 if self._is_evicted else size)
        self._since_yield += self._granted - self.credit
        # This runs often, and `min` and `max` are slow in Python 3.11.
        room = size if 0 < size < _YIELD_BYTES else _YIELD_BYTES
        room = room if room > _SMALLEST_CREDIT else _SMALLEST_CREDIT
        allowance = self._budget.allowance()
        self.credit = self._granted = room if room < allowance else int(allowance)

    def should_yield(self) -> bool:
        """True once for every so many of the app's bytes."""
        is_over = self._since_yield > _YIELD_BYTES
        self._since_yield = 0 if is_over else self._since_yield
        return is_over
