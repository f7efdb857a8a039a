"""The middleware as a transport uses it."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

from starlette.types import Receive, Scope, Send

from guardmw.asgi.middleware import GuardMiddleware
from guardmw.asgi.unguarded import Sniffer
from guardmw.core import http
from guardmw.settings import Sources
from guardmw.settings.profiles import Profiles
from guardmw.transport._library import Library, Request, Response, library_of, new_decoder, with_body
from guardmw.violations import Unguarded, UnguardedCause

APP_KEY = "guardmw.app"  # in the scope

_BEDROCK_STREAM = "application/vnd.amazon.eventstream"
_BEDROCK_HINT = "Bedrock's binary stream cannot be read; set {route}=off to silence this"


async def _app_in_scope(scope: Scope, receive: Receive, send: Send) -> None:
    await scope[APP_KEY](scope, receive, send)


class TransportMiddleware(GuardMiddleware):
    """Each request brings its own app."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(_app_in_scope, **options)
        if self._error:
            raise self._error

    def _load_profiles(self, keywords: dict[str, Any]) -> Profiles:
        # The reader is the program itself, which may rightly pause in mid-stream for as long as it likes.
        sources = Sources.read(os.environ, keywords)
        return Profiles.load(sources, {"send_timeout": None} | sources.merged(keywords))

    def takes(self, request: Request) -> bool:
        """Whether the request is on a guarded route. No other goes through the middleware."""
        return self._settings.enabled and self._dialect_for(request.method, request.url.path) is not None

    def watch(self, request: Request, response: Response) -> Response:
        """Notice a model's reply on another route, as it is read."""
        path = request.url.path
        if self._settings.enabled and self._is_worth_watching(request.method, path):
            if http.media_type(response.headers.raw) == _BEDROCK_STREAM:
                self._unguarded.report(path, Unguarded(UnguardedCause.UNKNOWN_ROUTE, hint=_BEDROCK_HINT))
            sniffer = self._sniffer(path, UnguardedCause.UNKNOWN_ROUTE)
            sniffer.begin(response.status_code, response.headers.raw)
            if sniffer.is_looking:
                library = library_of(request)
                response.stream = with_body(library, _WatchedBody)(library, response, sniffer)
        return response


class _WatchedBody:
    """A body that passes as it is, sync or async."""

    def __init__(self, library: Library, response: Response, sniffer: Sniffer) -> None:
        self._body = response.stream
        self._sniffer = sniffer
        self._decode = new_decoder(library, response)
        self._decoding_error = library.DecodingError

    def _look_at(self, chunk: bytes) -> bytes:
        if self._sniffer.is_looking:
            with suppress(self._decoding_error):  # the client raises its own
                for piece in takewhile(lambda _: self._sniffer.is_looking, self._decode(chunk)):
                    self._sniffer.feed(piece)
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        return map(self._look_at, self._body)

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._chunks: AsyncIterator[bytes] = aiter(self._body)
        return self

    async def __anext__(self) -> bytes:
        return self._look_at(await anext(self._chunks))

    def close(self) -> None:
        self._body.close()

    async def aclose(self) -> None:
        await self._body.aclose()
