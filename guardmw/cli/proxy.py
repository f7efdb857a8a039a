"""An ASGI app that forwards every request to one upstream server."""

from collections.abc import AsyncIterable, Iterable
from typing import Self

import aiohttp
import anyio
from anyio.abc import ObjectSendStream
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send
from yarl import URL

from guardmw import logs
from guardmw.dialects import DIALECTS
from guardmw.dialects.routes import Routes

RawHeaders = list[tuple[bytes, bytes]]

CONNECT_TIMEOUT = 10.0
MAX_HEADER_BYTES = 64 * 1024

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection "
    b"te trailer transfer-encoding upgrade".split()
)
NOT_FORWARDED = frozenset([b"accept-encoding", b"expect", b"host", b"x-forwarded-for"])
DECODED_BY_AIOHTTP = frozenset(["br", "deflate", "gzip", "zstd"])


class Proxy:
    """Use as an async context manager, which owns the connections."""

    def __init__(self, upstream: str, routes: Routes) -> None:
        self.routes = routes
        self.upstream = URL(upstream)
        self.prefix = self.upstream.raw_path.rstrip("/")

    async def __aenter__(self) -> Self:
        self.session = aiohttp.ClientSession(
            # llama.cpp closes a connection after each stream without saying so. A POST that reused one
            # would sometimes fail, and is not safe to retry.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            # The guard times the rest.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),  # a jar would hand one client's cookies to the next
            skip_auto_headers=["accept", "content-type", "user-agent"],
            trust_env=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.session.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        first = await receive()
        has_body = first.get("body") or first.get("more_body")
        body_in, body_out = anyio.create_memory_object_stream[bytes](1)
        try:
            with body_in, body_out:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(follow_client, first, receive, body_in, tasks.cancel_scope)
                    reply = await self.ask(scope, body_out if has_body else None)
                    if isinstance(reply, Response):
                        await reply(scope, receive, send)
                    else:
                        await self.relay(reply, send)
                    tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def ask(self, scope: Scope, body: AsyncIterable[bytes] | None) -> aiohttp.ClientResponse | Response:
        """The upstream's response, or an error of our own."""
        if scope["method"] == "CONNECT" or not scope["raw_path"].startswith(b"/"):
            return self.error(scope, 400, "bad_request", "The request target must be a path.")
        headers = request_headers(scope)
        try:
            return await self.session.request(
                scope["method"], self.url(scope), headers=headers, data=body, allow_redirects=False
            )
        except aiohttp.ClientError as error:
            # Other errors quote the URL, whose query may hold a key.
            cause = str(error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
            logs.error("guardmw.upstream_unreachable", path=scope["path"], cause=cause)
            return self.error(scope, 502, "upstream_unreachable", "The upstream server could not be reached.")
        except ValueError:
            return self.error(scope, 400, "bad_request", "The request has a header that cannot be forwarded.")

    async def relay(self, response: aiohttp.ClientResponse, send: Send) -> None:
        # Leaving early closes the connection. A body that breaks off raises, so it never passes for whole.
        async with response:
            headers = self.headers(response)
            await send({"type": "http.response.start", "status": response.status, "headers": headers})
            async for chunk in response.content.iter_any():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b"", "more_body": False})

    def error(self, scope: Scope, status: int, code: str, message: str) -> Response:
        route = self.routes.match(scope["path"])
        dialect = (route and route.dialect) or DIALECTS["chat"]
        return Response(dialect.error_body(status, code, message), status, media_type="application/json")

    def url(self, scope: Scope) -> URL:
        """Built from parts and never parsed, so that no request can choose the host."""
        return URL.build(
            scheme=self.upstream.scheme,
            authority=self.upstream.raw_authority,
            path=self.prefix + scope["raw_path"].decode("latin-1"),
            query_string=scope["query_string"].decode("latin-1"),
            encoded=True,
        )

    def headers(self, response: aiohttp.ClientResponse) -> RawHeaders:
        decoded = response.headers.get("content-encoding", "").lower() in DECODED_BY_AIOHTTP
        stale = [b"content-encoding", b"content-length"] if decoded else []
        return [
            (name, self.relocate(value) if name == b"location" else value)
            for name, value in end_to_end(response.raw_headers, without=stale)
        ]

    def relocate(self, location: bytes) -> bytes:
        """A redirect to the upstream's own address would lead the client around the guard."""
        if location == f"{self.upstream.origin()}{self.prefix}".encode():
            return b"/"
        for base in (f"{self.upstream.origin()}{self.prefix}/".encode(), f"{self.prefix}/".encode()):
            if location.startswith(base) and not location.startswith(base + b"/"):
                return location[len(base) - 1 :]
        return location


async def follow_client(
    message: Message, receive: Receive, body: ObjectSendStream[bytes], exchange: anyio.CancelScope
) -> None:
    """Pass the body on, then cancel the exchange on a disconnect, which is also how a trip arrives."""
    while message["type"] != "http.disconnect":
        if chunk := message.get("body"):
            await body.send(chunk)
        if not message.get("more_body"):
            await body.aclose()
        message = await receive()
    exchange.cancel()


def end_to_end(headers: Iterable[tuple[bytes, bytes]], without: Iterable[bytes]) -> RawHeaders:
    headers = [(name.lower(), value) for name, value in headers]
    dropped = set(HOP_BY_HOP.union(without))
    for name, value in headers:
        if name == b"connection":
            dropped.update(token.strip().lower() for token in value.split(b","))
        elif name == b"transfer-encoding":
            dropped.add(b"content-length")  # beside chunking it does not give the body's length
    return [(name, value) for name, value in headers if name not in dropped]


def request_headers(scope: Scope) -> list[tuple[str, str]]:
    headers = end_to_end(scope["headers"], without=NOT_FORWARDED)
    headers.append((b"accept-encoding", b"identity"))  # a compressor would hold tokens back
    if client := scope.get("client"):
        hops = [value for name, value in scope["headers"] if name == b"x-forwarded-for"]
        headers.append((b"x-forwarded-for", b", ".join([*hops, client[0].encode()])))
    return [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in headers]
