"""httpx2 and httpx have the same API but separate classes. Each request says which one is in use."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeVar, cast

Library = Any
Request = Any
Response = Any

_LIBRARIES = ("httpx2", "httpx")

Body = TypeVar("Body")


def library_of(request: Request) -> Library:
    for name in _LIBRARIES:
        if name in sys.modules and isinstance(request, sys.modules[name].Request):
            return sys.modules[name]
    raise TypeError(f"expected a request of httpx2 or httpx, not {type(request).__name__}")


def check_same_library(inner: object, request: Request) -> None:
    """Each library's transports assert that a request is their own, and say no more."""
    library = library_of(request)
    for other in filter(None, map(sys.modules.get, _LIBRARIES)):
        if other is not library and isinstance(inner, other.BaseTransport | other.AsyncBaseTransport):
            raise TypeError(
                f"the client is from {library.__name__}, but the inner transport is from {other.__name__}"
            )


def can_decode(library: Library, coding: str) -> bool:
    """A library skips any content coding for which no decoder is installed."""
    return coding.lower() in library._decoders.SUPPORTED_DECODERS.keys() - {"identity"}


def new_decoder(library: Library, response: Response) -> Callable[[bytes], Iterable[bytes]]:
    """Undoes the codings of one body as the client will. Raises the library's DecodingError."""
    decode = library.Response(200, headers=response.headers)._get_content_decoder().decode
    return decode if library.__name__ == "httpx2" else lambda chunk: [decode(chunk)]


def with_body(library: Library, body: type[Body]) -> type[Body]:
    """A client takes only bodies that descend from its own library's classes."""
    return cast(type[Body], _subclass(library, cast(type, body)))


@cache
def _subclass(library: Library, body: type) -> type:
    bases = {"__iter__": library.SyncByteStream, "__aiter__": library.AsyncByteStream}
    return type(body.__name__, (body, *(base for method, base in bases.items() if hasattr(body, method))), {})


class SyncBody:
    """A response's body. `read` gives empty bytes at the end."""

    def __init__(self, read: Callable[[], bytes], close: Callable[[], None]) -> None:
        self._read = read
        self.close = close

    def __iter__(self) -> Iterator[bytes]:
        while chunk := self._read():
            yield chunk


class AsyncBody:
    """The same for an async client. It is no generator, which would have to be closed in its own task."""

    def __init__(self, read: Callable[[], Awaitable[bytes]], close: Callable[[], Awaitable[None]]) -> None:
        self._read = read
        self.aclose = close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if chunk := await self._read():
            return chunk
        raise StopAsyncIteration
