"""Caps, holding, runaway checks and tool policy, on raw and structured calls alike."""

import json
import sysconfig
from pathlib import Path

import pytest

from guardmw import Reason, Settings, count_tokens
from guardmw.core.opening import AppExit
from guardmw.testing import Arguments, Call, Crash, Drop, OutOfTokens, RunAway, ScriptedModel, Stall
from guardmw.violations import Violation
from tests.harness import DATA, DONE, chat_request, chunk, guard, hermes, piece, sending, tool
from tests.recovering import GOOD, ask, attempts
from tests.reliability.clock import virtual_time
from tests.reliability.offline import Offline
from tests.reliability.streams import request_in
from tests.thinning import thinned
from tests.tokenizers import count_at_once, real_tokenizer

pytestmark = virtual_time

JSON_SUITE = Path(__file__).parents[3] / "shared" / "json-suite" / "parsing.jsonl"


class Raw:
    call = staticmethod(hermes)
    more = str

    @staticmethod
    def begin(name, arguments=""):
        return f'<tool_call>{{"name": "{name}", "arguments": {arguments}'


class Structured:
    call = begin = Call
    more = Arguments


@pytest.fixture(params=[Raw, Structured])
def write(request):
    return request.param


def run(*steps, request=None, token_size=4, **settings):
    return guard(ScriptedModel(*steps, token_size=token_size), request, **{"format": "hermes", **settings})


@pytest.mark.parametrize("offload", ["auto", "thread"])
@pytest.mark.parametrize(
    ("opening", "more", "settings", "reason"),
    [
        ('{"a": "', "abcd", {"max_tool_call_bytes": 500}, "tool_call_bytes"),
        ('{"a": "', "潮", {"max_tool_call_bytes": "64KiB,r*=500"}, "tool_call_bytes"),
        ('{"a": ', "[", {}, "depth"),
        ('{"a": ', " \n", {}, "whitespace"),
        ('{"a": "', "again ", {"shadow": "none", "max_repetition_bytes": 256}, "repetition"),
        ('{"a": "', "abcd", {"max_held_bytes": 2000}, "held_bytes"),
        ('{"a": "', "abcd", {"parse_budget": "0.2ms"}, "parse_budget"),
    ],
)
@thinned
def test_a_runaway_call_gets_the_soft_ending(write, opening, more, settings, reason, offload, records):
    steps = ["Text. ", write.call("ls", {}), write.begin("rm", opening), RunAway(write.more(more))]
    if reason == "parse_budget":
        steps[1:2] = []  # on a slow machine the budget may not last for it
    model = ScriptedModel(*steps)
    result = guard(model, format="hermes", offload=offload, ending="finish", **settings)
    chat, (trip,) = result.chat, result.trips
    assert (trip.reason, trip.enforced, len(records())) == (reason, True, 1)
    assert trip.seen > trip.limit
    assert (chat.finish, chat.done, result.complete, model.replies[0].stopped) == ("length", True, True, True)
    if reason != "parse_budget":
        assert (chat.content, chat.calls) == ("Text. ", [("ls", {})])
        assert chat.note.pop("request_id") == trip.request_id
        assert chat.note == {"reason": reason, "limit": trip.limit, "seen": trip.seen, "tool": "rm"}


@pytest.mark.parametrize("token_size", [1, 5, 999])
def test_the_size_cap_is_exact_and_counts_utf8_bytes(write, token_size):
    text = '{"a": "潮潮潮"}'
    size = len((Raw.begin("rm", text) + "}" if write is Raw else text).encode())
    steps = ["Prose never counts. " * 9, write.call("rm", text), write.call("rm", text)]
    assert len(run(*steps, max_tool_call_bytes=size, token_size=token_size).chat.calls) == 2
    result = run(*steps, max_tool_call_bytes=size - 1, token_size=token_size, ending="finish")
    assert (result.chat.calls, result.reasons) == ([], ["tool_call_bytes"])


def test_a_tool_may_have_more_room(write):
    big = {"a": "x" * 300}
    steps = write.call("write_file", big), write.call("rm", big)
    result = run(*steps, max_tool_call_bytes="100,write_*=1KiB", ending="finish")
    assert (result.chat.calls, result.trips[0].limit) == ([("write_file", big)], 100)


def test_depth_is_that_of_the_arguments(write):
    assert run(write.call("rm", {"a": [[]]}), max_depth=3).trips == []
    assert run(write.call("rm", {"a": [[[]]]}), max_depth=3).reasons == ["depth"]


