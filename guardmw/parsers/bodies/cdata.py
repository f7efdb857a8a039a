"""A raw value in XML's `<![CDATA[` and `]]>`."""

from collections.abc import Callable

from guardmw.parsers.bodies.tag_slips import TAG_BYTES, TagSlips
from guardmw.parsers.cursor import Cursor, Markers, Mismatch, Reading, Shortcut
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.lookahead import Scout
from guardmw.parsers.value_ends import is_quoted

_OPENER, _CLOSER = "<![CDATA[", "]]>"


def take_cdata_opener(cursor: Cursor) -> Reading[bool]:
    """Consume the opener and the whitespace before it, or else nothing."""
    scout = Scout(cursor)
    if opener := (yield from scout.take(cursor.markers(_OPENER))):
        scout.bring_cursor()
    return bool(opener)


class CData:
    """One value, after its opener."""

    def __init__(
        self, slips: TagSlips, cursor: Cursor, call: CallCandidate, closers: Markers, key: str
    ) -> None:
        self._slips = slips
        self._cursor = cursor
        self._call = call
        self._closers = closers
        self._key = key
        self.ends = cursor.markers(_CLOSER, slips.key_opener, *closers.texts)  # all that may end it

    def read(self, write: Callable[[str], None], shortcut: Shortcut) -> Reading[str]:
        """Write the value and consume its closers. No tag is ever written, so the result is empty."""
        cursor = self._cursor
        while True:
            while not (ending := cursor.copy_until(self.ends, write)):
                yield shortcut
            if ending == _CLOSER and (yield from is_quoted(cursor, self._call, True)):
                write(ending)
                cursor.at += len(ending)
                continue
            if ending != _CLOSER and (yield from self._closer_was_lost(ending)):
                raise Mismatch(f"expected {_CLOSER}")
            cursor.at += len(ending)
            if ending == _CLOSER:
                # XML writes `]]>` as `]]]]><![CDATA[>`.
                if (yield from cursor.take(cursor.markers(_OPENER))):
                    continue
                scout = Scout(cursor)
                if (yield from scout.take(cursor.markers(self._slips.value_closer))):
                    scout.bring_cursor()
                    return ""
            write(ending)

    def _closer_was_lost(self, ending: str) -> Reading[bool]:
        """Whether the next call, or after the value's closing tag another parameter, is at the cursor."""
        cursor, slips = self._cursor, self._slips
        if ending != slips.key_opener:
            return (yield from slips.another_call_follows(cursor, self._call, self._closers))
        if not cursor.recorded.tail(TAG_BYTES).rstrip().endswith(slips.value_closer):
            return False
        next_key = yield from slips.next_key(cursor)
        return next_key != self._key and self._call.parameters.declares(next_key)
