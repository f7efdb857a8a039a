"""What single formats do beyond writing calls: their headers, attributes and habits."""

import re

import pytest

from guardmw.parsers.events import MalformedCall
from tests.parsers.reading import TOOLS, read
from tests.parsers.writing import render

VIK, BELL = ("tide_at", {"port": "Vik", "days": 2}), ("ring_bell", {})
M3 = "]<]minimax[>["


def tool(**properties):
    return {"tide_at": {"properties": properties}}


# A reply's thinking and prose, before its call.
OPENINGS = {
    "inkling": "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes.<|end_message|>",
    "kimi_k3": "<|open|>think<|sep|>Hm.<|close|>think<|sep|>"
    "<|open|>response<|sep|>Yes.<|close|>response<|sep|>",
    "muse": " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.<|start|>assistant",
    "beam": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    "<|channel|>final<|message|>Yes.<|end|><|start|>assistant",
    "solar_open": "<|think|>Hm.<|end|><|begin|>assistant<|content|>Yes.<|end|><|begin|>assistant",
    "k2_horizon": "<ifm|think_fast>Hm.</ifm|think_fast>Yes.",
    "minimax_m3": "<mm:think>Hm.</mm:think>Yes.",
}


@pytest.mark.parametrize("format", OPENINGS)
@pytest.mark.parametrize("by_auto", [False, True])
def test_thinking_prose_and_a_call(format, by_auto):
    text = OPENINGS[format] + render(format, [VIK])
    result = read("auto" if by_auto else format, text, split_reasoning=True)
    assert (result.reasoning, result.content, result.calls) == ("Hm.", "Yes.", [VIK])


@pytest.mark.parametrize("format", list(OPENINGS)[:5])
def test_markup_in_every_reply_is_dropped_even_without_tools(format):
    result = read(format, OPENINGS[format].removesuffix("<|start|>assistant"), {}, calls=False)
    assert (result.reasoning, result.content) == ("Hm.", "Yes.")


@pytest.mark.parametrize(
    ("format", "header", "is_thinking"),
    [
        ("muse", "<|message|>", True),
        ("muse_glimmer", "<|message|>", False),
        ("muse", " to=developer<|message|>", True),
        ("muse", " to=commentary<|message|>", False),
        ("inkling", "<|content_text|>", False),
    ],
)
def test_markup_in_a_message_for_people_is_no_call(format, header, is_thinking):
    example = (
        render(format, [BELL]).partition("<|message|>")[2].removesuffix("<|eot|>")
        or "<|content_invoke_tool_json|>{}"
    )
    result = read(format, header + example)
    assert (result.calls, result.reasoning if is_thinking else result.content) == ([], example)


def test_muse_may_double_a_name():
    text = render("muse", [("ring_bell.ring_bell", {}), ("a.a", {})])
    assert read("muse", text).calls == [BELL, ("a.a", {})]


def test_functionary_leaves_a_python_prompt_alone():
    result = read("functionary_v32", "all\nTry:\n>>> print(1)\n>>>ring_bell\n{}")
    assert (result.content, result.calls) == ("Try:\n>>> print(1)\n", [BELL])


def test_minimax_m3_may_begin_with_a_closer_alone():
    assert read("minimax_m3", "</mm:think>Yes.").content == "Yes."
    assert read("minimax_m3", "<mm:think>Hm.</mm:think>Yes.").content == "<mm:think>Hm.</mm:think>Yes."


@pytest.mark.parametrize(
    ("schema", "inside", "value"),
    [
        ({"type": "object"}, "§<a>1§</a>\n§<b>2§</b>§<a>3§</a>", {"a": ["1", "3"], "b": "2"}),
        ({"type": "array", "items": {"type": "integer"}}, "§<n>1§</n>§<n>2§</n>", [1, 2]),
        ({}, "§<item>1§</item>", ["1"]),
        ({"type": ["array", "null"]}, "", []),
        ({"type": "object"}, "", {}),
        ({}, " ", " "),
        ({}, "text§<a>1§</a>", None),
        ({}, "§<a>1§</b>", None),
    ],
)
def test_minimax_m3s_elements(schema, inside, value):
    text = f"§<tool_call>§<invoke name=tide_at>§<x>{inside}§</x>§</invoke>§</tool_call>".replace("§", M3)
    result = read("minimax_m3", text, tool(x=schema))
    assert (result.calls, result.content) == (
        ([], text) if value is None else ([("tide_at", {"x": value})], "")
    )


@pytest.mark.parametrize(
    ("schema", "tag", "value"),
    [
        ({}, "integer", 7),
        ({"type": "string"}, "integer", "7"),
        ({"type": ["string", "integer"]}, "str", "7"),
        ({}, "int[32]", 7),
        ({}, "any", "7"),
    ],
)
def test_k2s_type_tag_decides_only_where_the_schema_does_not(schema, tag, value):
    text = render("k2_horizon", [("tide_at", {"x": 7})]).replace(
        "<ifm|arg_value>", f"<ifm|arg_type>{tag}</ifm|arg_type><ifm|arg_value>"
    )
    assert read("k2_horizon", text, tool(x=schema)).calls == [("tide_at", {"x": value})]


