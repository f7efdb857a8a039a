"""A request's body on a guarded route.

Many other APIs have a path such as `/messages`, and a client in the same process may call them. Their
requests are told apart here, before any limit applies to them.
"""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any, Self

import msgspec

from guardmw.dialects.base import Dialect
from guardmw.dialects.body import RequestBody
from guardmw.runtime.exchange import Exchange
from guardmw.transport._library import Request, library_of, with_body
from guardmw.wire.http import BEFORE_JSON

_TELLING_BYTES = 1 << 20  # a model's request names its prompt or its tools within this much
_OPENING_BYTES = 64  # which show whether a body may be JSON at all

_read_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # it only skips over their values
_BLANK_BY_FIRST_BYTE: dict[int, object] = {ord("["): [], ord("{"): {}, ord('"'): "?", ord("n"): None}


def is_for_another_api(dialect: Dialect, request: Request) -> bool:
    """False if it cannot be told yet, as for a streamed body, which `Upload` looks at."""
    is_in_memory = isinstance(request.stream, library_of(request).ByteStream)
    return is_in_memory and _is_readable(dialect, request) and _lacks_shape(dialect, b"".join(request.stream))


def _lacks_shape(dialect: Dialect, body: bytes | bytearray) -> bool:
    """Only the names and types of the outermost members count, so no value is copied or decoded."""
    try:
        members = _read_members(body)
    except (ValueError, msgspec.DecodeError, RecursionError):  # admission reads more than strict JSON
        return _is_no_object(body)
    blank = {name: _BLANK_BY_FIRST_BYTE.get(memoryview(value)[0], 1) for name, value in members.items()}
    return dialect.read_request(RequestBody(blank), math.inf) is None


def _is_readable(dialect: Dialect, request: Request) -> bool:
    return dialect.reads_request and "content-encoding" not in request.headers


def _is_no_object(body: bytes | bytearray) -> bool:
    opening = body[:_OPENING_BYTES]
    return opening.lstrip(BEFORE_JSON)[:1] not in (b"", b"{") or opening.startswith(bytes(4))


class Upload:
    """Feeds a body to an `Exchange`. What it takes from a streamed body still reaches the upstream."""

    def __init__(self, exchange: Exchange, dialect: Dialect, request: Request, chunks: Any) -> None:
        """`chunks` is the iterator, sync or async, from which the caller reads the body."""
        self.is_for_another_api = False
        self._exchange, self._dialect = exchange, dialect
        self._taken: list[bytes] = []
        self._start: bytearray | None = None  # of a streamed body, until it has shown which API it is for
        self._is_streamed = not isinstance(request.stream, (library := library_of(request)).ByteStream)
        if self._is_streamed:
            request.stream = with_body(library, _ResumedBody)(self._taken, chunks, request.stream)
            self._start = bytearray() if _is_readable(dialect, request) else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if not (kind or self.is_for_another_api) and self._start is not None:  # a short body has ended
            self.is_for_another_api = _lacks_shape(self._dialect, self._start)
        if kind or self.is_for_another_api:  # so `admit` will not be called
            self._exchange.free_request()

    def feed(self, chunk: bytes) -> bool:
        """Return whether to read on. A body in memory is read to its end, which closes its iterator."""
        self._taken.append(chunk)
        if self._start is not None:
            self._look_at(self._start, chunk)
        if self.is_for_another_api:
            return False
        if self._exchange.wants_body:
            self._exchange.feed(chunk)
        return self._exchange.wants_body or self._start is not None or not self._is_streamed

    def _look_at(self, start: bytearray, chunk: bytes) -> None:
        start += chunk[: _TELLING_BYTES - len(start)]
        if _is_no_object(start):
            self.is_for_another_api = True
        elif len(start) == _TELLING_BYTES:
            names = (*self._dialect.prompt_members, *self._dialect.tool_members)
            self.is_for_another_api = not any(b'"%b"' % name.encode() in start for name in names)
            self._start = None


class _ResumedBody:
    """A streamed body, sync or async: the chunks that have been `taken`, and then the `rest`.

    A transport that tries again reads the body a second time, and gets the `original` as it would unguarded.
    """

    def __init__(self, taken: list[bytes], rest: Any, original: Any) -> None:
        self._unsent: tuple[list[bytes], Any] | None = taken, rest
        self._original = original

    def _parts(self) -> tuple[list[bytes], Any]:
        parts, self._unsent = self._unsent or ([], self._original), None
        return parts

    def __iter__(self) -> Iterator[bytes]:
        for part in self._parts():
            yield from part

    async def __aiter__(self) -> AsyncIterator[bytes]:
        taken, rest = self._parts()
        rest = aiter(rest)
        try:
            for chunk in taken:
                yield chunk
            async for chunk in rest:
                yield chunk
        finally:
            if isinstance(rest, AsyncGenerator):
                await rest.aclose()
