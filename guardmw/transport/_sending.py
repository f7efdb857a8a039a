"""A request's way through a guarded client, sync and async. What the two have in common is in `Relay`."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import anyio

from guardmw.runtime.unguarded import Sniffer
from guardmw.transport._engines import ClientEngine, combine
from guardmw.transport._library import Request, Response, with_body, with_extension
from guardmw.transport._loop import may_block, start_in_shared_loop, start_task
from guardmw.transport._relay import ENDED, Relay
from guardmw.transport._unguarded import watch
from guardmw.transport._upload import is_for_another_api
from guardmw.transport._upstream import AsyncUpstream, SyncUpstream, Upstream
from guardmw.violations import UnguardedCause
from guardmw.wire.http import Head

# Closing waits this long for the upstream to close and for `on_trip`, since the program may be about to exit.
_CLOSING_SECONDS = 1.0
# This extension of a request lists the engines that guard it. A guard that is hidden inside someone else's
# transport reads the list, so as not to do their work again.
_GUARDED_BY = "guardmw.engines"


class Guarded:
    """A transport under the settings of `engines`, which go from the outermost guard to the innermost."""

    def __init__(self, engines: list[ClientEngine], inner: Any) -> None:
        self._engines = engines
        self._inner = inner

    def inner_for(self, request: Request) -> Any:
        return self._inner

    def _route(self, request: Request, kind: type[Upstream]) -> tuple[Any, Relay | None, Sniffer | None]:
        """The transport beneath all the guards, and a relay if the request is to be guarded.

        If the request goes unguarded, the sniffer logs a response that proves to be a model's.
        """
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
        sniffer = Sniffer(engine.unguarded, path, UnguardedCause.UNKNOWN_REQUEST)
        if is_for_another_api(dialect, request):
            return transport, None, sniffer
        engine.share_with_process()
        onward = with_extension(request, _GUARDED_BY, applied + engines)
        return transport, Relay(engine, dialect, onward, kind, transport), sniffer


class SyncGuarded(Guarded):
    """Its replies are guarded in the thread that reads them."""

    def handle_request(self, request: Request) -> Response:
        transport, relay, sniffer = self._route(request, SyncUpstream)
        if relay:
            with relay.upload(chunks := iter(request.stream)) as upload:
                for chunk in chunks:
                    if not upload.feed(chunk):
                        break
            if not upload.is_for_another_api and (response := self._respond(relay)):
                return response
            request, sniffer = relay.request, sniffer if upload.is_for_another_api else relay.exchange.sniffer
        return watch(sniffer, request, transport.handle_request(request))

    def _respond(self, relay: Relay) -> Response | None:
        """None if admission leaves the request unguarded."""
        try:
            if not may_block():
                raise RuntimeError(
                    "an async callback of a sync client cannot ask a model; make it a plain def"
                )
            start_in_shared_loop(relay.run)
        except RuntimeError:
            relay.exchange.free_request()
            raise
        body = with_body(relay.library, _SyncBody)(relay)
        try:
            return relay.response(head, body) if isinstance(head := body.read(), Head) else None
        except BaseException:
            body.close()
            raise


class AsyncGuarded(Guarded):
    """Its replies are guarded in the task that reads them."""

    async def handle_async_request(self, request: Request) -> Response:
        transport, relay, sniffer = self._route(request, AsyncUpstream)
        if relay:
            with relay.upload(chunks := aiter(request.stream)) as upload:
                async for chunk in chunks:
                    if not upload.feed(chunk):
                        break
            if not upload.is_for_another_api and (response := await self._respond(relay)):
                return response
            request, sniffer = relay.request, sniffer if upload.is_for_another_api else relay.exchange.sniffer
        return watch(sniffer, request, await transport.handle_async_request(request))

    async def _respond(self, relay: Relay) -> Response | None:
        """None if admission leaves the request unguarded."""
        start_task(relay.run)
        body = with_body(relay.library, _AsyncBody)(relay)
        try:
            return relay.response(head, body) if isinstance(head := await body.read(), Head) else None
        except BaseException:
            await body.aclose()
            raise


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
        try:
            yield from iter(self.read, b"")
        finally:  # a reader that drops its iterator frees the connection, as it does without the guard
            self._relay.leave()

    def close(self) -> None:
        relay = self._relay
        relay.leave()
        if may_block() and relay.stage is not ENDED:
            relay.ended.wait(_CLOSING_SECONDS)


class _AsyncBody(_Body):
    """This is no async generator, since a reader that stops early would leave one unclosed."""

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
