import pytest

from guardmw.parsers.events import (
    CallEnd,
    CallStart,
    CallStats,
    IncompleteCall,
    MalformedCall,
    Reasoning,
    Text,
)
from guardmw.parsers.registry import find_format
from tests.parsers.random_calls import WITH_HEADERS
from tests.parsers.reading import parser_for, read, read_chunks
from tests.parsers.writing import WRITERS, render
from tests.thinning import sample

BELL = '<tool_call>{"name": "ring_bell", "arguments": {}}</tool_call>'
RUNG = [("ring_bell", {})]
either_way = pytest.mark.parametrize("split", [False, True])


@pytest.mark.parametrize(
    ("format", "opener", "closer"),
    [
        (None, "<think>", "</think>"),
        ("hermes", "<think>", "</think>"),
        ("mistral", "[THINK]", "[/THINK]"),
        ("mistral", "<think>", "</think>"),
        ("gemma4", "<|channel>thought\n", "<channel|>"),
        ("granite", "Here is my thought process:", "Here is my response:"),
        ("seed_oss", "<seed:think>", "</seed:think>"),
        ("cohere_command4", "<|START_THINKING|>", "<|END_THINKING|>"),
        ("auto", "[THINK]", "[/THINK]"),
    ],
)
def test_a_think_block_is_kept_or_split(format, opener, closer):
    text = f"{opener}Hm.{closer}Yes."
    split = [Reasoning("Hm."), Text("Yes.")]
    assert read(format, text).events == [Text(text)]
    assert read(format, text, split_reasoning=True).events == split
    assert read(format, text, split_reasoning=True, calls=False).events == split
    for opened in (text, text.removeprefix(opener)):
        assert read(format, opened, split_reasoning=True, starts_in_reasoning=True).events == split
        assert read(format, opened, starts_in_reasoning=True).events == [Text(opened)]


def test_answer_tags_go_only_when_splitting():
    text = "<think>Hm.</think><response>Yes.</response>"
    assert read("granite", text).content == text
    assert read("granite", text, split_reasoning=True).content == "Yes."


@either_way
@pytest.mark.parametrize(
    "thought",
    [
        f"Maybe {BELL}\n{BELL} or not.",
        f"{BELL}\n",
        BELL.replace("{}", "{oops}"),
        '<tool_call>{"name": "ring_bell", ',
        '<tool_call>[{"name": "a"}, {"name": "b"}, ',
    ],
)
def test_a_draft_stays_thinking_when_the_block_closes(thought, split):
    result = read("hermes", f"<think>{thought}</think>{BELL}", split_reasoning=split)
    assert result.calls == RUNG
    assert result.only(MalformedCall) == []
    assert result.unmeasured[0] == (Reasoning(thought) if split else Text(f"<think>{thought}</think>"))


@either_way
def test_a_draft_is_a_call_if_the_reply_stops_with_the_block_open(split):
    result = read("hermes", f"Hm.{BELL}\n{BELL} Done.", starts_in_reasoning=True, split_reasoning=split)
    assert result.calls == RUNG * 2
    assert result.joined(Reasoning if split else Text) == "Hm. Done."
    assert result.only(CallStats) == read("hermes", BELL * 2).only(CallStats)


@pytest.mark.parametrize("thought", [BELL, BELL + "\n", BELL[:-5], BELL + "\n" + BELL[:40]])
def test_a_cut_draft_stays_thinking(thought):
    result = read("hermes", "<think>" + thought, cut=True, split_reasoning=True)
    assert result.unmeasured == [Reasoning(thought)]


def test_a_half_draft_at_a_normal_stop_is_incomplete():
    result = read("hermes", "<think>" + BELL + BELL[:40])
    assert result.calls == RUNG
    assert result.events[-1] == IncompleteCall(BELL[:40])


def test_a_missing_closer_is_forgiven_in_a_draft():
    result = read("qwen3_coder", "<think><function=tide_at><parameter=days>1</parameter>")
    assert result.calls == [("tide_at", {"days": 1})]


def test_a_draft_is_given_up_when_thinking_goes_on():
    assert read("hermes", f"<think>{BELL}{'.' * 1024}").calls == RUNG
    text = f"<think>{BELL}{'.' * 1025}"
    assert read("hermes", text).unmeasured == parser_for("hermes").feed(text) == [Text(text)]


