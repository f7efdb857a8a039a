"""The guard on the way in: a transport for the HTTP client of an SDK, in httpx2 or httpx.

An agent runs its tools before any middleware sees them, so only a guard in its client can stop them.
`guardmw.instrument` wraps a client's own transports in these.
"""

from typing import Any, Self

from guardmw.transport._engines import ClientEngine
from guardmw.transport._library import Request, check_same_library
from guardmw.transport._pools import Pools
from guardmw.transport._sending import AsyncGuarded, Guarded, SyncGuarded

__all__ = ["AsyncGuardTransport", "GuardTransport"]

# Type checkers take a subclass of Any for either library's transport, and neither has to be installed.
_AnyTransport: Any = object


class _Configured(Guarded, _AnyTransport):  # type: ignore[misc]
    """A transport with settings of its own."""

    def __init__(self, inner: Any = None, **options: Any) -> None:
        is_async = isinstance(self, AsyncGuarded)
        method = "handle_async_request" if is_async else "handle_request"
        if inner is not None and not hasattr(inner, method):
            kind, other = type(inner).__name__, "GuardTransport" if is_async else "AsyncGuardTransport"
            raise TypeError(f"expected a transport with {method}, not {kind}; did you mean {other}?")
        super().__init__([ClientEngine(options)], inner or Pools(is_async))

    def inner_for(self, request: Request) -> Any:
        check_same_library(self._inner, request)
        return self._inner.pool_for(request) if isinstance(self._inner, Pools) else self._inner


class GuardTransport(SyncGuarded, _Configured):
    """For a `Client`. Requests go on through `inner`, or else through connections of its own.

    The keywords are those of `GuardMiddleware`, and win over the `GUARDMW_` variables.
    """

    def close(self) -> None:
        self._inner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncGuardTransport(AsyncGuarded, _Configured):
    """The same for an `AsyncClient`, on asyncio or trio."""

    async def aclose(self) -> None:
        await self._inner.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
