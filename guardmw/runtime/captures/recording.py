"""Keeps the app's bytes until it is known whether the reply went wrong."""

import zlib
from collections.abc import Iterator
from typing import Any

# Bytes are compressed in batches of this size, which takes a fraction of a millisecond.
_BATCH_BYTES = 32 * 1024
# A larger chunk is kept as it is, since compressing it would stall the event loop.
_LARGEST_BATCH = 8 * _BATCH_BYTES


class CaptureBudget:
    """How much more all recordings together may keep in memory."""

    def __init__(self, size: float) -> None:
        self.left = size


class Recording:
    """One run of the app. Events are much alike, so a long stream shrinks to about a tenth."""

    def __init__(self, budget: CaptureBudget, attempt: int) -> None:
        self.attempt = attempt
        self.fault: dict[str, Any] | None = None  # what went wrong, if anything has
        self.size = 0  # of the app's bytes
        self.is_whole = True  # false once it has run out of room
        self._budget = budget
        self._kept = 0
        self._batch = bytearray()
        self._pieces: list[tuple[bytes, bool]] = []  # and whether each is compressed

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.is_whole:
            self._batch += data
            if len(self._batch) >= _BATCH_BYTES:
                self._keep_batch()

    def _keep_batch(self) -> None:
        batch, self._batch = self._batch, bytearray()
        is_compressed = len(batch) <= _LARGEST_BATCH
        piece = zlib.compress(batch, 1) if is_compressed else bytes(batch)
        if len(piece) > self._budget.left:
            self.is_whole = False
            self.free()
            return
        self._pieces.append((piece, is_compressed))
        self._kept += len(piece)
        self._budget.left -= len(piece)

    def pieces(self) -> Iterator[bytes]:
        for piece, is_compressed in self._pieces:
            yield zlib.decompress(piece) if is_compressed else piece
        yield bytes(self._batch)

    def free(self) -> None:
        self._budget.left += self._kept
        self._pieces, self._batch, self._kept = [], bytearray(), 0
