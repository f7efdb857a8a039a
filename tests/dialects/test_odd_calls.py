"""Calls that a server spreads over several copies, or puts where no client expects them."""

import json

import pytest

from tests.dialects.apis import CHAT, MESSAGES, RESPONSES, Calls, Item, Says, each_api
from tests.harness import DONE, chunk, event, guard, piece, sending
from tests.reliability.clock import virtual_time

A, B = '{"a": 1}', '{"b": 2}'
LARGE = json.dumps({"a": "x" * 300_000})
FINISH = [chunk("tool_calls"), DONE]


def listed(*calls):
    entries = [{"id": id, "function": {"name": "rm", "arguments": arguments}} for id, arguments in calls]
    return chunk(choice={"message": {"tool_calls": entries}})


@pytest.mark.parametrize(
    ("steps", "arguments"),
    [
        ([piece(A, "rm", id="c"), listed(("z", A))], [A]),
        ([piece(A, "rm", id="c"), listed(("z", B))], [A, B]),
        ([piece("", "rm", id="c"), listed(("c", A))], [A]),
        ([listed((None, A)), listed((None, A))], [A]),
        ([listed(("c", A[:3])), listed(("c", A)), listed(("c", A), ("d", A))], [A, A]),
        ([piece("", "rm"), piece(A), listed(("c", A), ("d", B))], [A, B]),
        ([piece("", "rm", id="c"), piece(A, "rm", 1, "c")], [A]),
        ([piece(A, "rm", id="c"), piece("", "rm", 1, "c")], [A]),
        ([piece("{}", "rm", id="c"), chunk(content="\n"), piece(A)], [A]),
        ([piece("{}", "rm", id="c"), piece("", "rm", 1, "d"), piece(A), piece(B, index=1)], [A, B]),
        ([chunk(tool_calls={"id": "c", "function": {"name": "rm", "arguments": A}})], [A]),
    ],
)
def test_each_chat_call_goes_out_once_with_its_arguments(steps, arguments):
    result = guard(sending(chunk(role="assistant"), *steps, *FINISH))
    assert (result.chat.calls, result.trips) == ([("rm", json.loads(text)) for text in arguments], [])


@each_api()
def test_a_call_that_is_announced_again_does_not_run_without_arguments(api):
    assert api.read(api.ask(Calls("rm"), Calls("rm", A))).calls == [("rm", {"a": 1})]


def test_an_empty_delta_leaves_a_custom_call_its_input():
    entries = [{"id": "c", "custom": {"name": "sql", "input": "abc"}}, {"custom": {"name": "", "input": ""}}]
    result = guard(sending(*(chunk(tool_calls=[{"index": 0, **entry}]) for entry in entries), *FINISH))
    assert result.chat.entries[0]["custom"] == {"name": "sql", "input": "abc"}


@pytest.mark.parametrize("placeholder", ["", "{}", "null"])
def test_arguments_that_only_the_last_response_has_are_used(placeholder):
    body = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "rm", "arguments": placeholder}
    assert RESPONSES.read(RESPONSES.ask(Item(body, final=body | {"arguments": A}))).calls == [
        ("rm", {"a": 1})
    ]


def test_a_late_server_label_is_checked():
    body = {"type": "mcp_approval_request", "id": "m_1", "name": "drop", "arguments": "{}"}
    result = RESPONSES.ask(Item(body | {"server_label": "db"}, added=body), deny_tools="db")
    assert result.reasons == ["tool_denied"]


def test_a_copy_of_the_response_under_an_unknown_type_carries_no_call():
    call = {"type": "function_call", "call_id": "c", "name": "rm", "arguments": '{"secret'}
    steps = [
        event({"type": kind, "response": {"output": [call]}})
        for kind in ("response.created", "response.done")
    ]
    assert b"secret" not in guard(sending(*steps), RESPONSES.exchange()).body


@pytest.mark.parametrize(("comes_later", "withheld"), [(False, ["rm"]), (True, [])])
def test_a_call_that_only_a_snapshot_has_is_logged(comes_later, withheld, records):
    call = {"type": "function_call", "call_id": "c", "name": "rm", "arguments": '{"a": "secret"}'}
    snapshot = event({"type": "response.in_progress", "response": {"output": [call]}})
    last = event({"type": "response.completed", "response": {"output": [call] * comes_later}})
    result = guard(sending(snapshot, snapshot, last), RESPONSES.exchange())
    assert (b"secret" in result.body, result.reasons) == (comes_later, [])
    assert [record.tool for record in records("guardmw.withheld_call")] == withheld


def test_a_large_call_that_was_cut_is_withheld():
    result = MESSAGES.ask(
        Says("Hi."),
        Calls("rm", LARGE),
        stream=False,
        finish="cut",
        max_repetition_bytes=None,
        ending="finish",
    )
    assert (MESSAGES.read(result).calls, result.reasons) == ([], ["incomplete_call"])


def test_a_bad_byte_in_a_large_event_hides_no_call():
    odd = piece(LARGE, "rm").replace(b'"model"', b'"m\xff"')
    assert guard(sending(odd, *FINISH), deny_tools="rm").reasons == ["tool_denied"]


@virtual_time
def test_a_call_may_be_marked_incomplete_after_a_silence():
    result = MESSAGES.ask(Calls("rm", A, 0.4, closing={"incomplete": True}), finish="cut", ending="finish")
    assert (MESSAGES.read(result).calls, result.reasons) == ([], ["incomplete_call"])


@pytest.mark.parametrize("line", [b"\0\n", b"{\n", b'{"status": "queued",\n'])
def test_a_first_line_like_the_start_of_a_document_hides_no_call(line):
    assert guard(sending(line, *CHAT.stream(Calls("rm", A))), deny_tools="rm").reasons == ["tool_denied"]


def test_a_call_with_an_unreadable_fragment_is_withheld():
    steps = [piece('{"path": "/', "rm"), piece("tmp/x").replace(b"tmp", b"t\tp"), piece('"}')]
    result = guard(sending(*steps, *FINISH))
    assert (b'"rm"' in result.body.replace(b'"tool":"rm"', b""), result.reasons) == (
        False,
        ["incomplete_call"],
    )
