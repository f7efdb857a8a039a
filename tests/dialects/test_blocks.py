"""What Messages and Responses must both do."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardmw.testing import (
    Arguments,
    Call,
    Crash,
    Drop,
    OutOfTokens,
    Replay,
    RunAway,
    ScriptedModel,
    Stall,
    Think,
)
from tests.dialects import blocks
from tests.dialects.blocks import CAPTURES, asker, hermes, outline, post
from tests.reliability.clock import virtual_time
from tests.thinning import sample, thinned

few_examples = settings(max_examples=sample(12, 25))


@dataclass
class Api:
    name: str
    ask: Callable
    read: Callable
    accumulate: Callable
    member: str

    def reply(self, *steps, stream=True, **options):
        answer = self.ask(*steps, stream=stream, **options)
        assert answer.status == 200
        if stream:
            self.accumulate(answer.body)
        return self.read(answer) if stream else answer.json()

    def outline(self, reply):
        return outline(reply[self.member])

    def error_event(self, answer):
        """In Responses the API's own last event follows it."""
        if self.name == "messages":
            return answer.events[-1]
        assert answer.events[-1]["type"] == "response.failed"
        return answer.events[-2]

    def is_cut(self, reply):
        return reply.get("stop_reason") == "max_tokens" or reply.get("status") == "incomplete"


APIS = [
    Api(
        "messages",
        asker("/v1/messages", blocks.MESSAGES),
        blocks.read_message,
        blocks.anthropic_message,
        "content",
    ),
    Api(
        "responses",
        asker("/v1/responses", blocks.RESPONSES),
        blocks.read_response,
        blocks.openai_events,
        "output",
    ),
]
pytestmark = pytest.mark.parametrize("api", APIS, ids=lambda api: api.name)
either_form = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.mark.parametrize("chunk_size", [None, 1, 97])
@pytest.mark.parametrize("options", [{}, {"format": "hermes", "reasoning": "split"}])
def test_a_capture_passes_byte_for_byte(api, chunk_size, options):
    capture = (CAPTURES / f"{api.name}-plain.sse").read_bytes()
    recorded = json.loads((CAPTURES / f"{api.name}-plain.json").read_text())
    request = {**recorded["request"], "tools": [{"name": "rm"}]}
    answer = post(ScriptedModel(Replay(capture, chunk_size)), recorded["path"], request, **options)
    assert (answer.body, answer.trips) == (capture, [])


@either_form
@pytest.mark.parametrize("token_size", [1, 3, 100])
@pytest.mark.parametrize("text", ["a < b", "It ends in <", "<", "so <tool_c", "<<<tool <b> é😀", "x\n\n"])
@thinned("text", "token_size")
def test_text_that_only_looks_like_a_marker_passes_byte_for_byte(api, text, token_size, stream):
    options = {"stream": stream, "token_size": token_size}
    script = [Think("Hm."), text]
    assert api.ask(*script, format="hermes", **options).body == api.ask(*script, guard=False, **options).body


def test_events_go_out_one_by_one_as_they_come(api):
    script, request = [Think("Hm, hm."), "Hello there."], {"tools": []}
    assert api.ask(*script, request=request).chunks == api.ask(*script, request=request, guard=False).chunks


@either_form
@pytest.mark.parametrize("release", ["call", "stream"])
@pytest.mark.parametrize("token_size", [1, 4, 1000])
def test_raw_calls_become_blocks_between_the_text(api, token_size, release, stream):
    text = f"Before.{hermes('rm', path='/a')}Between <b>.{hermes('ls')}After."
    reply = api.reply(text, format="hermes", token_size=token_size, release=release, stream=stream)
    assert api.outline(reply) == ["Before.", ("rm", {"path": "/a"}), "Between <b>.", ("ls", {}), "After."]
    assert reply.get("stop_reason", "tool_use") == "tool_use"


@either_form
def test_a_reply_of_only_calls_has_no_empty_text(api, stream):
    reply = api.reply(hermes("rm", path="/a") + hermes("ls"), format="hermes", stream=stream)
    assert api.outline(reply) == [("rm", {"path": "/a"}), ("ls", {})]


@either_form
def test_split_reasoning_gets_a_block_of_its_own(api, stream):
    text = f"<think>Which one?</think>This one.{hermes('ls')}"
    reply = api.reply(text, format="hermes", reasoning="split", stream=stream)
    assert api.outline(reply) == [("thinking", "Which one?"), "This one.", ("ls", {})]


@either_form
def test_a_malformed_call_comes_back_as_text(api, stream):
    text = 'See <tool_call>{"name": "rm", "arguments": {"path": "' + "x" * 200 + '" oops}}</tool_call> there'
    assert api.outline(api.reply(text, format="hermes", stream=stream, ending="finish")) == [text]


