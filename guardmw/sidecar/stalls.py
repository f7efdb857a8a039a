"""Clients that stop sending or reading. uvicorn would wait for either for ever."""

import asyncio
from time import monotonic
from typing import Any, cast

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

_transports: dict[asyncio.Transport, tuple[int, float]] = {}  # each one's unsent bytes, and since when
_TOO_SLOW = PlainTextResponse("The request's body did not arrive in time.", 408, {"connection": "close"})


class WatchedProtocol(cast(Any, AutoHTTPProtocol)):  # type: ignore[misc]
    """uvicorn's HTTP, with a list of the open connections."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        _transports[transport] = 0, 0.0
        super().connection_made(transport)

    def resume_writing(self) -> None:
        _transports[self.transport] = 0, 0.0
        super().resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        _transports.pop(self.transport, None)
        super().connection_lost(error)


def drop_stalled_readers(patience: float) -> None:
    """Call this now and then. Closing would wait for the client to read, so the connection is aborted."""
    now = monotonic()
    for transport, (before, since) in list(_transports.items()):
        unsent = transport.get_write_buffer_size()
        if not before or unsent < before:
            since = now
        _transports[transport] = unsent, since
        if unsent and now - since > patience:
            transport.abort()


def drop_all_connections() -> None:
    for transport in list(_transports):
        transport.abort()


async def with_upload_timer(
    app: ASGIApp, patience: float | None, scope: Scope, receive: Receive, send: Send
) -> None:
    """Run `app`. To it, a client that sends nothing more of its body for so long has left."""
    is_uploading, has_stalled, has_responded = True, False, False

    async def receive_in_time() -> Message:
        nonlocal is_uploading, has_stalled
        if not is_uploading:
            return await receive()
        try:
            async with asyncio.timeout(0 if has_stalled else patience):
                message = await receive()
        except TimeoutError:
            has_stalled = True
            return {"type": "http.disconnect"}
        is_uploading = message.get("more_body", False)
        return message

    def note_and_send(message: Message) -> Any:
        nonlocal has_responded
        has_responded = True
        return send(message)

    await app(scope, receive_in_time, note_and_send)
    if has_stalled and not has_responded:
        await _TOO_SLOW(scope, receive, send)
