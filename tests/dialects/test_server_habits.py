"""Servers garble healthy calls in known ways. By default the client gets each call once."""

import json

import pytest

from tests.dialects.apis import (
    CHAT,
    MESSAGES,
    RESPONSES,
    Calls,
    Says,
    Thinks,
    each_api,
    each_delivery,
    each_release,
    either_form,
    pieces,
)
from tests.harness import DATA, DONE, chat_request, chunk, event, guard, hermes, piece, sending, tool
from tests.reliability.clock import virtual_time

CASES = [json.loads(line) for line in (DATA / "wire.jsonl").read_text(encoding="utf-8").splitlines()]
ARGUMENTS = '{"path": "/tmp/old"}'
RM = ("rm", {"path": "/tmp/old"})
IN_TEXT = pieces(hermes(*RM))
ENTRY = {"id": "call_1", "type": "function", "function": {"name": "rm", "arguments": ARGUMENTS}}

HABITS = {
    "a placeholder with the name": Calls("rm", *pieces(ARGUMENTS), first="{}", final=ARGUMENTS),
    "a placeholder after the name": Calls("rm", "{}", *pieces(ARGUMENTS), final=ARGUMENTS),
    "a placeholder, then all at once": Calls("rm", ARGUMENTS, first="{}", final=ARGUMENTS),
    "replayed": Calls("rm", *pieces(ARGUMENTS), ARGUMENTS, final=ARGUMENTS),
    "whole twice": Calls("rm", ARGUMENTS, ARGUMENTS, final=ARGUMENTS),
    "cumulative": Calls("rm", ARGUMENTS[:4], ARGUMENTS[:13], ARGUMENTS, final=ARGUMENTS),
}
each_habit = pytest.mark.parametrize("call", HABITS.values(), ids=HABITS)
held = pytest.mark.parametrize(
    "delivery", [{"release": "call"}, {"release": "reply"}, {"stream": False}], ids=["call", "reply", "whole"]
)


def outcome(api, result):
    seen = api.read(result)
    return seen.calls, seen.finish, result.reasons


def withheld(records):
    return [record.tool for record in records("guardmw.withheld_call")]


