"""Notices a model's reply to a request that is not guarded, as the client reads it."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import suppress
from itertools import takewhile

from guardmw.runtime.unguarded import Sniffer
from guardmw.transport._library import Library, Request, Response, library_of, new_decoder, with_body


def watch(sniffer: Sniffer | None, request: Request, response: Response) -> Response:
    if sniffer:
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
        if self._sniffer.is_looking and chunk:
            with suppress(self._decoding_error):  # the client will raise this too, when it inflates
                for piece in takewhile(lambda _: self._sniffer.is_looking, self._decode(chunk)):
                    self._sniffer.feed(piece)
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        return map(self._look_at, self._body)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._body)
        try:
            async for chunk in chunks:
                yield self._look_at(chunk)
        finally:
            if isinstance(chunks, AsyncGenerator):  # as httpx2 does when a reader stops early
                await chunks.aclose()

    def close(self) -> None:
        self._body.close()

    async def aclose(self) -> None:
        await self._body.aclose()
