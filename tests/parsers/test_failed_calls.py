"""Calls that close too early, and what becomes of the text after a call has gone wrong."""

import pytest

from guardmw.formats import Form, Format, NameThenJson
from guardmw.parsers.events import IncompleteCall, MalformedCall
from guardmw.parsers.registry import find_format
from tests.parsers.random_calls import WITH_HEADERS
from tests.parsers.reading import read
from tests.parsers.writing import WRITERS, render

VIK = [("tide_at", {"port": "Vik"})]
RUNG = [("ring_bell", {})]
ENVELOPE = '{"name": "tide_at", "arguments": {"port": "Vik"}}'
QUOTED = [', "days": 2}', ',\n  "days" : 2', ' "days": 2}', "}", '"}', ",}"]
# A call up to its last bracket, and ways for its arguments to go on.
CLOSED = [
    ("hermes", f"<tool_call>{ENVELOPE}", [*QUOTED, "]", ', {"a": 1}]']),
    ("llama3_json", ENVELOPE, [*QUOTED, ", 'days': 2}"]),
    ("mistral", f"[TOOL_CALLS][{ENVELOPE}", QUOTED),
    ("mistral", '[TOOL_CALLS]tide_at[ARGS]{"port": "Vik"}', QUOTED),
    ("kimi_k2", '<|tool_call_begin|>tide_at:0<|tool_call_argument_begin|>{"port": "Vik"}', QUOTED),
    ("harmony", '<|channel|>commentary to=functions.tide_at<|message|>{"port": "Vik"}', QUOTED),
    ("deepseek_v32", '<｜DSML｜invoke name="tide_at">{"port": "Vik"}', QUOTED),
    ("gemma4", '<|tool_call>call:tide_at{port:<|"|>Vik<|"|>}', [",days:2}", ',<|"|>days<|"|>:2}', "}"]),
    ("pythonic", '[tide_at(port="Vik")', [", days=2)]", ", days = 2", ")]", ', "a": 2})]']),
    ("pythonic", '<function_calls>tide_at(port="Vik")', [", days=2)", ")", "]"]),
]
spaces = pytest.mark.parametrize("space", ["", " ", "\n\n  "])


@spaces
@pytest.mark.parametrize(("format", "call", "rests"), CLOSED)
def test_arguments_that_go_on_make_the_call_malformed(format, call, rests, space):
    for rest in rests:
        result = read(format, call + space + rest)
        assert (result.calls, result.content) == ([], call + space + rest)
        assert [event.cause for event in result.only(MalformedCall)] == [
            "the arguments go on after their end"
        ]


@spaces
@pytest.mark.parametrize(("format", "call"), [row[:2] for row in CLOSED])
def test_prose_after_a_call_leaves_it_a_call(format, call, space):
    for prose in ("Done.", ", and so on", '"Vik" it is.', '"Vik": the port', ', "as asked".', '"Unclosed'):
        result = read(format, call + space + prose)
        assert (result.calls, result.content) == (VIK, space + prose)


def test_a_key_in_another_syntax_is_prose():
    assert read("mistral", '[TOOL_CALLS]tide_at{"port": "Vik"}, note: x=1 :)').calls == VIK


def test_a_cut_in_what_may_be_the_next_key_is_incomplete():
    for call in (f"[TOOL_CALLS][{ENVELOPE}", '[TOOL_CALLS]tide_at{"port": "Vik"}'):
        assert read("mistral", call + ', "da', cut=True).events[-1] == IncompleteCall(call + ', "da')
    assert read("pythonic", '[tide_at(port="Vik"), ring', cut=True).calls == VIK


def test_a_closer_may_be_a_bracket():
    result = read(Format("acme", Form(NameThenJson(), "[[", "]]")), '[[tide_at {"port": "Vik"} ]]')
    assert (result.calls, result.content) == (VIK, "")


