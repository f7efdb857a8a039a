"""Home-made endpoints that stream `data: <token>`. Calls, reasoning and trips become named events."""

import re
from collections.abc import Iterator, Sequence

from guardmw import sse
from guardmw.buffer import TextBuffer
from guardmw.dialects.body import Body
from guardmw.dialects.codec import Codec, Dialect, Note, new_id
from guardmw.dialects.jsonio import dumps, loads
from guardmw.parts import (
    Call,
    Content,
    Failure,
    Finish,
    Output,
    Part,
    Release,
    Request,
    Terminator,
    Thought,
    Usage,
)
from guardmw.sse import Frame

_LINE_END = re.compile(r"\r\n?")


def _encode_text(text: str, event: bytes | None = None) -> bytes:
    return sse.encode(_LINE_END.sub("\n", text).encode(errors="replace"), event)


class TextStream(Codec):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._frame = Frame(b"")
        self._arguments: dict[Call, TextBuffer] = {}
        self._ended = False

    def read(self, frame: Frame) -> list[Part] | None:
        assert frame.data is not None
        self._frame = frame
        if frame.event == b"error":
            return [Failure()]
        if frame.data == b"[DONE]" or frame.event in (b"done", b"end"):
            return [Finish(0, cut=False), Terminator()]
        if frame.event not in (None, b"", b"message") or not frame.data:
            return []
        return [Content(0, frame.data.decode(errors="replace"))]

    def write(self, outputs: Sequence[Output], unchanged: bool) -> bytes:
        frame, self._frame = self._frame, Frame(b"")
        if outputs and isinstance(outputs[-1], Terminator | Failure):
            written = self.insert(outputs) + frame.raw
            self._ended = True
            return written
        if unchanged:
            return frame.raw
        written = self.insert(outputs)
        return written and frame.other_lines + written

    def insert(self, outputs: Sequence[Output]) -> bytes:
        events = []
        for output in outputs:
            if isinstance(output, Content):
                events.append(_encode_text(output.text))
            elif isinstance(output, Thought):
                events.append(_encode_text(output.text, b"reasoning"))
            elif isinstance(output, Release):
                events.append(self._call_event(output))
            elif isinstance(output, Finish) and output.breach:
                events.append(self.soft_ending(output.breach.note(), None))
        return b"".join(events)

    def _call_event(self, release: Release) -> bytes:
        """One event is one whole call, whatever RELEASE says: the dialect has no fragments."""
        call = release.call
        self._arguments.setdefault(call, TextBuffer()).write(release.arguments)
        if not release.last:
            return b""
        text = self._arguments.pop(call).read()
        arguments = loads(text.encode(errors="backslashreplace"))
        event = {"id": call.id or new_id("call_"), "name": call.name}
        return sse.encode(
            dumps({**event, "arguments": text if arguments is None else arguments}), b"tool_call"
        )

    def end_of_body(self) -> list[Part]:
        return [Terminator()]  # but no normal stop: a lost upstream looks the same

    def soft_ending(self, note: Note, usage: Usage | None) -> bytes:
        ended, self._ended = self._ended, True
        return b"" if ended else sse.encode(dumps(note), b"guardmw.trip")

    def error_ending(self, message: str, note: Note, usage: Usage | None) -> bytes:
        return self.soft_ending(note, None)


class PlainText(Dialect):
    name = "text"

    def read_request(self, body: Body) -> Request:
        return Request(expects_calls=True)

    def prompt_texts(self, body: Body) -> Iterator[str]:
        return iter(())

    def stream_codec(self, request: Request) -> Codec:
        return TextStream(request)
