"""The body that is a name and then a literal which is not JSON."""

from collections.abc import Callable
from dataclasses import dataclass
from json.encoder import encode_basestring

from guardmw.parsers.bodies.python_text import StrayQuotes
from guardmw.parsers.bodies.scalars import PythonTranscoder, VerbatimTranscoder
from guardmw.parsers.bodies.transcoder import Transcoder
from guardmw.parsers.cursor import Cursor, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.events import Arguments, MeasuredEvent
from guardmw.parsers.overrun import Punctuation
from guardmw.parsers.rows import CallSyntax, Spellings, check_markers, spellings


def read_literal(
    cursor: Cursor, transcoder: Transcoder, write: Callable[[str], None], *, is_arguments: bool
) -> Reading[None]:
    scanned: int | None = None  # how far the shortcut got in a token that it then declined

    def shortcut(token: str) -> list[MeasuredEvent] | None:
        nonlocal scanned
        if (lead := transcoder.end_lead) and lead not in token and "\\" not in token:
            return [Arguments(encode_basestring(token)[1:-1])]
        stop = transcoder.scan(token)
        if stop < len(token) or transcoder.done:
            scanned = stop
            return None
        json = transcoder.take()
        return [Arguments(json)] if json else []

    while True:
        cursor.at = transcoder.scan(cursor.text, cursor.at) if scanned is None else scanned
        scanned = None
        write(transcoder.take())
        if transcoder.fault:
            raise Mismatch(transcoder.fault)
        if transcoder.done:
            return
        yield shortcut if is_arguments else None


@dataclass(frozen=True)
class LiteralCall(CallSyntax):
    """`tide_at(port="Vik")` in Python, or with a `delimiter` Gemma's `tide_at{port:<|"|>Vik<|"|>}`."""

    # What comes before the name, if anything.
    prefix: Spellings = ()
    # The marker at both ends of a string. It begins with `<`.
    delimiter: str = ""
    # The closer of a template that writes Python strings without escaping their quotes.
    stray_quotes_until: str = ""

    def __post_init__(self) -> None:
        check_markers(
            prefix=self.prefix, delimiter=self.delimiter, stray_quotes_until=self.stray_quotes_until
        )
        if self.delimiter[:1] not in ("", "<"):
            raise ValueError("delimiter must begin with <")

    @property
    def leads(self) -> tuple[str, ...]:  # type: ignore[override]
        return spellings(self.prefix)

    @property
    def chains(self) -> bool:  # type: ignore[override]
        return not self.delimiter

    @property
    def punctuation(self) -> Punctuation:  # type: ignore[override]
        return Punctuation("}])", ":" if self.delimiter else "=", self.delimiter)

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        if self.prefix:
            yield from cursor.take(cursor.markers(*self.leads))
            yield from cursor.skip_space()
        name = yield from call.read_name()
        if (yield from cursor.skip_space()) not in ("({" if self.delimiter else "("):
            raise Mismatch("no arguments follow the name")
        call.start(name)
        yield from read_literal(cursor, self._transcoder(cursor, call), call.write, is_arguments=True)

    def _transcoder(self, cursor: Cursor, call: CallCandidate) -> Transcoder:
        if self.delimiter:
            return VerbatimTranscoder(cursor.raw.stats, self.delimiter, cursor.markers(self.delimiter))
        stray_quotes = None
        if self.stray_quotes_until:
            stray_quotes = StrayQuotes(self.stray_quotes_until, call.parameters.declares, call.is_declared)
        return PythonTranscoder(cursor.raw.stats, is_arguments=True, stray_quotes=stray_quotes)
