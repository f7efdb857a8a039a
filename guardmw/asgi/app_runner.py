"""Runs the app, and stops it so that its upstream stops too.

Raising from `send`, or cancelling the app while it is in there, leaves its generator parked at a `yield`
with the upstream still running. The stop has to land in the generator's own `await`. So `receive` reports
a disconnect, and `send` returns without suspending. Cancelling the app comes last, after a grace period.
"""

import math
from collections.abc import Callable

import anyio
from anyio.lowlevel import checkpoint
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Scope, Send

from guardmw.asgi.request import RequestReader
from guardmw.states import AppState

RUNNING, STOPPING, DISCONNECT_SENT, CANCELLED, EXITED = AppState

# A generator that never awaits can be stopped only in `send`. This many messages show that it is one.
_DISCARDS_BEFORE_YIELDING = 64


def _comes_of_a_disconnect(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):  # Starlette's BaseHTTPMiddleware, when the app gives up early
        return str(error) == "No response returned."
    return isinstance(error, ClientDisconnect | anyio.BrokenResourceError | anyio.ClosedResourceError)


class AppRunner:
    """One run of the app, with the `receive` that it is given."""

    def __init__(
        self, request: RequestReader, on_client_gone: Callable[[], None], stop_grace: float | None
    ) -> None:
        self.state = RUNNING
        self.has_responded = False  # with its head
        self.was_refused = False  # and its request is sent again, in another form
        self._scope = anyio.CancelScope()
        self._exit: anyio.Event | None = None  # only while a task is waiting
        self._request = request
        self._on_client_gone = on_client_gone
        self._stop_grace = stop_grace
        self._receivers: set[anyio.CancelScope] = set()
        self._discards = 0
        self._send_error: OSError | None = None

    async def run(self, app: ASGIApp, scope: Scope, send: Send) -> Exception | None:
        """Return the app's exception, without the parts that our disconnect caused."""
        try:
            with self._scope:
                await app(scope, self.receive, send)  # inline, for its context variables
        except Exception as error:
            if self.state in (RUNNING, STOPPING):
                return error
            if isinstance(error, ExceptionGroup):
                return error.split(_comes_of_a_disconnect)[1]
            return None if _comes_of_a_disconnect(error) else error
        finally:
            self.state = self.state.to(EXITED)
            if self._exit:
                self._exit.set()
        return None

    async def wait_for_exit(self) -> None:
        self._exit = anyio.Event()
        await (checkpoint() if self.state is EXITED else self._exit.wait())

    async def receive(self) -> Message:
        if self.state in (DISCONNECT_SENT, CANCELLED):
            return {"type": "http.disconnect"}
        message = self._request.take_unread() or await self._wait_for_message()
        if message is None:
            return {"type": "http.disconnect"}
        if message["type"] == "http.disconnect":
            self._on_client_gone()
        return message

    async def _wait_for_message(self) -> Message | None:
        """None if `disconnect` comes first."""
        with anyio.CancelScope() as receiver:
            self._receivers.add(receiver)
            try:
                return await self._request.receive()
            finally:
                self._receivers.discard(receiver)
        return None

    def discard_output(self) -> None:
        if self.state is RUNNING:
            self.state = RUNNING.to(STOPPING)

    def disconnect(self, grace: float | None = None) -> None:
        """Tell the app that its client has gone, and cancel it if it still runs after `grace`."""
        self.discard_output()
        if self.state is STOPPING:
            self.state = STOPPING.to(DISCONNECT_SENT)
        for receiver in self._receivers:
            receiver.cancel()
        if grace is not None:
            self._scope.deadline = min(self._scope.deadline, anyio.current_time() + grace)

    def cancel(self) -> None:
        if self.state is DISCONNECT_SENT:
            self.state = DISCONNECT_SENT.to(CANCELLED)
            self._scope.cancel()

    async def discard(self) -> None:
        """What `send` does once we discard its output."""
        self._discards += 1
        if self._discards >= _DISCARDS_BEFORE_YIELDING:
            if self._send_error:  # the app does not listen for a disconnect, so it expects this
                raise self._send_error
            await checkpoint()

    def take_send_error(self, error: OSError) -> None:
        """From ASGI 2.4, this is how a server says that the client has left. The app was promised 2.3."""
        # An app that does not listen would have ended with the error, and may never send again.
        is_unaware = self.state is RUNNING and not self._receivers
        self._send_error = error
        self._on_client_gone()
        self.disconnect(self._stop_grace if is_unaware else None)

    def should_swallow(self, error: BaseException) -> bool:
        """True for a cancellation in `send` after a trip. anyio raises it again at the app's next await."""
        cancelled = isinstance(error, anyio.get_cancelled_exc_class())
        return self.state is not RUNNING and cancelled and anyio.current_effective_deadline() == -math.inf
