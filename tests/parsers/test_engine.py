import gc
import json
import re
import tracemalloc
from pathlib import Path

import pytest

from guardmw.parsers.events import (
    Arguments,
    CallEnd,
    CallStart,
    CallStats,
    IncompleteCall,
    MalformedCall,
    Text,
)
from tests.parsers.reading import chunked, parser_for, read
from tests.parsers.writing import render, tokens

BELL = '<tool_call>{"name": "ring_bell", "arguments": {}}</tool_call>'
JSON_SUITE = Path(__file__).parents[3] / "shared" / "json-suite" / "parsing.jsonl"


def test_prose_is_not_held():
    parser = parser_for("hermes")
    for text in ("Hello", " a < b\n", "\n\n", "x" * 10_000 + "<b>"):
        assert parser.feed(text) == [Text(text)]
    assert parser.feed("") == []
    assert parser.feed("see <tool") == [Text("see ")]
    assert parser.feed("_call> tags") == [Text("<tool_call> tags")]
    assert parser.stats == CallStats()


def test_a_json_answer_is_released_at_its_first_key():
    assert parser_for("llama3_json").feed('{"port":') == [Text('{"port":')]


def test_events_come_as_soon_as_they_are_known():
    parser = parser_for("hermes")
    assert parser.feed('<tool_call>{"name": "tide_at') == []
    assert parser.stats == CallStats()
    assert parser.feed('"') == [CallStart("tide_at")]
    assert parser.feed(', "arguments": {"port":  "é') == [Arguments('{"port":  "é')]
    assert parser.feed("潮") == [Arguments("潮")]
    assert parser.stats == CallStats(size=60, depth=1, whitespace=2)
    assert parser.feed('"}') == [Arguments('"}')]
    assert parser.feed("}") == []  # one more brace would show that it closed too early
    assert parser.feed("\n") == []
    assert parser.feed("</") == [CallEnd()]
    assert parser.stats == CallStats()


def test_a_raw_string_streams_and_other_values_wait():
    parser = parser_for("qwen3_coder")
    parser.feed("<function=tide_at>\n<parameter=port>\nV")
    assert parser.feed('"k\n') == [Arguments('\\"k')]
    assert parser.feed("</parameter>\n<parameter=days>\n1") == [Arguments('"')]
    size = parser.stats.size
    assert parser.feed("2") == []
    assert parser.stats.size == size + 1


def test_a_malformed_call_is_released_verbatim_and_earlier_calls_stay():
    bad = '<tool_call>{"name": "tide_at", "arguments": {"port": "<tool_call>", "days": '
    result = read("hermes", f"{BELL}\n{bad}secret}}}}</tool_call> and {BELL}")
    assert result.calls == [("ring_bell", {})] * 2
    assert result.only(MalformedCall) == [MalformedCall(bad, "expected a value")]
    assert result.content == bad + "secret}}</tool_call> and "


