"""The strings and bare words of Gemma's literals."""

import re
from dataclasses import dataclass
from json.encoder import encode_basestring

from guardmw.parsers.bodies.python_text import CONSTANTS, QUOTES, escaped, is_json_number
from guardmw.parsers.bodies.raw_values import RawValue
from guardmw.parsers.bodies.transcoder import COLON, KEY, Transcoder
from guardmw.parsers.cursor import Cursor, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.lookahead import Scout
from guardmw.parsers.names import is_plausible
from guardmw.parsers.parameters import Parameters, Types
from guardmw.parsers.scanner import WHITESPACE, run_of
from guardmw.parsers.value_ends import ends_call, is_quoted

_is_wrongly_quoted = re.compile(r"""`.*`|\\["'].*["']""").fullmatch
_keys_in = re.compile(r"[\s;]([\w$@.-]++):").findall  # each has lost its comma, as in `days:2 port:Vik`


@dataclass(slots=True)
class _Container:
    """An open object or list, and the place in it of the value that is being read."""

    schema: Parameters | None
    key: str | None = None  # None in a list
    place: int = 0

    def value_schema(self) -> Parameters | None:
        if self.schema is None:
            return None
        return self.schema.item(self.place) if self.key is None else self.schema.member(self.key)

    def value_types(self) -> Types | None:
        if self.schema and self.key is not None:
            return self.schema.types(self.key)
        return item.own_types if (item := self.value_schema()) else None


