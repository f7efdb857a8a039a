"""Recognises slips in the tags around raw values, which would otherwise end up inside a value."""

import re
from contextlib import suppress
from difflib import SequenceMatcher

from guardmw.parsers.bodies.tags import Tags
from guardmw.parsers.cursor import (
    MAX_NAME_CHARACTERS,
    Cursor,
    Ended,
    Markers,
    Mismatch,
    Reading,
    ThinkingEnded,
)
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.lookahead import SPACE, WORD, Atoms, Lookahead, Scout, literally
from guardmw.parsers.names import is_plausible
from guardmw.parsers.scanner import run_of

# Enough of a value's end to hold a closing tag.
TAG_BYTES = 2 * MAX_NAME_CHARACTERS
# `</param>` and `</value>` are near enough to `</parameter>` and `</arg_value>`. `</span>` is not.
_LEAST_LIKENESS = 0.65
_SHORTEST_DAMAGED_CLOSER = 4  # a shorter one could be the end of any value
_CLOSING_TAG = re.compile(r"<(?:\\?/ ?([^<>\n]++)>?+|([^<>/\n]++)/>)\s*+").fullmatch
# A name, perhaps in quotes and with attributes.
_NAME_RUN = run_of(rf"""["']?+([\w$@.:/-]{{0,{MAX_NAME_CHARACTERS}}}+)(?:["'][^<>\n]{{0,64}}+)?+""")
_WORD_RUN = run_of(f"(?:{WORD})?+")
_MAX_MARKERS_BETWEEN_CALLS = 6


def _letters(tag: str) -> str:
    return "".join(filter(str.isalpha, tag)).lower()


def _key_without(characters: str) -> str:
    return rf"([^{characters}\n]{{1,{MAX_NAME_CHARACTERS}}}+)"


