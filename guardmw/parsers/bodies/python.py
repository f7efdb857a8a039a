"""The strings and bare words of Python's literals. Nothing is evaluated."""

from guardmw.parsers.bodies.python_text import (
    CONSTANTS,
    SAME_IN_JSON,
    SAME_IN_JSON_RAW,
    StrayQuotes,
    escaped,
    is_json_number,
    number_as_json,
    read_escape,
    starts_with,
)
from guardmw.parsers.bodies.transcoder import KEY, KEYWORDS, Transcoder
from guardmw.parsers.cursor import Mismatch
from guardmw.parsers.events import CallStats


class PythonTranscoder(Transcoder):
    """Python's literals, such as `(port='Vik', days=[1, 2])`."""

    _assignment = "="
    _brackets = "[{("
    _has_sets = True

    def __init__(
        self,
        stats: CallStats,
        *,
        is_arguments: bool = False,
        measures_depth: bool = True,
        stray_quotes: StrayQuotes | None = None,
    ) -> None:
        super().__init__(stats, is_arguments=is_arguments, measures_depth=measures_depth)
        self._stray_quotes = stray_quotes
        self._prefix = ""
        self._raw = False
        self._escaping = False
        self._empty = False  # the string has no content yet, so `''` may be the start of `'''`

    def _begin_scalar(self, text: str, at: int) -> int:
        quote = text[at]
        if quote not in "'\"":
            return self._begin_word(text, at)
        if not self._last_quote:
            self._write_scalar('"')
        if quote == self._last_quote and self._empty and not self._spaces:
            self._quote, self._empty = quote * 3, False
        else:
            self._raw, self._prefix = self._prefix in ("r", "R"), ""
            self._quote, self._empty = quote, True
        self._last_quote = ""
        return at + 1

    def _read_string(self, text: str, at: int) -> int:
        character, quote = text[at], self._quote
        if self._escaping:
            json, stop = read_escape(text, at, raw=self._raw)
            self._escaping = stop == at
            is_unknown = character != "\\" and json == escaped("\\" + character)
            self._has_unknown_escape |= is_unknown and not self._raw
        elif character == quote[0]:
            ends = (len(quote) == 1 and not self._stray_quotes) or self._ends_string(text, at)
            if ends is None:
                return at
            if ends:
                self._quote, self._last_quote, self.end_lead = "", quote, ""
                return at + len(quote)
            json, stop = escaped(character), at + 1
        elif same := (SAME_IN_JSON_RAW if self._raw else SAME_IN_JSON[quote[0]])(text, at):
            json, stop = same[0], same.end()
        else:
            self._escaping = character == "\\"
            json, stop = "" if self._escaping else escaped(character), at + 1
        if json:  # a backslash and newline give "", and endless ones must not grow the list
            self._json.append(json)
        self._empty, self.end_lead = False, "" if self._escaping else quote[0]
        return stop

    def _ends_string(self, text: str, at: int) -> bool | None:
        """Judge the quote at `at`. None means that more text is needed."""
        quote = self._quote
        if len(quote) > 1:
            return starts_with(text, at, quote)
        may_be_triple = self._empty and text.startswith(quote, at + 1)
        if self._stray_quotes is None or len(self._open) > 1 or may_be_triple:
            return True
        return self._stray_quotes.ends_string(text, at + 1)

    def _write_word(self, word: str, following: str) -> None:
        if following in "'\"" and word in ("r", "R", "u", "U"):
            self._prefix = word
            return
        if self._expected == KEY and self._open[-1] == KEYWORDS:
            self._write_scalar(f'"{word}"')
            return
        json = word if is_json_number(word) else CONSTANTS.get(word) or number_as_json(word)
        if json is None:
            raise Mismatch("expected a literal")
        if self._expected == KEY:
            self._key_as_item, json = json, f'"{json}"'
        self._write_scalar(json)