def test_drafts_are_measured_together():
    parser = parser_for("hermes")
    parser.feed("<think>" + BELL * 3 + BELL[:40])
    assert parser.stats.size == len(BELL) * 3 + 40
    parser.feed(BELL[40:] + "</think>No.")
    assert parser.stats == CallStats()


def test_a_flood_of_drafts_stays_text():
    text = "<think>" + (BELL + "\n") * 300
    assert read("hermes", text).unmeasured == [Text(text)]
    assert read("hermes", text + "</think>" + BELL).calls == RUNG


def test_a_think_marker_in_an_argument_of_the_answer_is_data():
    call = '<tool_call>{"name": "a", "arguments": {"b": "<think></think>"}}</tool_call>'
    assert read("hermes", call, split_reasoning=True).calls == [("a", {"b": "<think></think>"})]


@pytest.mark.parametrize("format", [format for format in WRITERS if format not in WITH_HEADERS])
def test_a_think_closer_ends_a_draft_wherever_it_stands(format):
    opener, closer = find_format(format).reasoning[0]
    draft, answer = render(format, [("tide_at", {"port": "Vik", "days": 2})]), render(format, RUNG)
    for at in range(len(draft) + 1):
        text = opener + draft[:at] + closer + answer
        result = read_chunks(format, [text], split_reasoning=True)
        assert (result.reasoning, result.content, result.calls) == (draft[:at], "", RUNG)
        assert at % sample(23, 5) or read_chunks(format, text, split_reasoning=True) == result


def test_the_start_of_a_think_closer_is_data_in_a_draft():
    assert read("hermes", "<think>" + BELL.replace("{}", '{"a": "</thin"}')).calls == [
        ("ring_bell", {"a": "</thin"})
    ]
    draft = "<function=tide_at><parameter=port></thin"
    assert read("qwen3_coder", "<think>" + draft).events[-1] == IncompleteCall(draft)


@pytest.mark.parametrize(
    ("thought", "cut"),
    [
        (f"{BELL} or {BELL} no.</think>", False),
        (f"{BELL} or {BELL[:50]}</think>", False),
        (f"{BELL[:50]}</think>", False),
        (BELL.replace("{}", '{"a": [[   oops'), False),
        (BELL + "é" * 1100, False),
        (BELL * 257 + BELL.replace("{}", '{"a": [[]]}'), False),
        (BELL + BELL[:50], True),
    ],
    ids=["whole", "second-open", "open", "malformed", "thinking-on", "flood", "cut"],
)
def test_what_drafts_measure_by_token_is_reported_before_their_text(thought, cut):
    parser, seen = parser_for("hermes", starts_in_reasoning=True), []
    for character in thought:
        parser.feed(character)
        seen.append((parser.stats.size, parser.stats.depth, parser.stats.whitespace))
    result = read("hermes", thought, starts_in_reasoning=True, cut=cut)
    reported = [(stats.size, stats.depth, stats.whitespace) for stats in result.only(CallStats)]
    assert isinstance(result.events[0], CallStats)
    for by_token, whole in zip(zip(*seen, strict=True), zip(*reported, strict=True), strict=True):
        assert 0 < max(by_token) <= max(whole)


@pytest.mark.parametrize(
    ("format", "head", "tail", "depth", "whitespace"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": [[]]}, "name": "ring_bell"', "}", 3, 1),
        ("pythonic", "<function_calls>ring_bell    ", "()", 0, 4),
    ],
)
def test_a_call_that_counts_early_is_measured_before_it_starts(format, head, tail, depth, whitespace):
    events = read(format, head + tail).events
    assert events[:2] == [CallStats(len(head), depth, whitespace), CallStart("ring_bell")]


@either_way
@pytest.mark.parametrize("format", ["harmony", "auto"])
def test_harmony_always_splits(format, split):
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>"
    )
    for calls in (True, False):
        result = read(format, text, split_reasoning=split, calls=calls)
        assert result.events == [Reasoning("Hm."), Text("Yes.")]


def test_without_calls_a_harmony_call_is_verbatim_text():
    text = "<|channel|>commentary to=functions.ring_bell<|message|>{}"
    assert CallEnd() in read("harmony", text).events
    assert read("harmony", text + "<|call|>", calls=False).events == [Text(text)]
