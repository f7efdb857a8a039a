"""MAX_REPEATED_TURNS, and where the note of a retry goes in the conversation."""

import json

import pytest

from guardmw.testing import Call
from tests.core.conversations import USER, turn
from tests.recovering import (
    GOOD,
    ask,
    attempts,
    both_kinds_of_call,
    every_dialect,
    request_for,
    with_calls_in_pieces,
)
from tests.reliability.streams import history_member
from tests.thinning import thinned

pytestmark = thinned("dialect", "stream")

ANSWER = {"role": "assistant", "content": "Done."}
GEMINI_FORMS = {
    "Hi": {"role": "user", "parts": [{"text": "Hi"}]},
    "Done.": {"role": "model", "parts": [{"text": "Done."}]},
}
STEPS = {"Hi": {"type": "user_input", "content": "Hi"}, "Done.": {"type": "model_output"}}


def conversation(dialect, *turns):
    messages = [
        message for each in turns for message in ([each] if isinstance(each, dict) else turn(dialect, *each))
    ]
    if dialect == "gemini":
        contents = [GEMINI_FORMS.get(each.get("content"), each) for each in [USER, *messages]]
        return request_for(dialect, contents=contents)
    if dialect == "interactions":
        return request_for(
            dialect, input=[STEPS.get(each.get("content"), each) for each in [USER, *messages]]
        )
    return request_for(dialect, **{history_member(dialect): [USER, *messages]})


SAME = [(*GOOD, "empty")]
OTHER, THIRD = [("rm", {}, "busy")], [("ls", {"path": "/"}, "tmp")]


@every_dialect
@both_kinds_of_call
@pytest.mark.parametrize(
    ("turns", "trips"),
    [
        ([SAME] * 3, True),
        ([[("rm", {}, "ok")], *[SAME] * 3], True),
        ([SAME, [("rm", {}, "ok"), *SAME], SAME], True),
        ([SAME, SAME, USER, SAME], True),
        ([SAME] * 2, False),
        ([SAME * 3], False),
        ([SAME, SAME, [(*GOOD, "a.txt")]], False),
        ([SAME, [("ls", {"path": "/"}, "empty")], SAME, SAME], False),
        ([SAME, SAME, ANSWER, USER, SAME], False),
        ([SAME, SAME, SAME, ANSWER, USER], False),
        ([[("rm", GOOD[1], "empty")]] * 3, False),
    ],
)
def test_a_call_that_keeps_getting_the_same_result_is_stopped(dialect, call, turns, trips):
    request = conversation(dialect, *turns)
    outcome = ask(dialect, attempts([call(*GOOD)]), request, max_repeated_turns=3, ending="finish")
    assert outcome.summary == (("", [], "error", ["repeated_turns"]) if trips else ("", [GOOD], "normal", []))


@pytest.mark.parametrize(
    ("turns", "limit", "trips"),
    [
        ([SAME, OTHER] * 3, 3, True),
        ([SAME, OTHER, THIRD] * 3, 3, True),
        ([SAME, OTHER] * 2, 1, True),
        ([SAME, OTHER], 1, False),
        ([SAME, OTHER] * 2, 3, False),
        ([OTHER, SAME] * 3, 3, False),
        ([SAME, OTHER, SAME, THIRD, SAME, [("rm", {}, "done")]], 3, False),
        ([SAME, OTHER, THIRD, THIRD] * 3, 3, False),
        ([one for n in range(3) for one in (SAME, [("rm", {"path": n}, "done"), *THIRD])], 3, False),
    ],
)
def test_a_call_that_begins_yet_another_round_of_a_cycle_is_stopped(turns, limit, trips):
    outcome = ask("chat", attempts([Call(*GOOD)]), conversation("chat", *turns), max_repeated_turns=limit)
    assert outcome.exchange.reasons == (["repeated_turns"] if trips else [])


@with_calls_in_pieces
def test_a_cache_marker_does_not_make_another_result(dialect):
    part = {"type": "text", "text": "empty"}
    results = ["empty", [part], [{**part, "cache_control": {"type": "ephemeral"}}]]
    request = conversation(dialect, *([(*GOOD, result)] for result in results))
    assert ask(dialect, attempts([Call(*GOOD)]), request, max_repeated_turns=3, ending="finish").calls == []


def test_a_message_between_a_call_and_its_result_belongs_to_that_turn():
    *before, result = turn("responses", *SAME)
    request = conversation("responses", *[*before, ANSWER, result] * 2)
    outcome = ask("responses", attempts([Call(*GOOD)]), request, max_repeated_turns=2, ending="finish")
    assert outcome.calls == []


