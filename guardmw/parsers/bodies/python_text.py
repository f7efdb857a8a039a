"""The spelling of strings and numbers, in Python and in sloppy JSON."""

import re
import unicodedata
from collections.abc import Callable
from json.encoder import encode_basestring

from guardmw.parsers.cursor import Mismatch
from guardmw.parsers.scanner import CONTROL_ESCAPES, NUMBER, run_of

QUOTES = "'\""
AMBIGUOUS_BACKSLASH = "a backslash may or may not begin an escape"
PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
CONSTANTS = PYTHON_WORDS | {word: word for word in PYTHON_WORDS.values()}
is_json_number = re.compile(NUMBER).fullmatch
# String content that is the same in JSON, without and with the `r` prefix.
SAME_IN_JSON = {
    quote: re.compile(rf'(?>(?:[^{quote}"\\\x00-\x1f]++|\\["\\bfnrt]){{1,256}})').match for quote in "'\""
}
SAME_IN_JSON_RAW = re.compile(r"""[^'"\\\x00-\x1f]++""").match

_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(
    rf"(?:([0-7]{{1,3}})|x({_HEX}{{2}})|u{_HEX}{{4}}|U({_HEX}{{8}})|N\{{([\w -]{{1,99}}+)\}}|([^xuUN]))"
)
_ESCAPE_SO_FAR = re.compile(
    rf"(?:[0-7]{{1,2}}|x{_HEX}?|u{_HEX}{{0,3}}|U{_HEX}{{0,7}}|N|N\{{[\w -]{{0,99}}+)\Z"
)
_SIMPLE_ESCAPES = {"'": "'", "a": "\\u0007", "v": "\\u000b", "\n": ""} | {
    same: "\\" + same for same in '"\\bfnrt'
}
_KNOWN_RUN = run_of(rf"""(?>(?:[^'"\\]++|\\["\\/bfnrt]|\\u{_HEX}{{4}}){{0,256}})""")
_JSON_ESCAPE_SO_FAR = re.compile(rf"\\(?:x{_HEX}?|u{_HEX}{{0,3}}|U{_HEX}{{0,7}})?\Z").match
# An escape in Python, and text like any other in JSON.
_PYTHON_ESCAPE = re.compile(rf"\\(?:x{_HEX}{{2}}|U{_HEX}{{8}})").match

_DECIMAL = re.compile(r"([+-]?+)([0-9]*+)(?>\.([0-9]*+)|)(?>([eE][+-]?+[0-9]++)|)")
_OTHER_BASE = re.compile(r"[+-]?+0(?:[xX][0-9a-fA-F]{1,400}+|[oO][0-7]{1,400}+|[bB][01]{1,400}+)")


