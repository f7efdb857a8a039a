"""Home-made streams of tokens, bare or inside JSON. Calls, reasoning and trips become named events."""

import re
from collections.abc import Sequence
from typing import Any

from guardmw.buffer import TextBuffer
from guardmw.dialects.base import DONE, Dialect, Reader, Writer, new_id
from guardmw.dialects.body import RequestBody
from guardmw.events import (
    Activity,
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
from guardmw.wire.framing import PING_NAMES, Frame, encode_event
from guardmw.wire.jsonio import decode_arguments, dumps, load_event

# The keys that lead from an event's JSON to its token. Empty if that JSON is the token, as a string.
_Path = tuple[str, ...]

_LINE_END = re.compile(r"\r\n?")
_INSIDE_DONE = re.compile(r"(?<=\[)(?=DONE\])")
_TOKEN_EVENTS = (None, b"", b"message", b"token", b"delta", b"chunk", b"text", b"content", b"data")
_ENDING_EVENTS = (b"done", b"end")
_REASONING_EVENTS = (b"reasoning", b"thinking")
_USUAL_PATHS = [(), ("token", "text"), *((key,) for key in ("token", "content", "text", "delta", "response"))]
_GUESSED_EVENTS = 8  # after so many bare tokens, none is taken for JSON
_MAY_OPEN_A_CALL = re.compile(rb"[<\[{(]").search


def _token_at(path: _Path, value: Any) -> str | None:
    for key in path:
        if type(value) is list:
            value = value[int(key)] if key.isdecimal() and int(key) < len(value) else None
        else:
            value = value.get(key) if type(value) is dict else None
    return value if type(value) is str else None


def _with_token(path: _Path, value: Any, token: str, alone: bool = False) -> Any:
    """A copy of an event's JSON, with another token. If that is `alone`, the rest is left out."""
    if not path:
        return token
    key, rest = path[0], path[1:]
    if isinstance(value, dict):
        return {**({} if alone else value), key: _with_token(rest, value[key], token, alone)}
    at = int(key)
    before, after = ([None] * at, []) if alone else (value[:at], value[at + 1 :])
    return [*before, _with_token(rest, value[at], token, alone), *after]


def _encode_text(text: str, name: bytes | None = None) -> bytes:
    """Held tokens go out joined, and must not spell the terminator by that."""
    pieces = _INSIDE_DONE.split(_LINE_END.sub("\n", text))
    return b"".join(encode_event(piece.encode(errors="replace"), name) for piece in pieces)


class _TokenReader(Reader[_Path | None]):
    """Finds each event's token, and leaves its path in `frame.notes`: None for a bare one.

    Without a `path`, the first events show whether the tokens are in one of the usual places in JSON.
    """

    def __init__(self, path: _Path | None) -> None:
        self._is_given = path is not None
        self._paths = _USUAL_PATHS if path is None else [path]  # those that are still possible
        self._wrapped_tokens = 0
        self._bare_tokens = 0

    def read(self, frame: Frame[_Path | None]) -> list[Event] | None:
        assert frame.data is not None
        name = frame.name
        if name == b"error":
            return [AppError()]
        if frame.data == DONE or name in _ENDING_EVENTS:
            return [Finish(0, cut=False), StreamEnd()]
        if name in PING_NAMES or not frame.data:
            return []
        if name not in _TOKEN_EVENTS and (not self._is_given or name in _REASONING_EVENTS):
            return [Activity()]
        if self._paths:
            frame.value = value = load_event(frame.data)
            for path in self._paths:
                if (token := _token_at(path, value)) is not None:
                    self._paths, frame.notes = [path], path
                    self._wrapped_tokens += 1
                    return [TextDelta(0, token)] if token else []
            return self._read_unwrapped(frame.data, value)
        return [TextDelta(0, frame.data.decode(errors="replace"))]

    def _read_unwrapped(self, data: bytes, value: Any) -> list[Event] | None:
        """An event that has no token in any of the places that are still possible."""
        if self._wrapped_tokens and (self._is_given or type(value) is dict):
            return [Activity()]
        # An object with a `name` may be a call in a format that has no markers.
        if self._is_given or self._wrapped_tokens > 1 or (type(value) is dict and "name" not in value):
            return None
        # It may be only a greeting. But inside a call, a bare token that is JSON must not be unwrapped.
        self._bare_tokens += 1
        if self._bare_tokens == _GUESSED_EVENTS or (value is None and _MAY_OPEN_A_CALL(data)):
            self._paths = []
        return [TextDelta(0, data.decode(errors="replace"))]

    def read_end(self) -> list[Event]:
        return [StreamEnd()]  # but no normal stop: a lost upstream looks the same


class _TokenWriter(Writer[_Path | None]):
    """Writes tokens as the app does, and all else as named events."""

    def __init__(self) -> None:
        self._arguments: dict[Call, TextBuffer] = {}
        self._ended = False
        self._name: bytes | None = None  # of the app's latest event that had a token
        self._path: _Path | None = None
        self._value: Any = None

    def forward(self, frame: Frame[_Path | None], events: Sequence[Event]) -> bytes:
        if events and type(events[-1]) is TextDelta:
            self._name, self._path, self._value = frame.name, frame.notes, frame.value
        elif events:
            self._ended |= isinstance(events[-1], (StreamEnd, AppError))
        return frame.raw

    def write(self, frame: Frame[_Path | None] | None, events: Sequence[Event]) -> bytes:
        has_own_event = bool(events) and isinstance(events[-1], StreamEnd | AppError | Activity)
        if frame is None or has_own_event:
            written = b"".join(map(self._encode, events))
            return written + self.forward(frame, events) if frame else written
        if frame.name not in (b"error", *_ENDING_EVENTS) and frame.data != DONE:
            self._name, self._path, self._value = frame.name, frame.notes, frame.value
        written = b"".join(map(self._encode, events))
        # Its other members, such as a finish reason, go out even when all of its token is held.
        if frame.notes and not any(type(event) is TextDelta for event in events) and _has_more(frame):
            written += self._encode_token("")
        return written and frame.other_lines + written

    def _encode_token(self, token: str, is_reasoning: bool = False) -> bytes:
        name = b"reasoning" if is_reasoning else self._name
        if self._path is None:
            return _encode_text(token, name)
        return encode_event(dumps(_with_token(self._path, self._value, token, alone=is_reasoning)), name)

    def _encode(self, event: Event) -> bytes:
        if isinstance(event, TextDelta | ReasoningDelta):
            return self._encode_token(event.text, isinstance(event, ReasoningDelta))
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
        arguments = decode_arguments(self._arguments.pop(call).read())
        event = {"id": call.id or new_id("call_"), "name": call.tool, "arguments": arguments}
        return encode_event(dumps(event), b"tool_call")

    def end(self, ending: Ending) -> bytes:
        ended, self._ended = self._ended, True
        return b"" if ended else encode_event(dumps(ending.details), b"guardmw.trip")


def _has_more(frame: Frame) -> bool:
    value, path = frame.value, frame.notes
    return type(value) is dict and any(member for key, member in value.items() if key != path[0])


class PlainText(Dialect):
    """Any route that ROUTES gives this name, with any method and body."""

    name = "text"
    unknown_hint = "if its tokens are inside JSON, say where, as in {route}=text:token.text"

    def __init__(self, path: str | None = None) -> None:
        self.option = "" if path is None else f":{path}"
        self._path = None if path is None else () if path == "." else tuple(path.removeprefix(".").split("."))
        if self._path and not all(key and not re.search(r"[\s\[\]$]", key) for key in self._path):
            raise ValueError("expected keys with dots between them, as in text:choices.0.text, or text:.")

    def read_request(self, body: RequestBody, max_tools: float) -> Request:
        return Request(expects_calls=True)

    def reader(self, request: Request, streamed: bool) -> Reader:
        return _TokenReader(self._path)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return _TokenWriter()
