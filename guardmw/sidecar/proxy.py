"""An ASGI app that forwards every request to one upstream server."""

import asyncio
import zlib
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress

import aiohttp
from anyio.lowlevel import checkpoint
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send
from yarl import URL

from guardmw.asgi.exchange import REQUEST_ID_KEY
from guardmw.dialects import DIALECTS
from guardmw.dialects.routes import Routes
from guardmw.sidecar import headers
from guardmw.sidecar.connections import Chunks
from guardmw.telemetry import logs
from guardmw.telemetry.metrics import Metrics
from guardmw.wire import http
from guardmw.wire.inflating import Inflater

# Every model server has this, and answers it without running a model. LiteLLM's /health does run them.
_READY_PATH = "/v1/models"
_READY_TIMEOUT = aiohttp.ClientTimeout(total=2)
_WITHOUT_A_BODY = (204, 304)
_WITHOUT_A_WHOLE_BODY = (*_WITHOUT_A_BODY, 206)
_MOST_AT_ONCE = 1 << 20  # aiohttp warns of a larger body that is not streamed

_Body = bytes | AsyncIterable[bytes] | None


class UpstreamBrokeOff(Exception):
    """In the middle of a body. It has been logged."""


async def inflated(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Raises zlib.error if the body is corrupt, or stops short."""
    inflater = Inflater()
    async for chunk in chunks:
        for piece in inflater.feed(chunk):
            if piece:
                yield piece
            await checkpoint()
    if inflater.is_in_a_member:
        raise zlib.error("the compressed body stops short")


class Proxy:
    """A reload makes a new one, on the same session."""

    def __init__(
        self, upstream: str, routes: Routes, session: aiohttp.ClientSession, metrics: Metrics
    ) -> None:
        self._routes = routes
        self._session = session
        self._metrics = metrics
        self._upstream = URL(upstream)
        self._origin = str(self._upstream.origin())
        self._prefix = self._upstream.raw_path.rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        first = await receive()
        if first["type"] == "http.disconnect":
            return
        is_long = first.get("more_body") or len(first.get("body", b"")) > _MOST_AT_ONCE
        upload = _Upload() if is_long else None
        body = upload or first.get("body") or None
        exchange = asyncio.create_task(self._exchange(scope, body, receive, send))
        follower = asyncio.create_task(_follow_client(first, receive, upload, exchange))
        try:
            await exchange
        except asyncio.CancelledError:
            if not follower.done():  # so it is this task that is being cancelled
                raise
        finally:
            follower.cancel()

    async def _exchange(self, scope: Scope, body: _Body, receive: Receive, send: Send) -> None:
        reply = await self._ask(scope, body)
        if isinstance(reply, aiohttp.ClientResponse):
            await self._relay(reply, scope, send)
        else:
            await self._error(scope, *reply)(scope, receive, send)

    async def _ask(self, scope: Scope, body: _Body) -> aiohttp.ClientResponse | tuple[int, str, str]:
        """The upstream's response, or else the status, code and message of an error."""
        if scope["method"] == "CONNECT" or not scope["raw_path"].startswith(b"/"):
            return 400, "bad_request", "The request target must be a path."
        if http.header(scope["headers"], b"sec-websocket-key"):  # on a 426, clients fall back to HTTP at once
            return 426, "websocket_not_supported", "WebSockets are not forwarded. Use HTTP."
        try:
            return await self._session.request(
                scope["method"],
                self._url(scope["raw_path"].decode("latin-1"), scope["query_string"].decode("latin-1")),
                headers=headers.for_upstream(scope, scope.get(REQUEST_ID_KEY)),
                data=body,
                allow_redirects=False,
            )
        except aiohttp.ClientError as error:
            self._report("unreachable", scope, error)
            return 502, "upstream_unreachable", "The upstream server could not be reached."
        except ValueError:
            return 400, "bad_request", "The request has a header that cannot be forwarded."

    async def _relay(self, response: aiohttp.ClientResponse, scope: Scope, send: Send) -> None:
        # Leaving early closes the connection. A body that breaks off raises, so it never passes for whole.
        async with response:
            head = self._head(response, scope)
            chunks: AsyncIterator[bytes] = Chunks(response)
            has_body = scope["method"] != "HEAD" and head.status not in _WITHOUT_A_WHOLE_BODY
            if has_body and http.compression(head.headers) in http.INFLATABLE:
                head, chunks = http.without_compression(head), inflated(chunks)
            if head.status >= 500:
                self._metrics.upstream_failed("server_error")
            await send({"type": "http.response.start", "status": head.status, "headers": head.headers})
            try:
                async for chunk in chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except (aiohttp.ClientError, zlib.error) as error:
                self._report("broke_off", scope, error)
                raise UpstreamBrokeOff from None
        await send({"type": "http.response.body", "body": b"", "more_body": False})

    def _head(self, response: aiohttp.ClientResponse, scope: Scope) -> http.Head:
        version = "1.0" if response.version == aiohttp.HttpVersion10 else "1.1"
        forwarded = headers.for_client(response.raw_headers, version, self._origin, self._prefix)
        if response.status in _WITHOUT_A_BODY:  # uvicorn would expect a body of that length
            forwarded = [pair for pair in forwarded if pair[0] != b"content-length"]
        return http.Head(response.status, http.with_request_id(forwarded, scope.get(REQUEST_ID_KEY)))

    def _report(self, failure: str, scope: Scope, error: Exception) -> None:
        self._metrics.upstream_failed(failure)
        # Other errors quote the URL, whose query may hold a key.
        cause = str(error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
        facts = {"request_id": scope.get(REQUEST_ID_KEY), "path": scope["path"], "cause": cause}
        logs.error(f"guardmw.upstream_{failure}", **facts)

    def _error(self, scope: Scope, status: int, code: str, message: str) -> Response:
        route = self._routes.match(scope["path"])
        dialect = (route and route.dialect) or DIALECTS["chat"]
        response = Response(dialect.error_body(status, code, message), status, media_type="application/json")
        response.raw_headers = http.with_request_id(response.raw_headers, scope.get(REQUEST_ID_KEY))
        return response

    def _url(self, path: str, query: str = "") -> URL:
        """Built from parts and never parsed, so that no request can choose the host."""
        scheme, authority = self._upstream.scheme, self._upstream.raw_authority
        return URL.build(
            scheme=scheme, authority=authority, path=self._prefix + path, query_string=query, encoded=True
        )

    async def is_ready(self) -> bool:
        """Any answer but a server's error will do, since we have no key to show."""
        with suppress(aiohttp.ClientError, TimeoutError):
            url = self._url(_READY_PATH)
            async with self._session.get(url, timeout=_READY_TIMEOUT, allow_redirects=False) as response:
                return response.status < 500
        return False


class _Upload:
    """A request's body that is large or comes in pieces, on its way from the client to the upstream."""

    def __init__(self) -> None:
        self.messages: asyncio.Queue[Message] = asyncio.Queue(1)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        more = True
        while more:
            message = await self.messages.get()
            more = message.get("more_body", False)
            if chunk := message.get("body"):
                yield chunk


async def _follow_client(
    message: Message, receive: Receive, upload: _Upload | None, exchange: asyncio.Task[None]
) -> None:
    """Pass the body on, then cancel the exchange on a disconnect, which is also how a trip arrives."""
    while message["type"] != "http.disconnect":
        if upload:
            await upload.messages.put(message)
        message = await receive()
    exchange.cancel()
