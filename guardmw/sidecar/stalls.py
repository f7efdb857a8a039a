"""Clients that stop sending or reading. uvicorn would wait for either for ever."""

import asyncio
import sys
from collections.abc import Awaitable
from enum import Enum, auto
from time import monotonic
from typing import Any, cast

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guardmw.settings import Settings
from guardmw.telemetry import logs
from guardmw.violations import Reason

try:
    from guardmw.sidecar.upgrades import DecliningProtocol as HttpProtocol
except ImportError:  # httptools is only for CPython. h11 reads past an offer to upgrade by itself
    from uvicorn.protocols.http.h11_impl import H11Protocol as HttpProtocol  # type: ignore[assignment]

_TOO_SLOW = PlainTextResponse("The request's body did not arrive in time.", 408, {"connection": "close"})

_connections: set["WatchedProtocol"] = set()


def patience_under(settings: Settings) -> float | None:
    """SEND_TIMEOUT, if it is enforced."""
    is_enforced = settings.enabled and Reason.SEND_TIMEOUT not in settings.shadow
    return settings.send_timeout if is_enforced else None


def _queued_in_kernel(transport: asyncio.Transport) -> int:
    """The kernel can queue megabytes, which a slow reader takes long before our own buffer shrinks."""
    if sys.platform != "linux":
        return 0
    import fcntl
    import termios

    answer = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    return int.from_bytes(answer, sys.byteorder)


class WatchedProtocol(cast(Any, HttpProtocol)):  # type: ignore[misc]
    """uvicorn's HTTP for one connection, which can tell how long it has been waiting for its client."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._last_seen: object = None
        self._since = monotonic()
        _connections.add(self)
        super().connection_made(transport)

    def resume_writing(self) -> None:
        self._last_seen = None
        super().resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        _connections.discard(self)
        super().connection_lost(error)

    def drop_if_stalled(self, patience: float, is_draining: bool) -> None:
        """While a response is under way, the guard times it or nothing does, except during a drain."""
        unsent = self.transport.get_write_buffer_size()
        is_between_requests = self.cycle is None or self.cycle.response_complete
        awaits_head = is_between_requests and self.timeout_keep_alive_task is None
        seen = self.cycle, awaits_head, unsent and unsent + _queued_in_kernel(self.transport)
        if seen != self._last_seen:
            self._last_seen, self._since = seen, monotonic()
        elif monotonic() - self._since <= patience:
            return
        elif unsent and (is_draining or self.transport.is_closing()):
            logs.warning("guardmw.client_stalled", detail="it stopped reading, and was disconnected")
            self.transport.abort()  # closing would wait for it to read
        elif awaits_head and not unsent:
            self.transport.close()


def drop_stalled_connections(patience: float, is_draining: bool) -> None:
    """Call this now and then."""
    for connection in list(_connections):
        connection.drop_if_stalled(patience, is_draining)


def drop_all_connections() -> None:
    for connection in list(_connections):
        connection.transport.abort()


def break_connection(send: Send) -> None:
    """Leave a response unfinished, after the bytes that were sent. `send` is uvicorn's own.

    An app that raises has the same effect, but uvicorn then logs a traceback.
    """
    cycle = cast(Any, send).__self__
    if not cycle.response_complete:
        cycle.disconnected = True
        cycle.transport.close()


class _Upload(Enum):
    """How far a request's body has come."""

    UNDER_WAY = auto()
    WHOLE = auto()
    STALLED = auto()


async def with_upload_timer(
    app: ASGIApp, patience: float | None, scope: Scope, receive: Receive, send: Send
) -> None:
    """Run `app`. To it, a client that sends nothing more of its body for so long has left."""
    upload, has_responded = _Upload.UNDER_WAY, False

    async def receive_in_time() -> Message:
        nonlocal upload
        if upload is _Upload.WHOLE:
            return await receive()
        try:
            async with asyncio.timeout(0 if upload is _Upload.STALLED else patience):
                message = await receive()
        except TimeoutError:
            upload = _Upload.STALLED
            return {"type": "http.disconnect"}
        if not message.get("more_body"):
            upload = _Upload.WHOLE
        return message

    def note_and_send(message: Message) -> Awaitable[None]:
        nonlocal has_responded
        has_responded = True
        return send(message)

    await app(scope, receive_in_time, note_and_send)
    if upload is _Upload.STALLED:
        logs.warning("guardmw.client_stalled", detail="it stopped sending its request")
        if not has_responded:
            await _TOO_SLOW(scope, receive, send)
