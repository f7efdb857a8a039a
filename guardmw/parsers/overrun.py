"""Notices arguments that go on after the bracket which seemed to end their call.

In `{"name": "a", "arguments": {"x": 1}}, "y": 2}` the call closed too early, and would run without `y`.
Prose may follow a call too, so only a whole key, or a bracket with nothing to close, refuses one.
"""

import re
from typing import NamedTuple, TypeAlias

from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Cursor, Ended, Markers, Mismatch, Reading
from guardmw.parsers.scanner import SPACE_RUN, WHITESPACE

# A pattern in pieces, each a character or a run, so that text which stops between two can match so far.
Steps: TypeAlias = tuple[str, ...]

# Bounded, because the text stays unread until it is judged.
_SPACE = r"[ \t\r\n]{0,256}+"
_WORD = rf"[\w$@.-]{{1,{MAX_NAME_CHARACTERS}}}+"
_QUOTED_KEYS = [(quote, rf"[^{quote}\n]{{0,{MAX_NAME_CHARACTERS}}}+", quote, _SPACE, ":") for quote in "\"'"]
_VALUE_STARTS = [(r'[-0-9"\[{]',), *map(tuple, ("true", "false", "null"))]


class Punctuation(NamedTuple):
    """How a body writes its arguments. A quoted key counts in every syntax."""

    closing_brackets: str = "}]"
    assignment: str = ""  # what follows a bare key, if keys may be bare
    delimiter: str = ""  # a marker that quotes strings


class Overrun:
    """The patterns of text that, right after a call, show that its arguments go on."""

    def __init__(self, punctuation: Punctuation, in_list: bool, closer_is_due: bool) -> None:
        self._in_list = in_list
        brackets = punctuation.closing_brackets.replace("]", "") if in_list else punctuation.closing_brackets
        surplus = (f"[{re.escape(brackets)}]",)
        after_comma: list[Steps] = [surplus, *_QUOTED_KEYS]
        if punctuation.assignment:
            after_comma.append((_WORD, _SPACE, punctuation.assignment))
        if punctuation.delimiter:
            after_comma.append(tuple(map(re.escape, punctuation.delimiter)))
        if closer_is_due and not in_list:
            after_comma.append((r"\{",))
        signs: list[Steps] = [surplus, *((",", _SPACE, *steps) for steps in after_comma)]
        # A string that ended too early leaves its real closing quote behind: `{"x": "a"}"}`.
        signs += [('"', *steps) for steps in signs]
        signs += [(*key, _SPACE, *value) for key in _QUOTED_KEYS for value in _VALUE_STARTS]
        self._shows = _any_of(signs, "").match
        self._may_show = _any_of(signs, r"|\Z").match

    def refuse(self, cursor: Cursor, closers: Markers) -> Reading[None]:
        """Look past the end of a call, without moving, and raise `Mismatch` if its arguments go on."""
        try:
            while self._may_show(cursor.text, cursor.at):
                if self._shows(cursor.text, cursor.at):
                    # In a user's format, the surplus bracket may be the form's closer.
                    closer = cursor.marker_at(SPACE_RUN(cursor.text, cursor.at).end(), closers)
                    if closer:
                        return
                    if closer is not None:
                        raise Mismatch("the arguments go on after their end")
                yield None
        except Ended:
            rest = cursor.unread.lstrip(WHITESPACE)
            if cursor.cut and rest.startswith(",") and (not self._in_list or '"' in rest):
                raise


def _any_of(signs: list[Steps], otherwise: str) -> re.Pattern[str]:
    choices = ("".join(f"(?:{step}{otherwise})" for step in steps) for steps in signs)
    return re.compile(f"{_SPACE}(?:{'|'.join(choices)})")
