"""Reads a token without decoding its frame, if the bytes around it are those of the last token.

    data: {"id":"c1","choices":[{"index":0,"delta":{"content":"Hel"}}],"obfuscation":"x7"}
    data: {"id":"c1","choices":[{"index":0,"delta":{"content":"lo,"}}],"obfuscation":"Qk2f"}

A frame is cut into fixed bytes and gaps. A gap takes one JSON value of its own type and nothing else, so any
frame that fits has the same structure, and the reader would make the same of it. Such a frame is a *repeat*.

The reader and the writer miss the repeats. If they keep text, they are later shown all of it in one frame.
"""

import re
from collections.abc import Callable

from msgspec import DecodeError
from msgspec.json import Decoder

from guardmw.dialects.base import Reader, Writer
from guardmw.events import Event, ReasoningDelta, TextDelta
from guardmw.wire.framing import Frame, Framing
from guardmw.wire.jsonio import dumps

Token = TextDelta | ReasoningDelta
Check = Callable[[bytes], object]  # raises unless the bytes fit a gap
# The fixed bytes that part a gap from the token's side, the gap's check, and whether the gap comes first.
Gap = tuple[bytes, Check, bool]

# The keys of every dialect: those that may have the token, and those that change with each token.
_GAPS = re.compile(
    rb'"(?:(?:content|delta|reasoning|reasoning_content|response|summary|text|thinking)"\s*:\s*'
    rb'(?P<token>"(?:[^"\\]|\\.)+")'
    rb'|(?:created_at|event_id|obfuscation)"\s*:\s*(?P<string>"[^"\\]*")'
    rb'|(?:sequence_number|timestamp|token_id)"\s*:\s*(?P<number>\d+)(?=\s*[,}]))'
)
_decode_token = Decoder(str).decode
_CHECKS = {"token": _decode_token, "string": Decoder(str).decode, "number": Decoder(int).decode}
_CR, _LF = b"\r\n"
_MAX_BYTES = 2048  # of a frame; also the most text that gathers before the reader is shown it
_ENOUGH_REPEATS = 4  # fewer save less time than cutting a frame costs


def _check_spaces(value: bytes) -> None:
    if value.strip(b" "):
        raise ValueError


class LastToken:
    """The last frame that went out as it came, while nothing else has reached the reader or the writer."""

    def __init__(self, framing: Framing, reader: Reader, writer: Writer) -> None:
        self.token: Token | None = None
        self._framing, self._reader, self._writer = framing, reader, writer
        self._head = self._tail = b""
        self._size = -1  # of the head and the tail together
        self._gaps: list[Gap] = []  # all but the token's own, from the outside in
        self._repeat = b""  # the latest repeat that has gone out
        self._unheard: str | None = None  # the repeats' text. None if the reader and writer keep no text
        self._repeats = _ENOUGH_REPEATS  # since a frame was last remembered
        # Tokens to skip before a frame is remembered. The stream's first frame may have a BOM.
        self._wait = self._next_wait = 1

    def read(self, raw: bytes) -> Token | None:
        """The token in a repeat. None for any other bytes."""
        token, rest = self.token, raw.removeprefix(self._head).removesuffix(self._tail)
        if not token or len(raw) - len(rest) != self._size or _LF in rest or _CR in rest:
            return None
        try:
            for fixed, check, is_before in self._gaps:
                if is_before:
                    value, _, rest = rest.partition(fixed)
                else:
                    rest, _, value = rest.rpartition(fixed)
                check(value)
                if check is _decode_token and not rest.startswith(value):  # the reader may take either copy
                    return None
            text = _decode_token(rest)
        except (ValueError, DecodeError):  # also for a lone surrogate, which only the reader can keep
            return None
        return type(token)(token.choice, text) if text else None

    def pass_on(self, raw: bytes, token: Token) -> None:
        """The guard has left a repeat as it was, so its bytes go out unread."""
        self._repeats += 1
        if self._unheard is not None:
            self._repeat = raw
            self._unheard += token.text
            if len(self._unheard) > _MAX_BYTES:
                self._catch_up()

    def read_in_full(self, raw: bytes) -> Frame:
        """Decode a repeat that the guard has changed or put off, since the writer needs its frame."""
        self.forget()
        self._reader.read(frame := self._framing.parse(raw))
        return frame

    def forget(self) -> None:
        """Call this before any other use of the reader or the writer, which may have missed some text."""
        self.token = None
        if self._unheard:
            self._catch_up()

    def _catch_up(self) -> None:
        """Show the reader and the writer the text that they missed. Responses needs it for its ending."""
        raw, text, self._unheard = self._repeat, dumps(self._unheard), ""
        for found in reversed([found for found in _GAPS.finditer(raw) if found["token"]]):
            raw = raw[: found.start("token")] + text + raw[found.end() :]
        frame = self._framing.parse(raw)
        self._writer.forward(frame, self._reader.read(frame) or ())

    def remember(self, frame: Frame, token: Event) -> None:
        """Take a frame that the guard has left as it was, and in which the reader found only `token`."""
        if type(token) is not TextDelta and type(token) is not ReasoningDelta:
            return
        if self._wait:
            self._wait -= 1
            return
        # Cutting is wasted on frames that keep changing, as with logprobs, so each miss doubles the wait.
        self._wait = 0 if self._repeats >= _ENOUGH_REPEATS else self._next_wait
        self._next_wait, self._repeats = 2 * self._wait + 1, 0
        if self._writer.may_repeat(frame):
            self.token, self._unheard = token, None if frame.is_routine else ""
            if self.read(frame.raw) != token and not (self._cut(frame) and self.read(frame.raw) == token):
                self.token = None

    def _cut(self, frame: Frame) -> bool:
        """Split a frame into fixed bytes and gaps. False if that cannot be done safely."""
        raw, start, fixed = frame.raw, 0, []
        checks: list[Check] = []
        # After a last CR, an LF may be on its way. Over several lines, a key could be missed.
        if len(raw) > _MAX_BYTES or raw[-1] != _LF or frame.other_lines or _LF in (frame.data or b""):
            return False
        for found in _GAPS.finditer(raw):
            fixed.append(raw[start : found.start(kind := str(found.lastgroup))])
            checks.append(_CHECKS[kind])
            start = found.end()
        rest, brace, end = raw[start:].rpartition(b"}")
        if rest.rstrip(b" ") not in (rest, b""):  # Anthropic's padding
            fixed.append(rest.rstrip(b" "))
            checks.append(_check_spaces)
            rest = b""
        fixed.append(rest + brace + end)
        # With an escape, a key could be spelled so that it is not found, or a string could look like a key.
        if _decode_token not in checks or b"\\" in b"".join(fixed):
            return False
        at = checks.index(_decode_token)
        self._head, self._tail, self._size = fixed[0], fixed[-1], len(fixed[0]) + len(fixed[-1])
        self._gaps = [(fixed[gap + 1], checks[gap], True) for gap in range(at)]
        self._gaps += [(fixed[gap], checks[gap], False) for gap in range(len(checks) - 1, at, -1)]
        return True