@pytest.mark.parametrize(
    ("settings", "reason", "released"),
    [
        ({}, "identical_calls", 16),
        ({"max_identical_calls": None}, "tool_calls", 128),
        ({"release": "reply"}, "identical_calls", 0),
    ],
)
def test_a_flood_of_calls_gets_the_error_ending(write, settings, reason, released):
    result = run(RunAway(write.call("ls", {"a": 1})), token_size=30, **settings)
    assert (result.chat.error["code"], len(result.chat.calls), result.reasons) == (reason, released, [reason])


def test_identical_calls_must_be_in_a_row(write):
    assert len(run(*[write.call("ls", {}), write.call("rm", {})] * 20, token_size=30).chat.calls) == 40


@pytest.mark.parametrize("release", ["call", "reply", "stream"])
@pytest.mark.parametrize("cut", [OutOfTokens(), Drop(), Crash(), Stall()])
@pytest.mark.parametrize("so_far", ["", '{"pa', '{"path": "/srv/app'])
@thinned("cut", "release")
def test_half_a_call_is_never_runnable(write, so_far, cut, release):
    timeout = 0.1 if cut == Stall() else None
    steps = write.call("ls", {}), write.begin("rm", so_far), cut
    result = run(*steps, release=release, idle_timeout=timeout, ending="finish")
    chat, (trip,) = result.chat, result.trips
    assert (trip.reason, trip.tool) == ("idle_timeout" if timeout else "incomplete_call", "rm")
    assert trip.withheld == (("ls", "rm") if release == "reply" else ("rm",))
    assert isinstance(result.error, RuntimeError) == (cut == Crash())
    if release == "stream" or cut == Crash():
        assert chat.error["code"] == trip.reason
    else:
        assert (chat.finish, chat.done) == ("length", True)
    if release != "stream":
        assert chat.calls == ([("ls", {})] if release == "call" else [])


def test_streaming_release_sends_pieces(write):
    chat = run(write.call("rm", {"path": "x" * 40}), release="stream").chat
    assert chat.calls == [("rm", {"path": "x" * 40})] and len(chat.chunks) > 10


def test_a_shown_call_that_proves_malformed_gets_the_error_ending():
    assert run(hermes("rm", '{"a": oops}'), release="stream").chat.error["code"] == "invalid_arguments"


def test_a_whole_call_goes_out_while_the_app_is_silent(write):
    result = run(write.call("ls", {"a": 1}), Stall(), total_timeout=0.8, heartbeat=0.5)
    assert result.body.index(b'"tool_calls"') < result.body.index(b": keep-alive")


def test_a_trip_lets_out_text_that_was_waiting():
    assert run("a <tool", Stall(), idle_timeout=0.1).chat.content == "a <tool"


def test_a_trip_lets_out_a_whole_call_that_was_waiting_for_what_follows():
    result = run("[TOOL_CALLS]ls[ARGS]{}", Stall(), format="mistral", idle_timeout=0.1, ending="finish")
    assert (result.chat.calls, result.chat.finish, result.trips[0].withheld) == ([("ls", {})], "length", ())


def test_the_error_ending_may_be_chosen(write):
    chat = run(write.call("rm", {"a": "x" * 99}), max_tool_call_bytes=64, ending="error").chat
    assert (chat.error["code"], chat.note["tool"], chat.finish) == ("tool_call_bytes", "rm", None)


@pytest.mark.parametrize("token_size", [1, 99])
@pytest.mark.parametrize(
    "arguments", ["[]", '"a"', "true", "{'a': 1}", '{"a": NaN}', '{"a": 1}{"b": 2}', '{"a": 1,}']
)
def test_invalid_arguments_are_not_repaired(arguments, token_size):
    chat = run(Call("rm", arguments), token_size=token_size, repair="off", ending="finish").chat
    assert (chat.entries, chat.error["code"]) == ([], "invalid_arguments")


def test_a_raw_control_character_is_escaped(write):
    assert run(write.call("rm", '{"a": "x\n\ty"}')).chat.calls == [("rm", {"a": "x\n\ty"})]


def test_json_that_was_closed_too_early_is_not_run():
    text = hermes("rm", '{"path": "/srv"}}, "dry_run": true}')
    chat = run(text, ending="finish").chat
    assert (chat.calls, chat.content) == ([], text)


def test_a_call_needs_a_name():
    assert guard(sending(piece("{}", id="x"), chunk("stop"), DONE)).reasons == ["invalid_arguments"]


