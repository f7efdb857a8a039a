"""A raw value that quotes markup comes back whole, or gives no call."""

import random

import pytest

from guardmw.parsers.events import CallEnd, IncompleteCall, MalformedCall, RepairKind, TakeBack, Text
from tests.parsers.random_calls import random_chunks
from tests.parsers.reading import TOOLS, parser_for, read, read_chunks
from tests.parsers.writing import render

STRING = {"type": "string"}
TOOLS = TOOLS | {"save": {"properties": {"path": STRING, "text": STRING}}}
REPAIR = frozenset({RepairKind.SYNTAX, RepairKind.NAMES})
TIDE = ("tide_at", {"port": "Vik", "days": 2})
WHOLE = [
    "qwen3_coder",
    "glm47",
    "deepseek_v32",
    "minimax_m2",
    "gemma4",
    "k2_horizon",
    "kimi_k3",
    "muse",
    "beam",
]
RAW = [*WHOLE, "minicpm5", "minimax_m3"]


def save(text):
    return "save", {"path": "notes.md", "text": text}


def closers(format):
    return render(format, [save("<HERE")]).partition("HERE")[2]


def files(format):
    example, other = render(format, [TIDE]), render(format, [("moor", {"berth": "4"})])
    return [
        f"Write\n{example}\nto ask.",
        f"{example}\n{example}",
        f"```\n{other}\n```\nor {other}, and {render(format, [save('x')])} too",
        f"A call ends so:\n{closers(format)}\nThen it runs.",
        f"First{closers(format)}\nand then {other} follows.",
    ]


@pytest.mark.parametrize("format", WHOLE)
def test_a_file_that_quotes_calls_comes_back(format):
    for text in files(format):
        for calls in ([save(text)], [("save", {"text": text, "path": "a"}), TIDE]):
            result = read(format, render(format, calls), TOOLS, repair=REPAIR)
            assert (result.calls, result.content) == (calls, "")


@pytest.mark.parametrize("format", RAW)
def test_no_file_is_cut_and_no_example_runs(format):
    rng = random.Random(format)
    pieces = [*files(format), "\n", " and ", closers(format), render(format, [TIDE])]
    for _ in range(12):
        call = save("Notes. " + " so ".join(rng.choices(pieces, k=3)) + " End.")
        text, repair = render(format, [call]), rng.choice([REPAIR, frozenset()])
        result = read_chunks(format, [text], TOOLS, repair=repair)
        assert result.calls in ([call], [])
        assert read_chunks(format, random_chunks(rng, text), TOOLS, repair=repair) == result


@pytest.mark.parametrize("format", RAW)
def test_a_cut_in_a_quoted_example_gives_no_call(format):
    text = render(format, [save(files(format)[0])])
    for end in range(0, text.index("to ask"), 3):
        assert read_chunks(format, [text[:end]], TOOLS, cut=True).calls == []


@pytest.mark.parametrize("repair", [frozenset(), REPAIR])
@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("minimax_m2", "<parameter>\n  <depth/>\n</parameter>"),
        ("minimax_m2", '<a>\n<parameter name="x">1</parameter>\n<parameter name="path">2</parameter>\n</a>'),
        ("minimax_m2", "It stops at </parameter> as a rule."),
        ("glm47", "Between `<arg_value>` and `</arg_value>`."),
        ("qwen3_coder", "<function>\n  <id>3</id>\n</function>\n<more/>"),
        ("qwen3_coder", "Last comes `</parameter></function>`.\nNothing else."),
        ("qwen3_coder", "<parameter=depth>\n3\n</parameter>\nis one argument."),
        ("qwen3_coder", 'START = "<function=tide_at><parameter=port>"'),
        ("gemma4", 'Strings have `<|"|>` at each end.'),
    ],
)
def test_a_value_keeps_its_own_tags(format, text, repair):
    assert read(format, render(format, [save(text)]), TOOLS, repair=repair).calls == [save(text)]


@pytest.mark.parametrize("format", ["qwen3_coder", "glm47", "gemma4", "minicpm5", "minimax_m3"])
def test_only_a_call_that_prose_follows_waits_for_the_end(format):
    call = render(format, [TIDE])
    assert CallEnd() in parser_for(format).feed(call + call[:40])
    assert CallEnd() not in parser_for(format).feed(call + "\nThat is one.")
    result = read(format, f"{call}\nThat is one.{call} And two.")
    assert (result.calls, result.content) == ([TIDE, TIDE], "\nThat is one. And two.")


def test_a_call_without_raw_text_does_not_wait():
    assert CallEnd() in parser_for("glm47").feed(render("glm47", [("tide_at", {"days": 2})]) + "Done.")


def test_a_cut_in_the_prose_withholds_the_call_and_keeps_the_prose():
    call = render("glm47", [TIDE])
    assert read("glm47", call + " Now we", cut=True).events[-2:] == [IncompleteCall(call), Text(" Now we")]


def test_what_waits_is_measured():
    parser, text = parser_for("glm47"), render("glm47", [TIDE]) + " and on" * 500
    for start in range(0, len(text), 5):
        parser.feed(text[start : start + 5])
    assert parser.stats.size == len(text)


def test_too_many_tags_give_no_call():
    result = read_chunks("glm47", [render("glm47", [save("</arg_value>, " * 10_001)])], TOOLS)
    assert (result.calls, len(result.only(MalformedCall))) == ([], 1)


@pytest.mark.parametrize("format", ["hermes", "mistral", "granite-20b-fc", "kimi_k2"])
def test_no_example_in_a_broken_string_runs(format):
    example = render(format, [("ring_bell", {})])
    text = render(format, [save("HERE")]).replace("HERE", f'say "hi", {example} or {example} at last')
    result = read(format, text, TOOLS)
    assert (result.calls, result.content) == ([], text)


def test_no_quoted_message_runs_once_the_call_has_failed():
    quoted = render("beam", [TIDE] * 3)
    assert read("beam", render("beam", [save(f"See{quoted} there.")]), TOOLS).calls == []


def test_a_lost_closer_leaves_no_newline_to_take_back():
    text = render("deepseek_v32", [TIDE]).replace("Vik</｜DSML｜parameter>", "Vik")
    result = read("deepseek_v32", text)
    assert (result.calls, result.only(TakeBack)) == ([TIDE], [])
