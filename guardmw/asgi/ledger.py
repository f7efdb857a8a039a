"""MAX_HELD_BYTES: what all the requests of one middleware hold together."""

from collections.abc import Callable

from guardmw.guard.limits import or_infinity
from guardmw.metrics import Metrics
from guardmw.trips import Breach, Reason

Evict = Callable[[Breach], None]


class Ledger:
    def __init__(self, limit: int | None, metrics: Metrics) -> None:
        self.limit = or_infinity(limit)
        self.total = 0
        self._metrics = metrics
        self._holders: dict[Evict, int] = {}

    @property
    def allowance(self) -> float:
        """What a holder may take before its next charge, so that all together stay near the limit."""
        return (self.limit - self.total) / (8 + 2 * len(self._holders))

    def charge(self, holder: Evict, size: int) -> None:
        """Record what `holder` holds now. Over the limit, the largest holders are called to give way."""
        self._set(holder, size)
        while self.total > self.limit:
            largest = max(self._holders, key=self._holders.__getitem__)
            breach = Breach(Reason.HELD_BYTES, self.limit, self.total)
            self._set(largest, 0)
            largest(breach)

    def _set(self, holder: Evict, size: int) -> None:
        change = size - self._holders.pop(holder, 0)
        if size:
            self._holders[holder] = size
        if change:
            self.total += change
            self._metrics.held_changed(change)
