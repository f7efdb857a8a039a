"""Asking again: what is retried, what the model is told, and the one reply that the client sees."""

import json

import pytest

from guardmw import Deny
from guardmw.testing import Arguments, Call, Drop, OutOfTokens, RunAway, Sleep, Stall, Think
from tests.harness import DONE, chunk, event, hermes, sending
from tests.recovering import (
    GOOD,
    ask,
    attempts,
    both_forms,
    both_kinds_of_call,
    every_dialect,
    request_for,
    with_calls_in_pieces,
)
from tests.reliability.clock import virtual_time
from tests.reliability.streams import WITH_WHOLE_CALLS, history_member
from tests.thinning import thinned

pytestmark = [thinned("dialect", "stream"), virtual_time]

MALFORMED = hermes("rm", "{]")
REQUIRED = {"chat": "required", "responses": "required", "messages": {"type": "any"}}
USAGE = {"stream_options": {"include_usage": True}}

# The reason, the settings, and the script of a first attempt.
FAULTS = {
    "malformed_call": ({}, [MALFORMED]),
    "incomplete_call": ({}, ['<tool_call>{"name": "rm", "arguments": {"path": "/s']),
    "invalid_arguments": ({}, [Call("rm", '{"path": ]')]),
    "schema": ({"validate_arguments": True, "repair": "off"}, [Call("rm", {"path": 1})]),
    "tool_denied": ({"deny_tools": "rm"}, [hermes("rm", {})]),
    "tool_call_bytes": ({"max_tool_call_bytes": 100}, [Call("rm", {"path": "x" * 200})]),
    "depth": ({"max_depth": 3}, [hermes("rm", {"a": [[[[1]]]]})]),
    "whitespace": ({"max_whitespace_run": 8}, [Call("rm", "{" + " " * 20 + "}")]),
    "repetition": ({"max_repetition_bytes": 64, "shadow": "none"}, [Call("rm", {"path": "ab" * 100})]),
    "identical_calls": ({"max_identical_calls": 2}, [Call("rm", {"path": "a"})] * 3),
}


def fault(reason, dialect, stream):
    has_objects = dialect in WITH_WHOLE_CALLS or (dialect in ("messages", "interactions") and not stream)
    if has_objects and reason in ("invalid_arguments", "whitespace"):
        pytest.skip("such a reply has its arguments as an object")
    return FAULTS[reason]


def last_words(request):
    if "contents" in request:
        return "\n\n".join(part["text"] for part in request["contents"][-1]["parts"])
    content = request["messages"][-1]["content"] if "messages" in request else request["input"]
    return content if isinstance(content, str) else json.dumps(content)


@every_dialect
@both_forms
@pytest.mark.parametrize("reason", FAULTS)
def test_each_fault_gets_a_second_attempt(dialect, stream, reason, records):
    settings, script = fault(reason, dialect, stream)
    model = attempts(["On it. ", *script], ["On it. ", hermes(*GOOD)])
    outcome = ask(dialect, model, request_for(dialect, stream), retries=1, **settings)
    assert outcome.summary == ("On it. ", [GOOD], "normal", [])
    assert [(record.reason, record.attempt) for record in records("guardmw.retry")] == [(reason, 2)]
    first, second = model.replies
    assert last_words(second.request).startswith("Hi\n\n") and last_words(first.request) == "Hi"
    assert [reply.headers.get("x-guardmw-attempt") for reply in model.replies] == [None, "2"]
    prompt = history_member(dialect)
    assert {**first.request, prompt: None} == {**second.request, prompt: None}


@every_dialect
@both_forms
@both_kinds_of_call
@pytest.mark.parametrize("release", ["call", "reply", "stream"])
def test_a_failed_attempts_good_calls_never_go_out(dialect, stream, call, release, records):
    model = attempts([call("ls", {"path": "old"}), call("rm", {})], [call(*GOOD), call("ls", {"path": "b"})])
    outcome = ask(dialect, model, request_for(dialect, stream), retries=1, deny_tools="rm", release=release)
    assert outcome.summary == ("", [GOOD, ("ls", {"path": "b"})], "normal", [])
    assert records("guardmw.retry")[0].withheld == ["ls", "rm"]


