"""httpx2 and httpx have the same API but separate classes. Each request says which one is in use."""

import sys
from collections.abc import Callable, Iterable
from copy import copy
from functools import cache
from typing import Any, TypeVar, cast

Library = Any
Request = Any
Response = Any

LIBRARIES = ("httpx2", "httpx")

Body = TypeVar("Body")


def library_of(request: Request) -> Library:
    for name in LIBRARIES:
        if name in sys.modules and isinstance(request, sys.modules[name].Request):
            return sys.modules[name]
    raise TypeError(f"expected a request of httpx2 or httpx, not {type(request).__name__}")


def check_same_library(inner: object, request: Request) -> None:
    """Name the mistake, since a transport that gets the other library's request only fails an assertion."""
    library = library_of(request)
    for other in filter(None, map(sys.modules.get, LIBRARIES)):
        if other is not library and isinstance(inner, other.BaseTransport | other.AsyncBaseTransport):
            raise TypeError(
                f"the client is from {library.__name__}, but the inner transport is from {other.__name__}"
            )


def with_extension(request: Request, name: str, value: object) -> Request:
    """A copy, since the caller may send its request again."""
    copied = copy(request)  # which has neither stream nor extensions
    copied.stream, copied.extensions = request.stream, {**request.extensions, name: value}
    return copied


def can_decode(library: Library, coding: str) -> bool:
    """A library skips any content coding for which no decoder is installed."""
    return coding.lower() in library._decoders.SUPPORTED_DECODERS.keys() - {"identity"}


def new_decoder(library: Library, response: Response) -> Callable[[bytes], Iterable[bytes]]:
    """A function that inflates a body as the client would. Empty bytes flush it. Raises DecodingError."""
    if "content-encoding" not in response.headers:
        return lambda chunk: [chunk]
    decoder = library.Response(200, headers=response.headers)._get_content_decoder()

    def decode(chunk: bytes) -> Iterable[bytes]:
        decoded = decoder.decode(chunk) if chunk else decoder.flush()
        return [decoded] if isinstance(decoded, bytes) else decoded  # httpx2 gives it in pieces

    return decode


def with_body(library: Library, body: type[Body]) -> type[Body]:
    """The class `body` with the library's stream classes as bases, since a client takes no other body."""
    return cast(type[Body], _subclass(library, cast(type, body)))


@cache
def _subclass(library: Library, body: type) -> type:
    bases = {"__iter__": library.SyncByteStream, "__aiter__": library.AsyncByteStream}
    return type(body.__name__, (body, *(base for method, base in bases.items() if hasattr(body, method))), {})
