"""Text that looks like a call and is none: an example in code, a part of an expression, a refusal."""

import pytest

from guardmw.parsers.events import CallEnd, MalformedCall, RepairKind, Text
from guardmw.parsers.registry import find_format
from tests.parsers.reading import parser_for, read
from tests.parsers.writing import WRITERS, render

TIDE = ("tide_at", {"port": "Vik"})
CALL = render("hermes", [TIDE]).replace("\n", "")
ALL = frozenset(RepairKind)
UNMARKED = ("llama3_json", "pythonic", "xlam", "functionary_v32")


@pytest.mark.parametrize("format", [format for format in WRITERS if format not in UNMARKED])
def test_an_example_in_a_fence_is_text_in_every_format(format):
    text = f"Like so:\n````\n{render(format, [TIDE])}\n````\nShall I?"
    result = read(format, text)
    assert result.calls == []
    assert result.content == text or format in ("inkling", "beam")  # whose headers are always dropped


@pytest.mark.parametrize(
    "text",
    [
        "Write `@` to ask.",
        "Write `` @ `` to ask.",
        "So:\n```xml\n@\n@\n```",
        "```\n@\n```\nis how.",
        "So: ```xml\n@```",
        "1. Ask:\n   ~~~\n   @\n   ~~~\n",
        "```python\nreply = '@'\n```",
        "So:\n````md\n```\n@\n```\n````",
        "So:\n```\n<think>Hm.</think>\n@\n```",
        "So:\n```\n@\n" + "more\n" * 400 + "```",
        'So:\n```\n<tools>{"name": "tide_at", "arguments": {}}</tools>\n```',
        'It begins `<tool_call>{"name": "tide_at", "arguments": {"port": "` and goes on.',
    ],
)
def test_a_call_in_code_that_closes_is_text(text):
    text = text.replace("@", CALL)
    assert read("hermes", text, repair=ALL, split_reasoning=True).unmeasured == [Text(text)]


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nls\n```\n@",
        "```sh\nls\n@",
        "```xml\n@\n```\n",
        "`@`",
        "One ` here.\n@\nThen run `ls`.",
        "One ` here.\n\n@ `",
        "An escaped \\` and @ `",
        "```sh\nls\n@\n" + "more\n" * 400,
        "<think>```</think>@\n```\nls\n```",
    ],
)
def test_any_other_call_runs(text):
    assert read("hermes", text.replace("@", CALL)).calls == [TIDE]


def test_a_broken_call_is_reported_unless_its_code_closes():
    text = "So:\n```\n" + CALL.replace('"Vik"', "]")
    for after, reports in (("", 1), ("\n" + "x" * 2000, 1), ("\n```", 0)):
        result = read("hermes", text + after)
        assert (result.content, len(result.only(MalformedCall))) == (text + after, reports)


def test_backticks_in_a_call_close_nothing():
    call = ("tide_at", {"port": "a\n```\nb"})
    assert read("qwen3_coder", "See:\n```sh\nls\n" + render("qwen3_coder", [call])).calls == [call]


def test_a_mention_of_an_opener_hides_no_later_call():
    result = read("qwen3_coder", "I use `<function=NAME>`.\n" + render("qwen3_coder", [TIDE]))
    assert (result.calls, result.only(MalformedCall)) == ([TIDE], [])


def test_prose_streams_around_an_example_and_a_later_call_does_not_wait():
    parser = parser_for("hermes")
    assert parser.feed("So:\n```\n") == [Text("So:\n```\n")]
    assert parser.feed(CALL) == []
    assert parser.feed("\n```\n") == [Text(CALL + "\n```\n")]
    assert CallEnd() in parser.feed(CALL)


def test_prose_streams_on_in_a_fence_that_stays_open():
    parser = parser_for("hermes")
    parser.feed(f"So:\n```\n{CALL}{'x' * 1025}")
    assert parser.feed("more") == [Text("more")]


def test_an_example_in_an_open_think_block_is_no_draft():
    assert read("hermes", f"<think>It would be `{CALL}`.").calls == []