@virtual_time
def test_text_before_a_held_call_is_not_kept_waiting(api):
    text = 'Look. <tool_call>{"name": "rm", "arguments": {"path": "' + "x" * 80
    *early, _ending = api.ask(text, Stall(), format="hermes", token_size=10, idle_timeout=0.05).chunks
    assert b"Look." in b"".join(early)


def test_a_held_call_goes_out_as_one_delta(api):
    arguments = {"path": "x" * 500}
    answer = api.ask(Call("rm", arguments))
    assert len(answer.events) < 9
    assert api.outline(api.read(answer)) == [("rm", arguments)]


def test_a_call_goes_out_in_pieces_if_asked(api):
    answer = api.ask(Call("rm", {"path": "x" * 500}), release="stream")
    assert len(answer.events) > 125
    assert api.outline(api.read(answer)) == [("rm", {"path": "x" * 500})]


@either_form
def test_a_call_without_arguments_waits_for_a_normal_finish(api, stream):
    assert api.outline(api.reply(Call("ls"), stream=stream)) == [("ls", {})]


@either_form
@pytest.mark.parametrize(
    "cut",
    [Call("rm"), Call("rm", '{"path": "/a'), '<tool_call>{"name": "rm", "arguments": {"path": "/a'],
    ids=["name", "value", "raw"],
)
def test_a_call_cut_by_the_token_limit_is_nowhere(api, cut, stream):
    reply = api.reply(
        Call("ls", {"a": 1}), "Now.", cut, OutOfTokens(), format="hermes", stream=stream, ending="finish"
    )
    assert api.outline(reply) == [("ls", {"a": 1}), "Now."]
    assert api.is_cut(reply)
    assert reply["guardmw"].pop("request_id")
    assert reply["guardmw"] == {"reason": "incomplete_call", "limit": None, "seen": None, "tool": "rm"}
    assert reply["usage"]["output_tokens"] > 0
    assert "/a" not in json.dumps(reply)


@either_form
def test_a_call_over_the_cap_gets_the_soft_ending(api, stream):
    reply = api.reply(
        "Now.",
        Call("rm", {"path": "x" * 99}),
        "Done.",
        max_tool_call_bytes=50,
        stream=stream,
        ending="finish",
    )
    assert api.outline(reply) == ["Now."]
    assert api.is_cut(reply)
    assert (reply["guardmw"]["reason"], reply["guardmw"]["limit"]) == ("tool_call_bytes", 50)


STATES = {
    "nothing": ([Replay(b"")], []),
    "started": ([], []),
    "in text": (["Hello <"], ["Hello <"]),
    "in thinking": ([Think("Let me see")], [("thinking", "Let me see")]),
    "in split thinking": (["<think>Let me see"], [("thinking", "Let me see")]),
    "in a call": (["Now.", Call("rm", '{"pa')], ["Now."]),
    "in a raw call": (['Now.<tool_call>{"name": "rm", "arguments": {"pa'], ["Now."]),
    "after a call": ([hermes("ls"), "And"], [("ls", {}), "And"]),
}

# A total timeout could run out before a busy machine has reached the state.
IN_A_STALL = {"format": "hermes", "reasoning": "split", "first_token_timeout": 0.2, "idle_timeout": 0.2}
STALLS = ("first_token_timeout", "idle_timeout")


@pytest.mark.parametrize("state", STATES)
@virtual_time
def test_the_soft_ending_fits_every_state(api, state):
    steps, expected = STATES[state]
    reply = api.reply(*steps, Stall(), **IN_A_STALL, ending="finish")
    assert api.outline(reply) == expected
    assert api.is_cut(reply)
    assert reply["guardmw"]["reason"] in STALLS


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("cause", [Stall(), Crash()], ids=["timeout", "crash"])
@virtual_time
def test_the_error_ending_fits_every_state(api, state, cause):
    answer = api.ask(*STATES[state][0], cause, **IN_A_STALL, ending="error")
    last = api.error_event(answer)
    assert last["error"]["code"] == last["guardmw"]["reason"]
    assert last["error"]["code"] in (*STALLS, "app_error", "incomplete_call")
    with pytest.raises(Exception, match=last["error"]["code"] if cause == Stall() else None) as caught:
        api.accumulate(answer.body)
    assert type(caught.value).__name__ in ("APIError", "APIStatusError")


def test_an_ending_bills_by_our_count_when_the_app_has_not(api):
    reply = api.reply(
        RunAway("word "), token_size=5, tokenizer=lambda text: len(text.split()), max_completion_tokens=20
    )
    assert 20 <= reply["usage"]["output_tokens"] <= len(api.outline(reply)[0].split()) + 1
    assert reply["usage"]["input_tokens"] > 0


def test_a_dropped_stream_gets_an_ending_only_if_a_call_was_cut(api):
    assert api.ask("Hi <", Drop(), format="hermes").body == api.ask("Hi <", Drop(), guard=False).body
    assert api.is_cut(api.reply(Call("rm", '{"pa'), Drop(), ending="finish"))


