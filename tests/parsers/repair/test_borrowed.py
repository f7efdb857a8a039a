"""Calls in a shape that their format does not have, which count only if the result is valid."""

import json
import random

import pytest

from guardmw.parsers.events import IncompleteCall, MalformedCall, RepairKind, Text
from tests.parsers.random_calls import random_chunks
from tests.parsers.reading import read
from tests.parsers.repair.repairing import COUNT, TEXT, parse, parse_chunks
from tests.parsers.writing import WRITERS, render

DEFAULT = "syntax,types,names"
MEMBERS = {"port": TEXT, "days": COUNT, "at": {"type": "array"}, "type": TEXT}
TOOLS = {"tide_at": {"properties": MEMBERS, "required": ["port"]}, "ring_bell": {"properties": {}}}
VIK = ("tide_at", {"port": "Vik"})
ENVELOPE = '{"name": "tide_at", "arguments": {"port": "Vik"}}'
PIECES = ["Vik", " ", "=", ", days=2", ")", "]", "[", "}", ":", "'", '"', "\n", "\\", "é", "ring_bell()"]


def keywords(arguments, write=repr):
    return ", ".join(f"{key}={write(value)}" for key, value in arguments.items())


def gemma_value(value):
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def each(write, between="\n"):
    return lambda calls: between.join(write(name, arguments) for name, arguments in calls)


def python(name, arguments):
    return f"{name}({keywords(arguments)})"


def flat(name, arguments):
    return json.dumps({"name": name, **arguments})


def hermes(calls):
    return render("hermes", calls)


SLIPS = [
    ("gemma4", each(lambda name, a: f"<|tool_call>call:{name}({keywords(a, gemma_value)})<tool_call|>")),
    ("gemma4", each(lambda name, a: f"<|tool_call>call:{name}{{{keywords(a, gemma_value)}}}<tool_call|>")),
    ("deepseek_v4", lambda calls: render("deepseek_v4", calls).replace("｜", "‖")),
    ("deepseek_v31", lambda calls: render("deepseek_v31", calls).replace("｜", "‖")),
    ("pythonic", each(lambda *call: f"[{python(*call)}]")),
    ("pythonic", each(lambda *call: f"[{python(*call)}]", ", ")),
    ("xlam", each(lambda *call: render("xlam", [call]))),
    ("hermes", each(lambda *call: f"<tool_call>{flat(*call)}</tool_call>")),
    ("hermes", each(lambda name, a: f"<tool_call>{json.dumps({**a, 'name': name})}</tool_call>")),
    ("mistral", lambda calls: f"[TOOL_CALLS][{each(flat, ', ')(calls)}]"),
    *(
        (format, each(lambda *call: f"<tool_call>{python(*call)}</tool_call>"))
        for format in ("hermes", "glm47", "qwen3_coder", "lfm2")
    ),
    ("jamba", lambda calls: f"<tool_calls>[{each(python, ', ')(calls)}]</tool_calls>"),
    ("hermes", lambda calls: f"<tool_call>{each(python, ', ')(calls)}</tool_call>"),
    *((format, hermes) for format in ("lfm2", "llama3_json", "mistral", "gemma4")),
]
each_slip = pytest.mark.parametrize(("format", "write"), SLIPS)


def random_calls(rng):
    return [
        ("tide_at", {"port": "".join(rng.choices(PIECES, k=3)), "days": days, "at": [[rng.random()], True]})
        for days in range(2)
    ]


@each_slip
def test_the_calls_come_back_under_any_chunking(format, write):
    rng = random.Random(format)
    for _ in range(10):
        text = write(calls := random_calls(rng))
        result = parse_chunks(format, random_chunks(rng, text), TOOLS, DEFAULT)
        assert (result.calls, result.content) == (calls, "")
        assert result == parse_chunks(format, [text], TOOLS, DEFAULT)
        assert parse_chunks(format, [text], TOOLS, "off").calls != calls


@each_slip
def test_no_prefix_becomes_another_call(format, write):
    text = write(calls := random_calls(random.Random(format)))
    for end in range(len(text)):
        # A tagged call that stops normally after a value is whole, with or without repair.
        made = parse_chunks(format, [text[:end]], TOOLS, cut="DSML" in text or end % 3 == 0).calls
        assert made == calls[: len(made)]


# In xLAM a fence is a marker.
@pytest.mark.parametrize(("format", "write"), [slip for slip in SLIPS if slip[0] != "xlam"])
def test_an_example_in_code_stays_text(format, write):
    text = f"Like so:\n```\n{write([VIK, VIK])}\n```\nShall I?"
    assert parse(format, text, TOOLS).events == [Text(text)]


