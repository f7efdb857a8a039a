"""Home-made endpoints that stream `data: <token>`. Calls, reasoning and trips become named events."""

import re
from collections.abc import Sequence

from guardmw.buffer import TextBuffer
from guardmw.dialects.base import DONE, Dialect, Reader, Writer, new_id
from guardmw.dialects.body import RequestBody
from guardmw.dialects.framing import Frame, encode_event
from guardmw.dialects.jsonio import dumps, loads
from guardmw.events import (
    AppError,
    Call,
    CallDelta,
    Ending,
    Event,
    Finish,
    ReasoningDelta,
    StreamEnd,
    TextDelta,
)
from guardmw.request import Request

_LINE_END = re.compile(r"\r\n?")


def _encode_text(text: str, name: bytes | None = None) -> bytes:
    return encode_event(_LINE_END.sub("\n", text).encode(errors="replace"), name)


class _TokenReader(Reader):
    """Takes the data of each unnamed event for a token."""

    def read(self, frame: Frame) -> list[Event] | None:
        assert frame.data is not None
        if frame.name == b"error":
            return [AppError()]
        if frame.data == DONE or frame.name in (b"done", b"end"):
            return [Finish(0, cut=False), StreamEnd()]
        if frame.name not in (None, b"", b"message") or not frame.data:
            return []
        return [TextDelta(0, frame.data.decode(errors="replace"))]

    def read_end(self) -> list[Event]:
        return [StreamEnd()]  # but no normal stop: a lost upstream looks the same


class _TokenWriter(Writer):
    """Writes tokens as unnamed events, and all else as named ones."""

    def __init__(self) -> None:
        self._arguments: dict[Call, TextBuffer] = {}
        self._ended = False

    def forward(self, frame: Frame, events: Sequence[Event]) -> bytes:
        self._ended |= _ends(events)
        return frame.raw

    def write(self, frame: Frame | None, events: Sequence[Event]) -> bytes:
        written = b"".join(map(self._encode, events))
        if frame is None:
            return written
        return (
            written + self.forward(frame, events)
            if _ends(events)
            else written and frame.other_lines + written
        )

    def _encode(self, event: Event) -> bytes:
        if isinstance(event, TextDelta):
            return _encode_text(event.text)
        if isinstance(event, ReasoningDelta):
            return _encode_text(event.text, b"reasoning")
        if isinstance(event, CallDelta):
            return self._encode_call(event)
        if isinstance(event, Finish) and event.violation:
            return self.end(Ending(event.violation.wire_details()))
        return b""

    def _encode_call(self, delta: CallDelta) -> bytes:
        """One event is one whole call, whatever RELEASE says: the dialect has no fragments."""
        call = delta.call
        self._arguments.setdefault(call, TextBuffer()).write(delta.arguments)
        if not delta.last:
            return b""
        text = self._arguments.pop(call).read()
        arguments = loads(text.encode(errors="backslashreplace"))
        event = {"id": call.id or new_id("call_"), "name": call.tool}
        return encode_event(
            dumps({**event, "arguments": text if arguments is None else arguments}), b"tool_call"
        )

    def end(self, ending: Ending) -> bytes:
        ended, self._ended = self._ended, True
        return b"" if ended else encode_event(dumps(ending.details), b"guardmw.trip")


def _ends(events: Sequence[Event]) -> bool:
    return bool(events) and isinstance(events[-1], (StreamEnd, AppError))


class PlainText(Dialect):
    """Any route that ROUTES gives this name, with any method and body."""

    name = "text"

    def read_request(self, body: RequestBody, max_tools: float) -> Request:
        return Request(expects_calls=True)

    def reader(self, request: Request, streamed: bool) -> Reader:
        return _TokenReader()

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return _TokenWriter()
