"""httpx2 and httpx have the same API but separate classes. Each request says which one is in use."""

import os
import sys
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import cache
from typing import Any, TypeVar, cast

Library = Any
Request = Any
Response = Any

_LIBRARIES = ("httpx2", "httpx")
_CONNECTIONS = {"max_connections": 1000, "max_keepalive_connections": 100}  # as the SDKs' own clients have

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


class Pools:
    """The inner transport when none is given.

    A client that has a transport ignores `HTTPS_PROXY` and its kin, so they are honoured here.
    """

    def __init__(self) -> None:
        self._proxies = urllib.request.getproxies()
        self._pools: dict[tuple[type, str | None], Any] = {}
        self._process = os.getpid()

    def handle_request(self, request: Request) -> Response:
        return self._pool_for(request, library_of(request).HTTPTransport).handle_request(request)

    async def handle_async_request(self, request: Request) -> Response:
        pool = self._pool_for(request, library_of(request).AsyncHTTPTransport)
        return await pool.handle_async_request(request)

    def _pool_for(self, request: Request, kind: type) -> Any:
        if self._process != os.getpid():  # the connections and their event loop are the parent's
            self._pools, self._process = {}, os.getpid()
        key = kind, self._proxy_for(request.url)
        if key not in self._pools:
            self._pools.setdefault(key, kind(proxy=key[1], limits=library_of(request).Limits(**_CONNECTIONS)))
        return self._pools[key]

    def _proxy_for(self, url: Any) -> str | None:
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        is_exempt = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        if not proxy or any(is_exempt(host, self._proxies) for host in (url.netloc.decode(), url.host)):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    def close(self) -> None:
        for pool in self._take("close"):
            pool.close()

    async def aclose(self) -> None:
        for pool in self._take("aclose"):
            await pool.aclose()

    def _take(self, method: str) -> list[Any]:
        keys = [key for key in self._pools if hasattr(key[0], method) and self._process == os.getpid()]
        return [self._pools.pop(key) for key in keys]
