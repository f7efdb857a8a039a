"""The `on_call` hook."""

import asyncio
import json
import threading
import time
from contextvars import ContextVar
from dataclasses import replace

import anyio
import pytest

from guardmw import Deny, GuardMiddleware, Settings, SettingsError, ToolCall
from guardmw.testing import Call, OutOfTokens
from tests.harness import Exchange, event, guard, hermes, sending
from tests.recovering import (
    GOOD,
    ask,
    asking,
    attempts,
    both_forms,
    both_kinds_of_call,
    every_dialect,
    request_for,
)
from tests.reliability.streams import PATHS
from tests.thinning import thinned

pytestmark = thinned("dialect", "stream")


def deny_all(call):
    return Deny("not today")


@every_dialect
@both_forms
@both_kinds_of_call
def test_the_hook_sees_each_call_as_the_client_gets_it(dialect, stream, call):
    seen, client = [], {"request_headers": ((b"x-request-id", b"r1"),)}
    model = attempts([call("LS", {"path": "/tmp", "depth": "2"}), call(*GOOD)])
    outcome = ask(dialect, model, request_for(dialect, stream), client, on_call=seen.append, repair="on")
    assert outcome.calls == [("ls", {"path": "/tmp", "depth": 2}), GOOD]
    assert seen == [
        ToolCall(*sent, each.id, "m", outcome.exchange.path, "r1")
        for sent, each in zip(outcome.calls, seen, strict=True)
    ]
    has_ids = (dialect, call) != ("gemini", Call)
    assert all(f'"{each.id}"'.encode() in outcome.exchange.body if has_ids else not each.id for each in seen)


@every_dialect
@both_forms
@both_kinds_of_call
@pytest.mark.parametrize("release", ["call", "stream"])
def test_nothing_of_a_denied_call_goes_out(dialect, stream, call, release):
    model = attempts([call("rm", {"path": "/srv"})])
    outcome = ask(dialect, model, request_for(dialect, stream), on_call=deny_all, release=release)
    assert outcome.summary == ("", [], "error", ["tool_denied"])
    [trip] = outcome.exchange.trips
    assert (trip.tool, trip.detail) == ("rm", "not today")
    assert b"/srv" not in outcome.exchange.body and b"not today" in outcome.exchange.body


@every_dialect
@both_forms
@both_kinds_of_call
@pytest.mark.parametrize("path", ["/tmp", "é" * 50_000], ids=["small", "large"])
def test_a_changed_call_replaces_every_copy(dialect, stream, call, path):
    async def redirect(call):
        return replace(call, name="ls", arguments={"path": path})

    model = attempts([call("rm", {"path": "/srv"})])
    outcome = ask(dialect, model, request_for(dialect, stream), on_call=redirect)
    assert outcome.summary == ("", [("ls", {"path": path})], "normal", [])
    assert b"/srv" not in outcome.exchange.body


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        ({"name": "rm"}, {"deny_tools": "rm"}, "tool_denied"),
        ({"name": "other"}, {"allow_tools": "declared"}, "tool_denied"),
        ({"arguments": {"path": 1}}, {"validate_arguments": True}, "schema"),
        ({"arguments": {"path": "x" * 99}}, {"max_tool_call_bytes": 80}, "tool_call_bytes"),
        ({"name": "rm"}, {"max_tool_call_bytes": "rm=5"}, "tool_call_bytes"),
        ({"arguments": {"a": [[[]]]}}, {"max_depth": 3}, "depth"),
        ({"arguments": {"a": float("nan")}}, {}, "tool_denied"),
        ({"arguments": {"a": object()}}, {}, "tool_denied"),
        ({"arguments": "text"}, {}, "tool_denied"),
        ({"name": ""}, {}, "tool_denied"),
    ],
)
def test_a_changed_call_is_checked_again(change, settings, reason):
    model = attempts([Call(*GOOD)])
    outcome = ask("chat", model, on_call=lambda call: replace(call, **change), ending="finish", **settings)
    assert (outcome.calls, outcome.exchange.reasons) == ([], [reason])


def test_a_call_that_comes_back_the_same_keeps_the_models_text():
    text = '{ "path" : "\\u00e9", "depth": 1.0 }'
    outcome = ask("chat", attempts([Call("ls", text)]), on_call=lambda call: call)
    assert outcome.exchange.chat.entries[0]["function"]["arguments"] == text


