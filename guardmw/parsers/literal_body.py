"""The body that is a name and then a literal which is not JSON."""

from collections.abc import Callable
from dataclasses import dataclass
from json.encoder import encode_basestring

from guardmw.parsers.cursor import Cursor, Markers, Mismatch, Reading, markers
from guardmw.parsers.events import Arguments, Event
from guardmw.parsers.literals import PythonTranscoder, VerbatimTranscoder
from guardmw.parsers.output import Call
from guardmw.parsers.overrun import Syntax
from guardmw.parsers.python_text import StrayQuotes
from guardmw.parsers.rows import Body, Spellings, check_markers, spellings
from guardmw.parsers.transcoder import Transcoder


def read_literal(
    cursor: Cursor, transcoder: Transcoder, write: Callable[[str], None], *, is_arguments: bool
) -> Reading[None]:
    scanned: int | None = None  # how far the shortcut got in a token that it then declined

    def shortcut(token: str) -> list[Event] | None:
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
class LiteralCall(Body):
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
    def syntax(self) -> Syntax:  # type: ignore[override]
        return Syntax("}])", ":" if self.delimiter else "=", self.delimiter)

    def read(self, cursor: Cursor, call: Call, closers: Markers) -> Reading[None]:
        if self.prefix:
            yield from cursor.take(markers(*self.leads))
            yield from cursor.skip_space()
        name = yield from call.read_name()
        if (yield from cursor.skip_space()) not in ("({" if self.delimiter else "("):
            raise Mismatch("no arguments follow the name")
        call.start(name)
        yield from read_literal(cursor, self._transcoder(cursor, call), call.write, is_arguments=True)

    def _transcoder(self, cursor: Cursor, call: Call) -> Transcoder:
        if self.delimiter:
            return VerbatimTranscoder(cursor.tape.measure, self.delimiter)
        stray_quotes = None
        if self.stray_quotes_until:
            stray_quotes = StrayQuotes(self.stray_quotes_until, call.parameters.declares, call.is_declared)
        return PythonTranscoder(cursor.tape.measure, is_arguments=True, stray_quotes=stray_quotes)