@pytest.mark.parametrize(
    ("envelope", "cause"),
    [
        ('{"name": "a", "arguments": [1]}', "the arguments are not an object"),
        ('{"name": "a", "arguments": null}', "the arguments are not an object"),
        ('{"name": "a", "arguments": "{\\"b\\": 1"}', "the quoted arguments stop short"),
        ('{"name": "a", "arguments": "words"}', "expected an object"),
        ('{"name": "a", "arguments": {}, "parameters": {}}', "the arguments come twice"),
        ('{"name": "a", "name": "b"}', "the name comes twice"),
        ('{"arguments": {}}', "the name is missing"),
        ('{"arguments": {}, "name": "two words"}', "the name is not a tool's"),
        ('{"name": "a", "arguments": {"b": 1}', "expected }"),
    ],
)
def test_bad_envelopes(envelope, cause):
    text = f"<tool_call>{envelope}</tool_call>"
    result = read("hermes", text)
    assert (result.calls, result.content) == ([], text)
    assert [event.cause for event in result.only(MalformedCall)] == [cause]


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", '<tool_call>{"name": "ring_bell"'),
        ("hermes", '<tool_call>{"arguments": {"port": "V'),
        ("hermes", '<tool_call>{"name": "tide_at", "arguments": {"days": 1'),
        ("mistral", "[TOOL_CALLS]ring_bell"),
        ("mistral", "[TOOL_CALLS]ring_bell[ARGS]"),
        ("kimi_k2", "<|tool_call_begin|>functions.ring_bell:0<|tool_call_arg"),
        ("harmony", "<|channel|>commentary to=functions.ring_bell <|constrain|>json<|message|>"),
        ("pythonic", "[tide_at(port='Vik'"),
        ("gemma4", "<|tool_call>call:tide_at{days:1"),
        ("glm47", "<tool_call>ring_bell"),
        ("qwen3_coder", "<function=tide_at>\n<parameter=port>\nVik\n"),
        ("qwen3_coder", "<function=tide_at>\n<parameter=days>\n1"),
        ("qwen3_coder", "<function=tide_at>\n<parameter=days>\n1\n</parameter>\n<para"),
        ("qwen3_coder", "<function=tide_at>\n<parameter=days>\n1</parameter>\n<para"),
        ("qwen3_coder", "<function=tide_at>\n<parameter=port>\nVik</parameter> is"),
    ],
)
def test_half_a_call_is_never_finished(format, text, cut):
    result = read(format, text, cut=cut)
    assert result.calls == []
    assert result.events[-1] == IncompleteCall(text)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("qwen3_coder", "<tool_call>\n<function=tide_at>\n<parameter=days>\n1\n</parameter>\n"),
        ("qwen3_coder", "<tool_call>\n<function=tide_at>\n<parameter=days>\n1</parameter>"),
        ("qwen3_coder", "<function=tide_at>\n<parameter=days>\n1</parameter>\n"),
        ("dots", '<dots_function_call><invoke name="tide_at"><parameter name="days">\n1</parameter>'),
        ("glm47", "<tool_call>tide_at<arg_key>days</arg_key><arg_value>1</arg_value>"),
    ],
)
def test_a_missing_closer_is_forgiven_only_after_a_normal_stop(format, text):
    assert read(format, text).calls == [("tide_at", {"days": 1})]
    assert read(format, text, cut=True).events[-1] == IncompleteCall(text)


def test_whole_json_needs_no_closer_even_when_cut():
    assert read("hermes", BELL.removesuffix("</tool_call>"), cut=True).calls == [("ring_bell", {})]


