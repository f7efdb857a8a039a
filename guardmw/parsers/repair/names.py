"""REPAIR=names: which declared name, or key, a misspelt one stands for."""

import re
from collections.abc import Collection
from functools import cached_property

from guardmw.parsers.cursor import MAX_NAME_CHARACTERS

# A special token, a closing tag, or the opener of a call. Any other text beside a name may be an argument, or
# may change the meaning, as in `rm<dry_run>`.
_MARKER = re.compile(
    r"<\|(?:channel|constrain)\|>\s*+(?:commentary|analysis|final|json)*+"
    r"|<(?:[|｜/]|tool|function)[^<>\s=]*+>|\[/?(?:TOOL_[A-Z]++|ARGS)\]|[<>]"
)
_PREFIX = re.compile(r"\A\s*+functions[./:](.*?)(?::[0-9]++)?\Z", re.DOTALL | re.IGNORECASE)
_SEPARATORS = re.compile(r"[\s_./:-]++")
# Between digits a separator counts: `zone_1_2` is not `zone_12`.
_BETWEEN_DIGITS = re.compile(r"(?<=\d)[\s_./:-]++(?=\d)")


def _folded(name: str) -> str:
    return _SEPARATORS.sub("", _BETWEEN_DIGITS.sub(",", _PREFIX.sub(r"\1", name))).casefold()


class DeclaredNames:
    """The names of a request's tools, or the keys of one object."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    @cached_property
    def _by_folded(self) -> dict[str, str | None]:
        index: dict[str, str | None] = {}
        for name in self._names:
            if len(name) <= MAX_NAME_CHARACTERS and (folded := _folded(name)):
                index[folded] = None if folded in index else name
        return index

    def meant_by(self, name: str) -> str | None:
        """The one declared name that an undeclared one fits, if there is exactly one."""
        if name in self._names or len(name) > MAX_NAME_CHARACTERS:
            return None
        pieces = [piece for piece in _MARKER.split(name) if piece.strip()]
        return self._by_folded.get(_folded(pieces[0])) if len(pieces) == 1 else None
