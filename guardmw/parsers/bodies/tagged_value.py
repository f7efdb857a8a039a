"""Finds the end of one raw value between tags, though its closer may be quoted, misspelt or lost."""

import math
from collections.abc import Callable
from functools import cached_property

from guardmw.parsers import headers
from guardmw.parsers.bodies.tag_slips import TAG_BYTES, TagSlips, trailing_closers
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading, Shortcut
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.events import RepairKind
from guardmw.parsers.lookahead import WORD, Scout, take_after_space
from guardmw.parsers.parameters import Types
from guardmw.parsers.scanner import WHITESPACE, run_of
from guardmw.parsers.value_ends import ends_call, is_quoted

CDATA_OPENER, _CDATA_CLOSER = "<![CDATA[", "]]>"
_SCALARS = frozenset({"integer", "number", "boolean", "null"})
_KEY_RUN = run_of(rf"""["']?+({WORD})?+""")


class _Value:
    """One value, after its opener. `closers` are those of its call."""

    def __init__(
        self, slips: TagSlips, cursor: Cursor, call: CallCandidate, closers: Markers, key: str, types: Types
    ) -> None:
        self._tags = slips.tags
        self._slips = slips
        self._cursor = cursor
        self._call = call
        self._closers = closers
        self._key = key
        self._may_quote = not types.kinds <= _SCALARS


