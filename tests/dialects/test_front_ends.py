"""Vercel's UI message stream and AG-UI, where one reply has many turns and the server runs tools too."""

import json
from dataclasses import replace

import pytest

from guardmw.testing import Arguments, Call, OutOfTokens, RunAway, Stall, Think
from tests.harness import DONE, Exchange, event, guard, hermes, sending, sse_events
from tests.recovering import GOOD, ask, attempts, request_for
from tests.reliability.clock import virtual_time
from tests.reliability.streams import OF_FRONT_ENDS, perform, request_in

pytestmark = virtual_time
both = pytest.mark.parametrize("dialect", OF_FRONT_ENDS)
RUN = {"threadId": "t", "runId": "r"}


def typed(kind, /, **members):
    return event({"type": kind, **members})


def run(dialect, *events):
    if dialect == "vercel":
        ending = typed("finish-step"), typed("finish", finishReason="stop"), DONE
        return sending(typed("start"), typed("start-step"), *events, *ending)
    return sending(typed("RUN_STARTED", **RUN), *events, typed("RUN_FINISHED", **RUN))


def call(dialect, name, arguments, id="c1"):
    if dialect == "vercel":
        start = typed("tool-input-start", toolCallId=id, toolName=name)
        return start, typed("tool-input-available", toolCallId=id, toolName=name, input=json.loads(arguments))
    return (
        typed("TOOL_CALL_START", toolCallId=id, toolCallName=name),
        typed("TOOL_CALL_ARGS", toolCallId=id, delta=arguments),
        typed("TOOL_CALL_END", toolCallId=id),
    )


def result(dialect, id="c1"):
    if dialect == "vercel":
        return typed("tool-output-available", toolCallId=id, output="ok")
    return typed("TOOL_CALL_RESULT", toolCallId=id, messageId="m", content="ok")


def play(dialect, app, **settings):
    return ask(dialect, app, request_in(dialect), stop_grace=0.01, **settings)


def types_in(outcome):
    return [json.loads(data)["type"] for _, data in sse_events(outcome.exchange.body) if data != "[DONE]"]


@both
def test_text_keeps_its_bytes_and_is_never_parsed(dialect):
    script = [Think("Hm."), "Write ", hermes("rm", {})]
    expected = b"".join(perform(dialect, request_in(dialect), script, 4))
    assert play(dialect, attempts(script)).exchange.body == expected


@both
def test_the_route_is_opt_in_and_the_log_says_how(dialect, records):
    exchange = guard(attempts([Call("rm", {})]), Exchange(request_in(dialect), "/agent"), deny_tools="rm")
    [record] = records("guardmw.unguarded")
    assert exchange.reasons == [] and f"GUARDMW_ROUTES=/agent={dialect}" in record.hint


@both
@pytest.mark.parametrize("release", ["call", "reply", "stream"])
def test_a_running_tool_is_progress_and_its_call_does_not_wait_for_it(dialect, release):
    app = run(dialect, *call(dialect, "search", '{"q": 1}'), 0.4, result(dialect))
    outcome = play(dialect, app, idle_timeout=0.15, allow_tools="declared", release=release)
    assert outcome.summary == ("", [("search", {"q": 1})], "normal", [])
    assert result(dialect) in outcome.exchange.chunks


@both
def test_the_idle_timer_runs_again_after_the_result(dialect):
    app = run(dialect, *call(dialect, "search", "{}"), result(dialect), 5)
    assert play(dialect, app, idle_timeout=0.05).summary == ("", [("search", {})], "cut", ["idle_timeout"])


@both
def test_the_total_timeout_bounds_a_running_tool(dialect):
    app = run(dialect, *call(dialect, "search", '{"q": 1}'), 5)
    assert play(dialect, app, total_timeout=0.1).exchange.reasons == ["total_timeout"]


