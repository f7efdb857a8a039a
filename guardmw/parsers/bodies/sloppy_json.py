"""JSON with slips that have one reading, such as `{days: 2, 'port': 'Vik',}`, rewritten as JSON."""

import re

from guardmw.parsers.bodies.python_text import CONSTANTS, number_as_json
from guardmw.parsers.bodies.transcoder import AMBIGUOUS_BACKSLASH, KEY, Transcoder
from guardmw.parsers.cursor import Mismatch
from guardmw.parsers.events import CallStats
from guardmw.parsers.scanner import CONTROL_ESCAPES, run_of

QUOTES = "'\""

_HEX = "[0-9a-fA-F]"
_KNOWN_RUN = run_of(rf"""(?>(?:[^'"\\]++|\\["\\/bfnrt]|\\u{_HEX}{{4}}){{0,256}})""")
_ESCAPE_SO_FAR = re.compile(rf"\\(?:x{_HEX}?|u{_HEX}{{0,3}}|U{_HEX}{{0,7}})?\Z").match
# An escape in Python, and text like any other in JSON.
_PYTHON_ESCAPE = re.compile(rf"\\(?:x{_HEX}{{2}}|U{_HEX}{{8}})").match
# Such as a postal code, which would lose its zeros.
_has_leading_zero = re.compile(r"[+-]?0[0-9_]").match


class QuotedString:
    r"""One string, in single, double or triple quotes. The backslash of an unknown escape is text.

    A string with both known and unknown escapes is refused: the `\n` of `D:\Apiary\new` is no newline.
    So is one that escapes only some of its apostrophes, as in `print('it\'s')`, where the backslash is code.
    """

    def __init__(self, quote: str) -> None:
        self.quote = quote
        self.done = False
        self.has_unknown_escape = False
        self._has_known_escape = False
        self._apostrophes: set[str] = set()  # how they are written, between double quotes

    @classmethod
    def opened_at(cls, text: str, at: int) -> "QuotedString | None":
        """None if more text is needed."""
        is_triple = _starts_with(text, at, text[at] * 3)
        return None if is_triple is None else cls(text[at] * (3 if is_triple else 1))

    def read(self, text: str, at: int) -> tuple[str, int]:
        """The JSON for the next piece, and where that ends: at `at` if more text is needed."""
        if known := _KNOWN_RUN(text, at)[0]:
            # An escaped quote does not count, because the string would not end right if it were text.
            self._has_known_escape |= "\\" in known.replace('\\"', "")
            return known.translate(CONTROL_ESCAPES), at + len(known)
        if text[at] == "\\":
            return self._read_escape(text, at)
        ends = _starts_with(text, at, self.quote)
        if not ends:
            if text[at] == "'" != self.quote[0]:
                self._apostrophes.add("bare")
            return ("", at) if ends is None else (text[at].replace('"', '\\"'), at + 1)
        if (self.has_unknown_escape and self._has_known_escape) or len(self._apostrophes) > 1:
            raise Mismatch(AMBIGUOUS_BACKSLASH)
        self.done = True
        return '"', at + len(self.quote)

    def _read_escape(self, text: str, at: int) -> tuple[str, int]:
        if _ESCAPE_SO_FAR(text, at):
            return "", at
        if text[at + 1] == "'":
            self._has_known_escape |= self.quote[0] != "'"
            self._apostrophes.add("escaped")
            return "'", at + 2
        if _PYTHON_ESCAPE(text, at):
            raise Mismatch(AMBIGUOUS_BACKSLASH)
        self.has_unknown_escape = True
        return "\\\\", at + 1


def _starts_with(text: str, at: int, wanted: str) -> bool | None:
    ahead = text[at : at + len(wanted)]
    return None if ahead != wanted and wanted.startswith(ahead) else ahead == wanted


class SloppyTranscoder(Transcoder):
    """JSON mixed with Python's literals, bare keys and trailing commas. A bare word is never a value."""

    _brackets = "[{("
    _WORD_RUN = staticmethod(run_of(r"[\w$@.+-]*+"))

    def __init__(self, stats: CallStats, *, measures_depth: bool = True) -> None:
        super().__init__(stats, is_arguments=False, measures_depth=measures_depth)
        self._word_run = self._WORD_RUN
        self._string = QuotedString("")

    def _read_symbol(self, text: str, at: int) -> int:
        # A model that half thinks it is inside a string writes its line breaks as `\n`.
        if text[at] == "\\" and self._open and text[at + 1 : at + 2] in ("", "n", "r", "t"):
            return at + 2 if at + 1 < len(text) else at
        return super()._read_symbol(text, at)

    def _begin_scalar(self, text: str, at: int) -> int:
        if text[at] not in QUOTES:
            return self._begin_word(text, at)
        if (string := QuotedString.opened_at(text, at)) is None:
            return at
        self._write_scalar('"')
        self._string, self._quote, self.end_lead = string, string.quote, string.quote[0]
        return at + len(string.quote)

    def _read_string(self, text: str, at: int) -> int:
        json, stop = self._string.read(text, at)
        self._json.append(json)
        if self._string.done:
            self._quote = self.end_lead = ""
            self.done = not self._open
            self._has_unknown_escape |= self._string.has_unknown_escape
        return stop

    def _write_word(self, word: str, following: str) -> None:
        if self._expected == KEY:
            self._write_scalar(f'"{word}"')
        elif json := CONSTANTS.get(word) or (None if _has_leading_zero(word) else number_as_json(word)):
            self._write_scalar(json)
        else:
            raise Mismatch("expected a value")