@every_dialect
def test_spacing_and_the_order_of_keys_do_not_make_another_call(dialect):
    request = conversation(dialect, [("ls", {"path": "é", "depth": 1}, "")])
    outcome = ask(dialect, attempts([Call("ls", '{"depth":1,"path":"é"}')]), request, max_repeated_turns=1)
    assert [(trip.reason, trip.limit, trip.seen) for trip in outcome.exchange.trips] == [
        ("repeated_turns", 1, 2)
    ]


@every_dialect
def test_a_model_in_a_loop_is_asked_to_do_something_else(dialect):
    model = attempts([Call(*GOOD)], ["It is empty."])
    outcome = ask(dialect, model, conversation(dialect, SAME, SAME), max_repeated_turns=2, retries=1)
    assert outcome.summary == ("It is empty.", [], "normal", [])


@every_dialect
def test_junk_in_the_conversation_is_no_turn(dialect):
    junk = [
        None,
        3,
        [],
        {"role": [], "content": [None], "tool_calls": [{"function": 1}], "type": {}, "parts": [1]},
    ]
    request = request_for(dialect, **{history_member(dialect): junk})
    assert ask(dialect, attempts([Call(*GOOD)]), request, max_repeated_turns=1).calls == [GOOD]


def asked_again(dialect, messages, **settings):
    member = history_member(dialect)
    model = attempts([Call("rm", {})], ["Fine."])
    ask(dialect, model, request_for(dialect, **{member: messages}), retries=1, deny_tools="rm", **settings)
    return model.replies[1].request[member]


@with_calls_in_pieces
def test_the_note_joins_the_users_last_message(dialect):
    image = {"type": "image", "source": {"data": "AAAA"}}
    *earlier, last = asked_again(dialect, [USER, ANSWER, {"role": "user", "name": "A", "content": [image]}])
    assert earlier == [USER, ANSWER] and last["name"] == "A" and last["content"][0] == image
    assert last["content"][1]["type"] == ("input_text" if dialect == "responses" else "text")
    assert "rm" in last["content"][1]["text"]


NOTE = (
    "Note: your previous reply was discarded. "
    "Your call to rm was refused. Do not make it again; find another way."
)


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "ollama", "interactions"])
def test_the_note_goes_at_the_end_of_the_last_result(dialect):
    def ending_in(result):
        return conversation(dialect, SAME, [*OTHER, (*GOOD, result)])[history_member(dialect)]

    assert asked_again(dialect, ending_in("a.txt")) == ending_in(f"a.txt\n\n{NOTE}")


@pytest.mark.parametrize(
    ("response", "noted"),
    [
        ({"output": "a.txt"}, {"output": f"a.txt\n\n{NOTE}"}),
        ({"error": {"code": 2}}, {"error": {"code": 2, "guardmw_note": NOTE}}),
        ({"path": "a.txt"}, {"path": "a.txt", "guardmw_note": NOTE}),
    ],
)
def test_the_note_goes_into_what_gemini_takes_for_the_result(response, noted):
    def ending_in(response):
        result = {"function_response": {"name": "ls", "response": response}}
        return [*conversation("gemini", SAME)["contents"][:-1], {"role": "user", "parts": [result]}]

    assert asked_again("gemini", ending_in(response)) == ending_in(noted)


def test_a_system_message_at_the_end_stays_as_it_is():
    system = {"role": "system", "content": "Be brief."}
    assert asked_again("messages", [USER, system]) == [USER | {"content": f"Hi\n\n{NOTE}"}, system]


def test_an_output_that_is_no_text_takes_no_note():
    screenshot = {"type": "computer_call_output", "call_id": "c", "output": {"image_url": "data:"}}
    assert asked_again("responses", [USER, screenshot]) == [USER | {"content": f"Hi\n\n{NOTE}"}, screenshot]


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "gemini", "ollama"])
def test_a_result_that_has_become_text_still_ends_in_its_tag(dialect):
    messages = conversation(dialect, SAME)[history_member(dialect)]
    assert f'{NOTE}\\n</tool_response>"' in json.dumps(asked_again(dialect, messages, backend="prompt")[-1])


@with_calls_in_pieces
def test_a_reply_that_the_client_has_begun_stays_last(dialect):
    question, last = asked_again(dialect, [USER, ANSWER])
    assert last == ANSWER and question["content"].startswith("Hi\n\n")


@pytest.mark.parametrize("kind", ["tool_reference", "search_result"])
def test_the_note_follows_a_result_in_which_anthropic_takes_no_text(kind):
    result = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": kind}]}
    [last] = asked_again("messages", [{"role": "user", "content": [result]}])
    assert last["content"] == [result, {"type": "text", "text": NOTE}]