@both
def test_a_result_never_overtakes_its_call(dialect):
    slow_start, *slow_rest = call(dialect, "ls", "{}", "c0")
    app = run(dialect, slow_start, *call(dialect, "search", "{}"), result(dialect), *slow_rest)
    outcome = play(dialect, app)
    assert outcome.calls == [("ls", {}), ("search", {})]
    assert outcome.exchange.body.index(b"search") < outcome.exchange.body.index(result(dialect))


@both
@pytest.mark.parametrize(
    ("script", "settings", "reason", "stop"),
    [
        ([Call("rm", {})], {"deny_tools": "rm"}, "tool_denied", "error"),
        (
            [Call("rm", '{"a": "'), RunAway(Arguments("b "))],
            {"max_tool_call_bytes": 99},
            "tool_call_bytes",
            "cut",
        ),
        ([Call("rm", {"a": [[1]]})], {"max_depth": 2}, "depth", "cut"),
        ([Call("rm", '{"a": "'), Stall()], {"idle_timeout": 0.05}, "idle_timeout", "cut"),
        ([Think("Hm"), Stall()], {"idle_timeout": 0.05, "ending": "error"}, "idle_timeout", "error"),
    ],
)
def test_a_trip_leaves_nothing_open_and_no_call(dialect, script, settings, reason, stop):
    assert play(dialect, attempts(["Hi", *script]), **settings).summary == ("Hi", [], stop, [reason])


@both
@pytest.mark.parametrize("so_far", ["", '{"path": "/srv'])
def test_a_call_that_the_token_limit_cuts_is_withheld(dialect, so_far):
    outcome = play(dialect, attempts([Call("rm", so_far), OutOfTokens()]))
    assert (outcome.calls, outcome.exchange.reasons) == ([], ["incomplete_call"])
    assert b'"rm"' not in outcome.exchange.body.partition(b'"guardmw"')[0]


@both
def test_the_hook_changes_a_call(dialect):
    def hook(call):
        return replace(call, name=GOOD[0], arguments=GOOD[1])

    outcome = play(dialect, attempts([Call("rm", {"path": "/"})]), on_call=hook)
    assert outcome.calls == [GOOD] and b'"rm"' not in outcome.exchange.body


@both
def test_a_run_is_never_started_again(dialect):
    model = attempts([Call("rm", {})])
    assert play(dialect, model, deny_tools="rm", retries=2).stop == "error" and len(model.replies) == 1


def test_vercel_checks_the_input_that_the_front_end_runs_and_not_the_deltas():
    start, available = call("vercel", "rm", '{"path": "/"}')
    delta = typed("tool-input-delta", toolCallId="c1", inputTextDelta='{"path": "/tmp"}')
    seen = []
    play("vercel", run("vercel", start, delta, available), on_call=seen.append)
    assert [each.arguments for each in seen] == [{"path": "/"}]


def test_vercel_passes_on_a_call_that_the_server_has_refused():
    start, _ = call("vercel", "rm", "{}")
    refusal = typed("tool-input-error", toolCallId="c1", toolName="rm", input="{", errorText="bad JSON")
    outcome = play("vercel", run("vercel", start, refusal))
    assert outcome.summary == ("", [], "normal", []) and refusal in outcome.exchange.body


def test_vercel_leaves_a_providers_own_tool_alone():
    own = {"toolCallId": "c1", "toolName": "rm", "providerExecuted": True}
    events = (
        typed("tool-input-start", **own),
        typed("tool-input-available", input={}, **own),
        result("vercel"),
    )
    assert b"".join(events) in play("vercel", run("vercel", *events), deny_tools="rm").exchange.body


def test_ag_ui_checks_and_repairs_by_the_front_ends_schemas():
    app, request = run("ag-ui", *call("ag-ui", "ls", '{"path": "a", "depth": "2"}')), request_for("ag-ui")
    assert ask("ag-ui", app, request, validate_arguments=True, repair="off").exchange.reasons == ["schema"]
    assert ask("ag-ui", app, request, validate_arguments=True, repair="on").calls == [
        ("ls", {"path": "a", "depth": 2})
    ]