@pytest.mark.parametrize("format", WRITERS)
def test_a_valid_call_does_not_change(format):
    rng = random.Random(format)
    for quoted in ("", f"<tool_call>{ENVELOPE}</tool_call>", "<tool_call>ring_bell()</tool_call>"):
        calls = random_calls(rng)
        calls[0][1]["port"] += quoted
        chunks = random_chunks(rng, render(format, calls))
        assert parse_chunks(format, chunks, TOOLS).raw_calls == (
            parse_chunks(format, chunks, TOOLS, "off").raw_calls
        )


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", '<tool_call>{"name": "tide_at", "days": 2}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide_at", "port": "Vik", "days": "some"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide_at", "port": "Vik", "height": 2}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide_at", "port": "Vik", "port": "Oban"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide_at", "port": "Vik", "arguments": {}}</tool_call>'),
        ("hermes", "<tool_call>tide_at(days=2)</tool_call>"),
        ("hermes", "<tool_call>tide_at('Vik')</tool_call>"),
        ("hermes", "<tool_call>tide_at(port='Vik').height</tool_call>"),
        ("lfm2", '<tool_call>{"name": "tide_at", "arguments": {"days": 2}}</tool_call>'),
        ("gemma4", "<|tool_call>call:tide_at(days=2)<tool_call|>"),
        ("gemma4", "<|tool_call>call:tide_at(port=Vik days=2)<tool_call|>"),
        ("gemma4", '<|tool_call>call:sail(port=<|"|>Vik<|"|>)<tool_call|>'),
    ],
)
def test_a_result_that_is_not_valid_is_a_malformed_call(format, text):
    result = parse(format, text, TOOLS)
    assert (result.calls, result.content, len(result.only(MalformedCall))) == ([], text, 1)


def test_other_repairs_may_make_the_result_valid():
    text = '<tool_call>{"type": "function", "name": "Tide_At", "port": \'Vik\', "days": "2"}</tool_call>'
    assert parse("hermes", text, TOOLS).calls == [("tide_at", {"port": "Vik", "days": 2})]


def test_a_flat_envelope_s_depth_is_measured():
    text = '<tool_call>{"name": "tide_at", "port": "Vik", "at": [[1]]}</tool_call>'
    assert read("hermes", text, TOOLS, repair=frozenset(RepairKind)).call_stats[0].depth == 3


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", "<tool_call>sail(port='Vik')</tool_call>"),
        ("hermes", "Writing <tool_call>tide_at(port='Vik') would do."),
        ("hermes", "Write <tool_call>tide_at(port='Vik'), then wait."),
        ("lfm2", '<tool_call>{"name": "sail", "arguments": {}}</tool_call>'),
        ("hermes", flat(*VIK) + "</tool_call>"),
        ("hermes", ENVELOPE + "</tool_call> is how a call ends."),
        ("hermes", f"It ends so: {ENVELOPE}</tool_call>"),
    ],
)
def test_prose_stays_prose(format, text):
    assert parse(format, text, TOOLS).events == [Text(text)]


@pytest.mark.parametrize("rest", ["[1] A note.", "[ring_bell](#bell)", "[sail()]", "[ring_bell()] is next."])
def test_a_bracket_after_a_list_may_be_prose(rest):
    result = parse("pythonic", f"[{python(*VIK)}]\n{rest}", TOOLS)
    assert (result.calls, result.content.strip(), result.only(MalformedCall)) == ([VIK], rest, [])


def test_a_lost_opener_needs_unmarked_and_a_normal_stop():
    lost, rung = f"{ENVELOPE}\n</tool_call>", ("ring_bell", {})
    for text, calls in ((lost, [VIK]), (f"{lost}\n{lost}", [VIK, VIK]), (lost + hermes([rung]), [VIK, rung])):
        result = parse("hermes", text, TOOLS)
        assert (result.calls, result.content) == (calls, "")
    assert parse("hermes", lost, TOOLS, DEFAULT).events == [Text(lost)]
    for end in range(1, len(lost) + 1):
        assert parse_chunks("hermes", [lost[:end]], TOOLS, cut=True).events == [Text(lost[:end])]


def test_a_cut_is_reported():
    assert parse("hermes", "<tool_call>tide_at(port='V", TOOLS, cut=True).only(IncompleteCall)