class TaggedValue(_Value):
    """A value that is not wrapped in CDATA."""

    _start = 0  # in the call's text
    _has_own_lines = False

    @cached_property
    def ends(self) -> Markers:
        """All that may end it."""
        header_starts = (headers.ASSISTANT_START,) if self._tags.in_messages else ()
        return self._cursor.markers(*self._tags.value_ends.texts, *self._closers.texts, *header_starts)

    @property
    def _cause(self) -> str:
        return f"expected {self._tags.value_closer}"

    def read(self, write: Callable[[str], None], shortcut: Shortcut) -> Reading[str]:
        """Write the value. Return the end of what was written, if that turned out to be tags."""
        cursor, spelling = self._cursor, self._tags
        if spelling.trims_newlines:
            ending = yield from cursor.peek(spelling.value_ends)
            if not ending or (yield from self._is_quoted(ending)):
                self._has_own_lines = bool((yield from cursor.take(cursor.markers("\n"))))
        self._start = cursor.recorded.size
        while True:
            try:
                while not (ending := cursor.copy_until(self.ends, write)):
                    yield shortcut
            except Ended:
                if cursor.cut or not self._stops_at_closers():
                    raise
                return self._end_at_stop(write)
            if (yield from self._is_quoted(ending)):
                ending = ending[0]
            elif ending.endswith(spelling.value_closer):
                if not (yield from self._closer_is_quoted(ending)):
                    return self._end_at_closer(ending, write)
            elif ending == spelling.key_opener or (spelling.has_attributes and ending[0] == "\n"):
                newline = ending.removesuffix(spelling.key_opener)
                cursor.at, ending = cursor.at + len(newline), spelling.key_opener
                if next_key := (yield from self._next_parameter()):
                    return self._end_at_parameter(next_key, newline)
                write(newline)
                if self._call.slips:  # after one slip, this is more likely another than a quotation
                    raise Mismatch(self._cause)
            elif ending == spelling.value_opener:
                if self._ends_with_a_key():
                    raise Mismatch(self._cause)
                ending = ending[0]  # the rest may be the start of the closer
            elif ending.startswith("\n"):
                return (yield from self._end_at_line(ending))
            elif (yield from self._call_is_over(ending)):
                raise Mismatch(self._cause)
            write(ending)
            cursor.at += len(ending)

    def _written(self, at_most: float = math.inf) -> str:
        recorded = self._cursor.recorded
        return recorded.tail(int(min(recorded.size - self._start, at_most)))

    # What a marker in the value means

    def _is_quoted(self, ending: str) -> Reading[bool]:
        if not self._may_quote:
            return False
        cursor, call, spelling = self._cursor, self._call, self._tags
        is_plain_end: Reading[bool] | bool = False
        if ending.endswith(spelling.value_closer):
            is_plain_end = self._call_goes_on(Scout(cursor, len(ending)))
        elif ending[0] == "\n" and ending[1:] in self._closers.texts:
            is_plain_end = ends_call(Scout(cursor), call, self._closers)
        elif ending == headers.ASSISTANT_START or ending in self._closers.texts:
            if cursor.quoted is None and not (yield from self._call_is_over(ending)):
                return False
            is_plain_end = ending == headers.ASSISTANT_START
        return (yield from is_quoted(cursor, call, is_plain_end))

    def _call_goes_on(self, scout: Scout) -> Reading[bool]:
        """Whether a declared key follows the closer, or the plain end of the call."""
        key_opener = self._tags.key_opener
        if (yield from scout.take(self._cursor.markers(key_opener))):
            return self._may_be_a_key((yield from scout.take_run(_KEY_RUN))[1] or "")
        return (yield from ends_call(scout, self._call, self._closers, key_opener))

    def _may_be_a_key(self, key: str) -> bool:
        return self._call.parameters.may_declare(key) or not self._call.parameters.declares_any

    def _closer_is_quoted(self, ending: str) -> Reading[bool]:
        """Within one of the value's own lines, its closer counts only before a tag or a normal stop."""
        cursor, spelling = self._cursor, self._tags
        if not self._has_own_lines or ending != spelling.value_closer:
            return False
        tags = cursor.markers(spelling.key_opener, *self._closers.texts)
        try:
            return not (yield from Scout(cursor, len(ending)).take(tags))
        except Ended:
            if cursor.cut or cursor.unread.rstrip(WHITESPACE) != ending:
                raise
            return False

    def _next_parameter(self) -> Reading[str]:
        """The key at the cursor, unless its tags are part of the value."""
        spelling = self._tags
        key = yield from self._slips.next_key(self._cursor)
        if not key or spelling.has_attributes:  # such tags are special tokens, which no value holds
            return key
        value_end = self._written(TAG_BYTES)
        if self._slips.misspelt_closer(value_end, self._key):
            return key
        is_another = key != self._key or self._holds_opener(value_end)
        return key if is_another and not spelling.ends_value and self._call.parameters.declares(key) else ""

    def _ends_with_a_key(self) -> bool:
        """Whether the value so far ends with a damaged key, such as `Days</arg_key>` for `days`."""
        key = self._slips.key_at_end(self._written(TAG_BYTES))
        return key != self._key and self._call.parameters.may_declare(key)

    def _call_is_over(self, ending: str) -> Reading[bool]:
        """Whether the next call or the next message begins at the cursor."""
        if ending in self._closers.texts:
            return (yield from self._slips.another_call_follows(self._cursor, self._call, self._closers))
        return bool((yield from headers.WHOLE_HEADER.peek(self._cursor)))

    def _stops_at_closers(self) -> bool:
        """Whether a value that was open at a normal stop ends with its call's closers, and has a repair."""
        value = self._written() + self._cursor.unread
        if self._tags.key_opener in value or self._holds_opener(value):
            return False
        if not trailing_closers(value, self._closers):
            return False
        self._call.note_slip(RepairKind.SYNTAX)
        return self._call.repairs_syntax

    def _holds_opener(self, value: str) -> bool:
        return any(opener in value for opener in self._call.openers)

    # The ways to end. Each returns the tags that were written as part of the value.

    def _end_at_closer(self, ending: str, write: Callable[[str], None]) -> str:
        is_inline, closer = self._tags.inline_values and not self._has_own_lines, self._tags.value_closer
        if is_inline and ending.startswith("\n") and self._cursor.recorded.size > self._start:
            write("\n")
        is_doubled = self._has_own_lines and ending == closer and self._written(TAG_BYTES).endswith(closer)
        if is_doubled:
            self._call.repair("a value is closed twice")
        self._cursor.at += len(ending)
        return closer if is_doubled else ""

    def _end_at_line(self, ending: str) -> Reading[str]:
        """A tag begins the next line. The closer is missing, as in `Vik\\n</function>`, or misspelt."""
        value = self._written()
        if ending.endswith(self._tags.key_opener) and self._holds_opener(value):
            raise Mismatch(self._cause)  # the key belongs to the next call
        if tags := self._tags_at_end(value):
            self._call.repair(self._cause)
        self._cursor.at += 1
        if value and ending.endswith(self._tags.key_opener):
            self._refuse_unknown_key((yield from self._slips.next_key(self._cursor)))
        return tags

    def _refuse_unknown_key(self, key: str) -> None:
        """Where no closer came before its tag, such a key is as likely a line of the value."""
        if self._may_quote and key and not self._may_be_a_key(key):
            raise Mismatch(self._cause)

    def _end_at_parameter(self, next_key: str, newline: str) -> str:
        """`newline` came before the key's tag, and was not written."""
        value = self._written().removesuffix(newline)
        self._refuse_unknown_key(next_key)
        tags = self._tags_at_end(value)
        if tags or not self._tags.has_attributes:
            self._call.repair(self._cause)
        is_in_next_call = self._holds_opener(value) or self._closers.search(value.removesuffix("<"))
        if is_in_next_call or next_key == self._key:
            raise Mismatch(self._cause)
        return tags or ("\n" if value.endswith("\n") and not newline else "")

    def _end_at_stop(self, write: Callable[[str], None]) -> str:
        cursor = self._cursor
        write(cursor.unread)
        cursor.at = len(cursor.text)
        value = self._written()
        return self._tags_at_end(value, trailing_closers(value, self._closers))

    def _tags_at_end(self, value: str, closers: str = "") -> str:
        """The call's `closers` and a misspelt closer of the value, with the newline before them."""
        tags = self._slips.misspelt_closer(value.removesuffix(closers), self._key) + closers
        is_framing = self._tags.trims_newlines or tags == closers
        return "\n" + tags if tags and is_framing and value.endswith("\n" + tags) else tags


