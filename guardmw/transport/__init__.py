"""The guard on the way in: a transport for the HTTP client of an SDK, in httpx2 or httpx.

    client = OpenAI(http_client=httpx2.Client(transport=GuardTransport()))

An agent runs its tools before any middleware sees them, so only this can stop them. It plays a server to
the ASGI shell, with the upstream as the app, and so has no policy of its own.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from guardmw.runtime.engine import Engine
from guardmw.settings import Sources
from guardmw.settings.profiles import Profiles
from guardmw.transport._exchange import start_exchange
from guardmw.transport._library import (
    AsyncBody,
    Request,
    Response,
    SyncBody,
    check_same_library,
    library_of,
    with_body,
)
from guardmw.transport._loop import close_in_shared_loop, run_in_shared_loop
from guardmw.transport._pools import Pools
from guardmw.transport._unguarded import watch
from guardmw.transport._upstream import AsyncUpstream, SyncUpstream, Upstream

__all__ = ["AsyncGuardTransport", "GuardTransport"]

# Type checkers take a subclass of Any for either library's transport, and neither has to be installed.
_AnyTransport: Any = object


def _start_engine(keywords: dict[str, Any]) -> Engine:
    # The reader is the program itself, which may rightly pause in mid-stream for as long as it likes.
    sources = Sources.read(os.environ, keywords)
    return Engine(Profiles.load(sources, {"send_timeout": None} | sources.merged(keywords)))


def _check_inner(inner: object, method: str, other_class: str) -> None:
    if inner is not None and not hasattr(inner, method):
        kind = type(inner).__name__
        raise TypeError(f"expected a transport with {method}, not {kind}; did you mean {other_class}?")


def _transport_for(request: Request, inner: Any, *, is_async: bool) -> Any:
    return inner.pool_for(request, is_async=is_async) if isinstance(inner, Pools) else inner


class GuardTransport(_AnyTransport):  # type: ignore[misc]
    """For a `Client`. Requests go on through `inner`, or else through connections of its own.

    The keywords are those of `GuardMiddleware`, and win over the `GUARDMW_` variables.
    """

    def __init__(self, inner: Any = None, **options: Any) -> None:
        _check_inner(inner, "handle_request", "AsyncGuardTransport")
        self._engine = _start_engine(options)
        self._inner = inner or Pools()

    def handle_request(self, request: Request) -> Response:
        check_same_library(self._inner, request)
        if not self._engine.dialect_for(request.method, request.url.path):
            inner = _transport_for(request, self._inner, is_async=False)
            return watch(self._engine, request, inner.handle_request(request))
        request.read()
        exchange = run_in_shared_loop(
            partial(start_exchange, self._engine, request, self._upstreams_for(request))
        )
        read, close = (
            partial(run_in_shared_loop, exchange.read),
            partial(close_in_shared_loop, exchange.close),
        )
        return exchange.response(with_body(library_of(request), SyncBody)(read, close))

    def _upstreams_for(self, request: Request) -> Callable[[], Upstream]:
        if isinstance(self._inner, Pools):  # async connections can be closed at any moment
            return partial(AsyncUpstream, self._inner.pool_for(request, is_async=True))
        return partial(SyncUpstream, self._inner)

    def close(self) -> None:
        self._inner.close()
        if isinstance(self._inner, Pools):
            close_in_shared_loop(self._inner.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncGuardTransport(_AnyTransport):  # type: ignore[misc]
    """The same for an `AsyncClient`, on asyncio or trio."""

    def __init__(self, inner: Any = None, **options: Any) -> None:
        _check_inner(inner, "handle_async_request", "GuardTransport")
        self._engine = _start_engine(options)
        self._inner = inner or Pools()

    async def handle_async_request(self, request: Request) -> Response:
        check_same_library(self._inner, request)
        inner = _transport_for(request, self._inner, is_async=True)
        if not self._engine.dialect_for(request.method, request.url.path):
            return watch(self._engine, request, await inner.handle_async_request(request))
        await request.aread()
        exchange = await start_exchange(self._engine, request, partial(AsyncUpstream, inner))
        return exchange.response(with_body(library_of(request), AsyncBody)(exchange.read, exchange.close))

    async def aclose(self) -> None:
        await self._inner.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
