"""Google's APIs and SDKs spell JSON in several ways, such as each name in camel case or in snake case."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from guardmw.wire.jsonio import JSON, as_object


@cache
def both_cases(name: str) -> tuple[str, str]:
    return name, re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)


def key_in(members: JSON, name: str) -> str:
    """The spelling that has a value. Camel case, if both have or neither has."""
    camel, snake = both_cases(name)
    return snake if members.get(camel) is None and members.get(snake) is not None else camel


def get(value: Any, name: str) -> Any:
    members = as_object(value)
    return members.get(key_in(members, name))


def enum_name(value: Any, names: Sequence[str]) -> Any:
    """Google's generated clients send an enum as its number, and ask for replies in that form."""
    return names[value] if type(value) is int and 0 <= value < len(names) else value


def without(members: JSON, *names: str) -> JSON:
    keys = {key for name in names for key in both_cases(name)}
    return {key: value for key, value in members.items() if key not in keys}


def as_list(value: Any) -> list[Any]:
    """The API takes a lone item for a list of one."""
    return value if isinstance(value, list) else [value]
