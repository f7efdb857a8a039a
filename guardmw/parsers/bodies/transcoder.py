"""The structure that Python's literals, Gemma's and sloppy JSON share, rewritten as JSON piece by piece."""

import re
from collections.abc import Callable
from json.encoder import encode_basestring

from guardmw.parsers.bodies.python_text import (
    AMBIGUOUS_BACKSLASH,
    CONSTANTS,
    QUOTES,
    QuotedString,
    number_as_json,
)
from guardmw.parsers.cursor import Cursor, Mismatch, Reading
from guardmw.parsers.events import Arguments, CallStats, MeasuredEvent
from guardmw.parsers.scanner import WHITESPACE, run_of

# Of a number or a bare key. Python's own limit on digits is 4,300.
_MAX_WORD_CHARACTERS = 8192
# Until its first item ends, `{` may open a set and `(` a plain value. A longer item rules those out.
_MAX_UNDECIDED_CHARACTERS = 1024

# The `\n` of `"D:\new"`, and the `\b` or `\f` of a pattern or a formula.
_has_unlikely_escape = re.compile(
    r"""["'][A-Za-z]:(?:\\[^nrt"'][^"'\\]*+){0,64}+\\[nrt]|(?<!\\)(?:\\\\)*+\\[bf]"""
).search

_WORD_RUN = run_of(r"[\w$@.+-]*+")
# Such as a postal code, which would lose its zeros.
_has_leading_zero = re.compile(r"[+-]?0[0-9_]").match

# What is expected next.
_VALUE, _ITEM, KEY, COLON, _COMMA = range(5)
_EXPECTED = ("a literal", "a literal", "a key", "a value for the key", "a comma or a closing bracket")
# What is open. A group is a parenthesis that has had no comma yet. Keywords are a call's `a=1`.
_LIST, _GROUP, _TUPLE, _SET, _DICT, KEYWORDS = range(6)
_OPENED_BY = {"[": _LIST, "(": _GROUP, "{": _DICT}
_CLOSED_BY = "]))}})"
_EXPECTED_AFTER = {"{": KEY, "[": _ITEM, ":": _VALUE}