@pytest.mark.skipif(not JSON_SUITE.exists(), reason="JSONTestSuite's cases are not beside the project")
def test_json_suite(write):
    for case in map(json.loads, JSON_SUITE.read_bytes().splitlines()):
        arguments = f'{{"v": {case["text"]}}}'
        settings = {"max_depth": None, "repair": "off", "ending": "finish"}
        entries = run(write.call("rm", arguments), token_size=3, **settings).chat.entries
        released = [entry["function"]["arguments"] for entry in entries]
        if case["valid"]:
            assert released == [arguments], case["name"]
        elif released:  # a raw control character is the one fault that is repaired
            assert json.loads(released[0], parse_constant=pytest.fail) == json.loads(arguments, strict=False)


def shared_cases():
    lines = [
        line for path in sorted((DATA / "cases").glob("*.jsonl")) for line in path.read_bytes().splitlines()
    ]
    return [pytest.param(case, id=case["id"]) for case in map(json.loads, lines)]


@pytest.mark.parametrize("case", shared_cases())
def test_every_case_through_the_middleware(case):
    for stream in (True, False):
        request = chat_request(tools=case["tools"], stream=stream)
        result = run(case["text"], request=request, format=case["format"], ending="finish", repair="off")
        assert (result.chat.content.strip(), result.trips) == (case["content"], [])
        assert result.chat.calls == [(call["name"], call["arguments"]) for call in case["calls"]]


