"""Gives a type to a value that was written without quotes."""

import math
from json.encoder import encode_basestring

from guardmw.buffer import TextBuffer, utf8_size
from guardmw.parsers.bodies.python import PythonTranscoder
from guardmw.parsers.bodies.python_text import PYTHON_WORDS, number_as_json
from guardmw.parsers.cursor import Markers, Shortcut
from guardmw.parsers.events import CallStats, MeasuredEvent
from guardmw.parsers.parameters import Types
from guardmw.parsers.scanner import WHITESPACE, ValueScanner

# Other spellings than JSON's must show within this many characters, which are then read again in one step.
_MAX_LOOSE_CHARACTERS = 16_384
# Checking a long piece is several times cheaper than checking its tokens.
_BATCH_CHARACTERS = 768

_KIND_BY_LEAD = {"{": "object", "[": "array", '"': "string", "n": "null", "t": "boolean", "f": "boolean"}
_LOOSE_WORDS = {"none": "null", "null": "null", "true": "true", "false": "false", "1": "true", "0": "false"}


class _PythonLiteral:
    """A list, tuple or dict as Python writes it, turned into JSON as it comes."""

    def __init__(self) -> None:
        self._json = TextBuffer()
        self.stats = CallStats()
        self._transcoder = PythonTranscoder(self.stats)
        self._length = 0

    def write(self, text: str) -> None:
        if not (self._transcoder.done or self._transcoder.fault):
            self._length += self._transcoder.scan(text)
            self._json.write(self._transcoder.take())

    def json_for(self, word: str) -> str:
        """Empty unless the literal is all of `word`."""
        return self._json.read() if self._transcoder.done and self._length == len(word) else ""


class RawValue:
    """Holds a value until it closes. It is checked as JSON on the way, so that closing is quick."""

    __slots__ = ("_batch", "_is_json", "_literal", "_repaired", "_scanned", "_scanner", "_stats", "_text")

    def __init__(self) -> None:
        self._batch = ""
        self._text = TextBuffer()
        self._repaired: TextBuffer | None = None  # only if a string in it has a raw control character
        self._literal: _PythonLiteral | None = None  # only if it opens with a bracket, and is not JSON
        self._stats = CallStats()
        self._scanner = ValueScanner(self._stats)
        self._is_json = True
        self._scanned = 0  # the characters that the scanner has accepted

    def write(self, text: str) -> None:
        self._batch += text
        if len(self._batch) > _BATCH_CHARACTERS:
            self._check_batch()

    def shortcut(self, ends: Markers) -> Shortcut:
        """Takes any token that has no sign of these markers."""
        search = ends.search

        def hold(token: str) -> list[MeasuredEvent] | None:
            if search(token):
                return None
            self.write(token)
            return []

        return hold

    @property
    def is_blank(self) -> bool:
        return not (self._text.read() + self._batch).strip(WHITESPACE)

    def _check_batch(self) -> None:
        text, self._batch = self._batch, ""
        if self._is_json:
            scanner = self._scanner
            json, stop = ("", 0) if scanner.done else scanner.mend(text, 0, scanner.scan(text))
            self._is_json = stop == len(text) or (scanner.done and not text[stop:].strip(WHITESPACE))
            self._scanned += stop
            if self._repaired is None and len(json) > stop:
                self._repaired = TextBuffer()
                self._repaired.write(self._text.read())
            if self._repaired is not None:
                self._repaired.write(json)
            if not self._is_json and self._scanned <= _MAX_LOOSE_CHARACTERS:
                self._begin_literal((self._text.read() + text).lstrip(WHITESPACE))
        elif self._literal:
            self._literal.write(text)
        self._text.write(text)

    def _begin_literal(self, text: str) -> None:
        if text.startswith(("{", "[", "(")):
            self._literal = _PythonLiteral()
            self._literal.write(text)

    def take_back(self, text: str) -> None:
        """Remove the end of the value, which turned out to be a tag."""
        self._check_batch()
        self._text.take_back(utf8_size(text))
        self._is_json = self._scanned == len(self._text.read().rstrip(WHITESPACE))

    def as_json(self, types: Types, *, python_words: bool) -> tuple[str, int]:
        """The value as JSON, and its depth. `python_words` says that null is normally written `None`."""
        self._check_batch()
        text = self._text.read()
        if text in types.strings:
            return encode_basestring(text), 0
        word = text.strip(WHITESPACE)
        json = ""
        if self._is_json and self._scanner.may_end:
            json = self._repaired.read().strip(WHITESPACE) if self._repaired else word
        elif python_words:
            json = PYTHON_WORDS.get(word, "")
        kind = _kind_of(json)
        if kind in types.kinds and kind != "string":
            return json, self._depth(kind)
        if "string" not in types.kinds:
            if len(word) <= _MAX_LOOSE_CHARACTERS and (scalar := _read_loosely(word, types.kinds)):
                return scalar, 0
            if (literal := self._literal) and _kind_of(converted := literal.json_for(word)) in types.kinds:
                return converted, literal.stats.depth
            if kind:
                return json, self._depth(kind)
        return encode_basestring(text), 0

    def _depth(self, kind: str) -> int:
        return self._stats.depth if kind in ("object", "array") else 0


def _kind_of(json: str) -> str:
    """The type of valid JSON. There is none for a number that a client would read as infinite."""
    if not json or json[0] in _KIND_BY_LEAD:
        return _KIND_BY_LEAD.get(json[:1], "")
    if json.lstrip("-").isdigit():
        return "integer"
    return "number" if math.isfinite(float(json)) else ""


def _read_loosely(word: str, kinds: frozenset[str]) -> str | None:
    for json in (number_as_json(word) or "", _LOOSE_WORDS.get(word.lower(), "")):
        if _kind_of(json) in kinds:
            return json
    return None
