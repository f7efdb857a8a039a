"""Decodes the JSON that a client sends, as far as that is quick.

A decoder holds the GIL, even in a worker thread, for a time that grows with the number of values.
"""

from typing import Any

import msgspec
from msgspec import Raw

# A few tens of milliseconds at worst. One message or schema with this many would take as many tokens.
MAX_VALUES = 100_000


def count_values(data: bytes | bytearray | Raw) -> int:
    """An upper bound, since punctuation in strings counts too."""
    text = data if isinstance(data, bytes | bytearray) else bytes(data)
    return text.count(b",") + text.count(b"[") + text.count(b"{")


def is_quick_to_decode(data: bytes | Raw) -> bool:
    return len(data) <= MAX_VALUES or count_values(data) <= MAX_VALUES


def decode_schema(schema: bytes) -> Any:
    """None if it is not JSON, or has too many values."""
    try:
        return msgspec.json.decode(schema) if is_quick_to_decode(schema) else None
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