@pytest.mark.parametrize("release", ["call", "reply"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_cases(case, release):
    app = sending(*(DONE if data == "[DONE]" else event(data) for data in case["events"]))
    result = guard(app, case["request"], release=release, **case.get("settings", {}))
    calls = [(call["name"], call["arguments"]) for call in case["calls"]]
    assert (result.reasons, result.chat.calls, result.chat.finish) == ([], calls, case["finish"])


@each_api()
@each_release
@each_habit
def test_garbled_arguments_are_mended(api, call, release):
    assert outcome(api, api.ask(call, release=release)) == ([RM], "calls", [])


@each_habit
def test_garbled_arguments_are_mended_where_the_closing_events_repeat_them(call):
    joined = Calls("rm", *call.tokens, first=call.first)
    assert outcome(RESPONSES, RESPONSES.ask(joined)) == ([RM], "calls", [])


@each_api()
@virtual_time
def test_a_placeholder_outlasts_a_silence(api):
    call = Calls("rm", 0.4, ARGUMENTS, first="{}", final=ARGUMENTS)
    assert outcome(api, api.ask(call)) == ([RM], "calls", [])


@each_api()
@each_release
def test_a_placeholder_that_nothing_follows_is_the_arguments(api, release):
    assert outcome(api, api.ask(Calls("ls", first="{}"), release=release)) == ([("ls", {})], "calls", [])


@each_api()
@pytest.mark.parametrize("cut", ["dropped", "stalled"])
@virtual_time
def test_a_placeholder_is_not_released_if_the_reply_is_cut(api, cut):
    steps = api.stream(Calls("rm", 30, first="{}"))
    app = sending(*steps[: steps.index(30) + (cut == "stalled")])
    result = guard(app, api.exchange(), idle_timeout=0.4, stop_grace=0.01, ending="finish")
    reason = "incomplete_call" if cut == "dropped" else "idle_timeout"
    assert outcome(api, result) == ([], "cut", [reason])


def test_a_placeholder_is_not_released_at_the_token_limit():
    assert outcome(CHAT, CHAT.ask(Calls("rm", first="{}"), finish="cut", ending="finish")) == (
        [],
        "cut",
        ["incomplete_call"],
    )


@each_api()
@each_release
@pytest.mark.parametrize(
    "tokens",
    [
        ['{"a":', '{"a":1}}'],
        ['{"a":', '{"a":', '{"a":', "1}}}"],
        ['{"a":[', '{"a":[]}', "]}"],
        ['{"a":', "{}", "}"],
        ['{"a":', "null", "}"],
        ['{"', '{"', ": 1}"],
    ],
    ids=" ".join,
)
def test_valid_fragments_that_look_garbled_keep_their_meaning(api, tokens, release):
    expected = [("rm", json.loads("".join(tokens)))]
    assert outcome(api, api.ask(Calls("rm", *tokens), release=release)) == (expected, "calls", [])


@each_api()
def test_cumulative_arguments_that_look_valid_at_first_are_mended(api):
    call = Calls("rm", '{"path": ', '{"path": "/tmp', ARGUMENTS, final=ARGUMENTS)
    assert outcome(api, api.ask(call)) == ([RM], "calls", [])


@each_api()
@pytest.mark.parametrize("tokens", [[ARGUMENTS[:4], ARGUMENTS[:13]], ["{}", ARGUMENTS[:13]]], ids=" ".join)
def test_mending_never_completes_a_cut_call(api, tokens):
    result = api.ask(Calls("rm", *tokens, final=tokens[-1]), finish="cut", ending="finish")
    assert outcome(api, result) == ([], "cut", ["incomplete_call"])


@each_api()
def test_other_arguments_after_whole_ones_are_not_a_replay(api):
    result = api.ask(Calls("rm", ARGUMENTS, '{"path": "/srv"}'))
    assert (result.reasons, b"/srv" in result.body) == (["invalid_arguments"], False)


@each_api()
def test_the_cap_counts_cumulative_arguments_once(api):
    arguments = json.dumps({"path": "/tmp/" + "old/" * 20})
    call = Calls("rm", *(arguments[:end] for end in range(4, len(arguments), 7)), arguments, final=arguments)
    assert outcome(api, api.ask(call, max_tool_call_bytes=300))[1:] == ("calls", [])
    assert outcome(api, api.ask(call, max_tool_call_bytes=60, ending="finish")) == (
        [],
        "cut",
        ["tool_call_bytes"],
    )


@each_api()
def test_the_schema_sees_the_mended_arguments(api):
    request = {"tools": [api.tool("rm", required=["path"])]}
    result = api.ask(HABITS["a placeholder with the name"], request=request, validate_arguments=True)
    assert outcome(api, result) == ([RM], "calls", [])


@each_api()
@each_delivery
@pytest.mark.parametrize("tokens", [["null"], ["nu", "ll"]], ids=" ".join)
def test_null_means_no_arguments(api, tokens, delivery):
    assert outcome(api, api.ask(Calls("ls", *tokens), **delivery)) == ([("ls", {})], "calls", [])


@each_api()
@pytest.mark.parametrize("arguments", ["nul", "nullish", "[]", "0"])
def test_nothing_else_means_no_arguments(api, arguments):
    result = api.ask(Calls("ls", arguments))
    assert result.trips and b'"ls"' not in result.body.partition(b'"guardmw"')[0]


@each_api()
@held
def test_a_call_told_twice_under_one_id_goes_out_once(api, delivery, records):
    result = api.ask(Calls("rm", ARGUMENTS), Calls("rm", *pieces(ARGUMENTS)), **delivery)
    assert outcome(api, result) == ([RM], "calls", [])
    assert (api.read(result).ids, withheld(records)) == (["call_1"], ["rm"])


@each_api()
@held
@pytest.mark.parametrize("order", [1, -1], ids=["text first", "text last"])
def test_a_call_told_as_text_and_structured_goes_out_once(api, order, delivery, records):
    parts = [Says(*IN_TEXT), Calls("rm", '{"path":', '"/tmp/old"}')][::order]
    assert outcome(api, api.ask(*parts, format="hermes", **delivery)) == ([RM], "calls", [])
    assert withheld(records) == ["rm"]


@each_api()
@pytest.mark.parametrize("first", [Calls("rm", ARGUMENTS), Says(*IN_TEXT)], ids=["one id", "text"])
def test_a_duplicate_is_not_runnable_when_calls_are_streamed(api, first):
    seen = api.read(api.ask(first, Calls("rm", *pieces(ARGUMENTS)), format="hermes", release="stream"))
    assert seen.calls == [RM] or seen.finish == "error"


@each_api()
@each_delivery
@pytest.mark.parametrize(
    ("parts", "second"),
    [
        ([Calls("rm", ARGUMENTS), Calls("rm", ARGUMENTS, id="call_2")], RM),
        ([Says(*IN_TEXT, *IN_TEXT)], RM),
        ([Says(*IN_TEXT), Calls("ls", ARGUMENTS)], ("ls", RM[1])),
    ],
    ids=["two ids", "twice in the text", "text, then another name"],
)
def test_two_calls_stay_two(api, parts, second, delivery, records):
    seen = api.read(api.ask(*parts, format="hermes", **delivery))
    assert (sorted(seen.calls, key=str), len(set(seen.ids))) == (sorted([RM, second], key=str), 2)
    assert withheld(records) == []


@each_api(CHAT, MESSAGES)  # the Responses SDK raises on two items with one call id
@each_delivery
def test_two_calls_that_share_only_an_id_stay_two(api, delivery):
    result = api.ask(Calls("rm", ARGUMENTS), Calls("rm", '{"path": "/b"}'), **delivery)
    assert outcome(api, result) == ([RM, ("rm", {"path": "/b"})], "calls", [])


@each_api(CHAT, MESSAGES)
@either_form
def test_a_finish_that_promises_calls_without_any_becomes_a_stop(api, stream):
    result = api.ask(Says("All is well."), finish="calls", stream=stream)
    assert (outcome(api, result), api.read(result).text) == (([], "stop", []), "All is well.")


@each_api(CHAT, MESSAGES)
@each_release
@pytest.mark.parametrize("part", [Calls("rm", *pieces(ARGUMENTS)), Says(*IN_TEXT)], ids=["call", "text"])
def test_calls_and_then_the_terminator_get_a_finish(api, part, release):
    *steps, _, terminator = api.stream(part)
    result = guard(sending(*steps, terminator), api.exchange(), format="hermes", release=release)
    assert outcome(api, result) == ([RM], "calls", [])


@each_api(CHAT, MESSAGES)
def test_the_terminator_does_not_finish_half_a_call(api):
    *steps, _, terminator = api.stream(Calls("rm", ARGUMENTS[:-3]))
    result = guard(sending(*steps, terminator), api.exchange(), ending="finish")
    assert outcome(api, result) == ([], "cut", ["incomplete_call"])


@each_api()
@each_delivery
@pytest.mark.parametrize("count", [1, 2])
def test_calls_at_the_end_of_the_reasoning_are_calls(api, count, delivery):
    thought = Thinks("It must go.\n", *IN_TEXT, *pieces("\n" + hermes("ls", {}) if count == 2 else ""), "\n")
    result = api.ask(thought, format="hermes", **delivery)
    assert outcome(api, result) == ([RM, ("ls", {})][:count], "calls", [])
    assert api.read(result).reasoning == thought.text


@each_api()
@either_form
@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ([Thinks(*IN_TEXT)], {"format": "none"}),
        ([Thinks(*IN_TEXT)], {"finish": "cut"}),
        ([Thinks(*IN_TEXT)], {"request": {"tools": []}}),
        ([Thinks(*IN_TEXT, " Or rather not.")], {}),
        ([Thinks(*IN_TEXT[:-4])], {}),
        ([Thinks(*IN_TEXT), Says("I left it.")], {}),
        ([Thinks(*IN_TEXT), Calls("ls", '{"all": true}')], {}),
    ],
    ids=["no format", "cut", "no tools", "thinks on", "half", "content", "another call"],
)
def test_other_calls_in_the_reasoning_are_only_thoughts(api, parts, options, stream):
    result = api.ask(*parts, stream=stream, **{"format": "hermes", **options})
    seen = api.read(result)
    assert [name for name, _ in seen.calls] == [part.name for part in parts if isinstance(part, Calls)]
    assert (seen.reasoning, result.trips) == (parts[0].text, [])


