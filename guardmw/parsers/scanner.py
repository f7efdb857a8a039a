"""Strict, incremental JSON validation. Nothing is decoded, and each character is looked at once or twice.

The grammar is a table from a state and a character to the next state. Whatever needs more than
that (the stack, a run of whitespace, the body of a string) is an action, and actions are negative.
"""

import re
from collections.abc import Callable
from json.encoder import encode_basestring
from typing import cast

from guardmw.parsers.events import CallStats

Run = Callable[[str, int], re.Match[str]]


def run_of(pattern: str) -> Run:
    """The `match` of a pattern that also matches the empty string, so never fails."""
    return cast(Run, re.compile(pattern).match)


WHITESPACE = " \t\r\n"
SPACE_RUN = run_of(r"[ \t\r\n]*+")
NUMBER = r"-?+(?:0|[1-9][0-9]*+)(?>\.[0-9]++|)(?>[eE][+-]?+[0-9]++|)"

# Groups repeat a bounded number of times, because `re` takes memory for each round.
_PLAIN = r'[^"\\\x00-\x1f]*+'
_STRING_BODY = rf'{_PLAIN}(?>(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{{4}}){_PLAIN}){{0,256}})'
_STRING_RUN = run_of(_STRING_BODY)
CONTROL_ESCAPES = {code: encode_basestring(chr(code))[1:-1] for code in range(32)}


def _flat_container(space: str) -> re.Pattern[str]:
    scalar = rf'(?>"{_STRING_BODY}"|{NUMBER}|true|false|null)'
    member = rf'"{_STRING_BODY}":{space}{scalar}'
    return re.compile(
        rf"\{{{member}(?>(?:,{space}{member}){{0,256}})\}}|\[{scalar}(?>(?:,{space}{scalar}){{0,256}})\]"
    )


# One match skips a flat object or array such as `{"a":1}`, or `{"a": 1}` once a space has been measured.
_COMPACT_ROW, _SPACED_ROW = _flat_container(""), _flat_container(" ?+")
_LONG_FRAGMENT = 32
# Stepping through this many characters is cheaper than one match.
_SHORT_STRING = 2

_OTHER, _SPACE, _COMMA, _OPEN, _CLOSE = range(-5, 0)
_MOVES: list[dict[str, int]] = []
_EXPECTED: list[str] = []


def _state(expected: str) -> int:
    _MOVES.append({})
    _EXPECTED.append(expected)
    return len(_MOVES) - 1


def _allow(state: int, *moves: tuple[str, int]) -> int:
    for characters, target in moves:
        _MOVES[state].update(dict.fromkeys(characters, target))
    return state


_STRING_STATES = 6  # the body, four digits and the escape


def _string(then: int) -> int:
    body = digit = _state("the rest of a string")
    for _ in range(4):
        digit = _allow(_state("four hex digits"), ("0123456789abcdefABCDEF", digit))
    escape = _allow(_state("a valid escape"), ('"\\/bfnrt', body), ("u", digit))
    return _allow(body, ('"', then), ("\\", escape))


def _word(word: str) -> tuple[str, int]:
    state = _AFTER_VALUE
    for letter in reversed(word[1:]):
        state = _allow(_state("true, false or null"), (letter, state))
    return word[0], state


_DIGITS = "0123456789"
_BLANK = (WHITESPACE, _SPACE)
_AFTER_VALUE, _ZERO, _INTEGER, _FRACTION, _EXPONENT = _VALUE_ENDS = tuple(
    _allow(_state("a comma or a closing bracket"), _BLANK, (",", _COMMA), ("]}", _CLOSE)) for _ in range(5)
)
_POINT = _allow(_state("a digit"), (_DIGITS, _FRACTION))
_EXPONENT_SIGN = _allow(_state("a digit"), (_DIGITS, _EXPONENT))
_EXPONENT_MARK = _allow(_state("a digit"), (_DIGITS, _EXPONENT), ("+-", _EXPONENT_SIGN))
_MINUS = _allow(_state("a digit"), (_DIGITS, _INTEGER), ("0", _ZERO))
_allow(_ZERO, (".", _POINT), ("eE", _EXPONENT_MARK))
_allow(_INTEGER, (_DIGITS, _INTEGER), (".", _POINT), ("eE", _EXPONENT_MARK))
_allow(_FRACTION, (_DIGITS, _FRACTION), ("eE", _EXPONENT_MARK))
_allow(_EXPONENT, (_DIGITS, _EXPONENT))

_STRING = _string(then=_AFTER_VALUE)
_VALUE_STARTS = (
    *(_BLANK, ('"', _STRING), ("[{", _OPEN), ("-", _MINUS), (_DIGITS, _INTEGER), ("0", _ZERO)),
    *map(_word, ("true", "false", "null")),
)
_VALUE = _allow(_state("a value"), *_VALUE_STARTS)
_FIRST_ITEM = _allow(_state("a value"), *_VALUE_STARTS, ("]", _CLOSE))
_COLON = _allow(_state("a colon"), _BLANK, (":", _VALUE))
_KEY_STRING = _string(then=_COLON)
_KEY = _allow(_state("a quoted key"), _BLANK, ('"', _KEY_STRING))
_FIRST_KEY = _allow(_state("a quoted key"), _BLANK, ('"', _KEY_STRING), ("}", _CLOSE))

_END_OF_OBJECT, _END_OF_ARRAY = b"}]"


class InvalidJSON(ValueError):
    """The text cannot become JSON. The message never quotes it."""


