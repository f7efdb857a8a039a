"""What is Ollama's own. The shared tests of faults, retries, repairs and the hook run on it too."""

import json

import pytest

from guardmw.dialects.body import RequestBody
from guardmw.dialects.ollama import Ollama
from guardmw.testing import Call, ScriptedModel
from tests.harness import Exchange, guard, hermes, sending, sending_json
from tests.recovering import request_for

NDJSON = "application/x-ndjson"
CALL = {"id": "call_1", "function": {"index": 0, "name": "rm", "arguments": {"path": "é"}}}


def encode(value):
    return json.dumps(value).encode() + b"\n"


def line(content="", done=None, **members):
    ending = {"done": True, "done_reason": done, "eval_count": 3} if done else {"done": False}
    return encode({"model": "m", "message": {"role": "assistant", "content": content, **members}, **ending})


def chat(*chunks, content_type=NDJSON, **settings):
    request = {key: value for key, value in request_for("ollama").items() if key != "stream"}  # its default
    return guard(sending(*chunks, content_type=content_type), Exchange(request, "/api/chat"), **settings)


def lines_of(result):
    return [json.loads(text) for text in result.body.splitlines()]


@pytest.mark.parametrize("size", [1, 7, 9999])
@pytest.mark.parametrize("content_type", [NDJSON, "application/json", "text/event-stream"])
@pytest.mark.parametrize("tidy", [bytes, bytes.rstrip, lambda body: body.replace(b"\n", b"\r\n")])
def test_a_healthy_reply_keeps_its_bytes_with_its_call(size, content_type, tidy, records):
    body = tidy(line(thinking="Hm.") + line("Now") + line(tool_calls=[CALL]) + line(done="stop"))
    chunks = [body[at : at + size] for at in range(0, len(body), size)]
    assert chat(*chunks, content_type=content_type, format="hermes").body == body
    assert not records("guardmw.unguarded")


def test_a_call_on_the_last_line_is_checked_too():
    result = chat(line("Now", tool_calls=[CALL], done="stop"), deny_tools="rm")
    *text, error = lines_of(result)
    assert [(each["message"]["content"], each["done"]) for each in text] == [("Now", False)]
    assert b"call_1" not in result.body and error["guardmw"]["reason"] == "tool_denied"


def test_calls_in_the_text_are_numbered_and_keep_to_one_line():
    raw = hermes("rm", '{\n"a": "b\\n"\n}') + hermes("ls", {})
    *lines, last = lines_of(chat(line(raw), line(done="stop"), format="hermes"))
    assert [call["function"] for each in lines for call in each["message"]["tool_calls"]] == [
        {"index": 0, "name": "rm", "arguments": {"a": "b\n"}},
        {"index": 1, "name": "ls", "arguments": {}},
    ]
    assert (last["done_reason"], last["eval_count"]) == ("stop", 3)


def test_a_think_block_is_split_off():
    result = chat(line("<think>Hm.</think>Yes"), line(done="stop"), format="hermes", reasoning="split")
    assert lines_of(result)[0]["message"] == {"role": "assistant", "content": "Yes", "thinking": "Hm."}


def test_the_servers_own_error_ends_a_cut_call():
    error = encode({"error": "out of memory"})
    result = chat(line(hermes("rm", '{"a": "')[:-13]), error, format="hermes")
    assert (result.body, result.reasons) == (error, ["incomplete_call"])


def test_a_whole_reply_on_several_lines_is_one_document():
    document = json.dumps(json.loads(line(tool_calls=[CALL], done="stop")), indent=2).encode()
    app = sending(document, content_type="application/json")
    result = guard(app, Exchange(request_for("ollama", stream=False), "/api/chat"), deny_tools="rm")
    assert result.status == 400 and "tool_denied" in result.json["error"]


def test_a_whole_reply_that_is_not_marked_as_done_keeps_its_bytes():
    app = sending(line("Hi."), content_type="application/json")
    result = guard(app, Exchange(request_for("ollama", stream=False), "/api/chat"))
    assert (result.status, result.body, result.trips) == (200, line("Hi."), [])


