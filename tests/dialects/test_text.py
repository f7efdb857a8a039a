"""The text dialect, and legacy Completions."""

import json
import re

import pytest

from guardmw import Settings, SettingsError
from guardmw.testing import RunAway, ScriptedModel
from tests.harness import DONE, Exchange, guard, hermes, sending, sse_events
from tests.reliability.clock import virtual_time


def tokens(text):
    return [b"data: %b\n\n" % text[at : at + 4].encode() for at in range(0, len(text), 4)]


def generate(*chunks, **settings):
    return guard(sending(*chunks), Exchange(b"", "/generate", "GET"), routes="/generate=text", **settings)


def test_prose_passes_byte_for_byte():
    chunks = [b"event: meta\ndata: 1\n\n", *tokens("Just prose, nothing else."), b"data:a\ndata:b\n\n", DONE]
    assert generate(*chunks, format="hermes").body == b"".join(chunks)


@pytest.mark.parametrize("release", ["call", "reply", "stream"])
@pytest.mark.parametrize("ending", [[], [DONE]])
def test_a_call_becomes_an_event(ending, release):
    result = generate(*tokens("Now " + hermes("rm", {"a": "é"})), *ending, format="hermes", release=release)
    text, (name, data), *rest = sse_events(result.body)
    call = json.loads(data)
    assert (text, name, call["name"], call["arguments"]) == ((None, "Now "), "tool_call", "rm", {"a": "é"})
    assert call["id"] and rest == [(None, "[DONE]")] * len(ending)


def test_a_form_without_a_marker_stays_text():
    chunks = tokens('{"name": "rm", "parameters": {}}')
    assert generate(*chunks, format="llama3_json").body == b"".join(chunks)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "incomplete_call"),
        ({"max_tool_call_bytes": 50}, "tool_call_bytes"),
        ({"deny_tools": "rm"}, "tool_denied"),
    ],
)
def test_a_trip_becomes_an_event(settings, reason):
    result = generate(*tokens(hermes("rm", {"a": "x" * 80})[:-30]), format="hermes", **settings)
    ((name, data),) = sse_events(result.body)
    assert (name, json.loads(data)["reason"], json.loads(data)["tool"]) == ("guardmw.trip", reason, "rm")
    assert result.complete and result.reasons == [reason]


@pytest.mark.parametrize(("ending", "name"), [([], "guardmw.trip"), ([DONE], "tool_call")])
def test_the_end_of_the_body_is_not_a_normal_stop(ending, name):
    result = generate(*tokens("<tool_call><function=rm>"), *ending, format="qwen3_coder")
    assert sse_events(result.body)[0][0] == name


def test_a_prompt_of_token_ids_is_counted():
    exchange = Exchange({"prompt": [[1, 2, 3], [4, 5]]}, "/v1/completions")
    assert guard(ScriptedModel("Hi"), exchange, tokenizer=str.split, max_prompt_tokens=4).trips[0].seen == 5


def test_the_route_is_opt_in():
    chunks = tokens(hermes("rm", {}))
    assert guard(sending(*chunks), Exchange(b"", "/generate", "GET"), format="hermes").body == b"".join(
        chunks
    )


@pytest.mark.parametrize("stream", [True, False])
def test_completions_get_the_soft_ending(stream):
    model = ScriptedModel(RunAway("again ") if stream else "again " * 999)
    exchange = Exchange({"model": "m", "prompt": "Go", "stream": stream}, "/v1/completions")
    result = guard(model, exchange, shadow="none", max_repetition_bytes=256)
    ending = json.loads(sse_events(result.body)[-2][1]) if stream else result.json
    assert (ending["object"], ending["choices"][0]["finish_reason"]) == ("text_completion", "length")
    assert ending["guardmw"]["reason"] == "repetition" and len(ending["choices"][0]["text"]) < 999


# Each way to wrap a token: the value of ROUTES, the event's name, and its data.
WRAPPINGS = [
    ("text", "token", str),
    ("text", None, json.dumps),
    ("text:.", None, json.dumps),
    ("text", None, lambda token: json.dumps({"content": token})),
    ("text:token.text", None, lambda token: json.dumps({"token": {"id": 7, "text": token}})),
    ("text:parts.0.say", "speech", lambda token: json.dumps({"parts": [{"say": token}]})),
]
every_wrapping = pytest.mark.parametrize(("route", "name", "wrap"), WRAPPINGS)


def wrapped(text, name, wrap):
    head = f"event: {name}\r\n" if name else ""
    return [f"{head}data: {wrap(text[at : at + 3])}\r\n\r\n".encode() for at in range(0, len(text), 3)]


