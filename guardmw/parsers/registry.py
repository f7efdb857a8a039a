"""Finds a format by name, among the built-in rows and those that users register."""

import difflib
import re

from guardmw.parsers.rows import Format
from guardmw.parsers.table import FORMATS

# The FORMAT setting gives `:`, `=`, `,` and `*` meanings of their own.
_is_valid_name = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*+").fullmatch
# The names of the parsers that follow what a checkpoint says of its own format.
FROM_CHECKPOINT = ("hf", "response_template")
_RESERVED = ("none", "off")

_by_name = {name: format for format in FORMATS for name in (format.name, *format.aliases)}


def find_format(name: str) -> Format:
    """The format with this name or alias, in any case. Raises `ValueError`."""
    key = name.strip().lower()
    if key in _by_name:
        return _by_name[key]
    if key in FROM_CHECKPOINT:
        raise ValueError(f"the format {key} needs a checkpoint, as in {key}:FOLDER or {key}:REPO")
    (nearest,) = difflib.get_close_matches(key[:64], list(_by_name), n=1, cutoff=0)
    raise ValueError(f"unknown format {name!r}; did you mean {nearest!r}?")


def register_format(format: Format) -> None:
    """Make a row's name and aliases usable as `FORMAT`, in this process. Raises `ValueError`."""
    if not isinstance(format, Format) or not format.forms:
        raise ValueError("register_format takes a Format with at least one Form")
    names = (format.name, *format.aliases)
    for name in names:
        if not isinstance(name, str) or not _is_valid_name(name):
            raise ValueError(f"the format name {name!r} may hold only letters, digits, '_', '.' and '-'")
        if name.lower() in _RESERVED or _by_name.get(name.lower(), format) is not format:
            raise ValueError(f"the format name {name!r} is taken")
    _by_name.update({name.lower(): format for name in names})
