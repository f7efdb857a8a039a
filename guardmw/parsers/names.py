"""Tools' names: how one may look, which declared one it stands for, and the ids that go with it."""

import re
import secrets
import string
from collections.abc import Collection
from functools import cached_property
from typing import Literal, TypeAlias

from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Mismatch
from guardmw.parsers.scanner import run_of

IdRule: TypeAlias = Literal["mistral", "kimi"] | None

NAME_RUN = run_of(r"[\w$@.:/-]*+")
_PLAUSIBLE_NAME = re.compile(rf"[\w$@][\w$@.:/-]{{0,{MAX_NAME_CHARACTERS - 1}}}+")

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

_KIMI_PREFIX = "functions."
_MISTRAL_ID_LENGTH = 9
_MISTRAL_ID_ALPHABET = string.ascii_letters + string.digits


def is_plausible(name: str) -> bool:
    return _PLAUSIBLE_NAME.fullmatch(name) is not None


def _folded(name: str) -> str:
    return _SEPARATORS.sub("", _BETWEEN_DIGITS.sub(",", _PREFIX.sub(r"\1", name))).casefold()


class DeclaredNames:
    """The names of a request's tools, or the keys of one object. REPAIR=names goes by these."""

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


def split_kimi_header(header: str) -> tuple[str, int]:
    """The name and number in `functions.NAME:N`, where both ends are sometimes missing."""
    header = header.removeprefix(_KIMI_PREFIX)
    name, colon, number = header.rpartition(":")
    return (name, int(number)) if colon and number.isdecimal() else (header, 0)


def id_for_name(id: str | None, name: str) -> str | None:
    """The id of a call in text whose name is repaired. Kimi's templates show the model only the id."""
    return f"{_KIMI_PREFIX}{name}:{split_kimi_header(id)[1]}" if id and id.startswith(_KIMI_PREFIX) else id


def mistral_id() -> str:
    number, id = secrets.randbits(64), ""
    for _ in range(_MISTRAL_ID_LENGTH):
        number, digit = divmod(number, len(_MISTRAL_ID_ALPHABET))
        id += _MISTRAL_ID_ALPHABET[digit]
    return id


class Ids:
    """Gives the calls of one reply distinct ids."""

    _next_number = 0

    def assign(self, header: str, rule: IdRule) -> tuple[str, str | None]:
        """The name and the id of the call that has this header."""
        if rule == "mistral":
            # Not the model's own id, which may come after the arguments or repeat an earlier turn's.
            return header, mistral_id()
        if rule == "kimi":
            name, number = split_kimi_header(header)
            if name.isdecimal():
                raise Mismatch("the header has no name")
            number = max(number, self._next_number)
            self._next_number = number + 1
            return name, f"{_KIMI_PREFIX}{name}:{number}"
        return header, None