@every_dialect
@both_forms
@pytest.mark.parametrize("reason", FAULTS)
def test_the_last_attempt_fails_as_a_single_one_does(dialect, stream, reason, records):
    settings, script = fault(reason, dialect, stream)
    request, script = request_for(dialect, stream), ["On it. ", *script]
    single = ask(dialect, attempts(script), request, **settings)
    model = attempts(script)
    assert ask(dialect, model, request, retries=2, **settings).summary == single.summary
    assert len(model.replies) == 3
    assert [record.attempt for record in records("guardmw.retry")] == [2, 3]


@every_dialect
@both_forms
@pytest.mark.parametrize("reason", ["malformed_call", "schema", "tool_denied"])
def test_usage_adds_up(dialect, stream, reason):
    settings, script = FAULTS[reason]
    request = request_for(dialect, stream, **USAGE)
    model = attempts(script, script, [hermes(*GOOD)])
    total = ask(dialect, model, request, retries=2, **settings).usage
    alone = [
        ask(dialect, attempts(steps), dict(reply.request), format="none").usage
        for steps, reply in zip([script, script, [hermes(*GOOD)]], model.replies, strict=True)
    ]
    assert total == tuple(map(sum, zip(*alone, strict=True)))


@with_calls_in_pieces
def test_a_runaway_is_stopped_at_once_and_billed_by_our_own_count(dialect):
    model = attempts([Call("rm", '{"path": "'), RunAway(Arguments("a b "))], [hermes(*GOOD)])
    request = request_for(dialect, **USAGE)
    outcome = ask(dialect, model, request, retries=1, max_tool_call_bytes=400, tokenizer=str.split)
    second_alone = ask(dialect, attempts([hermes(*GOOD)]), request).usage
    assert outcome.summary == ("", [GOOD], "normal", [])
    assert model.replies[0].stopped and model.replies[0].pulled < 120
    assert 190 <= outcome.usage[1] - second_alone[1] <= 210


@every_dialect
@pytest.mark.parametrize("rest", [Stall(), RunAway("more ")], ids=["silent", "endless"])
def test_a_failed_attempt_is_read_only_so_far(dialect, rest):
    model = attempts([MALFORMED, rest], [hermes(*GOOD)])
    assert ask(dialect, model, retries=1).summary == ("", [GOOD], "normal", [])
    assert model.replies[0].stopped


@pytest.mark.parametrize("token_size", [1, 3, 500])
@pytest.mark.parametrize(
    ("first", "second", "read"),
    [
        ("Let me look.", "Let me look.", "Let me look."),
        ("Let me look.\n", "\nLet me look.", "Let me look.\n"),
        ("Let me lo", "Let me look. Again.", "Let me look. Again."),
        ("Let me look. ", "Let me look.\nAgain.", "Let me look. \nAgain."),
        ("Here:", "Here:\n\n    indented", "Here:\n\n    indented"),
        ("Not safe.", "No", "Not safe.\n\nNo"),
        ("No\n", "Not safe.", "No\nNot safe."),
        ("Sure. It is $4.", "Sure. It is $40.", "Sure. It is $4.\n\nSure. It is $40."),
        ("One.", "    indented", "One.\n\n    indented"),
        ("```sh\nrm\n```\n", "```sh\nls\n```\n", "```sh\nrm\n```\n```sh\nls\n```\n"),
        ("", "Let me look.", "Let me look."),
        ("Let me look.", "", "Let me look."),
    ],
)
def test_text_is_left_out_only_if_it_repeats_all_that_the_client_has_read(token_size, first, second, read):
    model = attempts([first, Call("rm", {})], [second, Call(*GOOD)], token_size=token_size)
    assert ask("chat", model, retries=1, deny_tools="rm").summary == (read, [GOOD], "normal", [])