class GemmaTranscoder(Transcoder):
    """Keys are bare, and strings have a delimiter at both ends and no escapes.

    A string without delimiters may hold what looks like punctuation, so what follows one is doubted.
    """

    _KEY_RUN = staticmethod(run_of(r"[^,:{}<\n]*+"))
    _KEYWORD_RUN = staticmethod(run_of(r"[^,:={}<\n]*+"))
    _VALUE_RUN = staticmethod(run_of(r"[^,{}\[\])<\n]*+"))

    def __init__(
        self,
        cursor: Cursor,
        call: CallCandidate,
        closers: Markers,
        delimiter: str,
        delimits_all: bool,
        has_keywords: bool,
    ) -> None:
        super().__init__(cursor.raw.stats, is_arguments=True)
        self._cursor = cursor
        self._call = call
        self._closers = closers
        self._delimiter = delimiter
        self._delimiters = cursor.markers(delimiter)
        self._unopened = ""  # a bare word that a delimiter may be about to close
        self._delimits_all = delimits_all
        self._has_keywords = has_keywords  # `=` may stand for a colon
        self._containers: list[_Container] = []  # only with `delimits_all`
        self._types: Types | None = None  # of the open value, if it is delimited and yet no string
        self._raw_value: RawValue | None = None  # such a value, until its end
        self._is_key_declared = True
        self._follows_bare_string = False
        self.has_bare_string = False

    def _read_symbol(self, text: str, at: int) -> int:
        if self._containers and text[at] == ",":
            self._containers[-1].place += 1
        if self._has_keywords and self._expected == COLON and text[at] == "=":
            return at + super()._read_symbol(":", 0)
        return super()._read_symbol(text, at)

    def _open_bracket(self, symbol: str) -> None:
        super()._open_bracket(symbol)
        if self._delimits_all:
            schema = self._containers[-1].value_schema() if self._containers else self._call.parameters
            self._containers.append(_Container(schema))

    def _close_bracket(self) -> None:
        super()._close_bracket()
        del self._containers[-1:]

    def _types_unless_string(self) -> Types | None:
        """Of the value that begins here."""
        types = self._containers[-1].value_types() if self._containers and self._expected != KEY else None
        return types if types and "string" not in types.kinds else None

    def _begin_scalar(self, text: str, at: int) -> int:
        if text[at] in QUOTES:
            self._call.repair("a string has quotes in place of delimiters")
            return super()._begin_scalar(text, at)
        found = self._delimiters.match(text, at)
        if found is None:
            if self._unopened:
                raise Mismatch("expected a comma or a closing bracket")
            if self._expected == KEY:
                return self._begin_key(text, at)
            self._word_run = self._VALUE_RUN
            return self._begin_word(text, at)
        if found[0] != self._delimiter:
            return at
        if self._containers and self._expected == KEY:
            # A delimited key is not kept, so nothing is known of its value.
            self._containers[-1].schema = None
        if self._unopened:
            self._close_unopened()
        elif types := self._types_unless_string():
            self._quote, self._raw_value, self._types = self._delimiter, RawValue(), types
        else:
            self._write_scalar('"')
            self._quote, self.end_lead = self._delimiter, self._delimiter[0]
        return found.end()

    def _begin_key(self, text: str, at: int) -> int:
        """A colon ends a bare key, unless the tool declares a key that goes on."""
        for key in self._call.parameters.keys_with_colons:
            ahead = text[at : at + len(key) + 1]
            if ahead == key + ":":
                self._write_key(key)
                return at + len(key)
            if key.startswith(ahead):
                return at
        self._word_run = self._KEYWORD_RUN if self._has_keywords else self._KEY_RUN
        return self._begin_word(text, at)

    def _close_unopened(self) -> None:
        cause = "a string has no opening delimiter"
        if self.has_bare_string or not self._is_key_declared or len(self._open) > 1:
            raise Mismatch(cause)  # it may have begun earlier
        self._call.repair(cause)
        self._write_scalar(encode_basestring(self._unopened))
        self._unopened = ""

    def _read_string(self, text: str, at: int) -> int:
        if self._string:  # in plain quotes
            return super()._read_string(text, at)
        found = self._delimiters.search(text, at)
        stop = found.start() if found else len(text)
        self._write_text(text[at:stop])
        self.is_at_marker = found is not None and found[0] == self._delimiter
        return stop

    def _write_text(self, text: str) -> None:
        if self._raw_value:
            self._raw_value.write(text)
        else:
            self._json.append(escaped(text))

    def judge_marker(self) -> Reading[None]:
        if (yield from is_quoted(self._cursor, self._call, self._call_goes_on())):
            self._write_text(self._delimiter)
        else:
            self._end_string()
        self._cursor.at += len(self._delimiter)
        self.is_at_marker = False

    def _call_goes_on(self) -> Reading[bool]:
        """Whether punctuation follows the delimiter, and no prose if that ends the call."""
        scout = Scout(self._cursor, len(self._delimiter))
        symbol = yield from scout.take(self._cursor.markers(*",:]})"))
        if symbol in ("}", ")") and len(self._open) == 1:
            return (yield from ends_call(scout, self._call, self._closers))
        return bool(symbol)

    def _end_string(self) -> None:
        if self._raw_value and self._types:
            json, depth = self._raw_value.as_json(self._types, python_words=True)
            self._write_scalar(json)
            self._stats.depth = max(self._stats.depth, depth + len(self._open))
        else:
            self._json.append('"')
        self._quote, self.end_lead, self._raw_value, self._types = "", "", None, None

    def _write_word(self, word: str, following: str) -> None:
        padded, word = word, word.rstrip(WHITESPACE)
        self._spaces = len(padded) - len(word)
        self._stats.whitespace = max(self._stats.whitespace, self._spaces)
        if self._expected == KEY:
            self._write_key(word)
        elif following == self._delimiter[0]:
            self._unopened = padded
        elif json := word if is_json_number(word) else CONSTANTS.get(word):
            self._write_scalar(json)
        elif _is_wrongly_quoted(word) or any(map(self._call.parameters.declares, _keys_in(word))):
            raise Mismatch("a string without delimiters has quotes or a key in it")
        elif self._has_keywords and not is_plausible(word):  # it may be an expression
            raise Mismatch("expected a literal")
        else:
            self.has_bare_string = self._follows_bare_string = True
            self._write_scalar(encode_basestring(word))

    def _write_key(self, key: str) -> None:
        parameters = self._call.parameters
        if len(self._open) == 1:
            self._is_key_declared = parameters.declares(key) or not parameters.declares_any
            if self._follows_bare_string and not self._is_key_declared:
                raise Mismatch("a string without delimiters seems to go on after a comma")
        if self._containers:
            self._containers[-1].key = key
        self._follows_bare_string = False
        self._write_scalar(encode_basestring(key))
