"""A request's timers. One task sleeps until the nearest deadline.

A token only stamps the time. It arms and cancels nothing, since that would cost more than parsing it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Protocol

import anyio

from guardmw.asgi.client import Client
from guardmw.asgi.gate import Gate
from guardmw.settings import Settings
from guardmw.trips import Breach, Reason

# How long a structured call that looks whole waits for anything more of it.
_LINGER_SECONDS = 0.25
_SHORTEST_NAP = 0.005


class Listener(Protocol):
    def on_timeout(self, breach: Breach) -> None: ...

    def on_silence(self) -> None: ...

    def on_linger(self) -> None: ...


@dataclass(slots=True)
class _Timer:
    limit: float | None
    elapsed: Callable[[float], float | None]  # at a given time; None while the timer does not apply
    ring: Callable[["_Timer", float], None]


class Timers:
    def __init__(
        self,
        settings: Settings,
        began: float,
        expects_tokens: bool,
        client: Client,
        feeding: Gate,
        to: Listener,
    ) -> None:
        self.token_at = monotonic()
        self._settings = settings
        self._began = began
        self._client = client
        self._feeding = feeding
        self._listener = to
        self._active = True
        self._expects_tokens = expects_tokens
        self._streaming = False
        self._has_token = False
        self._nap = anyio.CancelScope()
        self._token = _Timer(settings.first_token_timeout, self._token_wait, self._token_timeout)
        self._linger = _Timer(None, self._token_wait, self._end_linger)
        self._timers = [
            _Timer(settings.send_timeout, self._send_wait, partial(self._timeout, Reason.SEND_TIMEOUT)),
            _Timer(settings.total_timeout, self._total_wait, partial(self._timeout, Reason.TOTAL_TIMEOUT)),
            self._token,
            self._linger,
            _Timer(settings.heartbeat, self._silence, self._break_silence),
        ]

    def response_started(self, streaming: bool) -> None:
        self._expects_tokens = self._streaming = streaming
        self._nap.cancel()

    def set_active(self, active: bool) -> None:
        """A response that is not ours, or is over, is not timed."""
        if active and not self._active:
            self._nap.cancel()
        self._active = active

    def token_came(self) -> None:
        self.token_at = monotonic()
        if not self._has_token:
            self._has_token, self._token.limit = True, self._settings.idle_timeout
            self._nap.cancel()

    def excuse(self, since: float) -> None:
        """The time that the app spent waiting for us, or for the client, is not its idleness."""
        now = monotonic()
        self.token_at = min(now, self.token_at + now - since)

    def set_lingering(self, lingering: bool) -> None:
        self._linger.limit = _LINGER_SECONDS if lingering else None
        if lingering:
            self._nap.cancel()

    async def run(self) -> None:
        # A timer that starts over only moves its deadline later, so waking early is all the cost.
        while True:
            with anyio.CancelScope() as self._nap:
                await anyio.sleep(max(self._ring_due(), _SHORTEST_NAP))

    def _ring_due(self) -> float:
        nap = math.inf
        for timer in self._timers:
            limit = timer.limit
            if self._active and limit is not None and (elapsed := timer.elapsed(monotonic())) is not None:
                if elapsed >= limit:
                    timer.ring(timer, elapsed)
                nap = min(nap, limit - elapsed if elapsed < limit else limit)
        return nap

    def _send_wait(self, now: float) -> float | None:
        return now - (self._client.gate.since or now) if self._streaming else None

    def _total_wait(self, now: float) -> float | None:
        return None if self._client.complete else now - self._began

    def _token_wait(self, now: float) -> float | None:
        if not self._expects_tokens or self._client.complete:
            return None
        return (self._feeding.since or self._client.gate.since or now) - self.token_at

    def _silence(self, now: float) -> float | None:
        if not self._streaming:
            return None
        return 0 if self._client.gate.since else now - self._client.sent_at

    def _timeout(self, reason: Reason, timer: _Timer, elapsed: float) -> None:
        limit, timer.limit = timer.limit, None
        self._listener.on_timeout(Breach(reason, limit, round(elapsed, 3)))

    def _token_timeout(self, timer: _Timer, elapsed: float) -> None:
        self._timeout(Reason.IDLE_TIMEOUT if self._has_token else Reason.FIRST_TOKEN_TIMEOUT, timer, elapsed)

    def _end_linger(self, timer: _Timer, elapsed: float) -> None:
        timer.limit = None
        self._listener.on_linger()

    def _break_silence(self, timer: _Timer, elapsed: float) -> None:
        self._listener.on_silence()