@every_dialect
@pytest.mark.parametrize(
    "end", [[], [Call(*GOOD)], [Stall()], [Drop()]], ids=["finish", "call", "trip", "end"]
)
def test_text_that_was_held_as_a_repeat_goes_out_however_the_reply_ends(dialect, end):
    model = attempts(["Not safe." + MALFORMED], ["No", *end], token_size=1)
    assert ask(dialect, model, retries=1, idle_timeout=0.2).text == "Not safe.\n\nNo"


@every_dialect
def test_a_third_attempt_is_compared_with_all_that_the_client_has_read(dialect):
    model = attempts(["One." + MALFORMED], ["One. Two." + MALFORMED], ["One. Two. Three." + hermes(*GOOD)])
    assert ask(dialect, model, retries=2).text == "One. Two. Three."


def test_nothing_is_left_out_after_more_text_than_is_kept():
    text = " ".join(map(str, range(30_000)))
    model = attempts([text, Call("rm", {})], [text], token_size=1000)
    assert ask("chat", model, retries=1, deny_tools="rm").text == f"{text}\n\n{text}"


@pytest.mark.parametrize("dialect", ["chat", "responses", "gemini", "ollama"])
def test_reasoning_and_prose_of_a_later_attempt_are_shown(dialect):
    model = attempts([Think("Hm."), "Yes.", Call("rm", {})], [Think("No?"), "I may not remove it."])
    outcome = ask(dialect, model, retries=1, deny_tools="rm")
    assert outcome.summary == ("Yes.\n\nI may not remove it.", [], "normal", [])
    assert b"No?" in outcome.exchange.body


@every_dialect
def test_text_goes_out_while_its_attempt_is_under_way(dialect):
    model = attempts(["Let me look.", Stall()], token_size=20)
    outcome = ask(dialect, model, retries=1, total_timeout=0.2)
    assert any(b"Let me look." in data for data in outcome.exchange.chunks[:-1])


@both_forms
@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (["It is a long sto", OutOfTokens()], {}),
        (["Hm", Stall()], {"total_timeout": 0.1}),
        (["a b c d e f g h"], {"tokenizer": str.split, "max_completion_tokens": 3}),
        ([Call("rm", {"path": "a"}), Call("rm", {"path": "b"})], {"max_tool_calls": 1}),
        ([Call("rm", {"path": "a"})], {"deny_tools": "rm", "shadow": "tool_denied"}),
        ([MALFORMED], {"shadow": "all"}),
        ([Call("rm", {})], {"on_call": lambda call: 1 / 0}),
    ],
)
def test_what_the_model_cannot_put_right_is_not_retried(stream, script, settings):
    request, model = request_for("chat", stream), attempts(script)
    with_retries = ask("chat", model, request, retries=2, **settings)
    assert with_retries.summary == ask("chat", attempts(script), request, **settings).summary
    assert len(model.replies) == 1


@with_calls_in_pieces
@both_forms
def test_a_required_call_that_does_not_come_is_asked_for(dialect, stream, records):
    request = request_for(dialect, stream, tool_choice=REQUIRED[dialect])
    assert ask(dialect, attempts(["No."], [Call(*GOOD)]), request, retries=1).calls == [GOOD]
    assert [record.reason for record in records("guardmw.retry")] == ["missing_call"]
    assert ask(dialect, attempts(["No."]), request, retries=1).summary == ("No.", [], "normal", [])


def test_a_refusal_is_an_answer_even_where_a_call_is_required(records):
    app = sending(chunk(role="assistant", refusal="I cannot."), chunk("stop"), DONE)
    ask("chat", app, request_for("chat", tool_choice="required"), retries=1)
    assert not records("guardmw.retry")


@every_dialect
@both_forms
def test_a_healthy_reply_is_the_same_with_recovery_on(dialect, stream):
    request, script = request_for(dialect, stream, **USAGE), [Think("Hm."), "Hello there."]
    events = []

    async def recording(scope, receive, send):
        async def record(message):
            events.append(message.get("body", b""))
            await send(message)

        await attempts(script)(scope, receive, record)

    outcome = ask(dialect, recording, request, retries=2, repair="on", on_call=lambda call: None)
    assert outcome.exchange.body == b"".join(events)


