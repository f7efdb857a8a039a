"""What is particular to Anthropic Messages. test_blocks.py has what it shares with Responses."""

import json

import pytest

from guardmw.dialects import DIALECTS
from guardmw.dialects.body import RequestBody
from guardmw.testing import Call, Replay, ScriptedModel, Stall
from tests.dialects.blocks import (
    MESSAGES,
    anthropic_message,
    asker,
    hermes,
    outline,
    post,
    read_message,
    replay,
    sse,
)

ask = asker("/v1/messages", MESSAGES)
PING = {"type": "ping"}
CITATION = {"type": "char_location", "cited_text": "sky", "document_index": 0}


def begin(*content, **members):
    usage = {"input_tokens": 7, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "stop_reason": None, "usage": usage}
    return {"type": "message_start", "message": {**message, "content": list(content), **members}}


def start(index, kind, **members):
    return {"type": "content_block_start", "index": index, "content_block": {"type": kind, **members}}


def start_call(index, name, **members):
    return start(index, "tool_use", **{"id": f"toolu_{index}", "name": name, "input": {}, **members})


def delta(index, kind, **members):
    return {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", **members}}


def stop(index):
    return {"type": "content_block_stop", "index": index}


def text_block(index, *tokens):
    return [start(index, "text", text=""), *(delta(index, "text", text=t) for t in tokens), stop(index)]


def end(reason="end_turn", sequence=None):
    members = {"stop_reason": reason, "stop_sequence": sequence}
    return [
        {"type": "message_delta", "delta": members, "usage": {"output_tokens": 9}},
        {"type": "message_stop"},
    ]


def document(*content, **members):
    return Replay(json.dumps(begin(*content, **members)["message"]).encode())


def body_of(request):
    return RequestBody(json.dumps(request).encode())


SERVER_WORK = [
    start(0, "thinking", thinking="", signature=""),
    delta(0, "thinking", thinking="Search."),
    delta(0, "signature", signature="c2ln"),
    stop(0),
    start(1, "server_tool_use", id="srvtoolu_1", name="web_search", input={}),
    PING,
    delta(1, "input_json", partial_json='{"query": "sky"}'),
    stop(1),
    start(2, "redacted_thinking", data="xyz"),
    stop(2),
    {"type": "news_of_tomorrow", "value": 1},
    start(3, "text", text=""),
    PING,
    delta(3, "citations", citation=CITATION),
    delta(3, "text", text="Blue <"),
    stop(3),
    *text_block(4, "3"),
    *text_block(5),
]


@pytest.mark.parametrize("request_body", [{"messages": []}, {"messages": "hi", "model": "m"}, {"text": "hi"}])
def test_a_chat_apps_own_messages_are_left_alone(request_body):
    model = ScriptedModel(Call("rm", '{"pa'))
    answer = post(model, "/rooms/1/messages", {**request_body, "stream": True})
    assert (b'\\"pa' in answer.body, answer.trips) == (True, [])


def test_tool_choice_none_leaves_the_text_alone():
    answer = ask(hermes("ls"), format="hermes", request={"tool_choice": {"type": "none"}})
    assert outline(read_message(answer)["content"]) == [hermes("ls")]


def test_the_prompt_is_the_system_the_messages_and_the_tools():
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    result = {"type": "tool_result", "content": [{"type": "text", "text": "found"}, image]}
    request = {"system": "Be brief.", "messages": [{"content": [result]}], "tools": [{"name": "ls"}]}
    assert list(DIALECTS["messages"].prompt_texts(body_of(request))) == [
        "Be brief.",
        "found",
        '{"name":"ls"}',
    ]


def test_an_http_error_has_anthropics_form():
    answer = ask("Hi", max_request_bytes=10)
    error = answer.json()["error"]
    assert (answer.status, answer.json()["type"]) == (413, "error")
    assert (error["type"], error["code"]) == ("request_too_large", "request_bytes")


@pytest.mark.parametrize("options", [{}, {"format": "hermes"}])
def test_the_servers_own_work_passes_byte_for_byte(options):
    sent = sse(begin(), *SERVER_WORK, *end("pause_turn"))
    assert ask(Replay(sent), **options).body == sent


def test_the_servers_own_work_survives_renumbering():
    later = [{**event, "index": event["index"] + 1} if "index" in event else event for event in SERVER_WORK]
    answer = ask(replay(begin(), start_call(0, "ls"), stop(0), *later, *end("tool_use")))
    content = read_message(answer)["content"]
    content.remove({"type": "tool_use", "id": "toolu_0", "name": "ls", "input": {}})
    assert content == read_message(ask(replay(begin(), *SERVER_WORK, *end()), guard=False))["content"]
    assert PING in answer.events
    assert {"type": "news_of_tomorrow", "value": 1} in answer.events


def test_a_timeout_inside_a_server_tool_closes_its_block():
    answer = ask(replay(begin(), *SERVER_WORK[:6]), Stall(), idle_timeout=0.05, ending="finish")
    assert outline(read_message(answer)["content"]) == [("thinking", "Search."), "server_tool_use"]
    assert anthropic_message(answer.body).usage.input_tokens == 7


def test_unknown_members_survive_rewriting():
    opening = {**start_call(1, "rm", caller={"type": "direct"}), "trace": 1}
    token = {**delta(0, "text", text=f"A{hermes('ls')}"), "trace": 2}
    note = delta(1, "novel", value=3)
    arguments = delta(1, "input_json", partial_json="{}")
    events = [start(0, "text", text=""), token, stop(0), opening, note, arguments, stop(1)]
    written = ask(replay(begin(), *events, *end()), format="hermes").events
    assert {**token, "delta": {"type": "text_delta", "text": "A"}} in written
    assert {**opening, "index": 2} in written
    assert {**note, "index": 2} in written


@pytest.mark.parametrize("release", ["call", "reply", "stream"])
def test_overlapping_blocks_as_llama_cpp_sends_them(release):
    events = [
        *text_block(0, "Both.")[:-1],
        start_call(1, "rm"),
        delta(1, "input_json", partial_json='{"a":'),
        start_call(2, "ls"),
        delta(2, "input_json", partial_json='{"b":2}'),
        delta(1, "input_json", partial_json="1}"),
        *map(stop, range(3)),
    ]
    answer = ask(replay(begin(), *events, *end("tool_use")), release=release)
    assert outline(read_message(answer)["content"]) == ["Both.", ("rm", {"a": 1}), ("ls", {"b": 2})]


def test_late_stops_do_not_disturb_text_that_ends_like_a_marker():
    events = [*SERVER_WORK[:2], *text_block(1, "a ", "<")[:-1], *SERVER_WORK[2:4], stop(1)]
    sent = sse(begin(), *events, *end())
    assert ask(Replay(sent), format="hermes").body == sent


WHOLE_CALL = {"type": "tool_use", "id": "toolu_0", "name": "rm", "input": {"path": "/a"}}
OPENINGS = {
    "content_block_start": [begin(), start_call(0, "rm", input={"path": "/a"}), stop(0)],
    "without a stop": [begin(), start_call(0, "rm", input={"path": "/a"})],
    "message_start": [begin(WHOLE_CALL)],
    "raw in message_start": [begin({"type": "text", "text": hermes("rm", path="/a")})],
    "raw in content_block_start": [begin(), start(0, "text", text=hermes("rm", path="/a")), stop(0)],
}


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_call_inside_an_opening_event_is_guarded(opening):
    script = replay(*OPENINGS[opening], *end("tool_use"))
    assert outline(read_message(ask(script, format="hermes"))["content"]) == [("rm", {"path": "/a"})]
    for refusal in ({"deny_tools": "rm"}, {"max_tool_call_bytes": 5}):
        answer = ask(script, format="hermes", **refusal)
        assert answer.trips
        assert b"/a" not in answer.body


def test_deltas_replace_the_opening_input_as_they_do_in_the_sdk():
    events = [start_call(0, "rm", input={"path": "/"}), delta(0, "input_json", partial_json='{"path": "/a"}')]
    answer = ask(replay(begin(), *events, stop(0), *end("tool_use")))
    assert outline(read_message(answer)["content"]) == [("rm", {"path": "/a"})]
    assert b'"/"' not in answer.body


def test_a_stop_sequence_after_a_raw_call_becomes_tool_use():
    answer = ask(replay(begin(), *text_block(0, hermes("ls")), *end("stop_sequence", "END")), format="hermes")
    message = read_message(answer)
    assert (message["stop_reason"], message["stop_sequence"]) == ("tool_use", None)


@pytest.mark.parametrize(("given", "sent"), [("tool_use", "max_tokens"), ("refusal", "refusal")])
def test_the_stop_reason_of_a_cut_call(given, sent):
    events = [start_call(0, "rm"), delta(0, "input_json", partial_json='{"pa'), stop(0)]
    message = read_message(ask(replay(begin(), *events, *end(given)), ending="finish"))
    assert (message["content"], message["stop_reason"], message["usage"]["output_tokens"]) == ([], sent, 9)


def test_the_apps_error_is_forwarded_without_the_call_that_it_cut():
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    answer = ask(replay(begin(), start_call(0, "rm"), error))
    assert (answer.body, answer.trips) == (sse(begin(), error), ["incomplete_call"])


def test_a_whole_reply_that_needs_no_change_keeps_its_bytes():
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    cited = {"type": "text", "text": "Blue <", "citations": [CITATION]}
    sent = document(
        thinking, thinking, cited, {"type": "text", "text": "3"}, WHOLE_CALL, stop_reason="tool_use"
    )
    assert ask(sent, stream=False, format="hermes").body == sent.capture


def test_a_whole_reply_loses_a_last_call_that_the_server_closed_for_it():
    first = {**WHOLE_CALL, "id": "toolu_1", "name": "ls"}
    message = ask(document(first, WHOLE_CALL, stop_reason="max_tokens"), stream=False, ending="finish").json()
    assert (message["content"], message["guardmw"]["tool"]) == ([first], "rm")


@pytest.mark.parametrize(("reason", "released"), [("tool_use", True), ("max_tokens", False)])
def test_an_input_that_the_server_closed_waits_for_the_stop_reason(reason, released):
    last = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 9}}
    events = [begin(), start_call(0, "rm", input={"path": "/srv"}), stop(0), last, {"type": "message_stop"}]
    assert (b"/srv" in ask(replay(*events)).body) == released


def test_an_error_that_the_sdk_drops_cannot_end_a_shown_call():
    half = sse(begin(), start_call(0, "rm"), delta(0, "input_json", partial_json='{"path": "/srv'))
    nameless = b'data: {"type": "error", "error": {"message": "overloaded"}}\n\n'
    assert b"event: error" in ask(Replay(half + nameless), release="stream").body
