"""Finds the end of one raw value between tags, though its closer may be quoted, misspelt or lost."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from guardmw.parsers import headers
from guardmw.parsers.bodies.tag_slips import TAG_BYTES, trailing_closers
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading, Shortcut
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.lookahead import WORD, Scout
from guardmw.parsers.parameters import Types
from guardmw.parsers.repair.kinds import RepairKind
from guardmw.parsers.scanner import WHITESPACE, run_of
from guardmw.parsers.value_ends import ends_call, is_quoted

if TYPE_CHECKING:
    from guardmw.parsers.bodies.tagged import TaggedValues

_SCALARS = frozenset({"integer", "number", "boolean", "null"})
_KEY_RUN = run_of(rf"""["']?+({WORD})?+""")


class TaggedValue:
    """One value, after its opener. `closers` are those of its call."""

    def __init__(
        self,
        syntax: "TaggedValues",
        cursor: Cursor,
        call: CallCandidate,
        closers: Markers,
        key: str,
        types: Types,
    ) -> None:
        self._syntax = syntax
        self._slips = syntax.slips
        self._cursor = cursor
        self._call = call
        self._closers = closers
        self._key = key
        self._may_quote = not types.kinds <= _SCALARS
        self._start = 0  # in the call's text
        self._has_own_lines = False
        self._cause = f"expected {syntax.value_closer}"
        header_starts = (headers.ASSISTANT_START,) if syntax.in_messages else ()
        self.ends = cursor.markers(*syntax.value_ends.texts, *closers.texts, *header_starts)

    def read(self, write: Callable[[str], None], shortcut: Shortcut) -> Reading[str]:
        """Write the value. Return the end of what was written, if that turned out to be tags."""
        cursor, syntax = self._cursor, self._syntax
        if syntax.trims_newlines:
            ending = yield from cursor.peek(syntax.value_ends)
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
            elif ending.endswith(syntax.value_closer):
                if not (yield from self._closer_is_quoted(ending)):
                    return self._end_at_closer(ending, write)
            elif ending == syntax.key_opener or (syntax.has_attributes and ending[0] == "\n"):
                newline = ending.removesuffix(syntax.key_opener)
                cursor.at, ending = cursor.at + len(newline), syntax.key_opener
                if next_key := (yield from self._next_parameter()):
                    return self._end_at_parameter(next_key, newline)
                write(newline)
                if self._call.slips:  # after one slip, this is more likely another than a quotation
                    raise Mismatch(self._cause)
            elif ending == syntax.value_opener:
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
        cursor, call, syntax = self._cursor, self._call, self._syntax
        is_plain_end: Reading[bool] | bool = False
        if ending.endswith(syntax.value_closer):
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
        key_opener = self._syntax.key_opener
        if (yield from scout.take(self._cursor.markers(key_opener))):
            return self._may_be_a_key((yield from scout.take_run(_KEY_RUN))[1] or "")
        return (yield from ends_call(scout, self._call, self._closers, key_opener))

    def _may_be_a_key(self, key: str) -> bool:
        parameters = self._call.parameters
        return (
            parameters.declares(key)
            or not parameters.declares_any
            or bool(parameters.declared_names.meant_by(key))
        )

    def _closer_is_quoted(self, ending: str) -> Reading[bool]:
        """Within one of the value's own lines, its closer counts only before a tag or a normal stop."""
        cursor, syntax = self._cursor, self._syntax
        if not self._has_own_lines or ending != syntax.value_closer:
            return False
        tags = cursor.markers(syntax.key_opener, *self._closers.texts)
        try:
            return not (yield from Scout(cursor, len(ending)).take(tags))
        except Ended:
            if cursor.cut or cursor.unread.rstrip(WHITESPACE) != ending:
                raise
            return False

    def _next_parameter(self) -> Reading[str]:
        """The key at the cursor, unless its tags are part of the value."""
        syntax = self._syntax
        key = yield from self._slips.next_key(self._cursor)
        if not key or syntax.has_attributes:  # such tags are special tokens, which no value holds
            return key
        value_end = self._written(TAG_BYTES)
        if self._slips.misspelt_closer(value_end, self._key):
            return key
        is_another = key != self._key or self._holds_opener(value_end)
        return key if is_another and not syntax.ends_value and self._call.parameters.declares(key) else ""

    def _ends_with_a_key(self) -> bool:
        """Whether the value so far ends with a damaged key, such as `Days</arg_key>` for `days`."""
        key, parameters = self._slips.key_at_end(self._written(TAG_BYTES)), self._call.parameters
        return key != self._key and (
            parameters.declares(key) or bool(parameters.declared_names.meant_by(key))
        )

    def _call_is_over(self, ending: str) -> Reading[bool]:
        """Whether the next call or the next message begins at the cursor."""
        if ending in self._closers.texts:
            return (yield from self._slips.another_call_follows(self._cursor, self._call, self._closers))
        return bool((yield from headers.WHOLE_HEADER.peek(self._cursor)))

    def _stops_at_closers(self) -> bool:
        """Whether a value that was open at a normal stop ends with its call's closers, and may be mended."""
        value = self._written() + self._cursor.unread
        if self._syntax.key_opener in value or self._holds_opener(value):
            return False
        if not trailing_closers(value, self._closers):
            return False
        self._call.note_slip(RepairKind.SYNTAX)
        return self._call.mends_syntax

    def _holds_opener(self, value: str) -> bool:
        return any(opener in value for opener in self._call.openers)

    # The ways to end. Each returns the tags that were written as part of the value.

    def _end_at_closer(self, ending: str, write: Callable[[str], None]) -> str:
        is_inline, closer = self._syntax.inline_values and not self._has_own_lines, self._syntax.value_closer
        if is_inline and ending.startswith("\n") and self._cursor.recorded.size > self._start:
            write("\n")
        is_doubled = self._has_own_lines and ending == closer and self._written(TAG_BYTES).endswith(closer)
        if is_doubled:
            self._call.mend("a value is closed twice")
        self._cursor.at += len(ending)
        return closer if is_doubled else ""

    def _end_at_line(self, ending: str) -> Reading[str]:
        """A tag begins the next line. The closer is missing, as in `Vik\\n</function>`, or misspelt."""
        value = self._written()
        if ending.endswith(self._syntax.key_opener) and self._holds_opener(value):
            raise Mismatch(self._cause)  # the key belongs to the next call
        if tags := self._tags_at_end(value):
            self._call.mend(self._cause)
        self._cursor.at += 1
        if value and ending.endswith(self._syntax.key_opener):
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
        if tags or not self._syntax.has_attributes:
            self._call.mend(self._cause)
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
        is_framing = self._syntax.trims_newlines or tags == closers
        return "\n" + tags if tags and is_framing and value.endswith("\n" + tags) else tags
