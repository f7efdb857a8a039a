"""The JSON scanner, against `json`."""

import json

from fuzz.dice import Dice
from guardmw.parsers.events import CallStats
from guardmw.parsers.scanner import InvalidJSON, ObjectScanner


def seeds():
    yield b'\0\0 {"a": [1, -0.5e+3, true, false, null, {}], "b\\u00e9\\n": {"c": "\n\xc3\xa9"}} '
    yield b'\0\2{"rows":[{"a":1,"b":"x"},{"a": 2.5, "b": null},[1,2,3,"long enough to be skipped whole"]]}'


class Members(list):
    """An object's pairs, so that a repeated key hides nothing."""


def _refuse(constant):
    raise ValueError(constant)


def decoded(text, strict):
    """None unless it is an object. Numbers stay as they were written."""
    hooks = {"object_pairs_hook": Members, "parse_constant": _refuse, "parse_int": str, "parse_float": str}
    try:
        value = json.loads(text, strict=strict, **hooks)
    except ValueError:
        return None
    return value if isinstance(value, Members) else None


def depth_of(value):
    if not isinstance(value, list):
        return 0
    items = [item for _, item in value] if isinstance(value, Members) else value
    return 1 + max(map(depth_of, items), default=0)


def scanned(pieces):
    scanner = ObjectScanner(stats := CallStats())
    try:
        text = "".join(map(scanner.feed, pieces))
    except InvalidJSON:
        return None
    return (text, stats) if scanner.done else None


def check(data):
    dice = Dice(data)
    chunks, text = dice.chunker(), dice.text()
    result = scanned([text])
    assert scanned(chunks(text)) == result
    if text.count("[") + text.count("{") > 200:  # too deep for the reference
        return
    # Without `strict`, `json` allows the raw control characters that the scanner escapes.
    expected = decoded(text, strict=False)
    assert (result is None) == (expected is None)
    if result:
        assert decoded(result[0], strict=True) == expected and result[1].depth == depth_of(expected)
        assert result[0] == text or decoded(text, strict=True) is None
