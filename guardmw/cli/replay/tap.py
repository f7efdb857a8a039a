"""Listens in between the guard and a dialect's codec."""

from collections.abc import Sequence

from guardmw.buffer import TextBuffer
from guardmw.cli.replay.result import CallLog, ReleasedCall
from guardmw.dialects.codec import Codec, Note
from guardmw.parts import Call, Failure, Finish, Output, Part, Release, Terminator, Usage
from guardmw.sse import Frame


class Tap(Codec):
    """Passes everything on to `codec`, and notes the calls that the client gets whole."""

    def __init__(self, codec: Codec, calls: CallLog) -> None:
        super().__init__(codec.request)
        self.noise_keys, self.keeps_tokens = codec.noise_keys, codec.keeps_tokens
        self.unread = 0  # JSON events that are not in the dialect
        self.finished = self.cut = self.failed = False  # by the server's own word
        self._codec = codec
        self._calls = calls
        self._arguments: dict[Call, TextBuffer] = {}

    def read(self, frame: Frame) -> list[Part] | None:
        parts = self._codec.read(frame)
        self.unread += parts is None and b'{"' in frame.raw
        self._note_endings(parts or ())
        return parts

    def may_skip(self, forwarded: bool) -> bool:
        return self._codec.may_skip(forwarded)

    def end_of_body(self) -> list[Part]:
        self._note_endings(parts := self._codec.end_of_body())
        return parts

    def _note_endings(self, parts: Sequence[Part]) -> None:
        for part in parts:
            self.finished |= isinstance(part, Finish | Terminator | Failure)
            self.cut |= isinstance(part, Finish) and part.cut
            self.failed |= isinstance(part, Failure)

    def write(self, outputs: Sequence[Output], unchanged: bool) -> bytes:
        return self._note_calls(outputs, self._codec.write(outputs, unchanged))

    def insert(self, outputs: Sequence[Output]) -> bytes:
        return self._note_calls(outputs, self._codec.insert(outputs))

    def _note_calls(self, outputs: Sequence[Output], written: bytes) -> bytes:
        self.token_key, self.held = self._codec.token_key, self._codec.held
        for output in outputs:
            if isinstance(output, Release):
                call = output.call
                self._arguments.setdefault(call, TextBuffer()).write(output.arguments)
                if output.last:
                    self._calls.append(ReleasedCall(call.choice, call.name, self._arguments.pop(call).read()))
        return written

    def soft_ending(self, note: Note, usage: Usage | None) -> bytes:
        return self._codec.soft_ending(note, usage)

    def error_ending(self, message: str, note: Note, usage: Usage | None) -> bytes:
        return self._codec.error_ending(message, note, usage)

    def flush(self) -> bytes:
        return self._codec.flush()