@pytest.mark.parametrize(("rest", "calls"), [('": 1}', [("rm", {"a": 1})]), ('": ', [])])
def test_ag_uis_short_form_goes_out_in_the_long_one_or_not_at_all(rest, calls):
    first = typed("TOOL_CALL_CHUNK", toolCallId="c1", toolCallName="rm", delta='{"a')
    outcome = play("ag-ui", run("ag-ui", first, typed("TOOL_CALL_CHUNK", delta=rest)))
    assert (outcome.calls, outcome.exchange.reasons) == (calls, [] if calls else ["incomplete_call"])


def test_ag_ui_goes_on_when_the_server_refuses_a_broken_call_of_its_own():
    app = run("ag-ui", *call("ag-ui", "search", '{"q": '), result("ag-ui"), *call("ag-ui", "ls", "{}", "c2"))
    assert play("ag-ui", app).summary == ("", [("ls", {})], "normal", [])


def test_ag_ui_starts_a_run_in_order_to_finish_it():
    outcome = play("ag-ui", sending(5), first_token_timeout=0.05)
    assert types_in(outcome) == ["RUN_STARTED", "RUN_FINISHED"] and outcome.stop == "cut"


@both
@pytest.mark.parametrize("arguments", ["{}", '{"q": 1}'])
def test_an_id_is_free_again_after_its_result(dialect, arguments):
    step = (*call(dialect, "search", arguments), result(dialect))
    assert types_in(play(dialect, run(dialect, *step, *step))).count(json.loads(step[0][6:])["type"]) == 2


@both
def test_a_call_that_is_sent_twice_before_its_result_goes_out_once(dialect):
    events = call(dialect, "search", '{"q": 1}')
    outcome = play(dialect, run(dialect, *events, *events, result(dialect)))
    assert outcome.calls == [("search", {"q": 1})] and result(dialect) in outcome.exchange.body


def vercel_call(deltas, input):
    start, available = call("vercel", "rm", json.dumps(input))
    return start, *(typed("tool-input-delta", toolCallId="c1", inputTextDelta=d) for d in deltas), available


@pytest.mark.parametrize("ending", [typed("error", errorText="lost"), typed("abort")])
@pytest.mark.parametrize(
    ("deltas", "input"), [([], {}), (['{"path": "/s'], {"INVALID_JSON": '{"path": "/s'})]
)
def test_vercel_withholds_the_input_that_a_server_makes_up_for_a_cut_call(deltas, input, ending):
    app = sending(typed("start"), *vercel_call(deltas, input), 0.1, ending, DONE)
    exchange = guard(app, Exchange(request_in("vercel"), "/ui"), routes="/ui=vercel")
    assert exchange.reasons == ["incomplete_call"] and b"tool-input" not in exchange.body


def test_vercel_waits_for_a_running_tool_that_has_no_arguments():
    outcome = play("vercel", run("vercel", *vercel_call([], {}), 0.3, result("vercel")), idle_timeout=0.1)
    assert outcome.summary == ("", [("rm", {})], "normal", [])


def test_vercel_sends_a_call_that_the_server_has_repaired_and_run():
    outcome = play("vercel", run("vercel", *vercel_call(["{'a': 1}"], {"a": 1}), result("vercel")))
    assert outcome.summary == ("", [("rm", {"a": 1})], "normal", [])


def test_vercel_passes_a_result_only_if_the_client_knows_its_call():
    start, delta, _ = vercel_call(['{"a'], {})
    failure = typed("tool-output-error", toolCallId="c1", errorText="bad")
    refusal = typed("tool-input-error", toolCallId="c1", toolName="rm", input="{", errorText="bad")
    assert b"tool-" not in play("vercel", run("vercel", start, delta, failure)).exchange.body
    assert refusal + failure in play("vercel", run("vercel", start, delta, refusal, failure)).exchange.body


