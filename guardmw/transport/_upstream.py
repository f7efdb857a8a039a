"""One request to the inner transport, async or sync, and its reply with any compression undone."""

import inspect
import math
import socket
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import anyio

from guardmw.transport._library import Request, Response

T = TypeVar("T")

_MAX_BUFFERED_CHUNKS = 4096  # that a read gives without waiting. A mock may never wait


class Upstream(Protocol):
    """`read` gives None at the end. `close` may come at any point."""

    async def send(self, request: Request) -> Response: ...

    async def read(self) -> bytes | None: ...

    async def close(self) -> None: ...


class AsyncUpstream:
    """Cancelling its wait closes the connection."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._response: Response = None
        self._chunks: AsyncGenerator[bytes]

    async def send(self, request: Request) -> Response:
        if trace := request.extensions.get("trace"):  # that of a sync client is a plain function
            request.extensions = {**request.extensions, "trace": partial(_call_either_way, trace)}
        self._response = await self._transport.handle_async_request(request)
        self._chunks = self._response.aiter_bytes()
        return self._response

    async def read(self) -> bytes | None:
        return await anext(self._chunks, None)

    async def close(self) -> None:
        if self._response is not None:
            await self._unwind()
            await self._chunks.aclose()
            await self._response.aclose()

    async def _unwind(self) -> None:
        """Closing the outermost generator leaves those inside it open. A cancelled read ends them all."""
        with anyio.CancelScope() as scope, suppress(Exception):
            scope.cancel()
            for _ in range(_MAX_BUFFERED_CHUNKS):
                if await self.read() is None:
                    return


async def _call_either_way(function: Callable[..., object], *arguments: object) -> None:
    if inspect.isawaitable(result := function(*arguments)):
        await result


class SyncUpstream:
    """Waits in threads. Those cannot be cancelled, so `close` shuts the socket on which one is blocked."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._response: Response = None
        self._chunks: Generator[bytes]
        self._is_closed = False
        self._in_use = threading.Lock()
        self._connection = _Connection()
        self._threads = anyio.CapacityLimiter(math.inf)  # or stalled replies would keep others waiting

    async def send(self, request: Request) -> Response:
        def send() -> Response:
            if not self._is_closed:
                self._response = self._transport.handle_request(request)
                self._chunks = self._response.iter_bytes()
                self._connection.note_response(self._response)
            return self._response

        trace = partial(self._connection.trace, request.extensions.get("trace"))
        request.extensions = {**request.extensions, "trace": trace}
        return await self._in_thread(send)

    async def read(self) -> bytes | None:
        return await self._in_thread(lambda: None if self._is_closed else next(self._chunks, None))

    async def close(self) -> None:
        def close() -> None:
            if self._response is not None:
                self._chunks.close()
                self._response.close()

        self._is_closed = True
        self._connection.shut_down()
        await self._in_thread(close)

    async def _in_thread(self, function: Callable[[], T]) -> T:
        def run() -> T:
            with self._in_use:
                return function()

        return await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=self._threads)


class _Connection:
    """The socket of a request, for as long as that request has it to itself, which in HTTP/2 is never."""

    def __init__(self) -> None:
        self._opened: Any = None  # for this request, in whichever version of HTTP
        self._own: Any = None
        self._lock = threading.Lock()

    def trace(self, callers_own: Callable[..., object] | None, event: str, facts: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "connect_unix_socket.complete", "start_tls.complete")):
            self._opened = facts.get("return_value")
        elif event == "http11.send_request_headers.started":
            self._own = self._opened
        elif event == "http11.response_closed.started":  # next it may serve another request
            with self._lock:
                self._own = None
        if callers_own:
            callers_own(event, facts)

    def note_response(self, response: Response) -> None:
        """A connection that was open already shows itself only now."""
        if response.http_version.startswith("HTTP/1") and not response.is_closed:
            self._own = response.extensions.get("network_stream")

    def shut_down(self) -> None:
        with self._lock, suppress(OSError):
            if self._own and isinstance(opened := self._own.get_extra_info("socket"), socket.socket):
                socket.socket.shutdown(opened, socket.SHUT_RDWR)  # beneath TLS, which another thread is in
