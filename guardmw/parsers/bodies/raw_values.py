"""Gives a type to a value that was written without quotes."""

import math
from json.encoder import encode_basestring

from guardmw.buffer import TextBuffer, utf8_size
from guardmw.parsers.bodies.python import PythonTranscoder
from guardmw.parsers.bodies.python_text import PYTHON_WORDS, number_as_json
from guardmw.parsers.events import CallStats
from guardmw.parsers.parameters import Types
from guardmw.parsers.scanner import WHITESPACE, ValueScanner

# Spellings such as `{'a': 1}` are tried in one step when the value closes, so only if it is short.
_MAX_LOOSE_CHARACTERS = 16_384
# Checking a long piece is several times cheaper than checking its tokens.
_BATCH_CHARACTERS = 768

_KIND_BY_LEAD = {"{": "object", "[": "array", '"': "string", "n": "null", "t": "boolean", "f": "boolean"}
_LOOSE_WORDS = {"none": "null", "null": "null", "true": "true", "false": "false", "1": "true", "0": "false"}


class RawValue:
    """Holds a value until it closes. It is checked as JSON on the way, so that closing is quick."""

    __slots__ = ("_batch", "_is_json", "_mended", "_scanned", "_scanner", "_stats", "_text")

    def __init__(self) -> None:
        self._batch = ""
        self._text = TextBuffer()
        self._mended: TextBuffer | None = None  # only if a string in it has a raw control character
        self._stats = CallStats()
        self._scanner = ValueScanner(self._stats)
        self._is_json = True
        self._scanned = 0  # the characters that the scanner has accepted

    def write(self, text: str) -> None:
        self._batch += text
        if len(self._batch) > _BATCH_CHARACTERS:
            self._check_batch()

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
            if self._mended is None and len(json) > stop:
                self._mended = TextBuffer()
                self._mended.write(self._text.read())
            if self._mended is not None:
                self._mended.write(json)
        self._text.write(text)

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
            json = self._mended.read().strip(WHITESPACE) if self._mended else word
        elif python_words:
            json = PYTHON_WORDS.get(word, "")
        kind = _kind_of(json)
        if kind in types.kinds and kind != "string":
            return json, self._depth(kind)
        if "string" not in types.kinds:
            if len(word) <= _MAX_LOOSE_CHARACTERS and (loose := _read_loosely(word, types.kinds)):
                return loose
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


def _read_loosely(word: str, kinds: frozenset[str]) -> tuple[str, int] | None:
    for json in (number_as_json(word) or "", _LOOSE_WORDS.get(word.lower(), "")):
        if _kind_of(json) in kinds:
            return json, 0
    if word.startswith(("{", "[", "(")):
        stats = CallStats()
        transcoder = PythonTranscoder(stats)
        is_whole = transcoder.scan(word) == len(word) and transcoder.done
        if is_whole and _kind_of(json := transcoder.take()) in kinds:
            return json, stats.depth
    return None