def test_source_files_cause_no_trip():
    """benchmarks/false_trips.py runs the whole standard library."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[::12]:
        source = path.read_text(encoding="utf-8")
        result = run(
            source, hermes("rm", {"a": source}), Call("rm", {"b": source}), token_size=1500, shadow="none"
        )
        assert (result.trips, result.chat.calls) == ([], [("rm", {"a": source}), ("rm", {"b": source})]), path


class TestPolicy:
    @pytest.mark.parametrize(
        ("settings", "name", "denied"),
        [
            ({"allow_tools": "declared"}, "rm", False),
            ({"allow_tools": "declared"}, "shell", True),
            ({"allow_tools": "declared,sh*"}, "shell", False),
            ({"allow_tools": "ls"}, "rm", True),
            ({"allow_tools": []}, "rm", True),
            ({"deny_tools": "R?"}, "rm", True),
            ({"allow_tools": "*", "deny_tools": ["rm"]}, "rm", True),
        ],
    )
    def test_names(self, write, settings, name, denied):
        result = run(write.call(name, {}), ending="finish", **settings)
        assert (result.reasons, len(result.chat.calls)) == ((["tool_denied"], 0) if denied else ([], 1))

    def test_the_name_is_enough(self, write):
        result = run(write.begin("rm"), Stall(), deny_tools="rm", release="stream")
        assert (result.chat.error["code"], result.chat.entries) == ("tool_denied", [])

    @pytest.mark.parametrize("stream", [True, False])
    def test_schemas(self, write, stream):
        request = chat_request(stream=stream, tools=[tool("rm", properties={"n": {"type": "integer"}})])
        steps = [write.call("rm", {"n": 1}), write.call("other", {"n": "x"})]
        assert len(run(*steps, request=request, validate_arguments=True).chat.calls) == 2
        result = run(*steps, write.call("rm", {"n": "secret"}), request=request, validate_arguments=True)
        assert (result.chat.error["code"], len(result.chat.calls)) == ("schema", 2 if stream else 0)
        assert b"secret" not in result.body and "/properties/n" in result.trips[0].detail

    @pytest.mark.parametrize("is_async", [False, True])
    def test_settings_for_a_request(self, write, is_async):
        def choose(scope, model):
            return Settings(format="hermes", deny_tools="rm") if model == "strict" else None

        async def choose_later(scope, model):
            return choose(scope, model)

        for model, reasons in [("strict", ["tool_denied"]), ("other", [])]:
            chooser = choose_later if is_async else choose
            assert (
                run(write.call("rm", {}), request=chat_request(model=model), settings_for=chooser).reasons
                == reasons
            )


class TestShadow:
    def test_a_shadowed_reason_is_logged_once_and_changes_nothing(self, write, records):
        calls = [write.call("rm", {"a": [[[n]]]}) for n in range(3)]
        result = run(*calls, max_depth=2, deny_tools="rm", shadow="depth,tool_denied")
        assert (len(result.chat.calls), result.chat.finish, result.chat.note) == (3, "tool_calls", None)
        assert [(record.reason, record.enforced) for record in records()] == [
            ("tool_denied", False),
            ("depth", False),
        ]

    def test_repetition(self):
        result = run("again " * 4000, shadow="repetition")
        assert (result.chat.content, result.chat.finish) == ("again " * 4000, "stop")
        assert [(trip.reason, trip.enforced) for trip in result.trips] == [("repetition", False)]

    def test_invalid_arguments_go_out_as_written(self):
        chat = run(Call("rm", "{'a': 1}"), shadow="invalid_arguments", repair="off").chat
        assert chat.entries[0]["function"]["arguments"] == "{'a': 1}"

    def test_a_timer(self):
        chunks = [chunk(content="a"), chunk("stop"), DONE]
        result = guard(sending(chunks[0], 0.3, *chunks[1:]), idle_timeout=0.05, shadow="idle_timeout")
        assert (result.body, result.reasons) == (b"".join(chunks), ["idle_timeout"])

    def test_all_sends_no_keep_alive_and_refuses_no_request(self):
        chunks = [chunk(content="a"), chunk("stop"), DONE]
        app = sending(chunks[0], 0.2, *chunks[1:])
        assert guard(app, shadow="all", heartbeat=0.02, total_timeout=0.05).body == b"".join(chunks)
        result = run("Hi", shadow="all", max_request_bytes=10)
        assert (result.chat.content, result.reasons) == ("Hi", ["request_bytes"])


class TestTokens:
    words = staticmethod(str.split)

    def test_a_long_prompt_is_refused_before_the_app_runs(self):
        model = ScriptedModel("Hi")
        request = chat_request(messages=[{"role": "user", "content": "word " * 50}], tools=None)
        assert guard(model, request, tokenizer=self.words, max_prompt_tokens=50).status == 200
        result = guard(model, request, tokenizer=self.words, max_prompt_tokens=49)
        assert (result.status, result.json["error"]["code"], len(model.replies)) == (400, "prompt_tokens", 1)

    def test_tools_count_and_images_do_not(self):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A A " * 500}}
        request = chat_request(
            messages=[{"role": "user", "content": [image, {"type": "text", "text": "a b"}]}]
        )
        result = run("Hi", request=request, tokenizer=self.words, max_prompt_tokens=1, shadow="prompt_tokens")
        assert result.trips[0].seen == count_tokens(request, self.words) == 4

    @pytest.mark.parametrize("token_size", [3, 9999])
    def test_the_completion_budget_and_its_usage(self, token_size):
        spec = real_tokenizer("gpt2")
        text = "".join(f"The tide turned on day {n}. " for n in range(99))
        request = chat_request(stream_options={"include_usage": True})
        total = count_at_once(spec, text)
        assert run(text, token_size=token_size, tokenizer=spec, max_completion_tokens=total).trips == []
        assert run(text, tokenizer=spec, max_completion_tokens=total - 1).reasons == ["completion_tokens"]
        chat = run(
            text, request=request, token_size=token_size, tokenizer=spec, max_completion_tokens=100
        ).chat
        assert (chat.finish, chat.usage["prompt_tokens"]) == ("length", count_tokens(request, spec))
        assert 95 <= count_at_once(spec, chat.content) <= 100 < chat.usage["completion_tokens"] <= 105

    def test_arguments_count(self, write):
        steps = [write.begin("rm", '{"a": "'), RunAway(write.more("word "))]
        result = run(*steps, tokenizer=self.words, max_completion_tokens=50, ending="finish")
        assert (result.reasons, result.chat.calls, result.chat.usage) == (["completion_tokens"], [], None)


def test_a_call_that_the_server_sent_twice_counts_once_as_identical():
    script = [hermes(*GOOD), Call(*GOOD)]
    assert ask("chat", attempts(script), max_identical_calls=1).summary == ("", [GOOD], "normal", [])


def test_a_blocked_last_write_is_timed_after_an_interruption_that_came_too_late():
    reply = Offline("chat", request_in("chat"), Settings(offload="thread", send_timeout=5))
    reply.feed(chunk("stop", content="Hi"))
    core = reply.reply
    core.receive_end(b"", AppExit.ENDED, 1)
    job = core.actions.popleft()
    while job.step():
        pass
    core.interrupt(Violation(Reason.HELD_BYTES))
    core.resume(1)
    reply.times.write_began = 1
    reply.wait(6)
    assert [violation.reason for violation in reply.violations] == ["send_timeout"]