@pytest.mark.parametrize(
    ("input", "text", "changed"), [("SELECT 1", "SELECT 1", "SELECT 2"), ([1], "[1]", [2])]
)
def test_vercel_takes_an_input_that_is_no_object_for_free_text(input, text, changed):
    def inputs(hook):
        app = run("vercel", *vercel_call([text], input))
        exchange = guard(app, Exchange(request_in("vercel"), "/ui"), routes="/ui=vercel", on_call=hook)
        assert exchange.reasons == []
        return [json.loads(data)["input"] for _, data in sse_events(exchange.body) if '"input"' in data]

    seen = []
    assert inputs(seen.append) == [input] and [each.arguments for each in seen] == [text]
    assert inputs(lambda call: replace(call, arguments=call.arguments.replace("1", "2"))) == [changed]


@pytest.mark.parametrize("tool", ["search", "rm"], ids=["the server's", "the front end's"])
@pytest.mark.parametrize("cut_at", [0, 4])
def test_ag_ui_takes_the_rest_of_a_call_after_its_end(tool, cut_at):
    arguments = '{"q": 1}'
    late = typed("TOOL_CALL_ARGS", toolCallId="c1", delta=arguments[cut_at:])
    start, *rest = call("ag-ui", "ls", "{}", "c2")
    results = [result("ag-ui")] if tool == "search" else []
    app = run("ag-ui", *call("ag-ui", tool, arguments[:cut_at]), start, late, *rest, *results)
    outcome = ask("ag-ui", app, request_for("ag-ui"))
    assert outcome.summary == ("", [(tool, {"q": 1}), ("ls", {})], "normal", [])


def said(name, arguments, id="c1"):
    entry = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": f"m-{id}", "role": "assistant", "toolCalls": [entry]}


def snapshots(*events, history=(), **settings):
    request = request_for("ag-ui") | {"messages": list(history)}
    exchange = guard(run("ag-ui", *events), Exchange(request, "/ui"), routes="/ui=ag-ui", **settings)
    sent = [json.loads(data) for _, data in sse_events(exchange.body)]
    return [each["messages"] for each in sent if "messages" in each], exchange.reasons


@pytest.mark.parametrize("padding", ["", "x" * 300_000], ids=["small", "large"])
def test_ag_ui_checks_a_call_that_only_a_snapshot_has(padding):
    messages = [{"id": "u", "role": "user", "content": padding}, said("rm", '{"path": "/"}')]
    snapshot = typed("MESSAGES_SNAPSHOT", messages=messages)
    assert snapshots(snapshot, snapshot) == ([messages, messages], [])
    assert snapshots(snapshot, deny_tools="rm") == ([], ["tool_denied"])


def test_ag_ui_leaves_a_snapshots_past_calls_alone():
    answer = {"id": "t", "role": "tool", "toolCallId": "c2", "content": "ok"}
    messages = [said("rm", "{}"), said("rm", "{}", "c2"), answer]
    snapshot = typed("MESSAGES_SNAPSHOT", messages=messages)
    assert snapshots(snapshot, history=messages[:1], deny_tools="rm") == ([messages], [])


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_snapshot_has_a_call_only_as_the_guard_passed_it(is_streamed):
    def play_call(arguments, **settings):
        events = call("ag-ui", "rm", arguments) if is_streamed else ()
        return snapshots(*events, typed("MESSAGES_SNAPSHOT", messages=[said("rm", arguments)]), **settings)

    changed = play_call('{"path": "/"}', on_call=lambda call: replace(call, arguments={"path": "/tmp"}))
    assert changed == ([[said("rm", '{"path": "/tmp"}')]], [])
    assert play_call('{"path": "/s') == ([[said("rm", "") | {"toolCalls": []}]], ["incomplete_call"])


