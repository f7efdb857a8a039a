"""Patterns that are matched at the cursor without moving it, while the text is still arriving."""

import re
from typing import TypeAlias

from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Cursor, Markers, Reading
from guardmw.parsers.scanner import Run, run_of

# A pattern in pieces, each a character or a run, so that text which stops between two can match so far.
Atoms: TypeAlias = tuple[str, ...]

# Bounded, because the text stays unread until it is judged.
SPACE = r"[ \t\r\n]{0,256}+"
WORD = rf"[\w$@.-]{{1,{MAX_NAME_CHARACTERS}}}+"
_GAP_RUN = run_of(SPACE)


def literally(text: str) -> Atoms:
    return tuple(map(re.escape, text))


class Lookahead:
    """Any of some patterns. None may end in a run, which more text could lengthen."""

    __slots__ = ("_whole", "so_far")

    def __init__(self, *choices: Atoms, after: str = "") -> None:
        def compiled(otherwise: str) -> re.Pattern[str]:
            patterns = ("".join(f"(?:{atom}{otherwise})" for atom in atoms) for atoms in choices)
            return re.compile(f"{after}(?:{'|'.join(patterns)})")

        self._whole = compiled("").match
        self.so_far = compiled(r"|\Z").match

    def peek(self, cursor: Cursor) -> Reading[re.Match[str] | None]:
        while self.so_far(cursor.text, cursor.at):
            if found := self._whole(cursor.text, cursor.at):
                return found
            yield None
        return None


class Scout:
    """Reads markers ahead of the cursor without moving it. Whitespace may come before each."""

    __slots__ = ("ahead", "cursor")

    def __init__(self, cursor: Cursor, ahead: int = 0) -> None:
        self.cursor = cursor
        self.ahead = ahead

    def _after_gap(self) -> int:
        return _GAP_RUN(self.cursor.text, self.cursor.at + self.ahead).end()

    def take(self, among: Markers) -> Reading[str]:
        """Pass and return the next marker, if there is one."""
        while (marker := self.cursor.marker_at(self._after_gap(), among)) is None:
            yield None
        if marker:
            self.ahead = self._after_gap() + len(marker) - self.cursor.at
        return marker

    def take_run(self, run: Run) -> Reading[re.Match[str]]:
        """The run must have a bounded length."""
        while (found := run(self.cursor.text, self._after_gap())).end() == len(self.cursor.text):
            yield None
        self.ahead = found.end() - self.cursor.at
        return found


def take_after_space(cursor: Cursor, *markers: str) -> Reading[str]:
    """Consume one of these markers and the whitespace before it, or else nothing."""
    scout = Scout(cursor)
    marker = yield from scout.take(cursor.markers(*markers))
    cursor.at += scout.ahead
    return marker
