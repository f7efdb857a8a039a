"""Cuts a body into frames: server-sent events, lines of JSON, or one document. Their bytes add up to it."""

import re
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar, Generic, cast

from msgspec import Struct
from typing_extensions import TypeVar

from guardmw.wire.jsonio import dumps

BOM = b"\xef\xbb\xbf"

PING_NAMES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")

_FIELDS = (b"data", b"event", b"id", b"retry")
_FIELD = re.compile(rb"(?:%b)?(?:%b)[:\r\n]" % (BOM, b"|".join(_FIELDS)))
_FIELD_STARTS = {(bom + field)[:size] for field in _FIELDS for bom in (b"", BOM) for size in range(9)}
_LINE_END = re.compile(rb"\r\n?|\n")
_EVENT_END = re.compile(rb"\n\n|\n\r\n?|\r\r\n?")
# This also matches data that goes on over several lines, which its user must rule out.
_match_one_event = re.compile(rb"(?:event: ?+(.*+)\n)?+data: ?+((?s:.*))\n\n").fullmatch
_JSON_LINES = re.compile(rb'data: ?\{"[^\r\n]*\}\r?\ndata: ?\{"')  # with no blank line between them
_NOT_SPACE = re.compile(rb"\S")
_CR, _LF = b"\r\n"
_HEAD_BYTES = 4096

Notes = TypeVar("Notes", default=Any)  # each dialect has its own type, which no other layer needs


class Frame(Struct, Generic[Notes]):
    """One event or document. Without `data`, a line between events: a comment, a blank or a stray line."""

    raw: bytes
    data: bytes | None = None
    name: bytes | None = None  # from its `event:` line
    other_lines: bytes = b""  # such as `id:`, to keep when the data is rewritten
    value: Any = None  # the data as the reader decoded it
    notes: Notes = cast(Any, None)  # what the reader found in `value`, for the writer
    is_routine: bool = False  # unless the guard changes it, the writer need not hear of it

    @property
    def is_document(self) -> bool:
        """Whether this is a whole reply, with no framing around its data."""
        return self.raw is self.data

    def rewrite(self) -> None:
        """Bring `raw` up to date after a reader has changed `value`."""
        data = dumps(self.value)
        if self.is_document:
            self.raw = data
        elif self.data and self.raw.startswith(self.data):  # a line of JSON
            self.raw = data + b"\n"
        else:
            self.raw = encode_event(data, self.name, self.other_lines)
        self.data = data


def encode_event(data: bytes, name: bytes | None = None, other_lines: bytes = b"") -> bytes:
    head = other_lines if name is None else b"%bevent: %b\n" % (other_lines, name)
    return b"%bdata: %b\n\n" % (head, data.replace(b"\n", b"\ndata: "))


def begins_like_sse(head: bytes | bytearray) -> bool | None:
    """Whether a line is a field of an event. None if only more bytes can tell."""
    if _FIELD.match(head):
        return True
    return None if len(head) < 9 and bytes(head) in _FIELD_STARTS else False


