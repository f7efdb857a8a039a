"""What holds of every repair, on seeded random calls."""

import json
import random
from itertools import islice

import pytest

from guardmw.parsers.events import RepairKind
from guardmw.parsers.repair.syntax import repair_json
from tests.parsers.random_calls import every_format, mutated, random_calls, random_chunks
from tests.parsers.reading import CASES, read_chunks, tools_of
from tests.parsers.repair.cases import CASES as SLIPS
from tests.parsers.repair.repairing import parse_chunks
from tests.parsers.repair.sloppy import TAG_SLIPS, sloppy_json, sloppy_json_calls, sloppy_tagged_calls
from tests.parsers.writing import render
from tests.thinning import sample

ALL = frozenset(RepairKind)
each_seed = pytest.mark.parametrize("seed", range(sample(2, 3)))


def sloppy_replies(rng):
    while True:
        format = rng.choice(["hermes"] * 6 + [*TAG_SLIPS])
        calls, tools = random_calls(rng, format)
        # A request cannot hold a lone surrogate, and a slip is made in a call's own tags only.
        if "\\ud800" in json.dumps(tools) or (format in TAG_SLIPS and "<" in json.dumps(calls)):
            continue
        if format in TAG_SLIPS:
            yield format, sloppy_tagged_calls(rng, format, calls), calls, tools
        else:
            yield *sloppy_json_calls(rng, calls), calls, tools


@each_seed
def test_sloppy_calls_come_back_under_any_chunking(seed):
    rng = random.Random(seed)
    for format, text, calls, tools in islice(sloppy_replies(rng), 80):
        result = parse_chunks(format, random_chunks(rng, text), tools)
        assert json.dumps(result.calls) == json.dumps(calls)
        assert result == parse_chunks(format, [text], tools)


@each_seed
def test_no_prefix_of_a_sloppy_call_becomes_another_call(seed):
    short = (reply for reply in sloppy_replies(random.Random(seed)) if len(reply[1]) < 300)  # it is quadratic
    for format, text, calls, tools in islice(short, 8):
        # A tagged call that stops normally after a value is whole, with or without repair.
        for cut in [True] if format in TAG_SLIPS and '{"name' not in text else [True, False]:
            for end in range(len(text)):
                made = parse_chunks(format, [text[:end]], tools, cut=cut).calls
                assert json.dumps(made) == json.dumps(calls[: len(made)])


@each_seed
def test_no_prefix_of_a_server_s_arguments_has_a_repair(seed):
    rng = random.Random(seed)
    for _ in range(10):
        [(_, arguments), *_], _ = random_calls(rng, "hermes")
        text = sloppy_json(rng, arguments)
        assert json.dumps(json.loads(repair_json(text))) == json.dumps(arguments)
        assert not any(repair_json(text[:end]) for end in range(len(text)))


@every_format
def test_a_valid_call_is_never_changed(format):
    rng = random.Random(format)
    for _ in range(sample(3, 8)):
        calls, tools = random_calls(rng, format)
        chunks = random_chunks(rng, render(format, calls))
        assert read_chunks(format, chunks, tools, repair=ALL) == read_chunks(format, chunks, tools)
        assert (
            parse_chunks(format, chunks, tools).raw_calls
            == parse_chunks(format, chunks, tools, "off").raw_calls
        )


@pytest.mark.parametrize("case", [case for case in CASES if case["calls"]], ids=lambda case: case["id"])
def test_the_calls_of_every_other_case_stay(case):
    with_repair, without = (
        read_chunks(case["format"], [case["text"]], tools_of(case), repair=kinds)
        for kinds in (ALL, frozenset())
    )
    assert with_repair.raw_calls == without.raw_calls


def assert_chunking_does_not_matter(rng, format, text, tools):
    options = {name: rng.random() < 0.2 for name in ("cut", "split_reasoning", "starts_in_reasoning")}
    options["repair"] = rng.choice([ALL, ALL, frozenset()])
    result = read_chunks(format, [text], tools, **options)
    assert read_chunks(format, text, tools, **options) == result
    assert read_chunks(format, random_chunks(rng, text), tools, **options) == result
    assert all(isinstance(arguments, dict) for _, arguments in result.calls)
    if not result.calls and format != "harmony" and not options["split_reasoning"]:
        assert "".join(getattr(event, "text", "") for event in result.events) == text


@each_seed
def test_mutated_slips_give_one_result_and_lose_no_text(seed):
    rng = random.Random(seed)
    for format, text, _, tools in islice(sloppy_replies(rng), 60):
        assert_chunking_does_not_matter(rng, format, mutated(rng, format, text), tools)
    for case in SLIPS * 4:
        text = mutated(rng, case["format"], case["text"])
        assert_chunking_does_not_matter(rng, case["format"], text, tools_of(case))
