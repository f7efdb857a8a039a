"""Stopping an app so that its upstream stops too.

Raising from `send`, or cancelling the app while it is in there, leaves its generator parked at a `yield`
with the upstream still running. The stop has to land in the generator's own `await`. So `receive` reports
a disconnect, and `send` returns without suspending. Cancelling the app comes last, after a grace period.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
from anyio.lowlevel import checkpoint
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

# A generator that never awaits can be stopped only in `send`. This many messages show that it is one.
_DISCARDS_BEFORE_YIELDING = 64


def _comes_of_a_disconnect(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):  # Starlette's BaseHTTPMiddleware, when the app gives up early
        return str(error) == "No response returned."
    return isinstance(error, ClientDisconnect | anyio.BrokenResourceError | anyio.ClosedResourceError)


class Stopper:
    def __init__(self, receive: Receive, on_client_gone: Callable[[], None]) -> None:
        self.scope = anyio.CancelScope()  # around the app
        self.stopping = False  # by a trip, or because the client has gone
        self._receive = receive
        self._on_client_gone = on_client_gone
        self._receivers: set[anyio.CancelScope] = set()
        self._disconnected = False
        self._discards = 0
        self._send_error: OSError | None = None

    async def receive(self) -> Message:
        if not self._disconnected:
            with anyio.CancelScope() as receiver:
                self._receivers.add(receiver)
                try:
                    message = await self._receive()
                finally:
                    self._receivers.discard(receiver)
                if message["type"] == "http.disconnect":
                    self._on_client_gone()
                return message
        return {"type": "http.disconnect"}

    def disconnect(self) -> None:
        self.stopping = self._disconnected = True
        for receiver in self._receivers:
            receiver.cancel()

    def cancel_after(self, seconds: float | None) -> None:
        if seconds is not None:
            self.scope.deadline = min(self.scope.deadline, anyio.current_time() + seconds)

    async def discard(self) -> None:
        self._discards += 1
        if self._discards >= _DISCARDS_BEFORE_YIELDING:
            if self._send_error:  # the app does not listen for a disconnect, so it expects this
                raise self._send_error
            await checkpoint()

    def absorbs(self, error: BaseException) -> bool:
        """Whether `send` should return as if nothing had happened."""
        if isinstance(error, OSError):
            # From ASGI 2.4, this is how a server says that the client has left. The app was promised 2.3.
            self._send_error = error
            self._on_client_gone()
            self.disconnect()
            return True
        # A cancelled anyio scope cancels every later `await` too, so this only moves it to the generator.
        cancelled = isinstance(error, anyio.get_cancelled_exc_class())
        return self.stopping and cancelled and anyio.current_effective_deadline() == -math.inf

    @contextmanager
    def noting_a_lost_client(self) -> Iterator[None]:
        """For a write on our own behalf, where no app is there to be told."""
        try:
            yield
        except OSError as error:
            self.absorbs(error)

    def own_faults(self, error: Exception) -> Exception | None:
        """What remains of the app's exception without the parts that our disconnect caused."""
        if not self._disconnected:
            return error
        if isinstance(error, ExceptionGroup):
            return error.split(_comes_of_a_disconnect)[1]
        return None if _comes_of_a_disconnect(error) else error
