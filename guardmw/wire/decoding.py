"""Decodes the JSON of clients and apps, under one limit on values and one on names.

A decoder holds the GIL, even in a worker thread, for a time that grows with the number of values. So they
are counted first. Logprobs and token ids rightly run to millions, but nothing here reads them: they are
passed over as *bulk*, which is neither decoded nor counted.
"""

import json
import re
import secrets
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from operator import indexOf
from typing import Any

import msgspec
from msgspec import Raw

from guardmw.violations import Reason, Violation

# A member's key counts as one. A conversation of a million tokens has fewer, and so have 10,000 tools.
MAX_VALUES = 500_000
MAX_NAME_CHARACTERS = 2048  # the longest that a provider allows is Bedrock's, for a model's ARN

Data = bytes | bytearray

_FEW_VALUES = 50_000  # decoding so many, bulk and all, takes a few milliseconds
_FEW_BYTES = 2 * _FEW_VALUES  # a value takes a byte, and a comma or a bracket
_MAX_DIGITS = 4300  # Python refuses longer integers
_FEW_DIGITS = 256  # the time to convert an integer grows with the square of its length
_SAMPLE_STEP = 16
_ZEROS_FOR_DIGITS = bytes.maketrans(b"123456789", b"000000000")
_SLICE_BYTES = 16 * 1024
# While a thread keeps the GIL, the event loop waits up to 5 ms for it after each write to a socket. So after
# each slice the thread rests this long for each quote, which is about three times what the slice has cost.
_REST_SECONDS = 0.7e-6
_VALUES_PER_BULK = 32  # what one stretch counts as, since finding its end has a cost
_KEY_BYTES = 128  # how far before a slice the key of a value in it may end
# The end of a key, and the bracket that opens its bulk. In a string the quote would follow a backslash.
# The lookahead only saves time: it rules out most quotes before the lookbehinds are tried.
_BULK = re.compile(
    rb'"(?=\s*+:\s*+[\[{])(?:(?:(?<=probs")|(?<=probabilities")|(?<=probsResult"))\s*+:\s*+([\[{])'
    rb'|(?:(?<=ids")|(?<=tokens")|(?<="prompt")|(?<="context"))\s*+:\s*+(\[)(?=[\s\[]*+\d))'
)
_NOT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b"[{,:")
_DEPTH_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
_NOT_BRACKETS = bytes(byte for byte in range(256) if not _DEPTH_STEPS[byte])


class TooManyValues(Violation):
    """One request or event is past `MAX_VALUES`."""

    def __init__(self) -> None:
        super().__init__(Reason.EVENT_BYTES, detail=f"it has more than {MAX_VALUES:,} JSON values")


def check_name(name: str, kind: str, reason: Reason) -> None:
    """Raise a Violation if the name of a model, a tool or the like is past `MAX_NAME_CHARACTERS`."""
    if len(name) > MAX_NAME_CHARACTERS:
        raise Violation(reason, detail=f"{kind} has more than {MAX_NAME_CHARACTERS:,} characters")


