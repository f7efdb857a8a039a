"""The other rules hold for a call as it is after a repair or the hook."""

import json
from dataclasses import replace

import pytest

from guardmw.testing import Call
from tests.core.conversations import USER, turn
from tests.harness import (
    DONE,
    Exchange,
    chat_request,
    chunk,
    event,
    guard,
    hermes,
    piece,
    sending,
    sse_events,
    tool,
)
from tests.recovering import ask, attempts, request_for
from tests.reliability.streams import ROUTES

WITH_AN_ID = {"type": "object", "properties": {"id": {"type": "integer"}}}


def function(name):
    return {"type": "function", "name": name, "parameters": WITH_AN_ID}


TOOLS = [
    {"type": "namespace", "name": "crm", "tools": [function("lookup"), function("purge")]},
    {"type": "namespace", "name": "billing", "tools": [function("lookup")]},
    function("ls"),
    {"type": "custom", "name": "sh"},
]


def with_namespaces(*script, **settings):
    """The namespace and name of each call that a Responses client gets, and the trips."""
    request = {"model": "m", "stream": True, "input": "Hi", "tools": TOOLS}
    result = guard(attempts(list(script)), Exchange(request, "/v1/responses"), format="hermes", **settings)
    events = [json.loads(data) for _, data in sse_events(result.body)]
    items = [one["item"] for one in events if one["type"] == "response.output_item.done"]
    return [(item.get("namespace"), item["name"]) for item in items if "name" in item], result.reasons


@pytest.mark.parametrize("id", [1, "1"])
def test_tools_of_one_name_in_two_namespaces_are_no_repeat(id):
    calls = hermes("crm.lookup", {"id": 1}), hermes("billing.lookup", {"id": id})
    expected = [("crm", "lookup"), ("billing", "lookup")]
    assert with_namespaces(*calls, repair="on", max_identical_calls=1) == (expected, [])


@pytest.mark.parametrize(
    ("name", "new_name", "expected"),
    [
        ("crm.purge", "lookup", ([("crm", "lookup")], [])),
        ("ls", "purge", ([], ["tool_denied"])),
        ("crm.purge", "ls", ([], ["tool_denied"])),
        ("ls", "sh", ([], ["tool_denied"])),
    ],
)
def test_the_hook_renames_only_within_a_namespace_and_kind(name, new_name, expected):
    assert (
        with_namespaces(hermes(name, {"id": 1}), on_call=lambda call: replace(call, name=new_name))
        == expected
    )


@pytest.mark.parametrize("name", ["purge", "Purge"])
def test_a_call_without_its_namespace_is_denied_by_it(name):
    assert with_namespaces(Call(name, {"id": 1}), repair="on", deny_tools="crm.*") == ([], ["tool_denied"])
    assert with_namespaces(Call("ls", {"id": 1}), deny_tools="crm.*") == ([(None, "ls")], [])


@pytest.mark.parametrize("sloppy", [("LS", {"depth": 2}), ("ls", {"depth": "2"})])
def test_a_repaired_call_and_the_servers_own_copy_are_one(sloppy):
    call = ("ls", {"depth": 2})
    assert ask("chat", attempts([hermes(*sloppy), Call(*call)]), repair="on").calls == [call]


def test_repeated_turns_count_the_hooks_version():
    def jail(call):
        return replace(call, arguments={"path": "/jail/" + call.arguments["path"]})

    request = request_for("chat", messages=[USER, *turn("chat", ("ls", {"path": "/jail/a"}, "same")) * 3])
    outcome = ask(
        "chat",
        attempts([Call("ls", {"path": "a"})]),
        request,
        max_repeated_turns=3,
        on_call=jail,
        ending="finish",
    )
    assert outcome.summary == ("", [], "error", ["repeated_turns"])


@pytest.mark.parametrize(("depth", "reasons"), [(7, []), (8, ["depth"])])
def test_a_repaired_type_counts_toward_the_depth(depth, reasons):
    request = chat_request(tools=[tool("ls", properties={"a": {"type": "array"}})])
    app = sending(
        piece(json.dumps({"a": "[" * depth + "]" * depth}), "ls", id="c"), chunk("tool_calls"), DONE
    )
    assert guard(app, request, repair="on", max_depth=8).reasons == reasons


def test_a_servers_own_tool_is_not_taken_for_a_misspelling():
    run = {"threadId": "t", "runId": "r"}
    events = [
        {"type": "RUN_STARTED", **run},
        {"type": "TOOL_CALL_START", "toolCallId": "c", "toolCallName": "look_up"},
        {"type": "TOOL_CALL_ARGS", "toolCallId": "c", "delta": '{"id":"1"}'},
        {"type": "TOOL_CALL_END", "toolCallId": "c"},
        {"type": "RUN_FINISHED", **run},
    ]
    request = {**run, "messages": [], "tools": [{"name": "lookUp", "parameters": WITH_AN_ID}]}
    result = guard(sending(*map(event, events)), Exchange(request, "/ag-ui"), routes=ROUTES, repair="on")
    assert [json.loads(data) for _, data in sse_events(result.body)] == events


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("crm.purge", ("crm", "purge")),
        ("CRM.purge", (None, "CRM.purge")),  # it fits `crm_purge` too
        ("billing__lookup", ("billing", "lookup")),
        ("billing.purge", (None, "billing.purge")),
        ("Lookup", (None, "Lookup")),  # two namespaces have it
        ("SH", (None, "SH")),  # its input is not JSON
        ("Shell", (None, "Shell")),  # it is built in
    ],
)
def test_a_structured_call_s_name_is_mended_only_to_one_function(name, expected, stream):
    request = {
        "model": "m",
        "stream": stream,
        "input": "Hi",
        "tools": [*TOOLS, function("crm_purge"), {"type": "shell"}],
    }
    result = guard(attempts([Call(name, {"id": 1})]), Exchange(request, "/v1/responses"), repair="names")
    response = json.loads(sse_events(result.body)[-1][1])["response"] if stream else json.loads(result.body)
    assert [(item.get("namespace"), item["name"]) for item in response["output"]] == [expected]


def test_a_joined_namespace_is_checked_as_the_tool_that_it_names():
    call = Call("crm__purge", {"id": 1})
    assert with_namespaces(call, repair="on", deny_tools="purge") == ([], ["tool_denied"])
    assert with_namespaces(call, repair="on", allow_tools="declared") == ([("crm", "purge")], [])


def test_a_name_is_not_mended_to_a_tool_that_the_request_excludes():
    only = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "ls"}}]}
    request = request_for("chat", tool_choice={"type": "allowed_tools", "allowed_tools": only})
    assert ask("chat", attempts([Call("RM", {"path": "/"})]), request, repair="on").calls == [
        ("RM", {"path": "/"})
    ]
