"""Undoes the compression of an upstream that compresses although it was asked not to."""

import zlib
from collections.abc import AsyncIterable, AsyncIterator

from anyio.lowlevel import checkpoint

from guardmw.core.http import GZIP_OR_ZLIB

_PIECE_BYTES = 64 * 1024  # a small chunk can inflate to any size


def _has_header(first_byte: int) -> bool:
    """Of gzip or of zlib. Some servers send `deflate` bare."""
    return first_byte == 0x1F or first_byte & 0x0F == 8


async def inflated(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Raises zlib.error if the body is corrupt, or stops short."""
    inflater = None
    async for chunk in chunks:
        data, piece = chunk, b""
        while data or len(piece) == _PIECE_BYTES:
            if inflater is None or inflater.eof:  # gzip may have several members
                if not data:
                    break
                inflater = zlib.decompressobj(GZIP_OR_ZLIB if _has_header(data[0]) else -zlib.MAX_WBITS)
            if piece := inflater.decompress(data, _PIECE_BYTES):
                yield piece
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            await checkpoint()
    if inflater and not inflater.eof:
        raise zlib.error("the compressed body stops short")
