"""Headers and framing are dropped where they are markup, and kept where they are prose."""

import pytest

from guardmw.parsers.events import IncompleteCall, MalformedCall, Text
from tests.parsers.reading import read
from tests.parsers.writing import render

BELL = ("ring_bell", {})
K3_ANSWER = "<|open|>response<|sep|>Yes.<|close|>response<|sep|>"
K3_END = "<|close|>message<|sep|><|end_of_msg|>"
MUSE_ANSWER = "<|eom|><|start|>assistant to=user<|message|>Yes.<|eot|>"


@pytest.mark.parametrize(
    ("format", "header", "prose"),
    [
        ("functionary_v32", "all\n", 'In Python:\n>>> d\n{"a": 1}'),
        ("functionary_v32", "all\n", '>>> tide_at\n{"days": 1}'),
        ("functionary_v32", "all\n", '>>>tide_at {"days": 1}'),
        ("functionary_v32", "all\n", '>>>d\n{"a": 1}'),
        ("command_r", "", 'Action:\n```json\n[{"name":"Bob"}]\n```'),
        ("auto", "", "K3 ends with `<|end_of_msg|>`, after <|close|>response<|sep|>"),
        ("auto", "", "</mm:think>Yes."),
        ("auto", "", "ring_bell is a tool."),
        ("minimax_m3", "\n</mm:think>", "Yes."),
        ("inkling", "\n<|content_text|>", "Yes."),
        ("inkling", "<|message_model|><|content_tool_error|>", "No tide."),
    ],
)
def test_prose_is_kept_whole(format, header, prose):
    assert read(format, header + prose).events == [Text(prose)]


def test_auto_drops_framing_once_the_reply_is_kimi_k3s():
    text = f"Hm.<|close|>think<|sep|>{K3_ANSWER}{render('kimi_k3', [BELL])}{K3_END}"
    kept = read("auto", text)
    assert (kept.content, kept.calls) == ("Hm.<|close|>think<|sep|>Yes.", [BELL])
    split = read("auto", text, split_reasoning=True, starts_in_reasoning=True)
    assert (split.reasoning, split.content, split.calls) == ("Hm.", "Yes.", [BELL])
    assert read("auto", "Yes.<|close|>response<|sep|>" + K3_END).content == "Yes."


def test_kimi_k3s_response_closer_ends_thinking():
    result = read("kimi_k3", "Yes.<|close|>response<|sep|>" + K3_END, starts_in_reasoning=True)
    assert (result.reasoning, result.content) == ("Yes.", "")


@pytest.mark.parametrize(
    ("format", "message", "after"),
    [
        ("muse", ' to=tide_at<|message|>{"days": 2}', MUSE_ANSWER),
        ("muse", ' to=tide_at<|message|>{"days": 2}', ""),
        ("muse", render("muse", [BELL]).partition("</atem:invoke>")[0], MUSE_ANSWER),
        ("inkling", "<|content_invoke_tool_text|>Ring it.", "<|end_message|><|content_text|>Yes."),
    ],
)
def test_a_message_to_a_tool_without_a_call_is_malformed(format, message, after):
    result = read(format, message + after)
    [malformed] = result.only(MalformedCall)
    assert malformed.text == message and result.content == message + ("Yes." if after else "")


def test_prose_may_come_before_the_calls_of_a_message():
    result = read("muse", render("muse", [BELL]).replace("<|message|>", "<|message|>Yes."))
    assert (result.content, result.calls) == ("Yes.", [BELL])


def test_a_cut_muse_call_never_becomes_prose():
    text = " to=self<|message|>Hm.<|eom|><|start|>assistant" + render("muse", [BELL])
    header, body = text.index(" to=ring"), text.index("<atem:")
    for end in range(header, text.index("</atem:invoke>")):
        result = read("muse", text[:end], cut=True)
        assert (result.content, len(result.only(IncompleteCall))) == ("", end >= body)


def test_a_cut_after_functionarys_name_line_is_an_incomplete_call():
    assert read("functionary_v32", "tide_at\n", cut=True).only(IncompleteCall)


@pytest.mark.parametrize(
    "text",
    [
        " to=functions.ring_bell<|message|>{}<|call|>",
        "<|start|>assistant to=functions.ring_bell<|message|>{}<|call|>",
        render("inkling", [BELL]).removeprefix("<|message_model|>"),
    ],
)
def test_auto_tells_a_call_by_its_header(text):
    result = read("auto", text)
    assert (result.calls, result.content) == ([BELL], "")


@pytest.mark.parametrize("port", ["Vik", "Vik" * 100])
def test_a_call_after_an_echo_without_a_closer_is_read(port):
    call = ("tide_at", {"port": port})
    echo = render("pythonic", [call])
    text = (
        f"<|tool_call_start|>{echo}<|tool_call_end|>{echo}<|tool_call_start|>[ring_bell()]<|tool_call_end|>"
    )
    result = read("lfm2", text)
    assert (result.calls, result.content) == ([call, BELL], echo)
