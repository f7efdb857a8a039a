"""A request's way through a guarded client, sync and async. `Relay` has all that does not wait."""

from collections.abc import AsyncIterator, Iterator
from copy import copy
from typing import Any

import anyio

from guardmw.runtime.unguarded import Sniffer
from guardmw.transport._engines import ClientEngine, combine
from guardmw.transport._library import Request, Response, library_of, with_body
from guardmw.transport._loop import may_block, start_in_shared_loop, start_task
from guardmw.transport._relay import ENDED, Relay
from guardmw.transport._unguarded import watch
from guardmw.transport._upstream import AsyncUpstream, SyncUpstream, Upstream
from guardmw.wire.http import Head

# Closing waits this long for the upstream to close and for `on_trip`, since the program may be about to exit.
_CLOSING_SECONDS = 1.0
# In a guarded request's extensions. A guard that is hidden in an inner transport finds the others there.
_GUARDED_BY = "guardmw.engines"


class Guarded:
    """A transport under the settings of `engines`, which go from the outermost guard to the innermost."""

    def __init__(self, engines: list[ClientEngine], inner: Any) -> None:
        self._engines = engines
        self._inner = inner

    def inner_for(self, request: Request) -> Any:
        return self._inner

    def _route(self, request: Request, kind: type[Upstream]) -> tuple[Any, Relay | None, Sniffer | None]:
        """The transport beneath all the guards, and what is to guard or else to watch the request."""
        transport, engines = self, []
        while isinstance(transport, Guarded):
            engines += transport._engines
            transport = transport.inner_for(request)
        applied = request.extensions.get(_GUARDED_BY, [])
        engines = [engine for engine in engines if engine.settings.enabled and engine not in applied]
        if not engines:
            return transport, None, None
        engine, method, path = combine(engines), request.method, request.url.path
        if not (dialect := engine.dialect_for(method, path)):
            return transport, None, engine.sniffer_for(method, path)
        engine.share_with_process()
        onward = copy(request)
        onward.stream, onward.extensions = (
            request.stream,
            {**request.extensions, _GUARDED_BY: applied + engines},
        )
        return transport, Relay(engine, dialect, onward, kind, transport), None


class SyncGuarded(Guarded):
    """Its replies are guarded in the thread that reads them."""

    def handle_request(self, request: Request) -> Response:
        transport, relay, sniffer = self._route(request, SyncUpstream)
        if relay:
            if not may_block():
                raise RuntimeError("an async callback of a sync client cannot use one; make it a plain def")
            with relay.reading_request(rest := iter(request.stream)) as feed:
                for chunk in rest:
                    if not feed(chunk):
                        break
            relay.call_soon = start_in_shared_loop(relay.run)
            body = with_body(library_of(request), _SyncBody)(relay)
            try:
                if isinstance(head := body.read(), Head):
                    return relay.response(head, body)
            except BaseException:
                body.close()
                raise
            request, sniffer = relay.request, relay.exchange.sniffer
        return watch(sniffer, request, transport.handle_request(request))


class AsyncGuarded(Guarded):
    """Its replies are guarded in the task that reads them."""

    async def handle_async_request(self, request: Request) -> Response:
        transport, relay, sniffer = self._route(request, AsyncUpstream)
        if relay:
            with relay.reading_request(rest := aiter(request.stream)) as feed:
                async for chunk in rest:
                    if not feed(chunk):
                        break
            relay.call_soon = start_task(relay.run)
            body = with_body(library_of(request), _AsyncBody)(relay)
            try:
                if isinstance(head := await body.read(), Head):
                    return relay.response(head, body)
            except BaseException:
                await body.aclose()
                raise
            request, sniffer = relay.request, relay.exchange.sniffer
        return watch(sniffer, request, await transport.handle_async_request(request))


class _Body:
    """A guarded response's body. Dropping it unclosed stops the upstream too."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def __del__(self) -> None:
        self._relay.leave()


class _SyncBody(_Body):
    def read(self) -> Any:
        relay = self._relay
        while (output := relay.next_output()) is None:
            if not (relay.patience and relay.upstream.read_here(relay.patience)):
                relay.news.wait()
        return output

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read, b"")

    def close(self) -> None:
        relay = self._relay
        relay.leave()
        if may_block() and relay.stage is not ENDED:
            relay.ended.wait(_CLOSING_SECONDS)


class _AsyncBody(_Body):
    """It is no generator, which would have to be closed in its own task."""

    async def read(self) -> Any:
        while (output := self._relay.next_output()) is None:
            await self._relay.news.wait()
        return output

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> Any:
        if chunk := await self.read():
            return chunk
        raise StopAsyncIteration

    async def aclose(self) -> None:
        relay = self._relay
        relay.leave()
        if relay.stage is not ENDED:
            with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
                await relay.ended.wait()
