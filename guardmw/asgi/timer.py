"""The one task that wakes for a reply's deadlines."""

from collections.abc import Callable
from time import monotonic

import anyio

from guardmw.core.reply import Reply

_SHORTEST_SLEEP = 0.005


class Timer:
    """Lets the reply act at each of its deadlines, and then calls `on_wake`."""

    def __init__(self, reply: Reply, on_wake: Callable[[], None], on_cancel: Callable[[], None]) -> None:
        """`on_cancel` hears when the request is cancelled from outside."""
        self._reply = reply
        self._on_wake = on_wake
        self._on_cancel = on_cancel
        self._stopped = anyio.Event()  # which ends the task more cheaply than a cancellation
        self._sleep: anyio.CancelScope | None = None  # its deadline is the reply's next

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    async def run(self) -> None:
        try:
            while not self.is_stopped:
                self._reply.expire(monotonic())
                self._on_wake()
                with anyio.CancelScope() as self._sleep:
                    self.reschedule()
                    await self._stopped.wait()
        finally:
            if not self.is_stopped:
                self._on_cancel()

    def reschedule(self) -> None:
        if self._sleep:
            wait = self._reply.next_deadline(now := monotonic()) - now
            deadline = anyio.current_time() + max(wait, _SHORTEST_SLEEP)
            # Never later, or a flood of calls to this would keep an overdue timer from firing.
            self._sleep.deadline = min(deadline, self._sleep.deadline)

    def wake(self) -> None:
        if self._sleep:
            self._sleep.cancel()

    def stop(self) -> None:
        self._stopped.set()
