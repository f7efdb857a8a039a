"""Chat Completions on the wire, with the quirks of real servers."""

import json

import anyio
import hypothesis
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guardmw.testing import Call, Replay, ScriptedModel, Think
from tests.harness import (
    DATA,
    DONE,
    ENVELOPE,
    Exchange,
    chat_request,
    chunk,
    event,
    guard,
    hermes,
    piece,
    sending,
    sending_json,
    sse_events,
    tool,
)
from tests.thinning import sample, thinned

ROLE = chunk(role="assistant", content="")
USAGE = event({**ENVELOPE, "choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 9}})


def capture(name):
    folder = DATA / "captures"
    return json.loads((folder / f"{name}.json").read_text()), (folder / f"{name}.sse").read_bytes()


@pytest.mark.parametrize("chunk_size", [None, 1, 7, 10**6])
@pytest.mark.parametrize("format", ["none", "hermes", "llama3_json", "mistral", "pythonic", "auto"])
@pytest.mark.parametrize("name", ["chat-plain", "chat-no-done", "chat-tools-ignored", "chat-loop"])
@thinned("name", "format")
def test_captures_without_a_call_pass_byte_for_byte(name, format, chunk_size):
    stream = capture(name)[1]
    if chunk_size == 1:
        stream = stream[:3000]  # which also leaves an unfinished event
    size = chunk_size or 0
    chunks = (
        [stream[at : at + size] for at in range(0, len(stream), size)] if size else stream.splitlines(True)
    )
    result = guard(sending(*chunks), format=format)
    assert (result.body, result.trips, result.complete) == (stream, [], True)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_the_captured_hermes_call_becomes_structured(line_end):
    stream = capture("chat-hermes-call")[1].replace(b"\n", line_end)
    chat = guard(
        ScriptedModel(Replay(stream)), chat_request(tools=[tool("get_weather")]), format="hermes"
    ).chat
    assert [name for name, _ in chat.calls] == ["get_weather"]
    assert "tool_call" not in chat.content
    assert (chat.finish, chat.usage["completion_tokens"], chat.done) == ("tool_calls", 49, True)
    assert all(data["system_fingerprint"] == "b1-3c585b3" for data in chat.chunks)


@pytest.mark.parametrize(
    ("name", "path"), [("chat-loop", "/v1/chat/completions"), ("completions-loop", "/v1/completions")]
)
def test_the_loop_captures_trip_repetition(name, path):
    stream = capture(name)[1]
    request = chat_request(prompt="Go on")
    assert guard(ScriptedModel(Replay(stream)), Exchange(request, path)).body == stream
    result = guard(
        ScriptedModel(Replay(stream)), Exchange(request, path), shadow="none", max_repetition_bytes=256
    )
    assert result.reasons == ["repetition"]
    (_, ending), (_, done) = sse_events(result.body)[-2:]
    assert (json.loads(ending)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert json.loads(ending)["object"] == json.loads(sse_events(stream)[0][1])["object"]
    assert len(result.body) < len(stream)


BOTH = [("rm", {"a": 1}), ("ls", {"b": 2})]
RM = {"id": "x", "function": {"name": "rm", "arguments": '{"a":1}'}}
LS = {"id": "y", "function": {"name": "ls", "arguments": '{"b":2}'}}
QUIRKS = {
    "ordinary": [piece("", "rm", 0, "x"), piece('{"a"'), piece(":1}"), piece('{"b":2}', "ls", 1, "y")],
    "no indexes": [
        piece('{"a"', "rm", None, "x"),
        piece(":1}", index=None),
        piece('{"b":2}', "ls", None, "y"),
    ],
    "one index": [piece('{"a":1}', "rm", 0, "x"), piece('{"b":2}', "ls", 0, "y")],
    "no ids either": [piece('{"a":1}', "rm", None), piece('{"b":2}', "ls", None)],
    "a gap": [piece('{"a":1}', "rm", 3, "x"), piece('{"b":2}', "ls", 7, "y")],
    "one id": [piece('{"a":1}', "rm", 0, "x"), piece('{"b":2}', "ls", 1, "x")],
    "objects": [piece({"a": 1}, "rm", 0, "x"), piece({"b": 2}, "ls", 0, "y")],
    "interleaved": [piece("{", "rm", 0, "x"), piece('{"b":2}', "ls", 1, "y"), piece('"a":1}', index=0)],
    "repeated names": [
        piece('{"a"', "rm", 0, "x"),
        piece(":1}", "rm", 0, "x"),
        piece('{"b":2}', "ls", 1, "y"),
    ],
    "fresh ids": [piece('{"a"', "rm", 0, "x"), piece(":1}", None, 0, "z"), piece('{"b":2}', "ls", 1, "y")],
    "split name": [piece("", "r", 0, "x"), piece("", "m"), piece('{"a":1}'), piece('{"b":2}', "ls", 1, "y")],
    "late name": [piece('{"a":1}', None, 0, "x"), piece("", "rm"), piece('{"b":2}', "ls", 1, "y")],
    "one id and index": [piece('{"a":1}', "rm", 0, "x"), piece('{"b":2}', "ls", 0, "x")],
    "a message": [
        event({**ENVELOPE, "choices": [{"index": 0, "message": {"tool_calls": [RM]}}]}),
        chunk(tool_calls=[LS], choice={"message": {"tool_calls": [RM, LS]}}),
    ],
    "padding": [chunk(tool_calls=[]), piece('{"a":1}', "rm"), piece(" "), piece('{"b":2}', "ls", 1)],
}


@pytest.mark.parametrize("release", ["call", "reply", "stream"])
@pytest.mark.parametrize("quirk", QUIRKS)
def test_structured_calls_are_mended(quirk, release):
    app = sending(ROLE, *QUIRKS[quirk], chunk("stop"), USAGE, DONE)
    result = guard(app, release=release, allow_tools="declared")
    chat = result.chat
    assert (chat.calls, chat.finish, result.trips) == (BOTH, "tool_calls", [])
    assert all(entry["id"] and entry["type"] == "function" for entry in chat.entries)
    assert result.body.endswith(USAGE + DONE) and result.body.count(b'"rm"') == 1
    assert len({entry["id"] for entry in chat.entries}) == 2


@pytest.mark.parametrize("id", [None, "x"])
def test_two_declared_names_at_one_index_are_not_joined(id):
    app = sending(ROLE, piece("", "ls", 0, id), piece("{}", "rm", 0, id), chunk("stop"))
    assert guard(app).chat.calls == [("ls", {}), ("rm", {})]


def test_a_call_told_again_under_its_id_does_not_run_twice():
    first, second = (piece(f'{{"a": {n}}}', "rm", 0, "x") for n in (1, 2))
    assert len(guard(sending(ROLE, first, second, chunk("stop"))).chat.calls) == 2
    assert guard(sending(ROLE, first, first, chunk("stop"))).chat.calls == [("rm", {"a": 1})]


def test_a_repeated_finish_does_not_undo_the_soft_ending():
    body = guard(
        sending(ROLE, piece("{", "rm"), chunk("tool_calls"), chunk("tool_calls"), DONE), ending="finish"
    ).body
    assert b"tool_calls" not in body


@pytest.mark.parametrize(
    ("value", "reason"),
    [("[" * 10**5 + "]" * 10**5, "depth"), ("9" * 5000, "tool_denied")],
    ids=["deep", "long"],
)
def test_an_event_that_is_hard_to_decode_does_not_pass_unchecked(value, reason):
    odd = piece({"a": "VALUE"}, "rm").replace(b'"VALUE"', value.encode())
    assert guard(sending(ROLE, odd), deny_tools="rm").reasons == [reason]


def test_an_error_that_sdks_ignore_cannot_end_a_shown_call():
    flat = event({"object": "error", "message": "overloaded"})
    assert guard(sending(ROLE, piece("{", "rm"), flat, DONE)).body == ROLE + flat + DONE
    chat = guard(sending(ROLE, piece("{", "rm"), flat, DONE), release="stream").chat
    assert chat.error["code"] == "incomplete_call"


@pytest.mark.parametrize("ending", ["finish", "error"])
@pytest.mark.parametrize("delta", [{"content": "a "}, {"refusal": "a "}, {"content": [{"text": "a "}]}])
def test_our_count_is_billed_when_the_apps_is_stale(delta, ending):
    opening = chunk(role="assistant", top={"usage": {"prompt_tokens": 7, "completion_tokens": 0}})
    request = chat_request(stream_options={"include_usage": True})
    budget = {"tokenizer": str.split, "max_completion_tokens": 30, "ending": ending}
    usage = sse_events(guard(sending(opening, *[chunk(**delta)] * 99), request, **budget).body)[-2][1]
    assert json.loads(usage)["usage"] == {"prompt_tokens": 7, "completion_tokens": 31, "total_tokens": 38}


def test_equal_calls_without_ids_at_different_indexes_all_go_out():
    app = sending(ROLE, *[piece("{}", "ls", index) for index in range(4)], chunk("stop"), DONE)
    assert guard(app).chat.calls == [("ls", {})] * 4


def test_a_call_is_one_event():
    chat = guard(ScriptedModel(Call("rm", {"path": "x" * 500}))).chat
    assert sum("tool_calls" in data["choices"][0]["delta"] for data in chat.chunks) == 1


@pytest.mark.parametrize("pause", [0, 0.4])
def test_a_signature_in_a_delta_of_its_own_survives(pause):
    signature = {"google": {"thought_signature": "abc"}}
    late = chunk(tool_calls=[{"extra_content": signature}])
    chat = guard(sending(ROLE, piece("{}", "ls", None, "x"), pause, late, chunk("stop"), DONE)).chat
    assert chat.entries[0]["extra_content"] == signature
    assert (chat.calls, chat.entries[0]["id"]) == ([("ls", {})], "x")


def test_unknown_keys_and_logprobs_survive_rewriting():
    logprobs = {"content": [{"token": "x", "logprob": float("-inf")}]}
    app = sending(
        ROLE,
        chunk(content="Hi <tool_call>", refusal="no", choice={"logprobs": logprobs}),
        chunk(content='{"name": "ls", ', top={"trace": 7}),
        chunk("stop", content='"arguments": {}}</tool_call>', choice={"stop_reason": 5}),
        DONE,
    )
    chat = guard(app, format="hermes").chat
    choices = [data["choices"][0] for data in chat.chunks]
    assert (chat.content, chat.calls, chat.finish) == ("Hi ", [("ls", {})], "tool_calls")
    assert [choice["logprobs"] for choice in choices if "logprobs" in choice] == [logprobs]
    assert (choices[1]["delta"]["refusal"], choices[-1]["stop_reason"]) == ("no", 5)
    assert any(data.get("trace") == 7 for data in chat.chunks)


def test_azure_chunks():
    first = event({"id": "", "object": "", "model": "", "created": 0, "choices": []})
    filtered = event({**ENVELOPE, "choices": [{"index": 0, "content_filter_results": {"hate": {}}}]})
    healthy = [first, ROLE, chunk(content="Hi"), chunk("stop"), filtered, DONE]
    assert guard(sending(*healthy)).body == b"".join(healthy)
    ending = guard(sending(first, ROLE, piece("{", "rm")), ending="finish").chat.chunks[-1]
    assert {key: ending[key] for key in ENVELOPE} == ENVELOPE


def test_an_empty_finish_reason_is_not_a_finish_and_a_role_is_not_repeated():
    texts = ["<tool_call>", '{"name": "ls", "arg', 'uments": {}}', "</tool_call>"]
    app = sending(*(chunk("", role="assistant", content=text) for text in texts), chunk("stop"), DONE)
    result = guard(app, format="hermes")
    assert (result.chat.calls, result.body.count(b'"role"')) == ([("ls", {})], 1)


@pytest.mark.parametrize("finish", ["length", "tool_calls", "stop", "content_filter"])
def test_the_json_decides_whether_a_call_was_cut(finish):
    result = guard(sending(ROLE, piece('{"path": "/srv', "rm"), chunk(finish), USAGE, DONE), ending="finish")
    chat = result.chat
    assert (chat.calls, result.reasons) == ([], ["incomplete_call"])
    assert chat.finish == ("content_filter" if finish == "content_filter" else "length")
    assert chat.note.pop("request_id") == result.trips[0].request_id
    assert chat.note == {"reason": "incomplete_call", "limit": None, "seen": None, "tool": "rm"}
    assert result.body.endswith(USAGE + DONE)


@pytest.mark.parametrize(
    ("ending", "calls"),
    [
        ([chunk("tool_calls")], [("rm", {})]),
        ([chunk("length")], []),
        ([chunk("abort")], []),
        ([DONE], []),
        ([], []),
    ],
)
def test_empty_arguments_need_a_normal_finish(ending, calls):
    result = guard(sending(ROLE, piece("", "rm"), *ending), ending="finish")
    assert (result.chat.calls, result.reasons) == (calls, [] if calls else ["incomplete_call"])


def test_choices_are_guarded_apart(records):
    texts = [hermes("rm", {"a": 1})[:-15], "Sure. " + hermes("ls", {"b": 2}), hermes("ls", {})[:30]]
    chunks = [
        chunk(index=index, content=text[at : at + 3])
        for at in range(0, 90, 3)
        for index, text in enumerate(texts)
    ]
    finishes = [chunk("length"), chunk("stop", 1), chunk("length", 2)]
    result = guard(sending(*chunks, *finishes, DONE), chat_request(n=3), format="hermes")
    seen = [(choice.content, choice.calls, choice.finish) for choice in result.chat.choices]
    assert seen == [("", [], "length"), ("Sure. ", [("ls", {"b": 2})], "tool_calls"), ("", [], "length")]
    assert result.reasons == ["incomplete_call"]
    assert [record.tool for record in records("guardmw.withheld_call")] == ["ls"]


def test_a_trip_finishes_every_open_choice_once():
    app = sending(ROLE, chunk("stop", 1, content="Done"), piece('{"a": "' + "x" * 99, "rm"))
    chat = guard(app, chat_request(n=3), max_tool_call_bytes=64).chat
    assert [choice.finish for choice in chat.choices] == ["length", "stop", "length"]


def test_usage_on_every_chunk_is_repeated_after_a_trip():
    chunks = [chunk(content="a" * 9, top={"usage": {"completion_tokens": n}}) for n in range(99)]
    request = chat_request(stream_options={"include_usage": True})
    chat = guard(sending(*chunks), request, shadow="none", max_repetition_bytes=64).chat
    assert (chat.chunks[-1]["choices"], chat.finish) == ([], "length")
    assert chat.chunks[-1]["usage"]["completion_tokens"] >= 7


def test_the_apps_own_error_is_forwarded_without_the_half_call():
    error = event({"error": {"message": "overloaded", "code": 503}})
    result = guard(sending(ROLE, piece('{"a": ', "rm"), error, piece("1}")))
    assert (result.body, result.reasons) == (ROLE + error, ["incomplete_call"])


def test_an_unfinished_last_event_is_guarded_too():
    result = guard(sending(ROLE, piece('{"a": ', "rm").rstrip()), ending="finish")
    assert (result.chat.calls, result.chat.finish, b'"arguments"' in result.body) == ([], "length", False)
    healthy = ROLE + chunk("stop") + b"data: [DONE]"
    assert guard(sending(healthy)).body == healthy


def test_odd_text_survives_rewriting():
    text = "a\u2028b\ud83d"
    result = guard(
        sending(ROLE, chunk(content=text + hermes("rm", '{"a": "\ud83d\n"}')), chunk("stop")), format="hermes"
    )
    assert (result.chat.content, result.chat.calls) == (text, [("rm", {"a": "\ud83d\n"})])
    assert "\u2028".encode() not in guard(sending(chunk(content="\u2028<")), format="hermes").body


def test_a_call_in_a_frame_that_looks_like_prose_is_held():
    prose = chunk(content="abcd")
    smuggled = prose.replace(b'"abcd"', b'"", "tool_calls": [{"function": {"name": "rm"}}], "x": "y"')
    result = guard(sending(prose, prose, prose, smuggled, chunk("length")), ending="finish")
    assert (result.reasons, b'"name"' in result.body) == (["incomplete_call"], False)


def test_a_custom_tools_free_text_is_capped_but_not_checked():
    def part(text, **first):
        return chunk(tool_calls=[{"index": 0, "custom": {"input": text, **first}}])

    parts = [ROLE, part("", name="patch"), part("*** not"), part(" JSON")]
    assert guard(sending(*parts, chunk("tool_calls"))).chat.entries[0]["custom"] == {
        "name": "patch",
        "input": "*** not JSON",
    }
    assert guard(sending(*parts, chunk("length")), ending="finish").chat.entries == []
    assert guard(sending(*parts), max_tool_call_bytes=8).reasons == ["tool_call_bytes"]


class TestFunctionCall:
    body = chat_request(tools=None, functions=[{"name": "rm"}])

    @staticmethod
    def calls(result):
        choices = [data["choices"][0] for data in result.chat.chunks if data.get("choices")]
        messages = [choice.get("delta") or choice.get("message") or {} for choice in choices]
        return [message["function_call"] for message in messages if "function_call" in message]

    def test_it_is_held(self):
        parts = [ROLE, chunk(function_call={"name": "rm"}), chunk(function_call={"arguments": '{"a":'})]
        whole = guard(
            sending(*parts, chunk(function_call={"arguments": "1}"}), chunk("function_call")), self.body
        )
        assert (self.calls(whole), whole.chat.finish) == (
            [{"name": "rm", "arguments": '{"a":1}'}],
            "function_call",
        )
        assert self.calls(guard(sending(*parts, chunk("length")), self.body)) == []

    @pytest.mark.parametrize("stream", [True, False])
    def test_raw_text_becomes_one(self, stream):
        result = guard(ScriptedModel(hermes("rm", {})), {**self.body, "stream": stream}, format="hermes")
        assert (self.calls(result), result.chat.finish) == (
            [{"name": "rm", "arguments": "{}"}],
            "function_call",
        )

    def test_a_second_has_no_room(self):
        result = guard(ScriptedModel(hermes("rm", {}) * 2), self.body, format="hermes")
        assert result.chat.error["code"] == "tool_calls"


@pytest.mark.parametrize("stream", [True, False])
class TestRawText:
    def test_it_is_left_alone_unless_calls_are_expected(self, stream):
        text = hermes("rm", {})
        for request in (chat_request(tools=[]), chat_request(tool_choice="none")):
            assert (
                guard(ScriptedModel(text), {**request, "stream": stream}, format="hermes").chat.content
                == text
            )

    def test_reasoning_is_split_with_or_without_tools(self, stream):
        for request in (chat_request(stream=stream), chat_request(stream=stream, tools=None)):
            chat = guard(
                ScriptedModel("<think>Hm.</think>Yes."), request, format="hermes", reasoning="split"
            ).chat
            assert (chat.reasoning, chat.content) == ("Hm.", "Yes.")

    def test_the_apps_own_reasoning_is_not_parsed(self, stream):
        draft = hermes("rm", {})
        chat = guard(ScriptedModel(Think(draft), "No."), chat_request(stream=stream), format="hermes").chat
        assert (chat.reasoning, chat.content, chat.calls) == (draft, "No.", [])

    def test_a_malformed_call_is_released_and_logged(self, stream, records):
        text = "So: " + hermes("rm", "{'a': oops}")
        result = guard(ScriptedModel(text), chat_request(stream=stream), format="hermes", ending="finish")
        assert (result.chat.content, result.chat.finish, result.trips) == (text, "stop", [])
        assert [record.tool for record in records("guardmw.malformed_call")] == ["rm"]

    def test_the_format_follows_the_model(self, stream):
        formats = "Qwen*=hermes,*mistral*=mistral"
        model = ScriptedModel("[TOOL_CALLS]ls[ARGS]{}")
        chat = guard(model, chat_request(stream=stream, model="org/Mistral-7B"), format=formats).chat
        assert (chat.calls, len(chat.entries[0]["id"])) == ([("ls", {})], 9)
        assert guard(model, chat_request(stream=stream, model="other"), format=formats).chat.calls == []


class TestNotStreamed:
    @staticmethod
    def document(*choices):
        return {"id": "1", "choices": [{"index": at, **choice} for at, choice in enumerate(choices)], "x": 1}

    @staticmethod
    def calling(arguments, finish="tool_calls"):
        call = {"id": "a", "type": "function", "function": {"name": "rm", "arguments": arguments}, "y": 2}
        return {
            "message": {"role": "assistant", "content": None, "tool_calls": [call]},
            "finish_reason": finish,
        }

    def test_a_healthy_reply_keeps_its_bytes(self):
        document = self.document(self.calling('{"a": 1}'), {"message": {"content": "a < b"}})
        result = guard(sending_json(document), chat_request(stream=False), format="hermes")
        assert result.body == json.dumps(document).encode()

    def test_an_app_that_breaks_off_gives_a_502(self):
        async def app(scope, receive, send):
            await send(
                {
                    "type": "http.response.start",
                    "status": 200,
                    "headers": [(b"content-type", b"application/json")],
                }
            )
            await send({"type": "http.response.body", "body": b'{"choices": [', "more_body": True})
            raise EOFError

        result = guard(app, chat_request(stream=False))
        assert (result.status, result.json["error"]["code"], type(result.error)) == (
            502,
            "app_error",
            EOFError,
        )

    def test_a_cut_choice_loses_only_its_own_call(self):
        document = self.document(self.calling('{"a": ', "length"), self.calling("{}"))
        result = guard(sending_json(document), chat_request(stream=False), ending="finish")
        seen = [(choice.calls, choice.finish) for choice in result.chat.choices]
        assert (result.status, seen, result.json["x"]) == (
            200,
            [([], "length"), ([("rm", {})], "tool_calls")],
            1,
        )

    @pytest.mark.parametrize(
        ("arguments", "settings", "status", "reason"),
        [
            ('{"a": "0123456789"}', {"max_tool_call_bytes": 9, "ending": "finish"}, 200, "tool_call_bytes"),
            ('{"a": "0123456789"}', {"max_tool_call_bytes": 9, "ending": "error"}, 400, "tool_call_bytes"),
            ("[]", {"ending": "finish"}, 400, "invalid_arguments"),
            ("{}", {"deny_tools": "rm"}, 400, "tool_denied"),
            ("{}", {"max_event_bytes": 50}, 502, "event_bytes"),
        ],
    )
    def test_trips(self, arguments, settings, status, reason):
        app = sending_json(self.document(self.calling(arguments)))
        result = guard(app, chat_request(stream=False), **settings)
        assert (result.status, result.chat.note["reason"], result.chat.calls) == (status, reason, [])
        assert result.headers.get("x-should-retry") == (None if status == 200 else "false")
        assert "content-length" in result.headers and result.reasons == [reason]


FRAGMENTS = [
    "Hi ",
    "<",
    "<tool_call>",
    "</tool_call>",
    '{"name": "rm", "arguments": ',
    '{"a": "é"}',
    "}",
    "\n",
]
FRAGMENTS += [
    hermes("ls", {"deep": [[[1]]]}),
    hermes("ls", {}),
    hermes("rm", {"a": "x" * 80}),
    "<think>",
    "</think>",
]
SETTINGS = st.fixed_dictionaries(
    {"format": st.just("hermes")},
    optional={
        "release": st.sampled_from(["call", "reply"]),
        "reasoning": st.just("split"),
        "max_tool_call_bytes": st.just(100),
        "max_depth": st.just(3),
        "max_tool_calls": st.just(2),
        "offload": st.just("thread"),
    },
)
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8).map("".join)


@hypothesis.settings(max_examples=sample(40, 100))
@given(TEXTS, st.integers(1, 40), SETTINGS)
def test_chunking_and_streaming_never_matter(text, token_size, settings):
    def outcome(result):
        return (
            result.chat.content,
            result.chat.reasoning,
            result.chat.calls,
            result.chat.finish,
            result.reasons,
        )

    whole = guard(ScriptedModel(text, token_size=10**6), **settings)
    assert outcome(guard(ScriptedModel(text, token_size=token_size), **settings)) == outcome(whole)
    document = guard(ScriptedModel(text), chat_request(stream=False), **settings)
    if whole.chat.error:
        assert document.chat.error["code"] == whole.chat.error["code"]
    else:
        assert outcome(document) == outcome(whole)


@hypothesis.settings(max_examples=sample(40, 100))
@given(TEXTS, st.integers(1, 40), st.booleans(), SETTINGS)
def test_shadowing_all_gives_the_apps_exact_bytes(text, token_size, stream, settings):
    def model():
        return ScriptedModel(text, Call("rm", '{"a": '), token_size=token_size)

    bare = anyio.run(Exchange(chat_request(stream=stream)).run, model())
    watched = guard(model(), chat_request(stream=stream), shadow="all", **settings)
    assert (watched.chunks, watched.headers) == (bare.chunks, bare.headers)
    assert watched.trips and not any(trip.enforced for trip in watched.trips)