def generate_as(route, *chunks, **settings):
    return guard(sending(*chunks), Exchange(b"", "/generate", "GET"), routes=f"/generate={route}", **settings)


@every_wrapping
@virtual_time
def test_wrapped_tokens_keep_their_bytes_and_stop_the_first_timer(route, name, wrap):
    first, *rest = wrapped("Just prose.", name, wrap)
    result = generate_as(route, first, 0.15, *rest, format="hermes", first_token_timeout=0.1)
    assert (result.body, result.reasons) == (first + b"".join(rest), [])


@every_wrapping
def test_a_call_in_wrapped_tokens_meets_policy(route, name, wrap):
    chunks = wrapped("Go" + hermes("rm", {"a": "b"}), name, wrap)
    events = sse_events(generate_as(route, *chunks, format="hermes").body)
    assert events[0] == (
        name,
        json.dumps(json.loads(wrap("Go")), separators=(",", ":")) if wrap is not str else "Go",
    )
    assert [json.loads(data)["arguments"] for kind, data in events if kind == "tool_call"] == [{"a": "b"}]
    denied = generate_as(route, *chunks, format="hermes", deny_tools="rm")
    assert denied.reasons == ["tool_denied"] and b"tool_call" not in denied.body


@pytest.mark.parametrize(("route", "name", "wrap"), WRAPPINGS[1:])
def test_reasoning_is_split_off_and_every_event_stays_json(route, name, wrap):
    chunks = wrapped('<think>"H"</think>Yes', name, wrap)
    events = sse_events(generate_as(route, *chunks, format="hermes", reasoning="split").body)

    def token(value):
        while not isinstance(value, str):
            value = value[-1] if isinstance(value, list) else list(value.values())[-1]
        return value

    texts = [(kind, token(json.loads(data))) for kind, data in events]
    assert "".join(text for kind, text in texts if kind == "reasoning") == '"H"'
    assert "".join(text for kind, text in texts if kind == name) == "Yes"


def test_other_events_pass_and_hold_off_the_timer():
    chunks = [b'event: sources\ndata: ["a"]\n\n', 0.15, b'data: "Hi"\n\n', b'data: {"usage": 3}\n\n']
    result = generate_as("text", *chunks, first_token_timeout=0.1)
    assert (result.body, result.reasons) == (b"".join(chunks[:1] + chunks[2:]), [])


def test_json_whose_token_is_not_found_is_reported(records):
    chunks = wrapped("Hello", None, lambda token: json.dumps({"piece": token}))
    assert generate_as("text", *chunks).body == b"".join(chunks)
    [record] = records("guardmw.unguarded")
    assert "/generate=text:token.text" in record.hint


@pytest.mark.parametrize("route", ["text:", "text:a..b", "text:$.a", "chat:a"])
def test_a_bad_path_is_refused(route):
    with pytest.raises(SettingsError, match=re.escape(route)):
        Settings(routes=f"/generate={route}")


@pytest.mark.parametrize("odd", [b"connected", b'{"name":"bot","id":1}', b"[1]"])
@pytest.mark.parametrize("place", [0, 3])
def test_one_odd_event_does_not_end_the_search_for_tokens(odd, place):
    chunks = wrapped("Let me look." + hermes("rm", {}), None, lambda token: json.dumps({"token": token}))
    chunks.insert(place, b"data: %b\n\n" % odd)
    assert generate(*chunks, format="hermes", deny_tools="rm").reasons == ["tool_denied"]


def test_a_bare_token_inside_a_call_is_never_unwrapped():
    pieces = ["Now", '<tool_call>{"name": "say", "arguments": ', '{"text": "Hi"}', "}</tool_call>"]
    result = generate(*(f"data: {piece}\n\n".encode() for piece in pieces), format="hermes")
    assert json.loads(sse_events(result.body)[-1][1])["arguments"] == {"text": "Hi"}


def test_reasoning_has_a_list_where_the_tokens_have_one():
    chunks = wrapped("<think>H</think>Yes", None, lambda token: json.dumps({"choices": [{"text": token}]}))
    result = generate_as("text:choices.0.text", *chunks, format="hermes", reasoning="split")
    assert ("reasoning", '{"choices":[{"text":"H"}]}') in sse_events(result.body)


@pytest.mark.parametrize("words", [["Mark ", "[", "DONE]", " here"], ["[", "DO", "NE]"], ["[", "DONE] "]])
def test_held_tokens_never_join_into_the_terminator(words):
    result = generate(*(b"data: %b\n\n" % word.encode() for word in words), DONE, format="mistral")
    *texts, last = (data for _, data in sse_events(result.body))
    assert ("".join(texts), last, result.body.count(b"[DONE]")) == ("".join(words), "[DONE]", 1)
