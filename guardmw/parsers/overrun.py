"""Notices arguments that go on after the bracket which seemed to end their call.

In `{"name": "a", "arguments": {"x": 1}}, "y": 2}` the call closed too early, and would run without `y`.
Prose may follow a call too, so only a whole key, or a bracket with nothing to close, refuses one.
"""

import re
from typing import NamedTuple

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
from guardmw.parsers.lookahead import SPACE, WORD, Atoms, Lookahead, literally
from guardmw.parsers.scanner import SPACE_RUN, WHITESPACE, run_of

_CAUSE = "the arguments go on after their end"
_END_OF_LIST = Markers("]")
_SURPLUS_BRACE = run_of(rf"(?:{SPACE}\}}{SPACE})?+")
_QUOTED_KEYS = [(quote, rf"[^{quote}\n]{{0,{MAX_NAME_CHARACTERS}}}+", quote, SPACE, ":") for quote in "\"'"]
_VALUE_STARTS = [(r'[-0-9"\[{]',), *map(tuple, ("true", "false", "null"))]
_ANOTHER_OBJECT = Lookahead((r"\{", SPACE, '"', f"({WORD})", '"'), after=SPACE)
# Python in which the call is only a part, as in `[tide_at(days=2) for port in ports]`.
_EXPRESSION_GOES_ON: list[Atoms] = [
    *(literally(f"{word} ") for word in ("for", "if", "and", "or")),
    ("[+*/%|&]",),
    (r"\.", r"[^\W\d]"),
    (r"\[", "[-0-9'\"]"),
]
_ENVELOPE_KEYS = frozenset({"name", "arguments", "parameters", "type", "id"})


def _is_an_argument(key: str, call: CallCandidate) -> bool:
    """Whether an object that begins with this key has more arguments, and is not the next call."""
    return call.parameters.declares(key) and key not in _ENVELOPE_KEYS and not call.is_declared(key)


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
        after_comma: list[Atoms] = [surplus, *_QUOTED_KEYS]
        if punctuation.assignment:
            after_comma.append((WORD, SPACE, punctuation.assignment))
        if punctuation.delimiter:
            after_comma.append(literally(punctuation.delimiter))
        if closer_is_due and not in_list:
            after_comma.append((r"\{",))
        signs: list[Atoms] = [surplus, *((",", SPACE, *atoms) for atoms in after_comma)]
        # A string that ended too early leaves its real closing quote behind: `{"x": "a"}"}`.
        signs += [('"', *atoms) for atoms in signs]
        signs += [(*key, SPACE, *value) for key in _QUOTED_KEYS for value in _VALUE_STARTS]
        if punctuation.assignment == "=" and (in_list or closer_is_due):
            signs += _EXPRESSION_GOES_ON
        self._signs = Lookahead(*signs, after=SPACE)

    def refuse(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        """Look past the end of a call, and raise `Mismatch` if its arguments go on."""
        try:
            if (found := (yield from _ANOTHER_OBJECT.peek(cursor))) and _is_an_argument(found[1], call):
                raise Mismatch(_CAUSE)
            if not (yield from self._signs.peek(cursor)):
                return
            # In a user's format, the surplus bracket may be the form's closer.
            while (closer := cursor.marker_at(SPACE_RUN(cursor.text, cursor.at).end(), closers)) is None:
                yield None
        except ThinkingEnded:
            return
        except Ended:
            rest = cursor.unread.lstrip(WHITESPACE)
            if cursor.cut and rest.startswith(",") and (not self._in_list or '"' in rest):
                raise
            return
        if not closer:
            yield from self._drop_surplus_brace(cursor, call, closers)

    def _drop_surplus_brace(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        """One brace too many hides nothing if the closer, the next call or a normal stop follows at once."""
        if not _SURPLUS_BRACE(cursor.text, cursor.at)[0]:
            raise Mismatch(_CAUSE)
        ends = _END_OF_LIST if self._in_list else cursor.markers(*closers.texts, *call.openers)
        try:
            while (end := cursor.marker_at(_SURPLUS_BRACE(cursor.text, cursor.at).end(), ends)) is None:
                yield None
        except Ended:
            end = "" if cursor.cut or cursor.unread.strip() != "}" else "stop"
        if not end:
            raise Mismatch(_CAUSE)
        call.repair(_CAUSE)
        cursor.at = cursor.text.index("}", cursor.at) + 1
