"""Every format's parser: nothing raises, chunking never matters, and arguments are always JSON objects."""

from fuzz.dice import Dice
from fuzz.scanner import decoded
from guardmw.parsers.events import RepairKind
from guardmw.parsers.table import FORMATS
from tests.parsers.reading import CASES, TOOLS, read_chunks
from tests.parsers.repair.cases import CASES as SLIPS

NAMES = [*(format.name for format in FORMATS if format.name != "auto"), "auto"]


def seeds():
    for case in (*CASES, *SLIPS):
        if case["format"] in NAMES:
            text = case["text"].encode(errors="ignore")[:1024]
            yield bytes([NAMES.index(case["format"]), 0, 0, 0, 0, 0, "needs" in case]) + text


def check(data):
    dice = Dice(data)
    name, chunks = dice.pick(*NAMES), dice.chunker()
    options = {option: bool(dice.below(2)) for option in ("cut", "split_reasoning", "starts_in_reasoning")}
    options["repair"] = dice.pick(frozenset(), frozenset(RepairKind))
    text = dice.text()
    result = read_chunks(name, [text], TOOLS, **options)
    assert read_chunks(name, chunks(text), TOOLS, **options) == result
    for _, arguments in result.raw_calls:
        assert (
            arguments.count("[") + arguments.count("{") > 200 or decoded(arguments, strict=True) is not None
        )
