"""Text that grows a token at a time, stored at about one byte of memory per UTF-8 byte."""

# A list of tokens takes 15 times their size, and one growing bytearray over-allocates by an eighth.
_BLOCK_BYTES = 8192
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


class TextBuffer:
    """Text that changes only at its end. `size` is in UTF-8 bytes."""

    __slots__ = ("_blocks", "_tail", "size")

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._tail = bytearray()
        self.size = 0

    def write(self, text: str) -> int:
        """Return the number of bytes added."""
        try:
            data = text.encode()
        except UnicodeEncodeError:
            data = text.encode("utf-8", "surrogatepass")
        tail = self._tail
        tail += data
        if len(tail) > _BLOCK_BYTES:
            self._blocks.append(bytes(tail))
            tail.clear()
        self.size += (size := len(data))
        return size

    def read(self) -> str:
        return b"".join([*self._blocks, self._tail]).decode("utf-8", "surrogatepass")

    def head(self, size: int) -> str:
        """About the first `size` bytes, less a character that they would split."""
        pieces = [*self._blocks[: size // _BLOCK_BYTES + 1], bytes(self._tail)]
        return b"".join(pieces)[:size].decode(errors="ignore")

    def tail(self, size: int) -> str:
        """About the last `size` bytes, less a character that they would split."""
        pieces = [*self._blocks[-(size // _BLOCK_BYTES + 1) :], bytes(self._tail)]
        data = b"".join(pieces)[-size:] if size > 0 else b""
        return data.lstrip(_CONTINUATION_BYTES).decode("utf-8", "surrogatepass")

    def take_back(self, size: int) -> None:
        """Remove the last `size` bytes."""
        self.size -= size
        while size > len(self._tail):
            size -= len(self._tail)
            self._tail = bytearray(self._blocks.pop())
        del self._tail[len(self._tail) - size :]

    def clear(self) -> None:
        self._blocks, self._tail, self.size = [], bytearray(), 0
