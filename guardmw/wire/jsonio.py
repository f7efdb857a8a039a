"""JSON as the dialects read and write it. What `load_event` has read, `dumps` writes with the same values."""

from json.encoder import encode_basestring
from typing import Any

import msgspec
import partial_json_parser

from guardmw.wire.decoding import decode_plain, decode_verbatim

JSON = dict[str, Any]

load_event, loads = decode_verbatim, decode_plain
_encode = msgspec.json.Encoder().encode

# JSON allows these raw, but clients that use str.splitlines() would break the event at them.
_LINE_BREAKS = [(character.encode(), b"\\u%04x" % ord(character)) for character in "\x85\u2028\u2029"]


class TooManyItems(Exception):
    """A request declares more tools than its reader allows."""


def read_partial(text: str) -> JSON | None:
    """What a cut object held. For people to read; a call made of it must never be run."""
    try:
        value = partial_json_parser.loads(text)
    except Exception:  # it raises half a dozen types on text that is not the start of JSON
        return None
    return value if isinstance(value, dict) else None


def load_text(text: str) -> Any:
    """As `loads`, for text such as a call's arguments, which may have a lone surrogate."""
    return loads(text.encode(errors="backslashreplace"))


def _encode_in_parts(value: Any) -> bytes:
    """msgspec refuses a lone surrogate. In a string, Python's escape for one is also JSON's."""
    if isinstance(value, str):
        return encode_basestring(value).encode(errors="backslashreplace")
    if isinstance(value, dict):
        members = zip(map(_encode_in_parts, value), map(_encode_in_parts, value.values()), strict=True)
        return b"{%b}" % b",".join(map(b":".join, members))
    return b"[%b]" % b",".join(map(_encode_in_parts, value)) if isinstance(value, list) else _encode(value)


def dumps(value: Any) -> bytes:
    try:
        data = _encode(value)
    except UnicodeEncodeError:
        data = _encode_in_parts(value)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def as_object(value: Any) -> JSON:
    """Servers send null, or worse, for any field. These four read that as empty."""
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[JSON]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_index(value: Any) -> int | None:
    return value if isinstance(value, int) else None


def without(members: JSON, *names: str) -> JSON:
    return {name: value for name, value in members.items() if name not in names}


def as_arguments(value: Any) -> str:
    """A call's arguments as JSON text. Some servers send the object itself."""
    if isinstance(value, str):
        return value
    return "" if value is None else dumps(value).decode(errors="replace")


def decode_arguments(arguments: str) -> Any:
    """Arguments that are not JSON get this far only while `invalid_arguments` is shadowed."""
    value = load_event(arguments.encode(errors="backslashreplace"))
    return arguments if value is None else value


def is_placeholder(arguments: str) -> bool:
    """Whether this may be what a server sends until the real arguments come."""
    return arguments.strip() in ("{}", "null")
