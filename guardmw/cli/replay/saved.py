"""Files as people save them, read as text a block at a time."""

import codecs
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import BinaryIO

STDIN = "-"
BLOCK = 64 * 1024

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_COMPRESSED = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<xz>\xfd7zXZ)|(?P<bzip2>BZh\d1AY&SY)"
    rb"|(?P<zip>PK\x03\x04)|(?P<deflate>\x78[\x01\x9c\xda])"
)
_CONTENT_ENCODING = re.compile(rb"^content-encoding: *(?!identity)(\w{1,20})", re.IGNORECASE | re.MULTILINE)
_BINARY = re.compile(r"[\0-\x06\x0e-\x1a]")

# CR CR LF is what an editor makes of headers, which had CRLF to begin with.
_LINE_END = r"(?>\r{0,2}\n|\r)"
_HEADERS = re.compile(
    rf"\s*+HTTP/\d(?:\.\d)? (\d{{3}})[^\r\n]*+"
    rf"(?:{_LINE_END}(?!data:|event:)[\w-]++:[^\r\n]*+|{_LINE_END}[ \t]++[^\r\n]++)*+"
    rf"(?:[ \t]*+{_LINE_END}){{0,2}}"
)


class Unreadable(Exception):
    """A file cannot be replayed. The message says why, and follows the file's name."""


class Text:
    """Text that can be looked at before it is read."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self._blocks = iter(blocks)
        self._buffer = ""
        self._at = 0

    def peek(self, size: int = BLOCK) -> str:
        if (missing := self._at + size - len(self._buffer)) > 0:
            pieces = [self._buffer[self._at :]]
            while missing > 0 and (block := next(self._blocks, None)) is not None:
                pieces.append(block)
                missing -= len(block)
            self._buffer, self._at = "".join(pieces), 0
        return self._buffer[self._at : self._at + size]

    def read(self, size: int = BLOCK) -> str:
        text = self.peek(size)
        self._at += len(text)
        return text

    def pieces(self, size: int = BLOCK) -> Iterator[str]:
        """The rest, cut at the same places however the file was encoded."""
        while piece := self.read(size):
            yield piece


@contextmanager
def open_saved(name: str, on_read: Callable[[int, int], None] = lambda done, total: None) -> Iterator[Text]:
    """Yield a file's text, less any HTTP headers. `on_read` gets the bytes so far, and the size or 0."""
    try:
        source = nullcontext(sys.stdin.buffer) if name == STDIN else open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise Unreadable(f"cannot read it: {error.strerror}") from None
    with source as file:
        text = Text(_decode(_read_blocks(file, on_read)))
        head = text.peek()
        if len(_BINARY.findall(head)) > max(8, len(head) / 10):
            raise Unreadable("it is binary, not text")
        status = _skip_headers(text)
        if status and not status.startswith("2"):
            raise Unreadable(f"the response has status {status}, and only a 2xx response is guarded")
        if len(head := text.peek()) < BLOCK and not head.strip():
            raise Unreadable("it has headers but no body" if status else "it is empty")
        yield text


def _read_blocks(file: BinaryIO, on_read: Callable[[int, int], None]) -> Iterator[bytes]:
    done = 0
    try:
        total = 0 if file is getattr(sys.stdin, "buffer", None) else os.fstat(file.fileno()).st_size
        while block := file.read(BLOCK):
            on_read(done, total)
            done += len(block)
            yield block
    except OSError as error:
        raise Unreadable(f"cannot read it: {error.strerror}") from None


def _decode(blocks: Iterator[bytes]) -> Iterator[str]:
    """A character that the file's end cuts in two is dropped, as in a capture that was interrupted."""
    head = block = next(blocks, b"")
    if packed := _COMPRESSED.match(head):
        raise Unreadable(f"it is compressed ({packed.lastgroup}); unpack it first")
    encoding = _encoding(head)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        while block:
            text = decoder.decode(block)
            yield text.lstrip("\ufeff") if block is head else text
            line += text.count("\n")
            block = next(blocks, b"")
    except UnicodeDecodeError as error:
        if head.startswith(b"HTTP/") and (header := _CONTENT_ENCODING.search(head)):
            problem = f"its body is compressed ({header[1].decode()}); save it with curl --compressed"
        elif encoding == "utf-8" and b"\0" in head:
            problem = "it is binary, not text"
        else:
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            problem = f"line {line} is not UTF-8 or UTF-16 text; if the file is text, save it as UTF-8"
        raise Unreadable(problem) from None


def _encoding(head: bytes) -> str:
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    # Without a BOM, UTF-16 shows in the zero half of each ASCII character. Mostly CJK text has few.
    even, odd = head[::2].count(0), head[1::2].count(0)
    many = max(even, odd) > len(head) / 8
    if max(even, odd) > 4 * min(even, odd) and (many or "\ufffd" in head.decode(errors="replace")[:-1]):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _skip_headers(text: Text) -> str | None:
    """Skip what `curl -i` puts on top, a block for each interim response too, and give the last status."""
    status = None
    while found := _HEADERS.match(text.peek()):
        status = found[1]
        text.read(found.end())
    return status
