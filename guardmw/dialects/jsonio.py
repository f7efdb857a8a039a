"""JSON at msgspec's speed, with the standard library for what msgspec refuses.

Decoding holds the GIL, even in a worker, and takes 20 times longer than skipping. So the large members
that no dialect looks into, such as logprobs, are left as `Raw` bytes, which `dumps` writes back.
"""

import codecs
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import partial_json_parser
from msgspec import Raw

from guardmw.decoding import is_quick_to_decode

JSON = dict[str, Any]
Data = bytes | bytearray | Raw

MAX_ITEMS = 32768  # of a large array that has to be looked into

_LARGE_BYTES = 256 * 1024  # decoding less takes a few milliseconds at worst
_FEW_ITEMS = 512
_MAX_DIGITS = 4300  # Python refuses longer integers
_READ_MEMBERS = frozenset(
    {"choices", "delta", "message", "tool_calls", "function", "function_call", "custom"}
    | {"content", "content_block", "response", "output", "item", "part", "summary"}
    | {"candidates", "parts", "functionCall", "partialArgs", "partial_args"}
)

_decode = msgspec.json.Decoder().decode
_decode_items = msgspec.json.Decoder(list[Raw]).decode
_encode = msgspec.json.Encoder().encode
split_object = msgspec.json.Decoder(dict[str, Raw]).decode

# JSON allows these raw, but clients that use str.splitlines() would break the event at them.
_LINE_BREAKS = [(character.encode(), b"\\u%04x" % ord(character)) for character in "\x85\u2028\u2029"]

# These pass over standard JSON. They stop at a lone surrogate, at NaN or Infinity, or inside a string
# that goes on past the place where they were told to stop.
_STRING_TEXT = rb'(?:[^"\\]++|\\[^u]|\\u(?![dD][89a-fA-F])....|\\u[dD][89abAB]..\\u[dD][c-fC-F]..)*+'
_pass_string = re.compile(_STRING_TEXT, re.DOTALL).match
_pass_values = re.compile(rb'(?:[^"NI]++|"%b")*+' % _STRING_TEXT, re.DOTALL).match
_NONSTANDARD = re.compile(rb"NaN|Infinity|\\u[dD][89abAB]..(?!\\u[dD][c-fC-F])|\\u[dD][c-fC-F]..").match
_REPLACEMENTS = {b"NaN": b"0.0", b"Infinity": b"1.79e308"}
_MEND_BYTES = 64 * 1024


class TooManyItems(Exception):
    """An array is longer than its reader allows."""


class _NonFinite(float):
    """msgspec would write a logprob of -Infinity as null. It refuses a subclass, and `json` takes over."""


def _integer(digits: str) -> float:
    return int(digits) if len(digits) <= _MAX_DIGITS else _NonFinite(digits)


def _decode_leniently(data: Data) -> Any:
    try:
        return json.loads(str(data, "utf-8-sig", "replace"), parse_constant=_NonFinite, parse_int=_integer)
    except ValueError:
        return None


def load_event(data: Any) -> Any:
    """Decode any object that a client would, lone surrogates and NaN included. None if it is not JSON.

    Raises RecursionError if it is too deep to tell, and TooManyItems if it is too long.
    """
    try:
        return _decode(data) if len(data) <= _LARGE_BYTES else _decode_in_part(decode_mending(_skip, data))
    except (ValueError, msgspec.DecodeError):
        return _decode_leniently(data) if len(data) <= _LARGE_BYTES and b"{" in data else None


def loads(data: Data) -> Any:
    """Decode all of it. JSON that is too deep is as good as none."""
    try:
        try:
            return _decode(data)
        except (ValueError, msgspec.DecodeError):
            return _decode_leniently(data)
    except RecursionError:
        return None


def load_small_object(data: bytes | Raw) -> JSON:
    """Empty if it is no object, or has so many values that decoding would stall the event loop."""
    return as_object(loads(data)) if is_quick_to_decode(data) else {}


