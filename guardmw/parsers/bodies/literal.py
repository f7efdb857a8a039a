"""The body that is a name and then a literal which is not JSON."""

import re
from dataclasses import dataclass

from guardmw.parsers.bodies.gemma import GemmaTranscoder
from guardmw.parsers.bodies.json_values import read_arguments
from guardmw.parsers.bodies.python import PythonTranscoder
from guardmw.parsers.bodies.python_text import StrayQuotes
from guardmw.parsers.bodies.transcoder import read_literal
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.lookahead import SPACE, WORD, Lookahead
from guardmw.parsers.overrun import Punctuation
from guardmw.parsers.quotations import RawSyntax, any_of
from guardmw.parsers.rows import CallSyntax, Spellings, check_markers, spellings

# `tide_at({"days": 2})`, up to the first key.
_DICT_OF_ARGUMENTS = Lookahead((r"\(", SPACE, r"\{", SPACE, "[\"']", f"({WORD})", "[\"']"))
# `tide_at(days=2)` or `tide_at{days=2}`, in a syntax that has colons.
_FIRST_KEYWORD = Lookahead(("[({]", SPACE, f"({WORD})", SPACE, "="))


@dataclass(frozen=True)
class LiteralCall(CallSyntax):
    """`tide_at(port="Vik")` in Python, or with a `delimiter` Gemma's `tide_at{port:<|"|>Vik<|"|>}`."""

    # What comes before the name, if anything.
    prefix: Spellings = ()
    # The marker at both ends of a string. It begins with `<`.
    delimiter: str = ""
    # The closer of a template that writes Python strings without escaping their quotes.
    stray_quotes_until: str = ""
    # Whether a template may put the delimiter around any argument, so that the schema must give the type.
    delimits_all: bool = False

    def __post_init__(self) -> None:
        check_markers(self, "prefix", "delimiter", "stray_quotes_until")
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

    @property
    def raw_syntax(self) -> RawSyntax | None:
        if not self.delimiter:
            return None
        delimiter = re.escape(self.delimiter)
        return RawSyntax(
            initials="<})",
            before_name=f"{any_of(self.leads)}?+",
            after_name="[{(]",
            last_closer=rf"(?:{delimiter}{SPACE})?+[}})](?!{SPACE}\Z)",
            mention=rf"(?<![:,\[{{])(?<![:,] ){delimiter}(?!{SPACE}(?:[,:\]}})<]|{WORD}[:=]|\Z))",
        )

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        if self.prefix:
            yield from cursor.take(cursor.markers(*self.leads))
            yield from cursor.skip_space()
        name = yield from call.read_name()
        if (yield from cursor.skip_space()) not in ("({" if self.delimiter else "("):
            raise Mismatch("no arguments follow the name")
        if self.delimiter:
            yield from self._read_gemma(cursor, call, name, closers)
        else:
            call.start(name)
            yield from self._read_python(cursor, call)

    def _read_python(self, cursor: Cursor, call: CallCandidate) -> Reading[None]:
        # Unless its key is a parameter, the dict may be the value of one.
        if (found := (yield from _DICT_OF_ARGUMENTS.peek(cursor))) and call.parameters.declares(found[1]):
            call.repair("expected a key")
            cursor.at += 1
            yield from read_arguments(cursor, call)
            yield from cursor.expect(")")
            return
        stray_quotes = None
        if self.stray_quotes_until:
            stray_quotes = StrayQuotes(self.stray_quotes_until, call.parameters.declares, call.is_declared)
        transcoder = PythonTranscoder(cursor.raw.stats, is_arguments=True, stray_quotes=stray_quotes)
        yield from read_literal(cursor, transcoder, call.write, is_arguments=True)

    def _read_gemma(self, cursor: Cursor, call: CallCandidate, name: str, closers: Markers) -> Reading[None]:
        call.start(name, announces=False)
        found = yield from _FIRST_KEYWORD.peek(cursor)
        if has_keywords := bool(found and call.parameters.declares(found[1])):
            call.repair_if_valid("expected a colon after the key")
        call.announce()
        transcoder = GemmaTranscoder(cursor, call, closers, self.delimiter, self.delimits_all, has_keywords)
        yield from read_literal(cursor, transcoder, call.write, is_arguments=True)
        if not transcoder.has_bare_string:
            return
        # In `{note:lid } cracked}` the first brace is text, so only a marker shows that the call is over.
        try:
            is_marker = (yield from cursor.skip_space()) == "<"
            if not is_marker or (yield from cursor.peek(cursor.markers(self.delimiter))):
                raise Mismatch("a string without delimiters seems to go on after a bracket")
        except Ended:
            if cursor.cut:
                raise
