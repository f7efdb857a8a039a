"""Undoes the compression of an upstream that compresses although it was asked not to."""

import zlib
from collections.abc import AsyncIterable, AsyncIterator

from anyio.lowlevel import checkpoint

from guardmw.core.inflating import Inflater


async def inflated(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Raises zlib.error if the body is corrupt, or stops short."""
    inflater = Inflater()
    async for chunk in chunks:
        for piece in inflater.feed(chunk):
            if piece:
                yield piece
            await checkpoint()
    if inflater.is_in_a_member:
        raise zlib.error("the compressed body stops short")