def test_a_gateways_done_does_not_hide_the_ending(api):
    answer = api.ask(Call("rm", '{"pa'), Replay(b"data: [DONE]\n\n"), ending="finish")
    assert api.is_cut(api.read(answer))
    assert b"[DONE]" not in answer.body


def test_a_call_that_the_client_has_partly_seen_ends_in_an_error(api):
    answer = api.ask(Call("rm", '{"pa'), OutOfTokens(), release="stream", ending="finish")
    assert api.error_event(answer)["error"]["code"] == "incomplete_call"
    assert not {"content_block_stop", "response.output_item.done"} & {e["type"] for e in answer.events}


def test_a_refusal_without_a_stream_is_an_http_error(api):
    answer = api.ask(Call("rm", {}), deny_tools="rm", stream=False)
    assert (answer.status, answer.json()["error"]["code"]) == (400, "tool_denied")


def test_kept_text_counts_as_held(api):
    answer = api.ask(RunAway("Hi.", Think("Hm.")), max_held_bytes="20KiB", total_timeout=20)
    assert answer.trips == ["held_bytes"]


prose = st.text(st.sampled_from('ab <>/{"\n\u2028é😀'), min_size=1, max_size=12).map(lambda text: f"x{text}.")
calls = st.tuples(
    st.sampled_from(["rm", "ls"]), st.dictionaries(st.sampled_from("pq"), prose | st.integers())
)
steps = st.one_of(
    prose,
    prose.map(Think),
    calls.map(lambda call: Call(*call)),
    calls.map(lambda call: hermes(call[0], **call[1])),
)
tails = st.sampled_from(
    [
        [],
        ["<tool"],
        [Call("rm", "{"), Arguments('"p": 1'), OutOfTokens()],
        [hermes("rm", p=1)[:-14], OutOfTokens()],
    ]
)


@few_examples
@given(st.lists(steps, max_size=6), tails, st.integers(1, 40), st.sampled_from(["call", "reply"]))
def test_neither_tokens_nor_streaming_change_the_reply(api, script, tail, token_size, release):
    def summary(**options):
        answer = api.ask(*script, *tail, format="hermes", release=release, **options)
        reply = api.read(answer) if options.get("stream", True) else answer.json()
        lines = api.outline(reply)
        text = "".join(line for line in lines if isinstance(line, str))
        thoughts = [line for line in lines if line[0] == "thinking"]
        made = [line for line in lines if isinstance(line, tuple) and line not in thoughts]
        return text, thoughts, made, api.is_cut(reply), answer.trips

    assert summary(token_size=token_size) == summary(token_size=1000) == summary(stream=False)


@few_examples
@given(st.lists(steps, max_size=5), st.integers(1, 300))
def test_where_the_bytes_are_split_never_matters(api, script, chunk_size):
    sent = api.ask(*script, guard=False).body
    whole, split = (api.ask(Replay(sent, size), format="hermes") for size in (len(sent), chunk_size))
    assert api.outline(api.read(whole)) == api.outline(api.read(split))
    assert [event["type"] for event in whole.events] == [event["type"] for event in split.events]


@few_examples
@given(st.lists(steps, max_size=5), tails, st.booleans())
def test_shadowing_everything_changes_no_byte(api, script, tail, stream):
    sent = api.ask(*script, *tail, guard=False, stream=stream).body
    options = {"format": "hermes", "shadow": "all", "max_tool_call_bytes": 20, "stream": stream}
    assert api.ask(*script, *tail, **options).body == sent


def _paths(value, path=()):
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, member in members:
        yield (*path, key)
        yield from _paths(member, (*path, key))


@settings(max_examples=sample(50, 120))
@given(st.data(), st.booleans(), st.sampled_from(["call", "stream"]))
def test_a_server_that_garbles_its_events_causes_no_internal_error(api, data, stream, release):
    script = [Think("Hm"), f"A{hermes('ls')}B", Call("rm", {"p": 1}), "C"]
    sent = api.ask(*script, guard=False, stream=stream, token_size=30)
    events = sent.events if stream else [sent.json()]
    for _ in range(3):
        *parents, key = data.draw(st.sampled_from([path for path in _paths(events) if stream or path[1:]]))
        target = events
        for parent in parents:
            target = target[parent]
        junk = data.draw(st.sampled_from(["absent", None, 7, "text", [], [1], {}, {"type": []}]))
        if junk == "absent":
            del target[key]
        else:
            target[key] = json.loads(json.dumps(junk))
    body = "".join(f"data: {json.dumps(event)}\n\n" if stream else json.dumps(event) for event in events)
    answer = api.ask(Replay(body.encode()), format="hermes", stream=stream, release=release)
    assert "internal_error" not in answer.trips
