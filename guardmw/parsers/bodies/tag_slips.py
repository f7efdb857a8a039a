"""Recognises slips in the tags around raw values, which would otherwise end up inside a value."""

import re
from difflib import SequenceMatcher

from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Cursor, Ended, Markers, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.lookahead import SPACE, WORD, Lookahead, literally
from guardmw.parsers.scanner import run_of

# Enough of a value's end to hold a closing tag.
TAG_BYTES = 2 * MAX_NAME_CHARACTERS
# `</param>` and `</value>` are near enough to `</parameter>` and `</arg_value>`. `</span>` is not.
_LEAST_LIKENESS = 0.65
_CLOSING_TAG = re.compile(r"<(?:\\?/ ?([^<>\n]++)>?+|([^<>/\n]++)/>)\s*+").fullmatch
_GAP_RUN = run_of(SPACE)
# A name, perhaps in quotes and with attributes, as far as it has come.
_NAME_RUN = run_of(rf"""["']?+[\w$@.:/-]{{0,{MAX_NAME_CHARACTERS}}}+(?:["'][^<>\n]{{0,64}}+)?+{SPACE}""")
_MAX_MARKERS_BETWEEN_CALLS = 6


def _letters(tag: str) -> str:
    return "".join(filter(str.isalpha, tag)).lower()


class TagSlips:
    """The patterns for one spelling of the tags."""

    def __init__(self, key_opener: str, key_closer: str, value_opener: str, value_closer: str) -> None:
        self._key_closer = key_closer
        self._closer = _letters(value_closer)
        key, end_of_key = f"({WORD})", literally(key_closer)
        after_key = (*end_of_key, SPACE, *literally(value_opener)) if value_opener else ("[\"'>]",)
        self._next_key = Lookahead((*literally(key_opener), "[\"']?+", key, *after_key))
        self._unopened_key = Lookahead((key, *end_of_key), ("<", r"[^<>]{1,100}+", ">", key, *end_of_key))

    def misspelt_closer(self, value: str, key: str) -> str:
        """The end of `value`, from a tag that was meant as its closer. Empty if there is none."""
        start = value.rfind("<", -TAG_BYTES)
        if start < 0 or not (tag := _CLOSING_TAG(value, start)):
            return ""
        name = (tag[1] or tag[2]).strip()
        if value.find(f"<{name}", 0, start) >= 0:  # it closes an element of the value's own
            return ""
        letters = _letters(name)
        is_alike = (
            self._closer in letters or SequenceMatcher(a=letters, b=self._closer).ratio() > _LEAST_LIKENESS
        )
        return tag[0] if is_alike or name == key or tag[0].strip() == self._key_closer else ""

    def next_key(self, cursor: Cursor) -> Reading[str]:
        """The key, if all the tags that begin a parameter are at the cursor."""
        found = yield from self._next_key.peek(cursor)
        return found[1] if found else ""

    def unopened_key(self, cursor: Cursor) -> Reading[tuple[str, int]]:
        """A key that has only its closer, as in `days</arg_key>`, and the length of any wrong opener."""
        found = (yield from self._unopened_key.peek(cursor)) if self._key_closer != ">" else None
        if found is None:
            return "", 0
        group = 1 if found[1] else 2
        return found[group], found.start(group) - found.start()


def trailing_closers(value: str, closers: Markers) -> str:
    """The end of `value` from the first of the call's closers, if nothing else follows that."""
    first = found = closers.search(value)
    while first and found and found[0] not in closers.unfinished:
        rest = value[found.end() :]
        if not rest.strip():
            return value[first.start() :]
        found = closers.match(value, len(value) - len(rest.lstrip())) if len(rest) < TAG_BYTES else None
    return ""


def another_call_follows(
    cursor: Cursor, call: CallCandidate, closers: Markers, after_name: tuple[str, ...]
) -> Reading[bool]:
    """Whether an opener, a name, and a closer or one of `after_name` follow the closer at the cursor."""
    between, tags = cursor.markers(*closers.texts, *call.openers), cursor.markers(*closers.texts, *after_name)

    def verdict() -> bool | None:
        at, last = cursor.at, ""
        for _ in range(_MAX_MARKERS_BETWEEN_CALLS):
            if not (marker := cursor.marker_at(at, between)):
                break
            at, last = _GAP_RUN(cursor.text, at + len(marker)).end(), marker
        if marker is None or last not in call.openers:
            return None if marker is None else False
        name = _NAME_RUN(cursor.text, at)
        tag = cursor.marker_at(name.end(), tags)
        return None if tag is None else bool(tag and name[0])

    try:
        while (follows := verdict()) is None:
            yield None
    except Ended:
        return False
    return follows


def glued_key(header: str, call: CallCandidate) -> str:
    """The key in `tide_atdays`, if only one declared name and key fit."""
    keys = [
        header[cut:]
        for cut in range(1, len(header))
        if header[:cut] in call.tools and call.tools.parameters(header[:cut]).declares(header[cut:])
    ]
    return keys[0] if len(keys) == 1 and header not in call.tools else ""
