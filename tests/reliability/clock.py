"""A clock that jumps to the next timer whenever the event loop has nothing to do, so that nobody waits.

Mark a test or a module with `virtual_time`. Time passes as usual while the loop computes, or awaits a worker
thread or a parser's process. The clock knows nothing of sockets, so tests with real servers cannot use it.
"""

import asyncio
import math
import selectors
import time

import anyio
import pytest
import trio.testing

from guardmw.asgi import client, jobs, responder, timer
from guardmw.runtime import reporter

virtual_time = pytest.mark.usefixtures("virtual_clock")

_TELLING_TIME = client, jobs, responder, timer, reporter  # the workers time their threads by the real clock
_run, _run_in_thread = anyio.run, anyio.to_thread.run_sync


class _Impatient(selectors.DefaultSelector):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        if timeout and not self._clock.threads:
            self._clock.skip(timeout)
            timeout = 0
        return super().select(timeout)


class Clock:
    """The time of the middleware and of its event loop. `skip` rings a timer at a chosen point."""

    def __init__(self, backend, monkeypatch):
        self._backend = backend
        self._clock = trio.testing.MockClock(rate=1, autojump_threshold=0)
        self.now, self.skip = self._clock.current_time, self._clock.jump
        self.skip(time.monotonic())
        self.threads = 0
        monkeypatch.setattr(anyio.to_thread, "run_sync", self._await_thread)
        for module in _TELLING_TIME:
            monkeypatch.setattr(module, "monotonic", self.now)

    def options_for(self, backend):
        return {"clock": self._clock} if backend == "trio" else {"loop_factory": self._loop}

    def run(self, function, *arguments, backend=None):
        if (backend or self._backend) == "trio":  # older releases of anyio.run drop trio's options
            return trio.run(function, *arguments, clock=self._clock)
        return _run(function, *arguments, backend_options=self.options_for("asyncio"))

    def _loop(self):
        loop = asyncio.SelectorEventLoop(_Impatient(self))
        loop.time = self.now
        return loop

    async def _await_thread(self, *arguments, **options):
        self._count_threads(1)
        try:
            return await _run_in_thread(*arguments, **options)
        finally:
            self._count_threads(-1)

    def _count_threads(self, change):
        self.threads += change
        self._clock.autojump_threshold = math.inf if self.threads else 0