@pytest.mark.parametrize("format", ["hermes", "qwen3_coder", "glm47", "gemma4", "mistral"])
def test_the_only_call_at_the_end_of_a_closed_think_block_runs(format):
    opener, closer = ("<|channel>thought\n", "<channel|>") if format == "gemma4" else ("<think>", "</think>")
    call = render(format, [TIDE])
    thought = f"{render(format, [('ring_bell', {})])} No.\n{call}\n"
    text = f"{opener}{thought}{closer}\n"
    result = read(format, text, split_reasoning=True)
    assert (result.calls, result.reasoning) == ([TIDE], thought)
    assert read(format, text + call).calls == [TIDE]
    assert read(format, text + "No need.").calls == read(format, text, cut=True).calls == []
    assert read(format, f"{opener}{call} Or not.{closer}").calls == []


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("pythonic", "[tide_at(port='Vik', days=2, port='Oban')]"),
        ("pythonic", "[tide_at(days=2) for port in ports]"),
        ("pythonic", "[tide_at(days=2) if late else None]"),
        ("pythonic", "[tide_at(days=2).height]"),
        ("pythonic", "<function_calls>tide_at(days=2) + 1</function_calls>"),
        ("gemma4", "<|tool_call>call:tide_at{days:2,days:3}<tool_call|>"),
        ("glm47", "<tool_call>tide_at" + "<arg_key>days</arg_key><arg_value>2</arg_value>" * 2),
        ("hermes", "<tool_call>{'name': 'tide_at', 'arguments': {}}</tool_call>"),
        ("qwen3_coder", "<function=>\n<parameter=days>\n2\n</parameter>\n</function>"),
        ("glm47", "<tool_call><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"),
        ("kimi_k2", "<|tool_call_begin|>7<|tool_call_argument_begin|>{}<|tool_call_end|>"),
        ("kimi_k2", "<|tool_call_begin|><|tool_call_argument_begin|>{}<|tool_call_end|>"),
    ],
)
def test_a_call_without_one_reading_is_reported(format, text):
    result = read(format, text)
    assert (result.calls, result.content, len(result.only(MalformedCall))) == ([], text, 1)


def test_granite_declines_with_a_name_that_is_not_declared():
    text = render("granite-20b-fc", [("no_function", {})])
    assert read("granite-20b-fc", text).events == []
    assert read("granite-20b-fc", text, {"no_function": {}}).calls == [("no_function", {})]


def test_a_repair_makes_a_call_of_a_word_only_if_that_is_declared():
    assert read("hermes", "<tool_call>ring_bell</tool_call>", repair=ALL).calls == [("ring_bell", {})]
    text = "<tool_call>searching</tool_call>"
    assert read("hermes", text, repair=ALL).events == [Text(text)]


@pytest.mark.parametrize("before", ["<think></think>Such as", "Hm.</think>Such as", "So:\n```\n"])
@pytest.mark.parametrize("format", ["hermes", "llama3_json"])
def test_only_the_first_think_closer_begins_an_answer(format, before):
    text = before + '</think>{"name": "tide_at", "arguments": {}}'
    assert read(format, text, repair=ALL).events == [Text(text)]


def test_the_rest_of_xlams_wrapper_is_no_prose():
    text = '{"tool_calls": ' + render("xlam", [TIDE]) + ', "turn": [1, "}"]} Done.'
    result = read("xlam", text)
    assert (result.calls, result.content) == ([TIDE], " Done.")


MENTIONS = [
    "The marker @ begins a call.",
    "Wrap it in @ and # tags.",
    "Write it like @NAME# please.",
    "I would write @ tide_at next, but no.",
    "It is @name> and so on.",
    "Use `@` first, then `#`.",
]
ANSWERS = [
    '{"name": "tide_at", "description": "Tides"}',
    '[{"name": "tide_at", "uses": 3}]',
    '{"name": "tide_at", "description": "Tides", "parameters": {"type": "object"}}',
    "['tide_at', 'ring_bell']",
    "[len(port) for port in ports]",
]


@pytest.mark.parametrize("repair", [frozenset(), ALL])
@pytest.mark.parametrize("format", WRITERS)
def test_a_mention_or_an_answer_is_no_call_and_no_fault(format, repair):
    texts = [
        mention.replace("@", form.openers[-1]).replace("#", "".join(form.sure_closers[:1]))
        for form in find_format(format).forms[:1]
        for mention in MENTIONS
    ]
    for text in texts + ANSWERS:
        assert {type(event) for event in read(format, text, repair=repair).unmeasured} == {Text}, text


@pytest.mark.parametrize("format", [format for format in WRITERS if format not in (*UNMARKED, "beam")])
def test_a_call_in_a_sentence_runs(format):
    for call in (TIDE, ("ring_bell", {}), ("sail", {"port": "Vik"})):
        assert read(format, "I will run " + render(format, [call])).calls == [call]


@pytest.mark.parametrize("format", [format for format in WRITERS if format not in UNMARKED])
def test_calls_that_wait_for_the_end_run_at_a_normal_stop(format):
    calls = [TIDE, ("tide_at", {"port": "a `b`\n```\n<c>"})]
    for after in ("", "\nDone.", "\nSee <", "\n```sh\nls"):
        result = read(format, render(format, calls) + after, repair=ALL)
        assert (result.calls, result.content.strip()) == (calls, after.strip())
