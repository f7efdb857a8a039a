"""Readers for the values of settings.

Each takes the text of a variable or a Python value, its own result included, and raises ValueError
with what it accepts. Beside a reader stands its speller, which writes the value as a user would.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from difflib import get_close_matches
from fractions import Fraction
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeVar
from unicodedata import category
from urllib.parse import urlsplit

from guardmw.dialects import DIALECTS, find_dialect
from guardmw.dialects.routes import compile_route
from guardmw.parsers.events import RepairKind
from guardmw.parsers.rows import Format
from guardmw.settings.formats import OF_THE_TOKENIZER, load_format, names_a_checkpoint
from guardmw.tokens import Tokenizer
from guardmw.violations import FATAL, Reason

T = TypeVar("T")
Reader = Callable[[Any], T]
ParserSpec = Format | type | None

_spellers: dict[Reader[Any], Callable[[Any], str]] = {}

_QUANTITY = re.compile(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*([a-z]*)")
_LARGEST = 2**63
# As in `write_*=1,5MiB`, which would be one byte for that tool and 5 MiB for the rest.
_COMMA_IN_NUMBER = re.compile(r"=\s*\d{1,3},\d[^,=]*(,|$)")
# Any other character is a sign of JSON, a regular expression or a shell's list, which would match no tool.
# A glob may have one in brackets, but `[shell]` alone is a list, and `.*` and `rm_.*` are not globs.
_GLOB = re.compile(r"(?!\[[^]]*\]$|(.*[_-])?\.\*|(?i:all)$)([\w.:/@*?-]|\[[^][]+\])+")
_ALTERNATIVES = re.compile(r"([\w.-]*)[{(]([\w.*-]+(?:[,|][\w.*-]+)+)[})]([\w.*-]*)")
_URL_CREDENTIALS = re.compile(r"(?<=:/)(/?)\S*@")  # a `Path` leaves one slash of the two
_URL_QUERY = re.compile(r"""(:/[^\s?#]*[?#])[^\s'"]+""")
_LIBRARY = re.compile(r"(tiktoken|hf)\s*:\s*", re.IGNORECASE)
_SIZES = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "GB": 10**9, "MB": 10**6, "KB": 10**3}
_BYTES = {"": 1, "b": 1} | {unit.lower(): size for unit, size in _SIZES.items()}
_SECONDS: dict[str, int | Fraction] = {
    "": 1,
    "ms": Fraction(1, 1000),
    "s": 1,
    "sec": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
}
_FLAGS = dict.fromkeys(["true", "1", "yes", "on"], True) | dict.fromkeys(["false", "0", "no", "off"], False)


def _spelt_by(speller: Callable[[Any], str]) -> Callable[[Reader[T]], Reader[T]]:
    def register(read: Reader[T]) -> Reader[T]:
        _spellers[read] = speller
        return read

    return register


def spell(read: Reader[T], value: T) -> str:
    """Text that `read` turns into this value."""
    return "off" if value is None else _spellers.get(read, str)(value)


def clean(text: str) -> str:
    """Drop the outer spaces and the quotes that shells and env files leave behind."""
    text = text.strip()
    while len(text) > 1 and text[0] + text[-1] in ('""', "''", "“”", "‘’") and text[0] not in text[1:-1]:
        text = text[1:-1].strip()
    return text


def did_you_mean(word: str, known: Iterable[str]) -> str:
    return "".join(f" (did you mean {match}?)" for match in get_close_matches(word, list(known), n=1))


def without_secrets(text: str) -> str:
    """Hide the credentials and the query of every URL in `text`."""
    return _URL_QUERY.sub(r"\1***", _URL_CREDENTIALS.sub(r"\1***@", text))


def quoted(name: str, value: object) -> str:
    """A refused value, for its error. A password in a malformed URL has no shape by which to find it."""
    return "..." if name == "upstream" else repr(value)


def _is_off(value: Any) -> bool:
    return value is None or (isinstance(value, str) and clean(value).lower() == "off")


def _quantity(value: Any, units: Mapping[str, int | Fraction], accepts: str, whole: bool) -> Fraction:
    if isinstance(value, str) and (found := _QUANTITY.fullmatch(clean(value).lower())):
        number, unit = found.groups()
        # Without a unit, "1.000" is more likely a thousand than one.
        if unit in units and not (whole and "." in number and units[unit] == 1):
            value = Fraction(number) * units[unit]  # in floats, 8.2 MB would be a byte short
            value = int(value) if whole else value
    is_number = isinstance(value, int | float | Fraction) and not isinstance(value, bool)
    if not is_number or not 0 < value < _LARGEST or (whole and value % 1):
        raise ValueError(f"expected {accepts}, or off")
    return Fraction(value)


def _spell_size(size: int) -> str:
    exact = [(size // unit, name) for name, unit in _SIZES.items() if size % unit == 0]
    number, name = min(exact, default=(size, ""))
    return f"{number}{name}"


@_spelt_by(_spell_size)
def size(value: Any) -> int | None:
    accepts = "a size above zero, such as 131072, 128KiB or 1 MB"
    return None if _is_off(value) else int(_quantity(value, _BYTES, accepts, whole=True))


def count(value: Any) -> int | None:
    return None if _is_off(value) else int(_quantity(value, {"": 1}, "a whole number above zero", whole=True))


def retries(value: Any) -> int | None:
    """Unlike a limit of zero, no retries is a thing that people mean."""
    return None if clean(str(value)) == "0" else count(value)


def workers(value: Any) -> int:
    try:
        return int(_quantity(value, {"": 1}, "", whole=True))
    except ValueError:
        raise ValueError("expected a whole number above zero") from None


def _spell_duration(seconds: float) -> str:
    for name in "hms":
        if seconds % _SECONDS[name] == 0:
            return f"{int(seconds) // _SECONDS[name]}{name}"
    exact = Decimal(repr(seconds))
    return f"{exact.scaleb(3):f}ms" if seconds < 1 else f"{exact:f}s"


@_spelt_by(_spell_duration)
def duration(value: Any) -> float | None:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    accepts = "a time above zero, such as 30, 1.5s, 250ms, 5m or 1h"
    return None if _is_off(value) else float(_quantity(value, _SECONDS, accepts, whole=False))


@_spelt_by(lambda value: str(value).lower())
def flag(value: Any) -> bool:
    try:
        return _FLAGS[clean(str(value)).lower()]
    except KeyError:
        raise ValueError("expected true or false") from None


def one_of(*words: str) -> Reader[str]:
    def read(value: Any) -> str:
        if (word := clean(str(value)).lower()) not in words:
            raise ValueError(f"expected {', '.join(words[:-1])} or {words[-1]}{did_you_mean(word, words)}")
        return word

    return read


def backend(value: Any) -> str | None:
    word = one_of("prompt", "vllm", "none", "off")(value)
    return None if word in ("none", "off") else word


def tokenizer(value: Any) -> Any:
    if callable(value) or isinstance(value, Tokenizer):
        return value
    if not isinstance(value, str | os.PathLike | None):
        raise ValueError("expected tiktoken:NAME, hf:REPO, the path of a tokenizer.json, or a callable")
    if (name := clean(str(value))).lower() in ("none", "off"):
        return None
    library = _LIBRARY.match(name)
    return f"{library[1].lower()}:{name[library.end() :]}" if library else name


def path(value: Any) -> str | None:
    if _is_off(value):
        return None
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError("expected a path")
    if re.search(r"[\x01-\x1f]", text := clean(os.fsdecode(value))):
        raise ValueError("expected a path; in TOML, one with backslashes needs single quotes")
    return text


def upstream(value: Any) -> str | None:
    if _is_off(value):
        return None
    try:
        url = urlsplit(clean(str(value)))
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("expected an http or https URL, such as http://127.0.0.1:8000")
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError("leave out credentials and the query: each client sends its own")
    return url.geturl()


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [item for item in map(clean, value.split(",")) if item]
    if isinstance(value, Mapping):
        return list(value.items())
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _rules(value: Any, read: Reader[T]) -> tuple[tuple[str, T], ...]:
    """Read `default,glob=value,...` as pairs to try in order, so with `*` last."""
    rules: list[tuple[str, T]] = []
    for item in _items(value):
        if isinstance(item, tuple) and len(item) == 2:
            pattern, setting = item
        elif isinstance(item, str) and "=" in item and not _URL_QUERY.search(item):
            pattern, _, setting = item.rpartition("=")
        else:
            pattern, setting = "*", item
        pattern = clean(str(pattern))
        if not pattern or any(pattern.lower() == other.lower() for other, _ in rules):
            raise ValueError("expected one value, or comma-separated entries that each name something else")
        rules.append((pattern, read(setting)))
    if not rules:
        raise ValueError("expected a value")
    return tuple(sorted(rules, key=lambda rule: rule[0] == "*"))


def _spell_rules(spell_value: Callable[[Any], str], rules: Iterable[tuple[str, Any]]) -> str:
    spelt = {pattern: spell_value(value) for pattern, value in rules}
    default = [spelt.pop("*")] if "*" in spelt else []
    return ",".join([*default, *map("=".join, spelt.items())])


def sizes_by_tool(default: int) -> Reader[tuple[tuple[str, int | None], ...]]:
    @_spelt_by(partial(_spell_rules, partial(spell, size)))
    def read(value: Any) -> tuple[tuple[str, int | None], ...]:
        try:
            if isinstance(value, str) and _COMMA_IN_NUMBER.search(value):
                raise ValueError
            rules = _rules(value, size)
        except ValueError:
            accepts = "a size above zero such as 131072, 128KiB or 1 MB; off; or sizes by tool"
            raise ValueError(f"expected {accepts} such as 64KiB,write_*=4MiB") from None
        return rules if rules[-1][0] == "*" else (*rules, ("*", default))

    return read


def _imported(name: str) -> Any:
    try:
        return resolve_name(name)
    except Exception as error:
        raise ValueError(f"cannot import {name}: {type(error).__name__}: {error}") from error


def _import_name(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}" if hasattr(value, "__qualname__") else repr(value)


@_spelt_by(_import_name)
def function(value: Any) -> Callable[..., Any] | None:
    if _is_off(value):
        return None
    found = _imported(clean(value)) if isinstance(value, str) and ":" in value else value
    if not callable(found):
        raise ValueError("expected a function, or its name as package.module:function")
    return found  # type: ignore[no-any-return]


def _parser(value: Any) -> ParserSpec:
    if _is_off(value) or isinstance(value, Format):
        return value if isinstance(value, Format) else None
    if isinstance(value, str):
        name = clean(value)
        if names_a_checkpoint(name):
            return load_format(name) if ":" in name else OF_THE_TOKENIZER
        if ":" not in name:
            return None if name.lower() == "none" else load_format(name)
        value = _imported(name)
    if not (isinstance(value, type) and hasattr(value, "feed") and hasattr(value, "close")):
        raise ValueError("expected a format's name, or a parser class that has feed() and close()")
    return value


def spell_parser(parser: ParserSpec) -> str:
    return _import_name(parser) if isinstance(parser, type) else parser.name if parser else "none"


@_spelt_by(partial(_spell_rules, spell_parser))
def parsers_by_model(value: Any) -> tuple[tuple[str, ParserSpec], ...]:
    return _rules(value, _parser)


def _dialect(value: Any) -> str:
    kind, colon, path = clean(str(value)).partition(":")
    name = one_of(*DIALECTS, "off")(kind) + colon + path.strip()
    if colon and not find_dialect(name):
        raise ValueError("only the dialect text takes a path, as in text:token.text")
    return name


@_spelt_by(partial(_spell_rules, str))
def routes(value: Any) -> tuple[tuple[str, str], ...]:
    rules = _rules(value, _dialect) if value else ()
    if not all(path.startswith("/") for path, _ in rules):
        raise ValueError("expected entries such as /api/ask=chat, whose paths begin with a slash")
    for path, _ in rules:
        compile_route(path)
    return rules


@_spelt_by(",".join)
def globs(value: Any) -> tuple[str, ...] | None:
    if _is_off(value):
        return None
    patterns = _items(value)
    only_commas = isinstance(value, str) and not patterns
    if only_commas or not all(isinstance(pattern, str) and _is_glob(pattern) for pattern in patterns):
        advice = _as_globs(",".join(map(str, patterns))) or "declared,search_*"
        raise ValueError(f"expected tool names or globs with commas between them, such as {advice}")
    return tuple(patterns)


def _is_glob(text: str) -> bool:
    """Many scripts write their vowels as combining marks, which `re` does not count as letters."""
    return bool(_GLOB.fullmatch("".join("x" if category(one).startswith("M") else one for one in text)))


def _as_globs(text: str) -> str | None:
    """What a list in another notation, such as `^(shell|rm_.*)$`, would be as globs."""
    text = _ALTERNATIVES.sub(
        lambda found: ",".join(found[1] + word + found[3] for word in re.split("[,|]", found[2])), text
    )
    words = re.findall(r"""[^][\s,;|{}^$"'“”‘’]+""", text.replace(".*", "*"))
    words = ["*" if word.lower() == "all" else word for word in words]
    return ",".join(words) if all(map(_is_glob, words)) else None


def advice_on_list(glob: str) -> str | None:
    """What to write in place of a glob that is a list in another notation, and so matches none of it."""
    if not re.search(r"[|,{^$]", re.sub(r"\[[^][]+\]", "", glob)):
        return None
    names = f": {names.replace(',', ' and ')}" if (names := _as_globs(glob)) else ""
    return f"is one glob, in which only *, ? and [] are special; write one for each name{names}"


def _spell_repairs(kinds: frozenset[RepairKind]) -> str:
    names = [kind for kind in RepairKind if kind in kinds]
    return "on" if len(names) == len(RepairKind) else ",".join(names) or "off"


@_spelt_by(_spell_repairs)
def repair_kinds(value: Any) -> frozenset[RepairKind]:
    words = {clean(str(item)).lower() for item in _items(value)}
    if words <= {"none"} or (len(words) == 1 and words <= _FLAGS.keys()):
        return frozenset(RepairKind if any(map(_FLAGS.get, words)) else ())
    allowed = [kind.value for kind in RepairKind]
    for word in sorted(words - set(allowed)):
        raise ValueError(f"expected on, off, or any of {', '.join(allowed)}{did_you_mean(word, allowed)}")
    return frozenset(map(RepairKind, words))


@_spelt_by(lambda value: "all" if len(value) == len(Reason) else ",".join(sorted(value)) or "none")
def reasons(value: Any) -> frozenset[Reason]:
    words = {clean(str(item)).lower() for item in _items(value)}
    if words in ({"all"}, set(Reason)):
        return frozenset(Reason)
    if words <= {"none", "off"}:
        return frozenset()
    allowed = [reason.value for reason in Reason if reason not in FATAL]
    for word in sorted(words - set(allowed)):
        if word in FATAL:
            raise ValueError(f"{word} cannot be shadowed alone, since a reply cannot safely go on; use all")
        raise ValueError(f"expected all, none, or any of {', '.join(allowed)}{did_you_mean(word, allowed)}")
    return frozenset(map(Reason, words))