def test_generate_gets_the_timers_and_keeps_its_text():
    first = encode({"model": "m", "response": hermes("rm", {}), "done": False})
    exchange = Exchange({"model": "m", "prompt": "Go"}, "/api/generate")
    result = guard(
        sending(first, 5, content_type=NDJSON),
        exchange,
        format="hermes",
        idle_timeout=0.05,
        stop_grace=0.01,
        ending="finish",
    )
    ending = lines_of(result)[1]
    assert result.body.startswith(first) and (ending["response"], ending["done_reason"]) == ("", "length")


def test_another_api_on_this_path_is_left_alone_and_named(records):
    exchange = Exchange({"messages": [], "trigger": "submit-message"}, "/api/chat")
    assert b"tool-input-delta" in guard(ScriptedModel(Call("rm", {})), exchange, deny_tools="rm").body
    [record] = records("guardmw.unguarded")
    assert "GUARDMW_ROUTES=/api/chat=vercel" in record.hint
    assert guard(sending_json({"ok": True}), Exchange({"text": "Hi"}, "/api/chat")).json == {"ok": True}


@pytest.mark.parametrize("path", ["/api/generate", "/api/chat"])
@pytest.mark.parametrize(
    "members",
    [
        {"response": "", "tool_calls": [CALL]},
        {"message": {"content": "", "tool_calls": [CALL]}},
        {"message": {"content": ""}, "tool_calls": [CALL]},
    ],
)
@pytest.mark.parametrize("stream", [True, False])
def test_a_call_is_checked_wherever_a_line_has_it(path, members, stream):
    def ask(**settings):
        body = encode({"model": "m", **members, "done": not stream}) + line(done="stop") * stream
        request = {"model": "m", "prompt": "Hi", "messages": [], "stream": stream}
        app = sending(body, content_type=NDJSON if stream else "application/json")
        return guard(app, Exchange(request, path), **settings)

    denied = ask(deny_tools="rm")
    assert (denied.reasons, b"arguments" in denied.body) == (["tool_denied"], False)
    assert [ask(release=release).body.count(b"arguments") for release in ("call", "reply")] == [1, 1]


@pytest.mark.parametrize(("think", "thinking"), [(None, None), (False, False), (True, True), ("low", True)])
def test_think_says_whether_the_model_thinks(think, thinking):
    body = RequestBody({"model": "m", "messages": [], "think": think})
    assert Ollama().read_request(body, 9).thinking is thinking


def entry(arguments, id=None, index=0):
    return {"function": {"index": index, "name": "rm", "arguments": arguments}} | ({"id": id} if id else {})


A, B = {"path": "a"}, {"path": "b"}


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ([entry({}, "x"), entry(A, "x")], [1]),
        ([entry({}, "x"), entry({}, "y", 1), entry(A, "x"), entry(B, "y", 1)], [2, 3]),
        ([entry({}, "x"), entry(A, "y", 1)], [0, 1]),
        ([entry({}, "x")], [0]),
        ([entry(A), entry(A), entry(A)], [0]),
        ([entry(A), entry(B)], [0, 1]),
        ([entry({}), entry(A)], [0, 1]),
        ([entry(A), entry(A, index=1)], [0, 1]),
        ([entry(A, "x"), entry(A, "y")], [0, 1]),
    ],
)
def test_a_call_goes_out_once(sent, kept):
    result = chat(*(line(tool_calls=[one]) for one in sent), line(done="stop"))
    calls = [call for each in lines_of(result) for call in each["message"].get("tool_calls", ())]
    assert calls == [sent[position] for position in kept]


def test_a_call_to_a_tool_without_parameters_does_not_wait():
    tool = {
        "type": "function",
        "function": {"name": "rm", "parameters": {"type": "object", "properties": {}}},
    }
    request = Exchange(request_for("ollama") | {"tools": [tool]}, "/api/chat")
    lines = [line(tool_calls=[entry({}, "x")]), line(done="stop")]
    assert guard(sending(*lines, content_type=NDJSON), request).body == b"".join(lines)
