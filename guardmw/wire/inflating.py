"""Undoes gzip and deflate, in every form that servers and clients accept."""

import zlib
from collections.abc import Iterator

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32  # tells zlib to take either
_INPUT_BYTES = 16 * 1024  # zlib copies the unread input for each piece and each member
_PIECE_BYTES = 64 * 1024  # a small chunk can inflate to any size


def _has_header(first_byte: int) -> bool:
    """Of gzip or of zlib. Some send `deflate` bare."""
    return first_byte == 0x1F or first_byte & 0x0F == 8


class Inflater:
    """Inflates one body, a bounded piece at a time. gzip may have several members, padded with zeros."""

    def __init__(self) -> None:
        self.members = 0  # that have begun
        self._member = zlib.decompressobj()

    @property
    def is_in_a_member(self) -> bool:
        return self.members > 0 and not self._member.eof

    def feed(self, chunk: bytes | bytearray) -> Iterator[bytes]:
        """Pieces may be empty. Raises zlib.error if the body is corrupt."""
        for start in range(0, len(chunk), _INPUT_BYTES):
            yield from self._inflate(bytes(chunk[start : start + _INPUT_BYTES]))

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or len(piece) == _PIECE_BYTES:
            if not self.is_in_a_member:
                if not (data := data.lstrip(b"\0") if self.members else data):
                    return
                self.members += 1
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB if _has_header(data[0]) else -zlib.MAX_WBITS)
            yield (piece := self._member.decompress(data, _PIECE_BYTES))
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
