"""Server-sent events, framed by the WHATWG rules. The frames' raw bytes add up to the input."""

import re
from collections.abc import Iterator

from msgspec import Struct

_BOM = b"\xef\xbb\xbf"
_LINE_END = re.compile(rb"\r\n?|\n")
_EVENT_END = re.compile(rb"\n\n|\n\r\n?|\r\r\n?")
_COMMENT_OR_BLANK = b":\r\n"
_FIELDS = (b"data", b"event", b"id", b"retry")
_JSON_LINES = re.compile(rb'data: ?\{"[^\r\n]*\}\r?\ndata: ?\{"')
HEAD_BYTES = 4096


class Frame(Struct, gc=False):
    """One event; or a comment or blank line between events, which has no `data`."""

    raw: bytes
    data: bytes | None = None
    event: bytes | None = None
    other_lines: bytes = b""  # such as `id:`, to keep when the data is rewritten


class EventTooLarge(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


def encode(data: bytes, event: bytes | None = None, other_lines: bytes = b"") -> bytes:
    head = other_lines if event is None else b"%bevent: %b\n" % (other_lines, event)
    return b"%bdata: %b\n\n" % (head, data.replace(b"\n", b"\ndata: "))


class Framer:
    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._searched = 0  # so that a large event in small chunks stays linear
        self._at_start = True
        self.saw_id = False

    @property
    def pending(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Yield each frame that `data` completes. Raise EventTooLarge at one over the limit."""
        buffer = self._buffer
        buffer += data
        while buffer and (end := self._frame_end()):
            if end > self._limit:
                raise EventTooLarge(end)
            raw = bytes(buffer[:end])
            del buffer[:end]
            self._searched = 0
            yield self.parse(raw)
        if len(buffer) > self._limit:
            raise EventTooLarge(len(buffer))

    def could_be_events(self, more: bytes) -> bool:
        """False if, with `more`, the stream proves to be plain text or lines of JSON under SSE's name."""
        if len(self._buffer) > HEAD_BYTES:
            return True
        head = bytes(self._buffer) + more
        if _BOM.startswith(head):
            return True
        head = head.removeprefix(_BOM)
        begins_well = head[:1] in _COMMENT_OR_BLANK or any(
            field.startswith(head[: len(field)]) for field in _FIELDS
        )
        return begins_well and not _JSON_LINES.match(head)

    def close(self) -> bytes:
        """Give up the event that the stream left unfinished."""
        tail = bytes(self._buffer)
        self._buffer = bytearray()
        return tail

    def _frame_end(self) -> int:
        buffer = self._buffer
        # A keep-alive comment need not be followed by a blank line, so it is a frame by itself.
        pattern = _LINE_END if buffer[0] in _COMMENT_OR_BLANK else _EVENT_END
        found = pattern.search(buffer, self._searched)
        if found is None or (found.end() == len(buffer) and buffer.endswith(b"\r\n\r")):
            # In the second case the LF is on its way, and must stay with its event.
            self._searched = max(0, len(buffer) - 3)
            return 0
        return found.end()

    def parse(self, raw: bytes) -> Frame:
        lines = (raw.removeprefix(_BOM) if self._at_start else raw).splitlines()
        self._at_start = False
        data = []
        event = None
        other_lines = []
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"data":
                data.append(value.removeprefix(b" "))
            elif name == b"event":
                event = value.removeprefix(b" ")
            elif line:
                other_lines.append(line + b"\n")
                self.saw_id |= name == b"id"
        return Frame(raw, b"\n".join(data) if data else None, event, b"".join(other_lines))

    def keep_alive(self) -> bytes:
        # Clients that split on blank lines want one, but once it has seen an `id:`
        # the OpenAI SDK takes a blank line for an event and fails to decode it.
        return b": keep-alive\n" if self.saw_id else b": keep-alive\n\n"