def read_partial(text: str) -> JSON | None:
    """What a cut object held. For people to read; a call made of it must never be run."""
    try:
        value = partial_json_parser.loads(text)
    except Exception:  # it raises half a dozen types on text that is not the start of JSON
        return None
    return value if isinstance(value, dict) else None


def _skip(data: Data) -> Raw:
    return msgspec.json.decode(data, type=Raw)


def _decode_in_part(raw: Raw, is_read: bool = True) -> Any:
    first = memoryview(raw)[0]
    if len(raw) <= _LARGE_BYTES or first not in b"{[":
        try:
            return _decode(raw)
        except (ValueError, msgspec.DecodeError):
            return _decode_leniently(raw)
    if not is_read:
        return raw
    if first == ord("["):
        items = split_array(raw, MAX_ITEMS)
        return [_decode_in_part(item, memoryview(item)[0] == ord("{")) for item in items]
    return {
        key: _decode_in_part(value, key in _READ_MEMBERS)
        for key, value in decode_mending(split_object, raw).items()
    }


def split_array(array: Raw, limit: float) -> list[Raw]:
    """The items of a JSON array, undecoded. Raises TooManyItems, without making millions of objects."""
    if len(array) > _LARGE_BYTES and limit <= MAX_ITEMS and bytes(array).count(b",") >= MAX_ITEMS:
        items = _split_bounded(array)
    else:
        items = _decode_items(array)
    if len(items) > limit:
        raise TooManyItems
    return items


def _split_bounded(array: Raw) -> list[Raw]:
    # The larger decoder takes over 0.1 s to build, and most arrays have a few large items.
    for length in (_FEW_ITEMS, MAX_ITEMS):
        with suppress(msgspec.ValidationError):
            return [item for item in msgspec.structs.astuple(_bounded_decoder(length)(array)) if item]
    raise TooManyItems


@cache
def _bounded_decoder(length: int) -> Callable[[Raw], Any]:
    """msgspec checks a list's length after decoding it. An array-like struct stops at its last field."""
    fields = [(f"item{number}", Raw, None) for number in range(length)]
    items = msgspec.defstruct("Items", fields, array_like=True, forbid_unknown_fields=True)
    return msgspec.json.Decoder(items).decode


def decode_mending(decode: Callable[[Data], Any], data: Data) -> Any:
    """Apply a msgspec decoder, also to what only Python's `json` accepts: a BOM, UTF-16, NaN and so on."""
    try:
        return decode(data)
    except msgspec.ValidationError:
        raise
    except (ValueError, msgspec.DecodeError):
        return decode(_standardise(data))


def _standardise(data: Data) -> bytearray:
    """As UTF-8, with U+FFFD for a lone surrogate, and the nearest number for NaN and Infinity.

    It goes a slice at a time, so that other threads get the GIL. Each replacement has the length of what
    it replaces, so that nothing has to move.
    """
    view, mended = memoryview(data), bytearray()
    slices = (view[start : start + _MEND_BYTES].tobytes() for start in range(0, len(view), _MEND_BYTES))
    for text in codecs.iterdecode(slices, json.detect_encoding(view[:4].tobytes()), "replace"):
        mended += text.encode()
    at, in_string = 0, False
    while at < len(mended):
        passed = (_pass_string if in_string else _pass_values)(mended, at, at + _MEND_BYTES)
        if passed and passed.end() > at:
            at = passed.end()
        elif found := _NONSTANDARD(mended, at):
            mended[at : found.end()] = _REPLACEMENTS.get(bytes(found[0]), rb"\ufffd")
        else:
            in_string ^= mended[at] == ord('"')
            at += 1
    return mended


def dumps(value: Any) -> bytes:
    try:
        data = _encode(value)
    except (ValueError, TypeError):
        return json.dumps(value, separators=(",", ":"), default=loads).encode()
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


def as_arguments(value: Any) -> str:
    """A call's arguments as JSON text. Some servers send the object itself."""
    if isinstance(value, str):
        return value
    return "" if value is None else dumps(value).decode(errors="replace")


def is_placeholder(arguments: str) -> bool:
    """Whether this may be what a server sends until the real arguments come."""
    return arguments.strip() in ("{}", "null")
