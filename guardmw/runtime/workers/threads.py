"""Worker threads, under limiters of our own so that the host's thread pool is never drawn on."""

import math
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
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
# After this wait, work starts without a place. A hook that has one may be waiting for a blocked event loop.
_PLACE_SECONDS = 5.0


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


class _Worker:
    """One of the `places` for a kind of work, which all event loops share.

    The thread itself takes and frees the place, since the loop that started the thread may be blocked.
    """

    def __init__(self, places: threading.Semaphore) -> None:
        self._places = places
        self._taken: list[threading.Semaphore] = []

    async def run(self, function: Callable[[], T], abandon_on_cancel: bool) -> T:
        def work() -> T:
            if self._places.acquire(timeout=_PLACE_SECONDS):
                self._taken.append(self._places)
            try:
                return function()
            finally:
                self.free()

        # Without a limiter, anyio would draw on the host's. This one never makes it wait.
        limiter = CapacityLimiter(math.inf)
        return await to_thread.run_sync(work, abandon_on_cancel=abandon_on_cancel, limiter=limiter)

    def free(self) -> None:
        with suppress(IndexError):
            self._taken.pop().release()


class Threads:
    """The threads of one engine, `size` at most for each kind of work. Event loops may share them."""

    def __init__(self, size: int, metrics: Metrics) -> None:
        self._size = size
        self._metrics = metrics
        self._limiters: RunVar[dict[Work, CapacityLimiter]] = RunVar("guardmw.limiters")
        self._sizes = {kind: min(size, _MOST_THREADS.get(kind, size)) for kind in Work}
        self._places = {kind: threading.Semaphore(most) for kind, most in self._sizes.items()}
        self._hung: dict[object, set[_TimedCall[Any]]] = {}

    def limiter(self, kind: Work) -> CapacityLimiter:
        # A limiter belongs to one event loop, and a middleware may outlive its first.
        if (limiters := self._limiters.get(None)) is None:
            self._limiters.set(limiters := {})
        if kind not in limiters:
            limiters[kind] = CapacityLimiter(self._sizes[kind])
        return limiters[kind]

    @asynccontextmanager
    async def _slot(self, kind: Work) -> AsyncIterator[_Worker]:
        """Wait until this kind of work may take a thread."""
        async with self.limiter(kind):
            self._metrics.workers_changed(1)
            worker = _Worker(self._places[kind])
            try:
                yield worker
            finally:
                worker.free()  # a thread that is left behind keeps no place
                self._metrics.workers_changed(-1)

    async def run(self, kind: Work, function: Callable[[], T], abandon_on_cancel: bool = False) -> T:
        async with self._slot(kind) as worker:
            return await worker.run(function, abandon_on_cancel)

    @contextmanager
    def _may_hang(self, owner: object, call: _TimedCall[T]) -> Iterator[None]:
        """A thread cannot be killed, so one that overruns is left behind, up to a bound for each `owner`."""
        hung = self._hung.setdefault(owner, set())
        hung -= {other for other in hung.copy() if other.finished}
        if len(hung) >= self._size * _HUNG_THREADS_PER_WORKER:
            raise TooManyHung(f"has hung in {len(hung)} threads")
        try:
            yield
        finally:
            if not (call.withdraw() or call.finished):
                hung.add(call)

    async def run_callback(self, kind: Work, function: Callable[[], T]) -> T:
        """Run a function of the user's, which is left behind if this is cancelled. Raises TooManyHung."""
        call = _TimedCall(function)
        async with self._slot(kind) as worker:
            with self._may_hang(kind, call):
                await worker.run(call, abandon_on_cancel=True)
        if call.error:
            raise call.error
        return call.result

    async def run_parser(self, owner: object, function: Callable[[], T], timeout: float) -> tuple[T, float]:
        """Run code that may never return. Give its result and its time, or raise a Violation."""
        call = _TimedCall(function)
        async with self._slot(Work.CUSTOM_PARSER) as worker:
            try:
                with self._may_hang(owner, call):
                    while not call.started:
                        with anyio.move_on_after(max(timeout, _POLL_SECONDS)):
                            await worker.run(call, abandon_on_cancel=True)
                    while not call.finished and call.seconds <= timeout:
                        await anyio.sleep(_POLL_SECONDS)
            except TooManyHung as error:
                raise Violation(Reason.PARSER_ERROR, detail=f"the parser {error}") from None
        if (seconds := call.seconds) > timeout:
            raise Violation(Reason.PARSE_TIMEOUT, timeout, round(seconds, 6))
        if call.error:
            raise violation_from(Reason.PARSER_ERROR, call.error)
        return call.result, seconds
