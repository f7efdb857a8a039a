"""Repair of a server's arguments: the result is a JSON object, valid text stays, and a cut has no repair."""

import json

from fuzz.dice import Dice
from fuzz.scanner import decoded
from guardmw.parsers.events import RepairKind
from guardmw.parsers.parameters import Parameters
from guardmw.parsers.repair.arguments import repair_arguments
from guardmw.parsers.repair.syntax import repair_json
from tests.parsers.repair.broken_json import MENDED, REFUSED

KINDS = {"n": "integer", "s": "string", "b": "boolean"}
SCHEMA = {
    "type": "object",
    "properties": {
        **{key: {"type": kind} for key, kind in KINDS.items()},
        "at": {"type": "array", "items": {"$ref": "#"}},
    },
}


def seeds():
    return (text.encode() for text in (*MENDED, *REFUSED, """{"N": "1", "s": 2, "at": "[{'b': 'True'}]"}"""))


def check(data):
    text = Dice(data).text()
    repaired = repair_json(text)
    if repaired is None or text.count("[") + text.count("{") + text.count("(") > 200:
        return
    assert decoded(repaired, strict=True) is not None
    assert repair_json(repaired) == repaired
    if half := repair_json(text[: len(text) // 2]):  # a placeholder, or a copy that may be spelt otherwise
        assert half in ("{}", repaired) or json.loads(half) == json.loads(repaired)
    mended, kinds = repair_arguments(repaired, Parameters(SCHEMA), frozenset(RepairKind))
    assert decoded(mended, strict=True) is not None
    assert (mended == repaired) == (not kinds)