def escaped(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return encode_basestring(text)[1:-1]


def read_escape(text: str, at: int, *, raw: bool) -> tuple[str, int]:
    """The JSON for what follows a backslash, and where that ends: at `at` if more text is needed."""
    if raw:
        return escaped("\\" + text[at]), at + 1
    if text[at] in _SIMPLE_ESCAPES:
        return _SIMPLE_ESCAPES[text[at]], at + 1
    if _ESCAPE_SO_FAR.match(text, at):
        return "", at
    found = _ESCAPE.match(text, at)
    if found is None:
        raise Mismatch("expected a valid escape")
    octal, byte, wide, name, letter = found.groups()
    try:
        if letter:
            meaning = "\\" + letter
        elif name:
            meaning = unicodedata.lookup(name)
        elif octal or byte or wide:
            meaning = chr(int(octal, 8) if octal else int(byte or wide, 16))
        else:
            return "\\" + found[0], found.end()
    except (KeyError, ValueError, OverflowError):
        raise Mismatch("an escape names no character") from None
    # A surrogate stays an escape, so that the text can be encoded.
    is_surrogate = "\ud800" <= meaning <= "\udfff"
    return f"\\u{ord(meaning):04x}" if is_surrogate else escaped(meaning), found.end()


def number_as_json(word: str) -> str | None:
    """JSON for `+1`, `007`, `.5`, `5.`, `1_000` or `0xff`. Decimals are never converted, so lose nothing."""
    if word.lstrip("+-").startswith("_") or word.endswith("_"):
        return None
    word = word.replace("_", "")
    if _OTHER_BASE.fullmatch(word):
        return str(int(word, 0))
    found = _DECIMAL.fullmatch(word)
    if found is None or not (found[2] or found[3]):
        return None
    sign, whole, fraction, exponent = found.groups()
    point = "" if fraction is None else "." + (fraction or "0")
    return sign.strip("+") + (whole.lstrip("0") or "0") + point + (exponent or "")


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
        is_triple = starts_with(text, at, text[at] * 3)
        return None if is_triple is None else cls(text[at] * (3 if is_triple else 1))

    def read(self, text: str, at: int) -> tuple[str, int]:
        """The JSON for the next piece, and where that ends: at `at` if more text is needed."""
        if known := _KNOWN_RUN(text, at)[0]:
            # An escaped quote does not count, because the string would not end right if it were text.
            self._has_known_escape |= "\\" in known.replace('\\"', "")
            return known.translate(CONTROL_ESCAPES), at + len(known)
        if text[at] == "\\":
            return self._read_escape(text, at)
        ends = starts_with(text, at, self.quote)
        if not ends:
            if text[at] == "'" != self.quote[0]:
                self._apostrophes.add("bare")
            return ("", at) if ends is None else (text[at].replace('"', '\\"'), at + 1)
        if (self.has_unknown_escape and self._has_known_escape) or len(self._apostrophes) > 1:
            raise Mismatch(AMBIGUOUS_BACKSLASH)
        self.done = True
        return '"', at + len(self.quote)

    def _read_escape(self, text: str, at: int) -> tuple[str, int]:
        if _JSON_ESCAPE_SO_FAR(text, at):
            return "", at
        if text[at + 1] == "'":
            self._has_known_escape |= self.quote[0] != "'"
            self._apostrophes.add("escaped")
            return "'", at + 2
        if _PYTHON_ESCAPE(text, at):
            raise Mismatch(AMBIGUOUS_BACKSLASH)
        self.has_unknown_escape = True
        return "\\\\", at + 1


def starts_with(text: str, at: int, wanted: str) -> bool | None:
    ahead = text[at : at + len(wanted)]
    return None if ahead != wanted and wanted.startswith(ahead) else ahead == wanted


class StrayQuotes:
    """Tells the end of a string from a quote inside it, for a template that does not escape them.

    Strings end as in Python until a quote is followed by neither `,` nor `)`, as in `'it's'`. After that
    a quote ends one only before a declared parameter or the call's end, since a wrong guess cuts a value.
    """

    _WINDOW = 200
    _BLANK = r"[ \t\r\n]{0,32}+"
    _NEXT = run_of(rf"{_BLANK}([,)])?")
    _NEXT_PARAMETER = re.compile(rf"{_BLANK},{_BLANK}([\w$@.-]++){_BLANK}=")
    _END_OF_CALL = re.compile(rf"{_BLANK},?+{_BLANK}\){_BLANK}(?:\]?+{_BLANK}\Z|,{_BLANK}([\w$@.:/-]++)\()")

    def __init__(
        self, closer: str, is_parameter: Callable[[str], bool], is_tool: Callable[[str], bool]
    ) -> None:
        self._closer = closer
        self._is_parameter = is_parameter
        self._is_tool = is_tool
        self._seen = False

    def ends_string(self, text: str, after: int) -> bool | None:
        """Judge the quote just before `after`. None means that more text is needed."""
        if not self._seen:
            following = StrayQuotes._NEXT(text, after)
            if following[1]:
                return True
            if following.end() == len(text):
                return None
            self._seen = True
        ahead, closer, _ = text[after : after + self._WINDOW].partition(self._closer)
        if not closer and len(ahead) < self._WINDOW:
            return None
        if parameter := self._NEXT_PARAMETER.match(ahead):
            return self._is_parameter(parameter[1])
        end = self._END_OF_CALL.match(ahead)
        return end is not None and (self._is_tool(end[1]) if end[1] else bool(closer))
