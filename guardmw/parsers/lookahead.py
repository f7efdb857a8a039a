"""Patterns that are matched at the cursor without moving it, while the text is still arriving."""

import re
from typing import TypeAlias

from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Cursor, Reading

# A pattern in pieces, each a character or a run, so that text which stops between two can match so far.
Steps: TypeAlias = tuple[str, ...]

# Bounded, because the text stays unread until it is judged.
SPACE = r"[ \t\r\n]{0,256}+"
WORD = rf"[\w$@.-]{{1,{MAX_NAME_CHARACTERS}}}+"


def literally(text: str) -> Steps:
    return tuple(map(re.escape, text))


class Lookahead:
    """Any of some patterns. None may end in a run, which more text could lengthen."""

    __slots__ = ("_whole", "so_far")

    def __init__(self, *choices: Steps, after: str = "") -> None:
        def compiled(otherwise: str) -> re.Pattern[str]:
            patterns = ("".join(f"(?:{step}{otherwise})" for step in steps) for steps in choices)
            return re.compile(f"{after}(?:{'|'.join(patterns)})")

        self._whole = compiled("").match
        self.so_far = compiled(r"|\Z").match

    def peek(self, cursor: Cursor) -> Reading[re.Match[str] | None]:
        while self.so_far(cursor.text, cursor.at):
            if found := self._whole(cursor.text, cursor.at):
                return found
            yield None
        return None