def _has_many_digits(data: Data) -> bool:
    """Whether over `_FEW_DIGITS` stand in a row. A sample rules that out for most JSON."""
    if b"0" * (_FEW_DIGITS // _SAMPLE_STEP) not in data[::_SAMPLE_STEP].translate(_ZEROS_FOR_DIGITS):
        return False
    return b"0" * (_FEW_DIGITS + 1) in data.translate(_ZEROS_FOR_DIGITS)


def _decoder(number: Callable[[str], Any], is_bounded: bool = False) -> Callable[[Data], Any]:
    """msgspec, and the standard library for what it refuses: NaN, a lone surrogate, a BOM, broken UTF-8.

    Unless the size of the JSON `is_bounded`, an integer of many digits goes to `number`, as a fraction does.
    """
    max_digits = _MAX_DIGITS if is_bounded else _FEW_DIGITS
    strict = msgspec.json.Decoder(float_hook=number).decode
    lenient = json.JSONDecoder(
        parse_float=number,
        parse_int=lambda digits: int(digits) if len(digits) <= max_digits else number(digits),
        parse_constant={word: number(word) for word in ("NaN", "Infinity", "-Infinity")}.get,
    ).decode

    def decode(data: Data) -> Any:
        try:
            if is_bounded or not _has_many_digits(data):
                return strict(data)
        except (ValueError, msgspec.DecodeError):
            pass
        with suppress(ValueError):
            return lenient(data.decode("utf-8-sig", "replace"))

    return decode


_decode_plain = _decoder(float, is_bounded=True)
_decode_large, _decode_verbatim = _decoder(float), _decoder(Raw)
_decode_standard = msgspec.json.Decoder(float_hook=Raw).decode


def decode_verbatim(data: Any) -> Any:
    """For JSON that may be written again: bulk, and any number but a short integer, is its text as a `Raw`.

    None if it is not JSON. Raises TooManyValues, and RecursionError if it is too deep to tell.
    """
    if len(data) <= _FEW_BYTES:  # as tokens and most requests are, which should cost no further call
        try:
            return _decode_standard(data)
        except (ValueError, msgspec.DecodeError):
            pass
    if _count_values(data) <= _FEW_VALUES:
        return _decode_verbatim(data)
    # Each stretch of bulk gives way to a number that nobody could guess, and the decoder puts it back.
    view, nonce, at = memoryview(data), secrets.randbits(64), 0
    bulk: dict[str, Raw] = {}
    rest: list[bytes | memoryview] = []
    for start, end in _find_bulk(data):
        bulk[mark := f"{start}.{nonce}"] = Raw(bytes(view[start:end]))
        rest += view[at:start], mark.encode()
        at = end
    if not bulk:
        return _decode_verbatim(data)
    return _decoder(lambda text: bulk.get(text) or Raw(text))(b"".join([*rest, view[at:]]))


def decode_plain(data: Any) -> Any:
    """For JSON that is only looked at, and is bounded already: all of it, as Python's own types.

    None if it is not JSON, or is too deep.
    """
    with suppress(RecursionError):
        return _decode_plain(data)


def decode_schema(schema: bytes) -> Any:
    """None if it is not JSON, or has too many values, as it can if it holds bulk."""
    if len(schema) <= _FEW_VALUES:
        return decode_plain(schema) if schema else None
    with suppress(RecursionError):
        return _decode_large(schema) if _count_values(schema) <= MAX_VALUES else None


def _count_values(text: Data) -> int:
    """An upper bound: an empty array or object counts twice, and punctuation counts in a string too."""
    return len(text.translate(None, _NOT_PUNCTUATION))


def _outlines(data: Data) -> Iterator[bytes]:
    """Slices of the JSON that add up to its length, with zeros in place of the text of its strings."""
    view, at, in_string = memoryview(data), 0, False
    while at < len(data):
        text = bytes(view[at : at + _SLICE_BYTES]).replace(rb"\\", b"__").replace(rb"\"", b"__")
        if text.endswith(b"\\"):  # the escaped byte belongs with its backslash
            text += b"_"
        pieces = text.split(b'"')
        strings = slice(0 if in_string else 1, None, 2)
        pieces[strings] = map(bytes, map(len, pieces[strings]))
        in_string ^= len(pieces) % 2 == 0
        at += len(text)
        time.sleep(len(pieces) * _REST_SECONDS)
        yield b'"'.join(pieces)


def _find_bulk(data: Data) -> Iterator[tuple[int, int]]:
    """Where each stretch of bulk starts and ends. Raises TooManyValues as soon as the rest has too many."""
    values = depth = at = end = 0
    start = 0  # of the bulk that is open, or else of what follows the last
    for outline in _outlines(data):
        offset, end = end, end + len(outline)
        while at < end:
            if depth:
                passed, depth = _pass_brackets(outline[at - offset :], depth)
                at += passed
                if not depth:
                    yield start, at
                    start = at
                continue
            found = _BULK.search(data, max(offset - _KEY_BYTES, start), end + _KEY_BYTES)
            bracket = found.start(found.lastindex or 0) if found else end
            values += _count_values(outline[at - offset : bracket - offset])
            at = end
            if bracket < end:
                start, at, depth = bracket, bracket + 1, 1
                values += _VALUES_PER_BULK
            if values > MAX_VALUES:
                raise TooManyValues
    if depth:  # the JSON is cut short
        yield start, end


def _pass_brackets(outline: bytes, depth: int) -> tuple[int, int]:
    """How many bytes it takes to close `depth` brackets, or else all of them; and the depth after those."""
    steps = outline.translate(_DEPTH_STEPS, _NOT_BRACKETS)
    if 0 not in accumulate(array("b", steps), initial=depth):
        return len(outline), depth + 2 * steps.count(1) - len(steps)
    return indexOf(accumulate(array("b", outline.translate(_DEPTH_STEPS)), initial=depth), 0), 0
