"""JSON at msgspec's speed, with the standard library for what msgspec refuses."""

import json
from typing import Any

import msgspec

_MOST_DIGITS = 4300  # Python refuses longer integers

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode

# JSON allows these raw, but clients that use str.splitlines() would break the event at them.
_LINE_BREAKS = [(character.encode(), b"\\u%04x" % ord(character)) for character in "\x85\u2028\u2029"]


class _NonFinite(float):
    """msgspec would write a logprob of -Infinity as null. It refuses a subclass, and `json` takes over."""


def _integer(digits: str) -> float:
    return int(digits) if len(digits) <= _MOST_DIGITS else _NonFinite(digits)


def load_event(data: bytes | msgspec.Raw) -> Any:
    """Decode whatever a client would, lone surrogates and NaN included. None if it is not JSON.

    Raises RecursionError if it is too deep to tell.
    """
    try:
        return _decode(data)
    except (ValueError, msgspec.DecodeError):
        pass
    try:
        return json.loads(str(data, "utf-8-sig", "replace"), parse_constant=_NonFinite, parse_int=_integer)
    except ValueError:
        return None


def loads(data: bytes | msgspec.Raw) -> Any:
    """The same, for where JSON that is too deep is as good as none."""
    try:
        return load_event(data)
    except RecursionError:
        return None


def dumps(value: Any) -> bytes:
    try:
        data = _encode(value)
    except (ValueError, TypeError):
        return json.dumps(value, separators=(",", ":")).encode()
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def as_object(value: Any) -> dict[str, Any]:
    """Servers send null, or worse, for any field. These three read that as empty."""
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_arguments(value: Any) -> str:
    """A call's arguments as JSON text. Some servers send the object itself."""
    if value is None or isinstance(value, str):
        return value or ""
    return dumps(value).decode()