class Transcoder:
    """The brackets, commas and keys of one literal. Subclasses know the bare words, and other strings."""

    _assignment = ":"
    _brackets = "[{"
    _has_sets = False

    def __init__(self, stats: CallStats, *, is_arguments: bool = False, measures_depth: bool = True) -> None:
        self._stats = stats
        self._is_arguments = is_arguments  # if so, a leading `(` opens keywords, and `{` never a set
        self._measures_depth = measures_depth
        self._json: list[str] = []
        self._undecided = -1  # the index in `_json` of a bracket that may yet change
        self._open = bytearray()
        self._expected = _VALUE
        self._comma = ""  # written only once an item follows, since a trailing one is allowed
        self._spaces = 0
        self._word = ""
        self._word_run = _WORD_RUN
        self._string: QuotedString | None = None  # the open one, unless a subclass reads it
        self._quote = ""  # what ends the open string
        self._last_quote = ""  # of a string that has ended, which the next may continue: `'a' 'b'`
        self._key_as_item = ""  # the JSON of a bare key, should it turn out to be in a set
        self._has_unknown_escape = False  # in a string whose backslash was then read as text
        # The first character of the open string's closer. Text without it or a backslash needs no scan.
        self.end_lead = ""
        self.done = False
        self.fault = ""
        # A marker may end the open string, or be quoted in it. `scan` stops there, for `judge_marker`.
        self.is_at_marker = False
        self._keys: set[str] = set()  # the bare ones of the arguments

    def judge_marker(self) -> Reading[None]:
        raise NotImplementedError

    def resume(self, closers: str, after: str) -> None:
        """Begin inside JSON whose open brackets have these `closers`, and whose last symbol was `after`."""
        self._open = bytearray(_DICT if closer == "}" else _LIST for closer in closers)
        self._expected = _EXPECTED_AFTER.get(after, _COMMA)

    def refuse_ambiguous_escapes(self, read_text: Callable[[], str]) -> None:
        """A model that left one backslash unescaped probably did not mean an odd escape elsewhere."""
        if self._has_unknown_escape and _has_unlikely_escape(read_text()):
            raise Mismatch(AMBIGUOUS_BACKSLASH)

    def take(self) -> str:
        """The JSON that is ready."""
        pieces = self._json
        if self._undecided >= 0:
            if self._is_undecided():
                self._json, pieces = pieces[self._undecided :], pieces[: self._undecided]
                self._undecided, self.end_lead = 0, ""
                return "".join(pieces)
            self._undecided = -1
        self._json = []
        return "".join(pieces)

    def _is_undecided(self) -> bool:
        first_item = "".join(self._json[self._undecided :])
        return self._undecided >= 0 and len(first_item) <= _MAX_UNDECIDED_CHARACTERS

    def scan(self, text: str, at: int = 0) -> int:
        """Advance until `done`, a `fault`, or something that needs more text. Return the index."""
        end = len(text)
        try:
            while at < end:
                if self._quote:
                    stop = self._read_string(text, at)
                    if self.done:
                        return stop
                elif self._word:
                    if text[at] != ",":
                        rest = self._word_run(text, at)[0][: _MAX_WORD_CHARACTERS - len(self._word)]
                        self._word += rest
                        at += len(rest)
                    if at < end:
                        self._end_word(text[at])
                    continue
                elif text[at] in WHITESPACE:
                    at += 1
                    self._spaces += 1
                    if self._spaces > self._stats.whitespace:
                        self._stats.whitespace = self._spaces
                    continue
                else:
                    stop = self._read_symbol(text, at)
                    self._spaces = 0
                    if self.done:
                        return stop
                if stop == at:
                    break
                at = stop
        except Mismatch as mismatch:
            self.fault = str(mismatch)
        return at

    def _read_symbol(self, text: str, at: int) -> int:
        symbol, expected, open = text[at], self._expected, self._open
        if self._last_quote:
            if symbol in "'\"":
                return self._begin_scalar(text, at)
            self._last_quote = ""
            self._json.append('"')
        if expected <= KEY and symbol not in ",)]}":
            if expected != KEY and (symbol in self._brackets or (symbol == "(" and not open)):
                self._open_bracket(symbol)
                return at + 1
            return self._begin_scalar(text, at)
        if not open:
            self.done = expected == _COMMA
            if self.done:
                return at
        elif expected == COLON:
            if symbol == (self._assignment if open[-1] == KEYWORDS else ":"):
                self._json.append(":")
                self._expected, self._undecided, self._key_as_item = _VALUE, -1, ""
                return at + 1
            if symbol in ",}" and self._is_undecided():
                self._become_set()
                return self._read_symbol(text, at)
        elif symbol == "," and expected == _COMMA:
            if open[-1] == _GROUP:
                open[-1] = _TUPLE
            self._comma, self._undecided = ",", -1
            self._expected = KEY if open[-1] >= _DICT else _ITEM
            return at + 1
        elif symbol == _CLOSED_BY[open[-1]] and expected != _VALUE:
            self._close_bracket()
            return at + 1
        raise Mismatch(f"expected {_EXPECTED[expected]}")

    def _open_bracket(self, symbol: str) -> None:
        outermost = self._is_arguments and not self._open
        kind = KEYWORDS if outermost and symbol == "(" else _OPENED_BY[symbol]
        may_change = self._has_sets and kind != _LIST and not outermost
        self._json += (self._comma, "{" if kind >= _DICT else "[")
        self._comma, self._undecided = "", len(self._json) - 1 if may_change else -1
        self._expected = KEY if kind >= _DICT else _ITEM
        self._open.append(kind)
        if len(self._open) > self._stats.depth and self._measures_depth:
            self._stats.depth = len(self._open)

    def _close_bracket(self) -> None:
        kind = self._open.pop()
        if kind != _GROUP or self._expected == _ITEM:
            self._json.append("}" if kind >= _DICT else "]")
        elif self._is_undecided():
            self._json[self._undecided] = ""
        else:
            raise Mismatch("only a short scalar may stand alone in parentheses")
        self._comma, self._undecided, self._expected = "", -1, _COMMA
        self.done = not self._open

    def _become_set(self) -> None:
        self._json[self._undecided] = "["
        if self._key_as_item:
            self._json[-1], self._key_as_item = self._key_as_item, ""
        self._open[-1], self._expected = _SET, _COMMA

    def _write_scalar(self, json: str) -> None:
        if self._expected == KEY and self._is_arguments and len(self._open) == 1 and json != '"':
            if json in self._keys:
                raise Mismatch("a key comes twice")
            self._keys.add(json)
        self._json.append(self._comma + json)
        self._comma = ""
        self._expected = COLON if self._expected == KEY else _COMMA

    def _begin_word(self, text: str, at: int) -> int:
        stop = self._word_run(text, at).end()
        if stop == at:
            raise Mismatch(f"expected {_EXPECTED[self._expected]}")
        self._word = text[at:stop]
        return stop

    def _end_word(self, following: str) -> None:
        word, self._word = self._word, ""
        if len(word) == _MAX_WORD_CHARACTERS:
            raise Mismatch("a number or a bare word is too long")
        self._write_word(word, following)

    def _begin_scalar(self, text: str, at: int) -> int:
        if text[at] not in QUOTES:
            return self._begin_word(text, at)
        self._string = QuotedString.opened_at(text, at)
        if self._string is None:
            return at
        self._write_scalar('"')
        self._quote, self.end_lead = self._string.quote, text[at]
        return at + len(self._quote)

    def _read_string(self, text: str, at: int) -> int:
        assert self._string
        json, stop = self._string.read(text, at)
        self._json.append(json)
        if self._string.done:
            self._has_unknown_escape |= self._string.has_unknown_escape
            self._string, self._quote, self.end_lead = None, "", ""
            self.done = not self._open
        return stop

    def _write_word(self, word: str, following: str) -> None:
        raise NotImplementedError


class SloppyTranscoder(Transcoder):
    """JSON with slips that have one reading, such as `{days: 2, 'port': 'Vik',}`. No bare word is a value."""

    _brackets = "[{("

    def _read_symbol(self, text: str, at: int) -> int:
        # A model that half thinks it is inside a string writes its line breaks as `\n`.
        if text[at] == "\\" and self._open and text[at + 1 : at + 2] in ("", "n", "r", "t"):
            return at + 2 if at + 1 < len(text) else at
        return super()._read_symbol(text, at)

    def _write_word(self, word: str, following: str) -> None:
        if self._expected == KEY:
            self._write_scalar(f'"{word}"')
        elif json := CONSTANTS.get(word) or (None if _has_leading_zero(word) else number_as_json(word)):
            self._write_scalar(json)
        else:
            raise Mismatch("expected a value")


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
            transcoder.refuse_ambiguous_escapes(cursor.recorded.read)
            return
        if transcoder.is_at_marker:
            yield from transcoder.judge_marker()
        else:
            yield shortcut if is_arguments else None