class Framing(ABC):
    """Keeps the unfinished frame. Its caller bounds that, by `pending_bytes`."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.pending_bytes = 0

    @abstractmethod
    def feed(self, data: bytes) -> list[Frame]:
        """The frames that `data` completes."""

    @abstractmethod
    def parse(self, raw: bytes) -> Frame:
        """`raw` is one whole frame."""

    def take_pending(self) -> bytes:
        """Give up the bytes of the unfinished frame."""
        tail, self._buffer, self.pending_bytes = bytes(self._buffer), bytearray(), 0
        return tail


class StreamFraming(Framing):
    """A body of many frames."""

    media_type: ClassVar[str]
    terminator: ClassVar[bytes]  # of a frame

    @property
    @abstractmethod
    def saw_event(self) -> bool: ...

    @property
    def is_between_lines(self) -> bool:
        """Whether the client would read bytes of ours as the start of a line."""
        return True

    @abstractmethod
    def comment(self) -> bytes:
        """A keep-alive that clients ignore."""


class _Place(Enum):
    """How far a stream has come."""

    START = auto()  # where a BOM may stand
    BEFORE_EVENTS = auto()
    IN_STRAY_LINE = auto()  # whose beginning has gone out
    AFTER_AN_EVENT = auto()
    NOT_EVENTS = auto()  # lines of JSON under SSE's name, which no SSE client can read


_START, _BEFORE_EVENTS, _IN_STRAY_LINE, _AFTER_AN_EVENT, _NOT_EVENTS = _Place


class EventStream(StreamFraming):
    """Server-sent events, by the WHATWG rules.

    Until the first event, a line that is no SSE field goes out as it comes, so that a body of plain text
    is not held back.
    """

    media_type = "text/event-stream"
    terminator = b"\n\n"

    def __init__(self) -> None:
        super().__init__()
        self._place = _START
        self._searched = 0  # so that a large event in small chunks stays linear
        self._saw_id = False
        self._is_clear = True  # the next byte begins a frame
        # Of a recent event: the bytes before its data, the number of all around its data, and its name.
        self._opening, self._around = b"", -1
        self._name: bytes | None = None

    @property
    def saw_event(self) -> bool:
        return self._place is _AFTER_AN_EVENT

    @property
    def is_between_lines(self) -> bool:
        return self._place is not _IN_STRAY_LINE and self._place is not _NOT_EVENTS

    def feed(self, data: bytes) -> list[Frame]:
        # Nearly every chunk is exactly one event, which need not go through the buffer.
        payload = data.removeprefix(self._opening).removesuffix(b"\n\n")
        if (
            len(data) - len(payload) == self._around
            and self._is_clear
            and not (_LF in payload or _CR in payload)
        ):
            return [Frame(data, payload, self._name)]
        lines = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if _CR in data else data
        # After a last CR, an LF that belongs to this event may be on its way.
        if self._is_clear and (event := _match_one_event(lines)) and (lines is data or data[-1] != _CR):
            name, payload = event.groups()
            if _LF not in payload:  # far faster here than in the pattern
                self._place = _AFTER_AN_EVENT
                if (opening := data[: -len(payload) - 2]).endswith(b" ") and lines is data:
                    self._opening, self._around, self._name = opening, len(opening) + 2, name
                return [Frame(data, payload, name)]
        buffer, frames = self._buffer, []
        buffer += data
        while buffer and (frame := self._next_frame()):
            frames.append(frame)
        self.pending_bytes = len(buffer)
        self._is_clear = not buffer and self.is_between_lines
        return frames

    def _next_frame(self) -> Frame | None:
        buffer = self._buffer
        if self._place in (_START, _BEFORE_EVENTS) and _JSON_LINES.match(buffer, 0, _HEAD_BYTES):
            self._place = _NOT_EVENTS
        if self._place is _NOT_EVENTS:
            return Frame(self._take(len(buffer)))
        is_event = self._place is not _IN_STRAY_LINE and begins_like_sse(buffer)
        if is_event is None:
            return None
        # A keep-alive comment need not be followed by a blank line, so each such line is a frame.
        end = (_EVENT_END if is_event else _LINE_END).search(buffer, self._searched)
        # After CR LF CR the last LF is on its way, and must stay with its event.
        if end and not (end.end() == len(buffer) and buffer.endswith(b"\r\n\r")):
            raw = self._take(end.end())
            frame = self.parse(raw) if is_event else Frame(raw)
            self._place = _AFTER_AN_EVENT if self.saw_event or frame.data is not None else _BEFORE_EVENTS
            return frame
        if not (is_event or self.saw_event or (self.is_between_lines and buffer.startswith(b":"))):
            self._place = _IN_STRAY_LINE
            return Frame(self._take(len(buffer)))
        self._searched = max(0, len(buffer) - 3)
        return None

    def _take(self, size: int) -> bytes:
        raw = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        self._searched = 0
        return raw

    def parse(self, raw: bytes) -> Frame:
        data, other_lines, name = [], [], None
        for line in (raw.removeprefix(BOM) if self._place is _START else raw).splitlines():
            field, _, value = line.partition(b":")
            if field == b"data":
                data.append(value.removeprefix(b" "))
            elif field == b"event":
                name = value.removeprefix(b" ")
            elif line:
                other_lines.append(line + b"\n")
                self._saw_id |= field == b"id"
        return Frame(raw, b"\n".join(data) if data else None, name, b"".join(other_lines))

    def comment(self) -> bytes:
        if not self.is_between_lines:
            return b""
        # Clients that split on blank lines want one, but once it has seen an `id:`
        # the OpenAI SDK takes a blank line for an event and fails to decode it.
        return b": keep-alive\n" if self._saw_id else b": keep-alive\n\n"


class BlankLineEventStream(EventStream):
    """For clients that take a comment for broken JSON, as google-genai does."""

    def comment(self) -> bytes:
        return b"\n" if self.is_between_lines else b""


class JsonLines(StreamFraming):
    """One JSON object on each line."""

    media_type = "application/x-ndjson"
    terminator = b"\n"

    def __init__(self) -> None:
        super().__init__()
        self._saw_line = False

    @property
    def saw_event(self) -> bool:
        return self._saw_line

    def feed(self, data: bytes) -> list[Frame]:
        frames, start = [], 0
        while end := data.find(b"\n", start) + 1:
            line, start = data[start:end], end
            frames.append(self.parse(self.take_pending() + line if self.pending_bytes else line))
        if start < len(data):
            self._buffer += data[start:]
            self.pending_bytes = len(self._buffer)
        return frames

    def parse(self, raw: bytes) -> Frame:
        if raw.isspace():
            return Frame(raw)
        self._saw_line = True
        return Frame(raw, raw[:-1])

    def comment(self) -> bytes:
        return b" "  # which joins the next line. An empty line would be read as broken JSON


class NotOneDocument(Exception):
    """A body that began with `{` has turned out to be a series of lines."""


class _Line(Enum):
    """How far a body that began with `{` has been judged."""

    FIRST = auto()
    AFTER_CLOSED = auto()  # the first line ended with `}`
    AFTER_OPEN = auto()
    ANY = auto()  # it is one document


class Document(Framing):
    """One JSON object, which is a frame only when the body has ended.

    With `expected_member`, a first line that is an object without that member is taken for a stray line
    at once. Otherwise what follows the first line decides.
    """

    def __init__(self, expected_member: bytes | None) -> None:
        super().__init__()
        self._expected_member = expected_member
        self._searched = 0
        self._line = _Line.FIRST

    def feed(self, data: bytes) -> list[Frame]:
        self._buffer += data
        self.pending_bytes = len(self._buffer)
        if self._line is _Line.FIRST:
            self._read_first_line()
        if self._line in (_Line.AFTER_CLOSED, _Line.AFTER_OPEN):
            self._read_second_line()
        return []

    def parse(self, raw: bytes) -> Frame:
        return Frame(raw, raw)

    def _read_first_line(self) -> None:
        buffer = self._buffer
        start = buffer.find(b"{")
        end = buffer.find(b"\n", max(start, self._searched))
        self._searched = len(buffer) if end < 0 else end
        if end >= 0:
            closes = buffer[max(start, end - 64) : end].rstrip().endswith(b"}")
            self._line = _Line.AFTER_CLOSED if closes else _Line.AFTER_OPEN
            if closes and self._expected_member and buffer.find(self._expected_member, 0, end) < 0:
                raise NotOneDocument

    def _read_second_line(self) -> None:
        found = _NOT_SPACE.search(self._buffer, self._searched)
        self._searched = found.start() if found else len(self._buffer)
        line = self._buffer[self._searched : self._searched + 16]
        if found and (is_event := begins_like_sse(line)) is not None:
            if is_event or (self._line is _Line.AFTER_CLOSED and line[0] not in b",]}"):
                raise NotOneDocument
            self._line = _Line.ANY