class CData(_Value):
    """A value in XML's `<![CDATA[` and `]]>`."""

    @cached_property
    def ends(self) -> Markers:
        return self._cursor.markers(_CDATA_CLOSER, self._tags.key_opener, *self._closers.texts)

    def read(self, write: Callable[[str], None], shortcut: Shortcut) -> Reading[str]:
        """Write the value and consume its closers. No tag is ever written, so the result is empty."""
        cursor = self._cursor
        while True:
            while not (ending := cursor.copy_until(self.ends, write)):
                yield shortcut
            if ending == _CDATA_CLOSER and (yield from is_quoted(cursor, self._call, True)):
                write(ending)
                cursor.at += len(ending)
                continue
            if ending != _CDATA_CLOSER and (yield from self._closer_was_lost(ending)):
                raise Mismatch(f"expected {_CDATA_CLOSER}")
            cursor.at += len(ending)
            if ending == _CDATA_CLOSER:
                # XML writes `]]>` as `]]]]><![CDATA[>`.
                if (yield from cursor.take(cursor.markers(CDATA_OPENER))):
                    continue
                if (yield from take_after_space(cursor, self._tags.value_closer)):
                    return ""
            write(ending)

    def _closer_was_lost(self, ending: str) -> Reading[bool]:
        """Whether the next call, or after the value's closing tag another parameter, is at the cursor."""
        cursor, slips = self._cursor, self._slips
        if ending != self._tags.key_opener:
            return (yield from slips.another_call_follows(cursor, self._call, self._closers))
        if not cursor.recorded.tail(TAG_BYTES).rstrip().endswith(self._tags.value_closer):
            return False
        next_key = yield from slips.next_key(cursor)
        return next_key != self._key and self._call.parameters.declares(next_key)
