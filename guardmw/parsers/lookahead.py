"""Patterns that are matched at the cursor without moving it, while the text is still arriving."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Cursor, Markers, Reading
from guardmw.parsers.scanner import Run, run_of

# A pattern in pieces, each a character or a run, so that text which stops between two can match so far.
Atoms: TypeAlias = tuple[str, ...]

# Bounded, because the text stays unread until it is judged.
SPACE = r"[ \t\r\n]{0,256}+"
WORD = rf"[\w$@.-]{{1,{MAX_NAME_CHARACTERS}}}+"
_GAP_RUN = run_of(SPACE)
_Matcher = Callable[[str, int], re.Match[str] | None]


def literally(text: str) -> Atoms:
    return tuple(map(re.escape, text))


class Lookahead:
    """Any of some patterns. None may end in a run, which more text could lengthen."""

    def __init__(self, *choices: Atoms, after: str = "") -> None:
        self._choices, self._after = choices, after

    # The patterns are slow to compile, and a program uses few of them.
    def _matcher(self, otherwise: str) -> _Matcher:
        patterns = ("".join(f"(?:{atom}{otherwise})" for atom in atoms) for atoms in self._choices)
        return re.compile(f"{self._after}(?:{'|'.join(patterns)})").match

    @cached_property
    def _whole(self) -> _Matcher:
        return self._matcher("")

    @cached_property
    def so_far(self) -> _Matcher:
        return self._matcher(r"|\Z")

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
