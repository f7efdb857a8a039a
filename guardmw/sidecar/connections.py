"""Connections to the upstream. They are reused, and yet no request is sent twice.

Some servers, such as llama.cpp, close a connection just after a stream without saying so. A request that
meets that close fails, and may not be sent again, since the server may have begun on it. So a request waits
a moment before it reuses a connection, until the upstream has been seen to keep one open after that kind
of reply.
"""

import asyncio
import re
from enum import Enum, auto
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError

_CONNECT_SECONDS = 10.0
_IDLE_SECONDS = 1.5  # servers close an idle connection after 2 s (gunicorn) or more
_TRIAL_SECONDS = 0.025
_MAX_HEADER_BYTES = 64 * 1024
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class _Kind(Enum):
    """Of a reply. A server may keep its connection open after one kind, and not after another."""

    STREAM = auto()
    WHOLE = auto()
    FAILURE = auto()  # uvicorn closes after an app's exception, and not after its other errors


_latest_kinds: WeakKeyDictionary[object, _Kind] = WeakKeyDictionary()  # by each connection's protocol


def _latest_kind(connection: Connection) -> _Kind | None:
    """None for a new connection."""
    return None if connection.protocol is None else _latest_kinds.get(connection.protocol)


async def _stays_open(connection: Connection) -> bool:
    try:
        await asyncio.sleep(_TRIAL_SECONDS)
    except BaseException:
        connection.close()
        raise
    return not connection.closed


class ConnectionLost(aiohttp.ClientError):
    """Before the reply began. aiohttp would answer the errors that this replaces by sending a GET again."""


class InvalidHead(aiohttp.ClientError):
    """A status or header that aiohttp reads, but that HTTP forbids and uvicorn would not send on."""


class _Response(aiohttp.ClientResponse):
    """Notes its kind for the connector."""

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol = connection.protocol  # which a short reply lets go of at once
        await super().start(connection)
        if not 200 <= self.status < 600 or any(_CONTROL_CHARACTER.search(v) for _, v in self.raw_headers):
            raise InvalidHead
        kind = _Kind.WHOLE if "content-length" in self.headers else _Kind.STREAM
        _latest_kinds[protocol] = _Kind.FAILURE if self.status >= 500 else kind
        return self


class Chunks:
    """A response's body. If it breaks off, all that had arrived comes before the ClientPayloadError."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._content = response.content

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = await self._content.readany()
        except Exception as error:  # which aiohttp raises ahead of the bytes in its buffer
            if not (chunk := self._content._read_nowait(-1)):
                raise aiohttp.ClientPayloadError from error
        if not chunk:
            raise StopAsyncIteration
        return chunk


class _Protocol(ResponseHandler):
    """When the chunking breaks, aiohttp tells whoever waits for a head, but not the reader of the body."""

    def set_exception(self, error: BaseException, *cause: BaseException) -> None:
        super().set_exception(error, *cause)
        if isinstance(error, HttpProcessingError) and self._payload and not self._payload.is_eof():
            self._loop.call_soon(self._payload.set_exception, error)  # a reader that is waking would miss it


class _Connector(aiohttp.TCPConnector):
    """Has no limit on connections, since each stream needs its own."""

    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=_IDLE_SECONDS)
        self._factory = partial(_Protocol, loop=self._loop)  # type: ignore[assignment]
        self._kept_open_after: set[_Kind] = set()

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        connection = await super().connect(*arguments, **options)
        while (kind := _latest_kind(connection)) is not None and kind not in self._kept_open_after:
            if kind is not _Kind.FAILURE and await _stays_open(connection):
                self._kept_open_after.add(kind)
            else:
                connection.close()
                connection = await super().connect(*arguments, **options)
        return connection

    async def send_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        try:
            return await send(request)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            self._kept_open_after.clear()
            raise ConnectionLost from error


def open_session() -> aiohttp.ClientSession:
    connector = _Connector()
    return aiohttp.ClientSession(
        connector=connector,
        response_class=_Response,
        middlewares=[connector.send_once],
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),  # the guard times the rest
        cookie_jar=aiohttp.DummyCookieJar(),  # a jar would hand one client's cookies to the next
        skip_auto_headers=["accept", "content-type", "user-agent"],
        auto_decompress=False,  # it takes gzip that stops short for whole
        trust_env=False,
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
    )