class TagSlips:
    """The patterns for one spelling of the tags."""

    def __init__(self, tags: Tags) -> None:
        self.tags = tags
        key_opener, key_closer, value_closer = tags.key_opener, tags.key_closer, tags.value_closer
        # If the key stands between tags, these may follow it. The first is the value's opener.
        after_key = (tags.value_opener, *tags.type_tags[:1]) if tags.value_opener else ()
        self._closer = _letters(value_closer)
        key, end_of_key = f"({WORD})", literally(key_closer)
        keys: list[Atoms] = [(_key_without("<"), *end_of_key, SPACE, *literally(tag)) for tag in after_key]
        if not after_key:
            keys = [(key, "[\"'>]"), *((quote, _key_without(quote + ">"), f"[{quote}>]") for quote in "\"'")]
        self._next_key = Lookahead(*((*literally(key_opener), *atoms) for atoms in keys))
        self._unopened_key = Lookahead((key, *end_of_key), ("<", r"[^<>]{1,100}+", ">", key, *end_of_key))
        opener = literally(tags.value_opener)
        # `<arg_value>` right after a key, or after a wrong closer of the key.
        self.unclosed_key = Lookahead(opener, ("<", "/", r"[^<>]{1,100}+", ">", SPACE, *opener))
        # `arg_value>Vik` and `: <arg_value>Vik`, which must not pass for a value with no opener.
        self.damaged_opener = Lookahead(opener[1:], (r"[^<]{1,32}+", *opener))
        self._closers_less_a_character = (value_closer.replace("/", "", 1), value_closer[1:])

    def misspelt_closer(self, value: str, key: str) -> str:
        """The end of `value`, from a tag that was meant as its closer. Empty if there is none."""
        start = value.rfind("<", -TAG_BYTES)
        if start < 0 or not (tag := _CLOSING_TAG(value, start)):
            return self._closer_less_a_character(value)
        name = (tag[1] or tag[2]).strip()
        if value.find(f"<{name}", 0, start) >= 0:  # it closes an element of the value's own
            return ""
        letters = _letters(name)
        likeness = 1 if self._closer in letters else SequenceMatcher(a=letters, b=self._closer).ratio()
        closes_key = name.casefold() == key.casefold() or tag[0].strip() == self.tags.key_closer
        return tag[0] if likeness > _LEAST_LIKENESS or closes_key else ""

    def _closer_less_a_character(self, value: str) -> str:
        """The end of `value` from a closer such as `<parameter>` or `/parameter>`. Empty if there is none."""
        end = len(value.rstrip())
        for closer in self._closers_less_a_character:
            if len(closer) >= _SHORTEST_DAMAGED_CLOSER and value.endswith(closer, 0, end):
                return value[end - len(closer) :]
        return ""

    def key_at_end(self, value: str) -> str:
        """The word before the key's closer, if `value` ends with that."""
        before, closer, after = value.rpartition(self.tags.key_closer)
        return _WORD_RUN(before[::-1], 0)[0][::-1] if closer and not after.strip() else ""

    def next_key(self, cursor: Cursor) -> Reading[str]:
        """The key, if all the tags that begin a parameter are at the cursor."""
        found = yield from self._next_key.peek(cursor)
        return found[found.lastindex or 0].strip() if found else ""

    def unopened_key(self, cursor: Cursor) -> Reading[tuple[str, int]]:
        """A key that has only its closer, as in `days</arg_key>`, and the length of any wrong opener."""
        found = (yield from self._unopened_key.peek(cursor)) if self.tags.key_closer != ">" else None
        if found is None:
            return "", 0
        group = 1 if found[1] else 2
        return found[group], found.start(group) - found.start()

    def another_call_follows(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[bool]:
        """Whether the closer at the cursor is followed by a call that has a parameter or a declared name."""
        scout, between = Scout(cursor), cursor.markers(*closers.texts, *call.openers)
        with suppress(Ended):
            if (yield from _last_in_a_row(scout, between)) not in call.openers:
                return False
            name = (yield from scout.take_run(_NAME_RUN))[1]
            if not (is_plausible(name) or call.is_declared(name)):
                return False
            yield from scout.take(cursor.markers(self.tags.name_closer))
            after_name = yield from scout.take(cursor.markers(self.tags.key_opener, "{", *between.texts))
            may_be_a_tool = call.is_declared(name) or not call.tools
            return after_name == self.tags.key_opener or (bool(after_name) and may_be_a_tool)
        return False


def _last_in_a_row(scout: Scout, among: Markers) -> Reading[str]:
    last = ""
    for _ in range(_MAX_MARKERS_BETWEEN_CALLS):
        if not (marker := (yield from scout.take(among))):
            break
        last = marker
    return last


def refuse_more_arguments(
    cursor: Cursor, closers: Markers, key_opener: str, *other_tags: str
) -> Reading[None]:
    """Raise `Mismatch` if `key_opener` follows the closers at the cursor, and begins none of `other_tags`."""
    scout = Scout(cursor)
    with suppress(Ended, ThinkingEnded):
        yield from _last_in_a_row(scout, closers)
        if (yield from scout.take(cursor.markers(key_opener, *other_tags))) == key_opener:
            raise Mismatch("the arguments go on after their end")


def trailing_closers(value: str, closers: Markers) -> str:
    """The end of `value` from the first of the call's closers, if nothing else follows that."""
    first = found = closers.search(value)
    while first and found and found[0] not in closers.unfinished:
        rest = value[found.end() :]
        if not rest.strip():
            return value[first.start() :]
        found = closers.match(value, len(value) - len(rest.lstrip())) if len(rest) < TAG_BYTES else None
    return ""


def glued_key(header: str, call: CallCandidate) -> str:
    """The key in `tide_atdays`, if only one declared name and key fit."""
    keys = [
        header[cut:]
        for cut in range(1, len(header))
        if header[:cut] in call.tools and call.tools.parameters(header[:cut]).declares(header[cut:])
    ]
    return keys[0] if len(keys) == 1 and header not in call.tools else ""
