"""Values as a user would write them, so that the readers give the same values back."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from guardmw.parsers.repair.kinds import RepairKind
from guardmw.settings.values import ParserSpec
from guardmw.violations import Reason

_SIZES = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "GB": 10**9, "MB": 10**6, "KB": 10**3}
_TIMES = {"h": 3600, "m": 60, "s": 1}


def spell(name: str, value: Any) -> str:
    """Spell the value of the field `name`."""
    if name == "format":
        return _rules(value, spell_parser)
    if name == "max_tool_call_bytes":
        return _rules(value, _size)
    if name == "routes":
        return _rules(value, str)
    if name == "shadow":
        return "all" if len(value) == len(Reason) else ",".join(sorted(value)) or "none"
    if name == "repair":
        return (
            "on"
            if len(value) == len(RepairKind)
            else ",".join(filter(value.__contains__, RepairKind)) or "off"
        )
    if name in ("on_call", "on_trip", "settings_for") and value is not None:
        return _import_name(value)
    if name.endswith("_bytes"):
        return _size(value)
    if isinstance(value, float):
        return _duration(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return ",".join(value)
    return "off" if value is None else str(value)


def spell_parser(parser: ParserSpec) -> str:
    if isinstance(parser, type):
        return _import_name(parser)
    return parser.name if parser else "none"


def _import_name(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}" if hasattr(value, "__qualname__") else repr(value)


def _rules(rules: Iterable[tuple[str, Any]], spell_value: Callable[[Any], str]) -> str:
    spelled = {pattern: spell_value(value) for pattern, value in rules}
    default = [spelled.pop("*")] if "*" in spelled else []
    return ",".join([*default, *(f"{pattern}={value}" for pattern, value in spelled.items())])


def _size(size: int | None) -> str:
    if size is None:
        return "off"
    exact = [(size // unit, name) for name, unit in _SIZES.items() if size % unit == 0]
    number, name = min(exact, default=(size, ""))
    return f"{number}{name}"


def _duration(seconds: float) -> str:
    for name, unit in _TIMES.items():
        if seconds % unit == 0:
            return f"{int(seconds) // unit}{name}"
    exact = Decimal(repr(seconds))
    return f"{exact.scaleb(3):f}ms" if seconds < 1 else f"{exact:f}s"