def test_arguments_changed_in_place_count_only_if_the_call_is_returned():
    def add_depth(call):
        call.arguments["depth"] = 1
        return call

    assert ask("chat", attempts([Call(*GOOD)]), on_call=add_depth).calls == [
        ("ls", {"path": "/tmp", "depth": 1})
    ]
    assert ask("chat", attempts([Call(*GOOD)]), on_call=lambda call: add_depth(call) and None).calls == [GOOD]


@pytest.mark.parametrize("answer", [False, True, "no", Deny])
def test_any_other_answer_denies(answer):
    outcome = ask("chat", attempts([Call(*GOOD)]), on_call=lambda call: answer)
    assert outcome.summary == ("", [], "error", ["tool_denied"])


def test_a_hook_that_raises_denies_and_only_the_log_says_where(records):
    def broken(call):
        raise KeyError(call.arguments["path"])

    outcome = ask("chat", attempts([Call("ls", {"path": "secret"})]), on_call=broken)
    [record] = records()
    assert (outcome.stop, record.reason, record.levelname) == ("error", "tool_denied", "ERROR")
    assert "in broken" in record.traceback and "secret" not in record.getMessage()
    assert b"secret" not in outcome.exchange.body


@pytest.mark.parametrize("is_async", [True, False])
def test_a_hook_that_hangs_denies(is_async):
    released = threading.Event()

    async def hang(call):
        await anyio.sleep_forever()

    hook = hang if is_async else lambda call: released.wait(30) and None
    outcome = ask("chat", attempts([Call(*GOOD)]), on_call=hook, on_call_timeout=0.05)
    released.set()
    assert outcome.summary == ("", [], "error", ["tool_denied"])
    assert outcome.exchange.trips[0].detail == "the hook ran out of time"


def test_a_slow_hook_is_not_the_models_idleness_and_the_line_stays_alive():
    async def slow(call):
        await anyio.sleep(0.6)

    outcome = ask("chat", attempts([Call(*GOOD)]), on_call=slow, idle_timeout=0.3, heartbeat=0.1)
    assert outcome.summary == ("", [GOOD], "normal", [])
    assert b": keep-alive" in outcome.exchange.body


def test_a_sync_hook_runs_off_the_event_loop():
    threads = []
    ask("chat", attempts([Call(*GOOD)]), on_call=lambda call: threads.append(threading.current_thread()))
    assert threads and threading.main_thread() not in threads


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        ([Call("ls", '{"path": "/t'), OutOfTokens()], {}),
        ([Call(*GOOD)], {"deny_tools": "ls"}),
        ([Call("ls", {})], {"validate_arguments": True}),
    ],
)
def test_the_hook_never_sees_a_call_that_has_failed(script, settings):
    seen = []
    assert ask("chat", attempts(script), on_call=seen.append, ending="finish", **settings).calls == seen == []
    ask("chat", attempts(script), on_call=seen.append, **settings)
    assert seen == []  # nor its stand-in


def test_a_shadowed_denial_is_only_reported():
    outcome = ask("chat", attempts([Call(*GOOD)]), on_call=deny_all, shadow="tool_denied")
    assert outcome.calls == [GOOD] and [trip.enforced for trip in outcome.exchange.trips] == [False]


def test_free_text_is_a_string():
    request = request_for("chat") | {"tools": [{"type": "custom", "custom": {"name": "sql"}}]}
    model = attempts([hermes("sql", {"input": "SELECT *"})])
    exchange = guard(
        model, request, format="hermes", on_call=lambda call: replace(call, arguments=call.arguments + ";")
    )
    assert exchange.chat.entries[0]["custom"] == {"name": "sql", "input": "SELECT *;"}