@pytest.mark.parametrize(
    ("format", "envelope", "is_call"),
    [
        ("hermes", '{"name": "a", "arguments": {}, "days": 2}', False),
        ("hermes", '{"days": 2, "arguments": {}, "name": "a"}', False),
        ("hermes", '{"name": "a", "arguments": {}, "type": "neap"}', False),
        ("hermes", '{"name": "a", "id": 7}', False),
        ("mistral", '{"name": "a", "arguments": {}, "id": 7}', False),
        ("hermes", '{"name": "a", "arguments": {}, "thought": "Hm."}', True),
        ("hermes", '{"name": "b", "arguments": {}, "id": 7, "type": "x", "days": 2}', True),
        ("hermes", '{"type": "function", "id": "call_1", "name": "a", "arguments": {}}', True),
        ("mistral", '{"name": "a", "arguments": {}, "id": "p0Rt5xY2z"}', True),
    ],
)
def test_a_declared_parameter_may_not_stand_beside_the_arguments(format, envelope, is_call):
    tools = {"a": {"properties": {"days": {}, "id": {}, "type": {}}}, "b": {}}
    text = f"<tool_call>{envelope}</tool_call>" if format == "hermes" else f"[TOOL_CALLS][{envelope}]"
    result = read(format, text, tools)
    assert (len(result.calls), result.content) == ((1, "") if is_call else (0, text))


def test_the_keys_of_extra_members_do_not_pile_up():
    members = "".join(f'"k{number}": 0, ' for number in range(65))
    result = read("hermes", f'<tool_call>{{"arguments": {{}}, {members}"name": "ring_bell"}}')
    assert [event.cause for event in result.only(MalformedCall)] == ["the envelope has too many members"]


def broken(format, note):
    """A call that goes wrong before its last value, which is `note` unescaped."""
    text = render(format, [("tide_at", {"days": 2, "port": "NOTE"})])
    key = text.index("days")
    if "<" in text[key - 20 : key] and "{" not in text[:key] and "(" not in text[:key]:
        key = text.rindex("<", 0, key)
    return (text[:key] + "\\\n<!" + text[key:]).replace("NOTE", note)


def has_closer(format):
    return format in ("harmony", "beam") or find_format(format).forms[0].sure_closers


@pytest.mark.parametrize("format", [format for format in WRITERS if has_closer(format)])
def test_an_example_in_a_failed_call_is_not_run(format):
    text = broken(format, "```\n" + render(format, RUNG))
    result = read(format, text)
    assert result.calls == []
    assert len(result.only(MalformedCall)) == 1
    assert format in WITH_HEADERS or result.content == text


@pytest.mark.parametrize("format", ["hermes", "qwen3_coder", "glm47", "gemma4", "kimi_k2", "harmony", "dots"])
def test_a_call_after_a_failed_calls_closer_is_read(format):
    assert read(format, broken(format, "Vik") + render(format, RUNG)).calls == RUNG


@pytest.mark.parametrize("format", ["minimax_m2", "dots", "kimi_k2", "deepseek_v3", "step3", "hunyuan"])
def test_later_calls_of_the_section_are_read(format):
    text = render(format, [("tide_at", {"days": 2}), *RUNG]).replace("days", 'da"ys<')
    assert read(format, text).calls == RUNG


@pytest.mark.parametrize(
    ("format", "start"),
    [
        ("hermes", '<tool_call>{"name": "tide_at", "arguments": {"days": 2\n'),
        ("hermes", '<tool_call>{"arguments": {}}\n'),
        ("qwen3_coder", "<tool_call>\n<function=tide_at>\n"),
        ("gemma4", "<|tool_call>call:tide_at{days:2"),
        ("harmony", '<|channel|>commentary to=functions.tide_at<|message|>{"days": 2'),
    ],
)
def test_an_opener_at_the_fault_starts_a_new_call(format, start):
    result = read(format, start + render(format, RUNG))
    assert (result.calls, result.content) == (RUNG, start)