def test_k2_reads_json_and_refuses_a_repeated_key():
    assert read("k2_horizon", '<ifm|tool_call>\n{"name": "ring_bell"}</ifm|tool_call>').calls == [BELL]
    result = read("k2_horizon", render("k2_horizon", [VIK]).replace("days", "port"))
    assert result.calls == [] and result.only(MalformedCall)[0].cause == "a key comes twice"


def test_kimi_k3s_attributes_have_entities_and_its_values_none():
    text = render("kimi_k3", [("tide_at", {"a&quot;&amp;lt;": "&amp;", "port": 7})])
    assert read("kimi_k3", text).calls == [("tide_at", {'a"&lt;': "&amp;", "port": 7})]


def test_cdata_may_hold_any_tag():
    call = ("tide_at", {"port": ']]> a </param></function>\n<function name="other"></function>'})
    assert read("minicpm5", render("minicpm5", [call])).calls == [call]


@pytest.mark.parametrize(
    "format",
    [
        "glm45",
        "qwen3_coder",
        "minimax_m2",
        "deepseek_v4",
        "hunyuan",
        "step3",
        "kimi_k3",
        "minicpm5",
        "k2_horizon",
    ],
)
@pytest.mark.parametrize("second", [VIK, BELL, ("other", {"a": "b"})])
def test_an_unclosed_value_does_not_swallow_the_next_call(format, second):
    text, whole = render(format, [("tide_at", {"port": "HERE"}), second]), render(format, [("tide_at", {})])
    before, _, after = text.partition("HERE")
    closers = whole[len(whole.partition("tide_at")[0]) :]
    closer = re.search(r"(</|<\|close\|>)[^>]+>", closers)[0]
    result = read(format, f"{before}Vik{after[after.index(closer) :]}")
    assert result.calls == [second] and len(result.only(MalformedCall)) == 1


@pytest.mark.parametrize(
    "quoted",
    ["</tool_call> and <tool_call>", "</tool_call><tool_call>", "</tool_call>\n<tool_call> tags pair"],
)
def test_a_quoted_closer_that_no_call_follows_is_data(quoted):
    call = ("tide_at", {"port": quoted})
    assert read("glm47", render("glm47", [call])).calls == [call]


@pytest.mark.parametrize(
    ("after", "prose"),
    [
        ("CALLS<|tool_call_end|>\nCALLS<|tool_call_end|><|im_end|>", ""),
        ("CALLS", ""),
        ("CALLS<|tool_call_end|>Done.", "Done."),
        (" CALLS is what I ran.", " CALLS is what I ran."),
        ("[tide_at(days=3)]<|tool_call_end|>", "[tide_at(days=3)]<|tool_call_end|>"),
        ("[tide", "[tide"),
    ],
)
@pytest.mark.parametrize("port", ["Vik", "Vik" * 3000])
def test_only_an_exact_echo_is_dropped(after, prose, port):
    calls = [("tide_at", {"port": port}), BELL]
    text = render("pythonic", calls)
    result = read("lfm2", f"<|tool_call_start|>{text}<|tool_call_end|>" + after.replace("CALLS", text))
    assert (result.calls, result.content) == (calls, prose.replace("CALLS", text))


def test_a_wrapper_that_is_not_alone_keeps_its_own_type():
    arguments = {"input": '{"port": "Vik"}', "days": 2}
    assert read("deepseek_v4", render("deepseek_v4", [("tide_at", arguments)])).calls == [
        ("tide_at", arguments)
    ]


def test_gemma_tells_declared_keys_with_colons_at_any_depth():
    tools = tool(**{"dc": {}, "dc:a": {}, "dc:a:b": {"properties": {"x:y": {}}}})
    arguments = {"dc": "a:", "dc:a": 1, "dc:a:b": {"x:y": True}}
    assert read("gemma4", render("gemma4", [("tide_at", arguments)]), tools).calls == [("tide_at", arguments)]


def test_only_functiongemma_types_a_delimited_value():
    call = ("tide_at", {"port": "7", "days": "2"})
    assert read("functiongemma", render("functiongemma", [call]), TOOLS).calls == [
        ("tide_at", {"port": "7", "days": 2})
    ]
    assert read("gemma4", render("gemma4", [call])).calls == [call]


def test_gigachats_separator_is_dropped_at_the_end_only_when_splitting():
    assert read("gigachat3", "Yes.<|message_sep|>\n", split_reasoning=True).content == "Yes."
    assert read("gigachat3", "Yes.<|message_sep|>\n").content == "Yes.<|message_sep|>\n"