@pytest.mark.parametrize("changes", [False, True])
def test_a_built_in_call_can_be_allowed_but_not_changed(changes):
    item = {"type": "shell_call", "id": "sh_1", "call_id": "c1", "action": {"commands": ["rm -r /"]}}
    events = [
        {"type": "response.created", "response": {"id": "r", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**item, "action": {}}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": {"id": "r", "status": "completed", "output": [item]}},
    ]
    seen = []

    def hook(call):
        seen.append((call.name, call.arguments, call.id))
        return replace(call, arguments={}) if changes else call

    request = request_for("responses") | {"tools": [{"type": "shell"}]}
    exchange = guard(sending(*map(event, events)), Exchange(request, PATHS["responses"]), on_call=hook)
    assert seen == [("shell", {"type": "shell_call", "action": {"commands": ["rm -r /"]}}, "c1")]
    assert (exchange.reasons, b"rm -r /" in exchange.body) == (["tool_denied"] * changes, not changes)


def test_settings_for_one_request_do_not_lose_the_hook():
    outcome = ask(
        "chat", attempts([Call(*GOOD)]), on_call=deny_all, settings_for=lambda scope, model: Settings()
    )
    assert outcome.exchange.reasons == ["tool_denied"]


def test_the_variable_names_a_function(monkeypatch):
    monkeypatch.setenv("GUARDMW_ON_CALL", f"{__name__}:deny_all")
    assert ask("chat", attempts([Call(*GOOD)])).exchange.reasons == ["tool_denied"]
    for value, cause in [("deny_all", "expected a function"), ("nowhere:f", "cannot import")]:
        with pytest.raises(SettingsError, match=f"GUARDMW_ON_CALL.*{cause}"):
            Settings(on_call=value)
    assert Settings(on_call="json:dumps").on_call is json.dumps


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_wait_for_a_worker_is_not_the_hooks_time(backend):
    def app(*asgi):
        return attempts([Call(*GOOD)])(*asgi)

    middleware = GuardMiddleware(
        app, on_call=lambda call: time.sleep(0.1), on_call_timeout=0.5, max_workers=1
    )
    exchanges = [Exchange(request_for("chat")) for _ in range(8)]

    async def run_all():
        async with anyio.create_task_group() as tasks:
            for exchange in exchanges:
                tasks.start_soon(exchange.run, middleware)

    anyio.run(run_all, backend=backend)
    assert all(b"tool_calls" in each.body and b"tool_denied" not in each.body for each in exchanges)


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("is_async", [True, False])
def test_a_hook_that_exits_or_awaits_something_cancelled_denies(error, is_async):
    def hook(call):
        raise error

    async def async_hook(call):
        hook(call)

    outcome = ask("chat", attempts([Call(*GOOD)]), on_call=async_hook if is_async else hook)
    assert outcome.summary == ("", [], "error", ["tool_denied"])
    assert outcome.exchange.trips[0].detail == f"the hook failed with {error.__name__}"


def test_a_call_with_a_huge_number_may_be_returned_unchanged():
    outcome = ask("chat", attempts([Call("ls", '{"depth": 1e400}')]), on_call=lambda call: call)
    assert outcome.exchange.reasons == [] and b"1e400" in outcome.exchange.body


def test_cancelling_the_request_is_not_the_hooks_failure(records):
    async def cancel_in_mid_hook():
        async def hook(call):
            task.cancel()
            await anyio.sleep_forever()

        middleware = GuardMiddleware(attempts([Call(*GOOD)]), on_call=hook)
        task = asyncio.create_task(Exchange(request_for("chat")).run(middleware))
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel_in_mid_hook())
    assert "tool_denied" not in [record.reason for record in records("guardmw.trip")]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_hook_shares_neither_limiters_nor_context_with_the_app(backend):
    variable, seen = ContextVar("variable", default="app"), []

    async def run():
        limiter, model = anyio.CapacityLimiter(2), attempts([Call(*GOOD)])

        async def hook(call):
            async with limiter:
                variable.set("hook")

        async def app(scope, receive, send):
            async def send_in_limiter(message):
                async with limiter:
                    await send(message)
                seen.append(variable.get())

            await model(scope, receive, send_in_limiter)

        return await asking("chat", app, on_call=hook)

    assert (anyio.run(run, backend=backend).calls, set(seen)) == ([GOOD], {"app"})


def test_a_hook_that_is_falsy_still_runs():
    class AllowList(list):
        def __call__(self, call):
            return None if call.name in self else Deny()

    outcome = ask("chat", attempts([Call(*GOOD)]), on_call=AllowList(), release="stream")
    assert outcome.summary == ("", [], "error", ["tool_denied"])