@pytest.mark.parametrize(
    ("format", "opening", "filler"),
    [
        ("hermes", "<tool_call>", "\n"),
        ("hermes", '<tool_call>{"name": "', "a"),
        ("hermes", '<tool_call>{"thought": [', "1,"),
        ("hermes", BELL, " "),
        ("hermes", BELL, "</tool_call>"),
        ("hermes", BELL.removesuffix("</tool_call>"), "\n"),
        ("granite", '<|tool_call|>[{"name": "ring_bell"}', ","),
        ("llama3_json", '{"parameters": {"a": "', "b"),
        ("mistral", "[TOOL_CALLS]", "a"),
        ("harmony", "<|channel|>", "final "),
        ("harmony", "<|channel|>final", " "),
        ("qwen3_coder", "<function=tide_at><parameter=", "k"),
        ("pythonic", "[tide_at(days=", "1"),
    ],
)
def test_what_is_not_measured_is_not_held_for_long(format, opening, filler):
    text = opening + filler * (10_000 // len(filler))
    result = read(format, text)
    assert text.endswith(result.content)
    assert len(result.content) > 9_900
    parser = parser_for(format)
    assert any(isinstance(event, Text) for event in parser.feed(text))


@pytest.mark.parametrize(
    ("format", "opening"),
    [
        ("hermes", '<tool_call>{"name": "a",'),
        ("hermes", '<tool_call>{"name": "a", "arguments": {"b": 1'),
        ("mistral", "[TOOL_CALLS]a[ARGS]"),
        ("pythonic", "[tide_at(port='Vik'"),
        ("qwen3_coder", "<function=a>"),
    ],
)
def test_whitespace_in_a_call_is_measured(format, opening):
    assert read(format, opening + " \n" * 3000).call_stats[0].whitespace == 6000


@pytest.mark.parametrize("format", ["hermes", "pythonic", "gemma4", "qwen3_coder"])
def test_extreme_values(format):
    text = render(format, [("a", {"deep": ["DEEP"], "long": 12345, "odd": "\ud800    "})])
    text = re.sub(r"""(<\|"\|>|["'])DEEP\1""", "[" * 5000 + "]" * 5000, text).replace("12345", "7" * 5000)
    tools = {"a": {"properties": {"deep": {"type": "array"}, "long": {"type": "integer"}}}}
    result = read(format, text, tools)
    assert "7" * 5000 + "," in result.raw_calls[0][1]
    assert result.call_stats[0].depth == 5002
    assert result.call_stats[0].whitespace <= 1


def test_quoted_arguments_keep_surrogate_pairs_together():
    value = "\ud83d🌊\ud83d\n\ud83d"
    envelope = json.dumps({"name": "a", "arguments": f'{{"b": "{value}"}}'})
    assert read("hermes", "<tool_call>" + envelope).calls == [("a", {"b": value})]


def test_continued_lines_in_a_first_key_take_no_memory():
    parser = parser_for("pythonic")
    parser.feed("[tide_at(port={'")
    tracemalloc.start()
    try:
        parser.feed("\\\n" * 10_000)
        assert tracemalloc.get_traced_memory()[0] < 2 * parser.stats.size
    finally:
        tracemalloc.stop()


def test_mistral_ids_are_nine_alphanumerics_and_distinct():
    text = "[TOOL_CALLS]a[CALL_ID]p0Rt5xY2z[ARGS]{}" * 50 + '[TOOL_CALLS][{"name": "a"}]'
    ids = {event.id for event in parser_for("mistral").feed(text) if isinstance(event, CallStart)}
    assert len(ids) == 51
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", id) for id in ids)


def test_kimi_ids_keep_their_shape_and_number_unless_it_repeats():
    headers = ["functions.a:17", "b:18", "functions.b:18", "functions.c"]
    text = "".join(f"<|tool_call_begin|>{header}<|tool_call_argument_begin|>{{}}" for header in headers)
    assert read("kimi_k2", text).only(CallStart) == [
        CallStart(name, f"functions.{name}:{number}") for number, name in enumerate("abbc", 17)
    ]


@pytest.mark.parametrize("format", ["llama3_json", "pythonic", "xlam"])
def test_without_tools_no_unmarked_form_is_tried(format):
    start = render(format, [("a", {})])[:2]
    assert parser_for(format, {}).feed(start) == [Text(start)]
    assert parser_for(format).feed(start) == []


def test_without_calls_a_call_is_text():
    assert read("hermes", BELL, calls=False).events == [Text(BELL)]


def test_a_closed_parser_is_inert():
    parser = parser_for("hermes")
    parser.feed(BELL[:40])
    assert parser.close() == [IncompleteCall(BELL[:40])]
    assert parser.close() == []
    assert parser.feed(BELL) == [Text(BELL)]


@pytest.mark.parametrize("format", ["hermes", "pythonic", "qwen3_coder"])
def test_a_call_is_held_once_and_freed_without_the_collector(format):
    source = 'def total(orders):\n    print("open:\\t", [order < 3 for order in orders], end="\\n")\n\n'
    schema = {"type": "object", "properties": {"content": {"type": "string"}}}
    chunks = tokens(render(format, [("write_file", {"content": source * 2500})]))[:-20]
    read(format, render(format, [("write_file", {"content": source})]))
    gc.disable()
    tracemalloc.start()
    try:
        parser = parser_for(format, {"write_file": schema})
        for chunk in chunks:
            parser.feed(chunk)
        assert tracemalloc.get_traced_memory()[0] < parser.stats.size + 24_000
        del parser
        assert tracemalloc.get_traced_memory()[0] < 16_000
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.skipif(not JSON_SUITE.exists(), reason="JSONTestSuite is not beside the checkout")
@pytest.mark.parametrize("format", ["hermes", "llama3_json", "mistral", "kimi_k2", "harmony"])
def test_json_suite(format):
    for line in JSON_SUITE.read_text(encoding="utf-8").split("\n")[:-1]:
        case = json.loads(line)
        text = render(format, [("tide_at", {"v": [0]})]).replace("[0]", case["text"])
        arguments = '{"v": ' + case["text"] + "}"
        result = read(format, text)
        if case["valid"]:
            assert result.raw_calls == [("tide_at", arguments)], case["name"]
        elif result.calls:
            # A raw control character was escaped, or a stray brace ended the arguments early.
            lenient, _ = json.JSONDecoder(strict=False).raw_decode(arguments)
            assert result.calls == [("tide_at", lenient)], case["name"]


def test_the_lookahead_ends_at_the_same_place_for_large_chunks():
    text = "x" * 2040 + '<tool_call>{"thought": "' + "y" * 4060 + '", "name": "a", "arguments": {}}'
    for size in (2047, 2048, 2049, 4096):
        parser = parser_for("hermes")
        events = [event for chunk in chunked(text, size) for event in parser.feed(chunk)]
        assert "".join(event.text for event in events) == text
    assert read("hermes", text.replace("y" * 10, "", 1)).calls == [("a", {})]
