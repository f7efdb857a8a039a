"""The text dialect, and legacy Completions."""

import json

import pytest

from guardmw.testing import RunAway, ScriptedModel
from tests.harness import DONE, Exchange, guard, hermes, sending, sse_events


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