class ValueScanner:
    """Follows one JSON value, and stops where it ends or goes wrong."""

    __slots__ = ("_closers", "_measures_depth", "_spaces", "_state", "_stats", "done", "in_string")

    def __init__(self, stats: CallStats, *, measures_depth: bool = True) -> None:
        self._stats = stats
        self._measures_depth = measures_depth
        self._closers = bytearray()
        self._state = _VALUE
        self._spaces = 0  # at the end of the last fragment
        self.done = False
        # While this holds, printable text without a quote or a backslash need not be scanned.
        self.in_string = False

    @property
    def may_end(self) -> bool:
        """Whether the text so far is a value. Unlike `done`, this holds for a bare number."""
        return not self._closers and self._state in _VALUE_ENDS

    def scan(self, text: str, start: int = 0) -> int:
        """Advance over all that is valid as it stands, and return where that ends."""
        state = self._state
        end = len(text)
        closers = self._closers
        spaces_before, self._spaces = self._spaces, 0
        at = start
        while at < end:
            character = text[at]
            move = _MOVES[state].get(character, _OTHER)
            if move >= 0:
                state = move
            elif move == _OTHER:
                if character < " " or (state != _STRING and state != _KEY_STRING):
                    break
                if end - at > _SHORT_STRING:
                    at = _STRING_RUN(text, at).end() - 1
            elif move == _OPEN:
                stats = self._stats
                if len(closers) >= stats.depth and self._measures_depth:
                    stats.depth = len(closers) + 1
                if end - at > _LONG_FRAGMENT and (
                    row := (_SPACED_ROW if stats.whitespace else _COMPACT_ROW).match(text, at)
                ):
                    state, at = _AFTER_VALUE, row.end() - 1
                elif character == "{":
                    state = _FIRST_KEY
                    closers.append(_END_OF_OBJECT)
                else:
                    state = _FIRST_ITEM
                    closers.append(_END_OF_ARRAY)
            elif not closers and state != _VALUE:
                state = _AFTER_VALUE
                break
            elif move == _SPACE:
                spaces = 1
                if at + 1 < end and text[at + 1] in WHITESPACE:
                    spaces = SPACE_RUN(text, at).end() - at
                run = spaces + spaces_before if at == start else spaces
                if run > self._stats.whitespace:
                    self._stats.whitespace = run
                at += spaces - 1
                if at + 1 == end:
                    self._spaces = run
                if state <= _EXPONENT:
                    state = _AFTER_VALUE
            elif move == _COMMA:
                state = _KEY if closers[-1] == _END_OF_OBJECT else _VALUE
            elif closers[-1] == ord(character):
                state = _AFTER_VALUE
                closers.pop()
            else:
                break
            at += 1
        self._state = state
        self.in_string = state == _STRING
        if state == _AFTER_VALUE and not closers:
            self.done = True
        return at

    def fault(self, character: str) -> str:
        """Why this character stopped the scan."""
        if character in "]}" and self._state in _VALUE_ENDS:
            return "the brackets do not match"
        return f"expected {_EXPECTED[self._state]}"

    @property
    def closers(self) -> str:
        """Of the open objects and arrays, outermost first."""
        return self._closers.decode()

    @property
    def is_within_string(self) -> bool:
        """Unlike `in_string`, this holds in a key and in an escape too."""
        return any(0 <= self._state - string < _STRING_STATES for string in (_STRING, _KEY_STRING))

    def stopped_at_slip(self, character: str) -> bool:
        """Whether the character that stopped the scan looks like one that REPAIR=syntax reads."""
        if self._state in (_KEY, _FIRST_KEY):
            return character.isalpha() or character in "'{}_\\"
        if self._state in (_VALUE, _FIRST_ITEM):
            return character in "'(]TFN\\"
        return self.is_within_string or character == "\\"

    def mend(self, text: str, start: int, stop: int) -> tuple[str, int]:
        """Go on from a `scan` of `text[start:stop]`, escaping raw control characters in strings.

        Return the JSON from `start` on, and where it ends in `text`.
        """
        pieces = [text[start:stop]]
        while stop < len(text) and self._state in (_STRING, _KEY_STRING):
            start = stop + 1
            pieces.append(CONTROL_ESCAPES[ord(text[stop])])
            stop = self.scan(text, start)
            pieces.append(text[start:stop])
        return "".join(pieces), stop


class ObjectScanner:
    """Validates one JSON object that arrives in fragments, and measures its depth and whitespace."""

    __slots__ = ("_spaces", "_stats", "_value", "done", "started")

    def __init__(self, stats: CallStats) -> None:
        self._stats = stats
        self._value = ValueScanner(stats)
        self._spaces = 0
        self.started = False
        self.done = False

    def feed(self, fragment: str) -> str:
        """Return the fragment, with raw control characters in strings escaped. Raises `InvalidJSON`."""
        value = self._value
        if value.in_string and '"' not in fragment and "\\" not in fragment and fragment.isprintable():
            return fragment
        if not self.started:
            first = self._skip_space(fragment)
            if first == len(fragment):
                return fragment
            self.started, self._spaces = True, 0
            if fragment[first] != "{":
                raise InvalidJSON("expected an object")
            return fragment[:first] + self.feed(fragment[first:])
        if self.done:
            if self._skip_space(fragment) < len(fragment):
                raise InvalidJSON("text follows the object")
            return fragment
        stop = value.scan(fragment)
        if stop == len(fragment):
            self.done = value.done
            return fragment
        mended, stop = value.mend(fragment, 0, stop)
        self.done = value.done
        if stop < len(fragment) and not self.done:
            raise InvalidJSON(value.fault(fragment[stop]))
        return mended + self.feed(fragment[stop:]) if stop < len(fragment) else mended

    def _skip_space(self, fragment: str) -> int:
        spaces = len(fragment) - len(fragment.lstrip(WHITESPACE))
        self._spaces += spaces
        self._stats.whitespace = max(self._stats.whitespace, self._spaces)
        return spaces