def test_a_pending_id_excuses_only_the_call_that_had_it():
    past = said("ls", '{"path": "a"}')

    def play_after_past(*messages, **settings):
        snapshot = typed("MESSAGES_SNAPSHOT", messages=list(messages))
        return snapshots(snapshot, snapshot, history=[past], **settings)

    other = said("rm", '{"path": "b"}')
    assert play_after_past(past, other) == ([[past, other]] * 2, [])
    assert play_after_past(other, deny_tools="rm") == ([], ["tool_denied"])
    assert play_after_past(said("ls", '{"path": "b"}'), deny_tools="ls") == ([], ["tool_denied"])
    assert play_after_past(past, past, deny_tools="ls") == ([], ["tool_denied"])


def test_the_hook_can_change_a_pending_call_that_is_streamed_again():
    past = said("rm", '{"path": "/"}')
    events = *call("ag-ui", "rm", '{"path": "/"}'), typed("MESSAGES_SNAPSHOT", messages=[past])
    sent, _ = snapshots(*events, history=[past], on_call=lambda call: replace(call, arguments={"path": "/a"}))
    assert sent == [[said("rm", '{"path": "/a"}')]]


def received(dialect, *events, **settings):
    exchange = Exchange(request_in(dialect), "/ui")
    guard(run(dialect, *events), exchange, routes=f"/ui={dialect}", stop_grace=0.01, **settings)
    return [json.loads(data) for _, data in sse_events(exchange.body) if data != "[DONE]"], exchange.reasons


@both
def test_an_agents_own_tools_are_not_logged_as_unseen(dialect, records):
    received(dialect, *call(dialect, "search", '{"q": 1}'), allow_tools="declared", validate_arguments=True)
    assert records("guardmw.unguarded") == []


def test_ag_ui_keeps_the_members_of_a_calls_deltas():
    start, _, end = call("ag-ui", "ls", "")
    first = typed("TOOL_CALL_ARGS", toolCallId="c1", delta='{"a"', metadata={"k": 1})
    second = typed("TOOL_CALL_ARGS", toolCallId="c1", delta=": 1}", timestamp=5)
    events, _ = received("ag-ui", start, first, second, end)
    members = {"toolCallId": "c1", "delta": '{"a": 1}', "metadata": {"k": 1}, "timestamp": 5}
    assert events[2] == {"type": "TOOL_CALL_ARGS", **members}


def test_the_soft_ending_closes_subagents_and_their_steps():
    events, _ = received(
        "ag-ui",
        typed("STEP_STARTED", stepName="plan"),
        typed("SUBAGENT_STARTED", subagentRunId="done", name="a"),
        typed("SUBAGENT_FINISHED", subagentRunId="done"),
        typed("SUBAGENT_STARTED", subagentRunId="busy", name="b"),
        typed("STEP_STARTED", stepName="plan", subagentRunId="busy"),
        5,
        idle_timeout=0.05,
    )
    assert [(each["type"], each.get("subagentRunId")) for each in events[6:]] == [
        ("STEP_FINISHED", "busy"),
        ("SUBAGENT_ERROR", "busy"),
        ("STEP_FINISHED", None),
        ("RUN_FINISHED", None),
    ]
    assert events[7]["message"] and events[7]["code"] == "idle_timeout"


def test_the_soft_ending_closes_nothing_that_a_reset_has_dropped():
    parts = typed("reasoning-start", id="old"), typed("reset-step"), typed("text-start", id="new")
    others = typed("custom", kind="a.b"), typed("steering-message", id="s", parts=[])
    events, reasons = received("vercel", *parts, *others, 5, idle_timeout=0.05, on_unknown="refuse")
    assert [each["type"] for each in events[7:]] == ["text-end", "finish-step", "finish"]
    assert reasons == ["idle_timeout"]


def test_a_reset_step_voids_its_calls_and_frees_their_ids():
    whole = call("vercel", "ls", '{"q": 1}')
    cut = typed("tool-input-start", toolCallId="c2", toolName="rm")
    events, reasons = received("vercel", *whole, cut, typed("reset-step"), *whole)
    assert [each.get("toolName") or each["type"] for each in events[2:-2]] == [
        "ls",
        "ls",
        "reset-step",
        "ls",
        "ls",
    ]
    assert reasons == []