@each_api()
@either_form
def test_a_call_at_the_end_of_the_reasoning_meets_the_policy(api, stream):
    result = api.ask(Thinks(*IN_TEXT), stream=stream, format="hermes", deny_tools="rm")
    assert outcome(api, result) == ([], "error", ["tool_denied"])


def beside_the_delta(*entries):
    return chunk("tool_calls", choice={"message": {"role": "assistant", "tool_calls": list(entries)}})


@each_release
@pytest.mark.parametrize(
    "deltas", [[], [piece(ARGUMENTS[:7], "rm", id="call_1"), piece(ARGUMENTS[7:])]], ids=["alone", "repeated"]
)
def test_a_call_in_a_chunks_message_goes_out_once(deltas, release):
    result = guard(sending(chunk(role="assistant"), *deltas, beside_the_delta(ENTRY), DONE), release=release)
    assert (outcome(CHAT, result), CHAT.read(result).ids) == (([RM], "calls", []), ["call_1"])


def test_a_call_in_a_chunks_message_meets_the_policy():
    result = guard(sending(beside_the_delta(ENTRY), DONE), deny_tools="rm")
    assert (result.reasons, b"/tmp/old" in result.body) == (["tool_denied"], False)


@each_delivery
def test_an_empty_custom_member_does_not_hide_a_function(delivery):
    call = Calls("rm", first=ARGUMENTS, members={"custom": {"name": "", "input": ""}})
    assert outcome(CHAT, CHAT.ask(call, **delivery)) == ([RM], "calls", [])
    assert CHAT.ask(call, deny_tools="rm", **delivery).reasons == ["tool_denied"]


@each_delivery
def test_an_empty_function_member_does_not_hide_a_custom_call(delivery):
    custom = {"name": "sql", "input": "select 1"}
    call = Calls("", members={"type": "custom", "custom": custom})
    result = CHAT.ask(call, **delivery)
    assert (result.reasons, [entry["custom"] for entry in result.chat.entries]) == ([], [custom])
    assert CHAT.ask(call, deny_tools="sql", **delivery).reasons == ["tool_denied"]


@pytest.mark.parametrize(
    ("rest", "calls"), [([], []), ([0.4, piece('{"a": 1}'), chunk("stop")], [("rm", {"a": 1})])]
)
@virtual_time
def test_an_empty_object_is_a_placeholder_if_the_tool_needs_arguments(rest, calls):
    app = sending(piece("", "rm", id="x"), piece("{}"), *rest)
    assert guard(app, chat_request(tools=[tool("rm", required=["a"])])).chat.calls == calls
