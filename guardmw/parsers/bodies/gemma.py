"""The strings and bare words of Gemma's literals."""

from json.encoder import encode_basestring

from guardmw.parsers.bodies.python_text import CONSTANTS, escaped, is_json_number
from guardmw.parsers.bodies.sloppy_json import QUOTES, QuotedString
from guardmw.parsers.bodies.transcoder import KEY, Transcoder
from guardmw.parsers.cursor import Cursor, Mismatch
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.scanner import WHITESPACE, run_of


class GemmaTranscoder(Transcoder):
    """Keys are bare, and strings have a delimiter at both ends and no escapes.

    A string without delimiters may hold what looks like punctuation, so what follows one is doubted.
    """

    _KEY_RUN = staticmethod(run_of(r"[^,:{}<\n]*+"))
    _VALUE_RUN = staticmethod(run_of(r"[^,{}\[\])<\n]*+"))

    def __init__(self, cursor: Cursor, call: CallCandidate, delimiter: str) -> None:
        super().__init__(cursor.raw.stats, is_arguments=True)
        self._call = call
        self._delimiter = delimiter
        self._delimiters = cursor.markers(delimiter)
        self._quoted: QuotedString | None = None  # a string in plain quotes
        self._unopened = ""  # a bare word that a delimiter may be about to close
        self._is_key_declared = True
        self._follows_bare_string = False
        self.has_bare_string = False

    def _begin_scalar(self, text: str, at: int) -> int:
        if text[at] in QUOTES:
            return self._begin_quoted(text, at)
        found = self._delimiters.match(text, at)
        if found is None:
            if self._unopened:
                raise Mismatch("expected a comma or a closing bracket")
            self._word_run = self._KEY_RUN if self._expected == KEY else self._VALUE_RUN
            return self._begin_word(text, at)
        if found[0] != self._delimiter:
            return at
        if self._unopened:
            self._close_unopened()
        else:
            self._write_scalar('"')
            self._quote, self.end_lead = self._delimiter, self._delimiter[0]
        return found.end()

    def _begin_quoted(self, text: str, at: int) -> int:
        self._call.mend("a string has quotes in place of delimiters")
        self._quoted = QuotedString.opened_at(text, at)
        if self._quoted is None:
            return at
        self._write_scalar('"')
        self._quote, self.end_lead = self._quoted.quote, text[at]
        return at + len(self._quote)

    def _close_unopened(self) -> None:
        cause = "a string has no opening delimiter"
        if self.has_bare_string or not self._is_key_declared or len(self._open) > 1:
            raise Mismatch(cause)  # it may have begun earlier
        self._call.mend(cause)
        self._write_scalar(encode_basestring(self._unopened))
        self._unopened = ""

    def _read_string(self, text: str, at: int) -> int:
        if self._quoted:
            json, stop = self._quoted.read(text, at)
            self._json.append(json)
            if self._quoted.done:
                self._quoted, self._quote, self.end_lead = None, "", ""
            return stop
        found = self._delimiters.search(text, at)
        stop = found.start() if found else len(text)
        self._json.append(escaped(text[at:stop]))
        if found is None or found[0] != self._delimiter:
            return stop
        self._json.append('"')
        self._quote = self.end_lead = ""
        return found.end()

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
        else:
            self.has_bare_string = self._follows_bare_string = True
            self._write_scalar(encode_basestring(word))

    def _write_key(self, key: str) -> None:
        parameters = self._call.parameters
        if len(self._open) == 1:
            self._is_key_declared = parameters.declares(key) or not parameters.declares_any
            if self._follows_bare_string and not self._is_key_declared:
                raise Mismatch("a string without delimiters seems to go on after a comma")
        self._follows_bare_string = False
        self._write_scalar(encode_basestring(key))
