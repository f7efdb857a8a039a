"""A clock that tests move forward, so that a timer rings at a chosen point and nobody waits for it."""

import asyncio
import selectors
import sys
import time

import anyio
import trio.testing

_SHORT_WAIT = 0.15  # less than any timer that changes what a client gets


class _Impatient(selectors.DefaultSelector):
    """Skips the short waits, of which thousands would add up."""

    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        if timeout and timeout < _SHORT_WAIT:
            self._clock.skip(timeout)
            timeout = 0
        return super().select(timeout)


class Clock:
    def __init__(self, backend, monkeypatch):
        self._backend = backend
        self._skipped = 0.0
        self._trio_clock = trio.testing.MockClock(rate=1)
        for name, module in list(sys.modules.items()):
            if name.startswith("guardmw.") and getattr(module, "monotonic", None) is time.monotonic:
                monkeypatch.setattr(module, "monotonic", self.now)

    def now(self):
        return time.monotonic() + self._skipped

    def skip(self, seconds):
        self._skipped += seconds
        self._trio_clock.jump(seconds)

    def run(self, function):
        if self._backend == "trio":  # directly, since older releases of anyio drop trio's options
            return trio.run(function, clock=self._trio_clock)
        return anyio.run(function, backend_options={"loop_factory": self._loop})

    def _loop(self):
        loop = asyncio.SelectorEventLoop(_Impatient(self))
        loop.time = self.now
        return loop
