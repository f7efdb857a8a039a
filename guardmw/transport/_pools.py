"""The connections of a transport that has no inner one.

A client that is given a transport reads no proxy variables itself. So the library is asked here for the route
that the client would have taken without the guard.
"""

import inspect
import os
import socket
from typing import Any

from guardmw.transport._library import Library, Request, library_of

_CONNECTIONS = {"max_connections": 1000, "max_keepalive_connections": 100}  # as the SDKs' own clients have

# A reply that is not streamed can be silent for longer than a NAT remembers a connection.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
_KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, getattr(socket, name), n) for name, n in _PROBES.items() if hasattr(socket, name)),
]


def _caller_trusts_env(library: Library) -> bool:
    """The `trust_env` of the client that is sending. A transport is not told, so look up the stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), library.Client | library.AsyncClient):
            return bool(caller.trust_env)
    return False


def _new_client(is_async: bool, library: Library, trust_env: bool) -> Any:
    """A client that only chooses among its pools, and closes them."""

    def pool(proxy: str | None) -> Any:
        kind = library.AsyncHTTPTransport if is_async else library.HTTPTransport
        limits = library.Limits(**_CONNECTIONS)
        return kind(proxy=proxy, trust_env=trust_env, limits=limits, socket_options=_KEEP_ALIVE)

    proxies = library._utils.get_environment_proxies() if trust_env else {}
    mounts = {pattern: proxy and pool(proxy) for pattern, proxy in proxies.items()}
    return (library.AsyncClient if is_async else library.Client)(transport=pool(None), mounts=mounts)


class Pools:
    """Made on first use, since only a request says which library is in use."""

    def __init__(self, is_async: bool) -> None:
        self._is_async = is_async
        self._clients: dict[tuple[int, Library, bool], Any] = {}  # by process, since a fork shares sockets

    def pool_for(self, request: Request) -> Any:
        """Call this on the stack of the client that sends the request."""
        library = library_of(request)
        key = os.getpid(), library, _caller_trusts_env(library)
        client = self._clients.get(key) or self._clients.setdefault(
            key, _new_client(self._is_async, *key[1:])
        )
        return client._transport_for_url(request.url)

    def close(self) -> None:
        for client in self._take_all():
            client.close()

    async def aclose(self) -> None:
        for client in self._take_all():
            await client.aclose()

    def _take_all(self) -> list[Any]:
        return [self._clients.pop(key) for key in list(self._clients) if key[0] == os.getpid()]
