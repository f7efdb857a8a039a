"""What holds for every format: random calls come back, and mutated text is accounted for."""

import json
import random
import re
from itertools import pairwise

import pytest

from guardmw.parsers.events import CallEnd, CallStats, IncompleteCall, Reasoning, Text
from guardmw.parsers.registry import find_format
from guardmw.parsers.table import FORMATS
from tests.parsers.random_calls import (
    WITH_HEADERS,
    every_format,
    markers_of,
    mutated,
    random_calls,
    random_chunks,
)
from tests.parsers.reading import CASES, parser_for, read, read_chunks, tools_of
from tests.parsers.writing import WRITERS, near_misses, render
from tests.thinning import sample

ROUNDS = sample(15, 60)


def depth_of(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, items), default=0) if isinstance(value, dict | list) else 0


def assert_chunking_does_not_matter(rng, format, text, tools):
    options = {name: rng.random() < 0.3 for name in ("cut", "split_reasoning", "starts_in_reasoning")}
    result = read_chunks(format, [text], tools, **options)
    assert read_chunks(format, text, tools, **options) == result
    assert read_chunks(format, random_chunks(rng, text), tools, **options) == result
    assert all(isinstance(arguments, dict) for _, arguments in result.calls)


def test_every_format_has_a_writer():
    assert set(WRITERS) == {format.name for format in FORMATS}


@every_format
def test_random_calls_come_back(format):
    rng = random.Random(format)
    for _ in range(ROUNDS):
        calls, tools = random_calls(rng, format)
        text = render(format, calls)
        result = read_chunks(format, random_chunks(rng, text), tools)
        assert json.dumps(result.calls) == json.dumps(calls)
        assert result.content == ""
        assert [stats.depth for stats in result.call_stats] == [depth_of(call[1]) for call in calls]
        assert result == read_chunks(format, [text], tools)


@every_format
def test_mutated_text_gives_one_result_however_it_is_chunked(format):
    rng = random.Random(format)
    for _ in range(ROUNDS):
        calls, tools = random_calls(rng, format)
        text = mutated(rng, format, render(format, calls))
        assert_chunking_does_not_matter(rng, format, text, tools)


@pytest.mark.parametrize(
    "case", [case for case in CASES if len(case["text"]) < 500], ids=lambda case: case["id"]
)
def test_mutated_cases_give_one_result_however_they_are_chunked(case):
    rng, format = random.Random(case["id"]), find_format(case["format"]).name
    for _ in range(ROUNDS // 5):
        text = mutated(rng, format, case["text"])
        assert_chunking_does_not_matter(rng, rng.choice([format, format, "auto"]), text, tools_of(case))


@pytest.mark.parametrize("format", [format for format in WRITERS if format not in WITH_HEADERS])
def test_no_mutated_text_disappears(format):
    """The text is the events' texts and the finished calls, in order, with only framing between them."""
    rng = random.Random(format)
    row = find_format(format)
    closers = [
        *markers_of(format),
        "</｜DSML｜ invoke>",
        "</｜DSML｜ calls>",
        "```",
        *"],;",
        *row.forms[0].closers.texts,
    ]
    framing = rb"(?:\s|%s)*" % b"|".join(re.escape(closer.encode()) for closer in closers)
    halves = b"|".join(
        re.escape(closer[:end].encode()) for closer in closers for end in range(2, len(closer))
    )
    framing += rb"(?:(?:%b)\Z)?" % halves
    for _ in range(ROUNDS):
        calls, tools = random_calls(rng, format)
        text = mutated(rng, format, render(format, calls))
        events = read_chunks(format, random_chunks(rng, text), tools, cut=rng.random() < 0.5).events
        pattern = b""
        for before, event in zip([None, *events], events, strict=False):
            if isinstance(event, CallEnd):
                pattern += b".{%d}" % before.size + framing
            elif isinstance(event, Text | IncompleteCall):
                pattern += re.escape(event.text.encode("utf-8", "surrogatepass"))
        assert re.fullmatch(pattern, text.encode("utf-8", "surrogatepass"), re.DOTALL)


@pytest.mark.parametrize("format", WITH_HEADERS)
def test_only_headers_and_terminators_disappear_from_mutated_messages(format):
    rng, (before, after) = random.Random(0), WITH_HEADERS[format]
    for _ in range(ROUNDS * 10):
        calls, tools = random_calls(rng, format)
        text = mutated(rng, format, before + render(format, calls) + after)
        # No header can hold this character, so each must come out as text or in a finished call.
        text = "".join(character + "§" * (rng.random() < 0.01) for character in text)
        result = read_chunks(format, random_chunks(rng, text), tools)
        kept = result.joined(Text | Reasoning | IncompleteCall) + repr(result.raw_calls)
        assert kept.count("§") == text.count("§")


@every_format
def test_the_measure_only_grows_within_a_call(format):
    rng = random.Random(format)
    calls, tools = random_calls(rng, format)
    parser, last = parser_for(format, tools, measured=True), CallStats()
    for character in render(format, calls):
        events = parser.feed(character)
        reported = [stats for stats, event in pairwise(events) if isinstance(event, CallEnd)]
        now = reported[-1] if reported else parser.stats
        assert now.size >= last.size
        assert now.depth >= last.depth
        assert now.whitespace >= last.whitespace
        last = CallStats() if reported else CallStats(now.size, now.depth, now.whitespace)
    parser.close()
    assert parser.stats == CallStats()


@every_format
def test_near_misses_are_prose(format):
    text = near_misses(format, 1)
    assert read(format, text).events == [Text(text)]
