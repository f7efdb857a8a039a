"""Worker threads, under limiters of our own so that the host's thread pool is never drawn on."""

import math
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from enum import Enum, auto
from time import monotonic
from typing import Any, Generic, TypeVar

import anyio
from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

from guardmw.telemetry.metrics import Metrics
from guardmw.violations import Reason, Violation, violation_from

T = TypeVar("T")

_HUNG_THREADS_PER_WORKER = 4
_POLL_SECONDS = 0.005


class Work(Enum):
    """Each kind has a limiter to itself, so that a slow kind cannot starve the others."""

    SCAN = auto()  # our own code, under a millisecond at a time
    REQUEST = auto()
    COUNT = auto()
    SCHEMA = auto()
    CUSTOM_PARSER = auto()
    PROCESS = auto()
    CALLBACK = auto()
    HOOK = auto()
    CAPTURE = auto()


# Scans and requests hold the GIL, so more threads would finish no sooner, and would only delay the loop.
# A second thread lets short work pass a long piece. Captures take turns at their folder anyway.
_MOST_THREADS = {Work.SCAN: 2, Work.REQUEST: 2, Work.CAPTURE: 1}


class TooManyHung(Exception):
    """So many threads are stuck in the user's code that no more are started for it."""


class _TimedCall(Generic[T]):
    """A call that its thread times, since the event loop may be late in noticing its start or its end."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._claim = threading.Lock()
        self.started = self.finished = 0.0
        self.result: T
        self.error: BaseException | None = None

    def __call__(self) -> None:
        if self._claim.acquire(blocking=False):
            self.started = monotonic()
            try:
                self.result = self._function()
            except BaseException as error:  # even sys.exit() in a parser harms its own stream alone
                self.error = error
            self.finished = monotonic()

    def withdraw(self) -> bool:
        """Keep the function from starting. False if it has started already."""
        return self._claim.acquire(blocking=False)

    @property
    def seconds(self) -> float:
        return (self.finished or monotonic()) - self.started if self.started else 0.0


class Threads:
    """The threads of one middleware, `size` at most for each kind of work."""

    def __init__(self, size: int, metrics: Metrics) -> None:
        self._size = size
        self._metrics = metrics
        self._limiters: RunVar[dict[Work, CapacityLimiter]] = RunVar("guardmw.limiters")
        self._hung: dict[object, list[_TimedCall[Any]]] = {}

    def limiter(self, kind: Work) -> CapacityLimiter:
        # A limiter belongs to one event loop, and a middleware may outlive its first.
        if (limiters := self._limiters.get(None)) is None:
            self._limiters.set(limiters := {})
        if kind not in limiters:
            limiters[kind] = CapacityLimiter(min(self._size, _MOST_THREADS.get(kind, self._size)))
        return limiters[kind]

    @asynccontextmanager
    async def _slot(self, kind: Work) -> AsyncIterator[CapacityLimiter]:
        """Wait until this kind of work may take a thread.

        anyio's `run_sync` wants a limiter too, and by default takes the host's. So this yields one for it
        that never makes it wait.
        """
        async with self.limiter(kind):
            self._metrics.workers_changed(1)
            try:
                yield CapacityLimiter(math.inf)
            finally:
                self._metrics.workers_changed(-1)

    async def run(self, kind: Work, function: Callable[[], T], abandon_on_cancel: bool = False) -> T:
        async with self._slot(kind) as limiter:
            return await to_thread.run_sync(function, abandon_on_cancel=abandon_on_cancel, limiter=limiter)

    @contextmanager
    def _may_hang(self, owner: object, call: _TimedCall[T]) -> Iterator[None]:
        """A thread cannot be killed, so one that overruns is left behind, up to a bound for each `owner`."""
        hung = self._hung[owner] = [other for other in self._hung.get(owner, ()) if not other.finished]
        if len(hung) >= self._size * _HUNG_THREADS_PER_WORKER:
            raise TooManyHung(f"has hung in {len(hung)} threads")
        try:
            yield
        finally:
            if not (call.withdraw() or call.finished):
                self._hung[owner].append(call)

    async def run_callback(self, kind: Work, function: Callable[[], T]) -> T:
        """Run a function of the user's, which is left behind if this is cancelled. Raises TooManyHung."""
        call = _TimedCall(function)
        async with self._slot(kind) as limiter:
            with self._may_hang(kind, call):
                await to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
        if call.error:
            raise call.error
        return call.result

    async def run_parser(self, owner: object, function: Callable[[], T], timeout: float) -> tuple[T, float]:
        """Run code that may never return. Give its result and its time, or raise a Violation."""
        call = _TimedCall(function)
        async with self._slot(Work.CUSTOM_PARSER) as limiter:
            try:
                with self._may_hang(owner, call):
                    while not call.started:
                        with anyio.move_on_after(max(timeout, _POLL_SECONDS)):
                            await to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
                    while not call.finished and call.seconds <= timeout:
                        await anyio.sleep(_POLL_SECONDS)
            except TooManyHung as error:
                raise Violation(Reason.PARSER_ERROR, detail=f"the parser {error}") from None
        if (seconds := call.seconds) > timeout:
            raise Violation(Reason.PARSE_TIMEOUT, timeout, round(seconds, 6))
        if call.error:
            raise violation_from(Reason.PARSER_ERROR, call.error)
        return call.result, seconds