def test_the_model_hears_of_every_fault_and_sees_no_failed_call():
    model = attempts([Call("rm", {"path": 7654})], [Call("rm", {"path": "/etc"})], [Call(*GOOD)])

    def hook(call):
        return Deny("Only /tmp may be touched.") if call.arguments["path"] != "/tmp" else None

    assert ask("chat", model, retries=2, validate_arguments=True, on_call=hook, repair="off").calls == [GOOD]
    note = last_words(model.replies[2].request)
    assert "rm" in note and "#/properties/path/type" in note and "Only /tmp may be touched." in note
    assert "7654" not in note and "/etc" not in note and "REPAIR" not in note


def test_repair_is_tried_first(records):
    model = attempts([Call("ls", "{'path': '/tmp'}")])
    assert ask("chat", model, retries=1, repair="on").calls == [GOOD]
    assert len(model.replies) == 1


@every_dialect
def test_timers_and_token_budgets_span_the_attempts(dialect):
    slow = attempts([Sleep(0.2), MALFORMED])
    assert ask(dialect, slow, retries=50, total_timeout=0.5).exchange.reasons == ["total_timeout"]
    assert len(slow.replies) <= 3

    wordy = attempts(["a b c d e f g h ", Call("rm", {})])
    budget = {"tokenizer": str.split, "max_completion_tokens": 20}
    outcome = ask(dialect, wordy, retries=50, deny_tools="rm", **budget)
    assert (outcome.stop, outcome.exchange.reasons, len(wordy.replies)) == ("cut", ["completion_tokens"], 3)


def test_a_later_attempt_has_as_long_for_its_first_token():
    model = attempts([Call("rm", {})], [Sleep(0.2), Call(*GOOD)])
    outcome = ask("chat", model, retries=1, deny_tools="rm", idle_timeout=0.1)
    assert outcome.summary == ("", [GOOD], "normal", [])


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "ollama"])
def test_a_budget_that_ends_a_later_attempt_bills_all_of_them(dialect):
    request, settings = request_for(dialect, **USAGE), {"tokenizer": str.split, "max_completion_tokens": 100}
    words = [" ".join(map(str, range(200)))]
    alone = ask(dialect, attempts(words), request, **settings).usage
    model = attempts([Call("rm", {})], words)
    prompt, completion = ask(dialect, model, request, retries=1, deny_tools="rm", **settings).usage
    assert prompt > alone[0] and completion >= 100


def test_the_kept_request_counts_as_held():
    request = request_for("chat", messages=[{"role": "user", "content": "x" * 60_000}])
    script, limit = [Call("ls", {"path": " ".join(map(str, range(12_000)))})], {"max_held_bytes": 100_000}
    assert ask("chat", attempts(script, token_size=500), request, **limit).exchange.reasons == []
    outcome = ask("chat", attempts(script, token_size=500), request, retries=1, **limit)
    assert outcome.exchange.reasons == ["held_bytes"]


def test_a_later_attempt_takes_the_first_ones_id_and_keeps_its_own_other_members():
    def reply(id, content):
        top = {"id": id, "created": len(id), "tier": id}
        usage = {"prompt_tokens": 5, "completion_tokens": 2, "details": {"cached": 1, "audio": None}}
        last = event({**top, "object": "chat.completion.chunk", "choices": [], "usage": usage})
        return sending(
            chunk(role="assistant", top=top),
            chunk(content=content, top=top),
            chunk("stop", top=top),
            last,
            DONE,
        )

    apps = [reply("a", MALFORMED), reply("bb", "Sorry.")]

    async def app(*arguments):
        await apps.pop(0)(*arguments)

    *_, text, _, last = chunks = ask("chat", app, retries=1).exchange.chat.chunks
    assert {(each["id"], each["created"]) for each in chunks} == {("a", 1)}
    assert text["tier"] == "bb"
    assert last["usage"] == {
        "prompt_tokens": 10,
        "completion_tokens": 4,
        "details": {"cached": 2, "audio": None},
    }
