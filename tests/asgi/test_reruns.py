"""Running the app again: its scope and its tasks, and every way in which a later run can go wrong."""

import gzip
import json
from contextvars import ContextVar
from unittest.mock import Mock

import anyio
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, Request
from starlette.responses import JSONResponse, StreamingResponse

from guardmw import GuardMiddleware
from guardmw.testing import Call, RunAway, Stall, Think
from guardmw.wire.decoding import TooManyValues
from tests.harness import CHAT, Exchange, event, hermes, sending, sending_json
from tests.recovering import GOOD, ask, asking, attempts, both_forms, every_dialect, in_turn, request_for
from tests.reliability.clock import virtual_time
from tests.reliability.readers import read, whole_calls
from tests.reliability.streams import PATHS, perform
from tests.thinning import sampled, thinned

pytestmark = [pytest.mark.anyio, thinned("dialect", "stream"), virtual_time]

MALFORMED = hermes("rm", "{]")
FIRST_ATTEMPTS = {
    "malformed": ["Hm. ", hermes(*GOOD), MALFORMED, " There."],
    "denied": ["Hm. ", Call("rm", {})],
    "too large": ["Hm. ", Call("ls", {"path": "x" * 300})],
}
SETTINGS = {"deny_tools": "rm*,x", "max_tool_call_bytes": 200}


class Crashed(Exception):
    pass


async def crash(scope, receive, send):
    raise Crashed


async def say_nothing(scope, receive, send):
    pass


NO_START = {
    "429": JSONResponse({"error": "slow down"}, 429),
    "raises": crash,
    "returns": say_nothing,
    "empty stream": sending(),
    "html": sending(b"<html>\n", content_type="text/html"),
    "other protocol": sending(event({"token": "a"})),
    "other json": sending_json({"detail": "busy, try later"}),
    "compressed": sending(gzip.compress(b"data: {}\n\n"), headers=[(b"content-encoding", b"gzip")]),
    "error event": sending(event({"type": "error", "error": {"message": "overloaded"}})),
}


@every_dialect
@both_forms
@pytest.mark.parametrize("first", FIRST_ATTEMPTS)
@pytest.mark.parametrize("second", NO_START)
def test_if_a_later_attempt_cannot_start_the_reply_ends_as_it_would_have(dialect, stream, first, second):
    script = [
        step.replace('"rm"', '"ls"') if isinstance(step, str) else step for step in FIRST_ATTEMPTS[first]
    ]
    request = request_for(dialect, stream)
    single = ask(dialect, attempts(script), request, **SETTINGS)
    outcome = ask(dialect, in_turn(attempts(script), NO_START[second]), request, retries=3, **SETTINGS)
    assert outcome.summary == single.summary and outcome.exchange.complete
    assert isinstance(outcome.exchange.error, Crashed) == (second == "raises")


@every_dialect
@pytest.mark.parametrize("second", [sending(), sending(b": ping\n\n")], ids=["empty", "comment"])
@pytest.mark.parametrize("first", [["Hi <", Call("rm", {})], [MALFORMED], ['Hi <tool_call>{"name": "ls"']])
def test_an_empty_attempt_loses_no_event_that_was_waiting(dialect, first, second):
    single = ask(dialect, attempts(first), deny_tools="rm")
    assert (
        ask(dialect, in_turn(attempts(first), second), retries=1, deny_tools="rm").summary == single.summary
    )


@every_dialect
def test_a_timeout_before_a_later_attempt_begins_keeps_the_usage_so_far(dialect):
    async def wait_for_disconnect(scope, receive, send):
        while (await receive())["type"] != "http.disconnect":
            pass

    request, script = request_for(dialect, stream_options={"include_usage": True}), ["Hm. ", Call("rm", {})]
    app = in_turn(attempts(script), wait_for_disconnect)
    outcome = ask(dialect, app, request, retries=1, deny_tools="rm", total_timeout=0.3, ending="finish")
    assert outcome.exchange.reasons == ["total_timeout"]
    assert outcome.usage == ask(dialect, attempts(script), request).usage


@pytest.mark.parametrize("offload", ["auto", "process"])
def test_a_custom_parser_keeps_its_state_until_a_later_attempt_begins(offload):
    def counted(second):
        first = attempts(["count", "malformed", "count"], token_size=99)
        format = "tests.asgi.custom_parsers:Counting"
        return ask("chat", in_turn(first, second), retries=1, format=format, offload=offload).text

    assert counted(NO_START["429"]) == "1 malformed 3 "
    assert counted(attempts(["count", "count"], token_size=99)) == "1 2 "


@every_dialect
def test_a_stopped_attempt_that_cannot_be_replaced_is_handed_back(dialect):
    outcome = ask(dialect, in_turn(attempts([MALFORMED, Stall()]), NO_START["429"]), retries=1)
    text, [(name, _)], *ending = outcome.summary
    assert (text, ending) == (MALFORMED, ["cut", ["incomplete_call"]]) and name.startswith("guardmw_error_")


@every_dialect
@pytest.mark.parametrize("second_call", [hermes, Call], ids=["raw", "structured"])
@pytest.mark.parametrize(
    ("fault", "ending"),
    [("raise", "finish"), *((fault, "auto") for fault in ("raise", "end", "return", "stall", "leave"))],
)
@thinned("dialect", "fault", "ending")
async def test_a_fault_at_every_event_of_a_second_attempt(dialect, second_call, fault, ending):
    request = request_for(dialect, stream_options={"include_usage": True})
    first = list(perform(dialect, request, ["So. ", Call("ls", {"path": "old"}), Call("rm", {})], 99))
    second = list(perform(dialect, request, [Think("Hm."), "So. Now ", second_call(*GOOD)], 9))
    cuts = [second[:at] for at in range(len(second))]
    torn = [[*before, data[: len(data) // 2]] for before, data in zip(cuts, second, strict=True)]
    for before in cuts + sampled(torn):
        exchange = Exchange(request, PATHS[dialect])

        async def failing(scope, receive, send, before=before, exchange=exchange):
            async def until_the_end(message):
                if message.get("more_body") or "status" in message or fault == "end":
                    await send(message)

            await sending(*before)(scope, receive, until_the_end)
            if fault == "raise":
                raise Crashed
            if fault == "leave":
                exchange.leave()
            while fault in ("stall", "leave") and (await receive())["type"] != "http.disconnect":
                pass

        timers = {"idle_timeout": 2, "first_token_timeout": 2} if fault == "stall" else {}
        app = in_turn(sending(*first), failing)
        middleware = GuardMiddleware(
            app, format="hermes", retries=1, deny_tools="rm", ending=ending, **timers
        )
        tasks = len(anyio.get_running_tasks())
        await exchange.run(middleware)

        view = read(dialect, exchange.body)
        has_started = len(before) > 1 or before == second[:1]
        assert whole_calls(view) in ([[], [GOOD]] if has_started else [[], [("ls", {"path": "old"})]])
        assert ("So. Now " + hermes(*GOOD)).startswith(view.first.text)
        if (fault, ending) == ("raise", "auto"):
            assert isinstance(exchange.error, Crashed)  # so the server breaks a body that is still open
            assert view.ending == "error" or not exchange.complete, before
        elif fault in ("raise", "stall") or not (has_started or fault == "leave"):
            assert view.ending and exchange.complete, before
        assert middleware._engine.budget.total == 0 and len(anyio.get_running_tasks()) <= tasks


@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])
async def test_a_client_that_leaves_between_attempts_gets_no_second_one(spec_version):
    exchange, model = Exchange(request_for("chat"), spec_version=spec_version), attempts([Call("rm", {})])

    async def app(scope, receive, send):
        await model(scope, receive, send)
        exchange.leave()
        await anyio.sleep(0.02)

    middleware = GuardMiddleware(app, retries=1, deny_tools="rm")
    await exchange.run(middleware)
    assert (len(model.replies), exchange.error, middleware._engine.budget.total) == (1, None, 0)


async def test_a_client_that_stops_reading_ends_the_reply_between_attempts():
    model = attempts(["Hm." + MALFORMED, RunAway("a")], token_size=100)
    client = {"stop_reading_after": 1}
    exchange = Exchange(request_for("chat"), **client)
    await exchange.run(
        GuardMiddleware(model, format="hermes", retries=1, send_timeout=0.1, on_trip=exchange.trips.append)
    )
    assert exchange.reasons == ["send_timeout"] and all(reply.stopped for reply in model.replies)


async def test_the_line_stays_alive_while_a_later_attempt_starts():
    async def slow(scope, receive, send):
        await anyio.sleep(0.3)
        await attempts([hermes(*GOOD)])(scope, receive, send)

    outcome = await asking("chat", in_turn(attempts([MALFORMED]), slow), retries=1, heartbeat=0.05)
    assert outcome.calls == [GOOD] and b": keep-alive" in outcome.exchange.body


@both_forms
async def test_each_attempt_has_its_own_dependencies_state_and_background_tasks(stream):
    app, log, user = FastAPI(), [], ContextVar("user", default=None)
    model, second_has_run = attempts([Call("rm", {})], [Call(*GOOD)]), anyio.Event()

    async def connection(request: Request):
        attempt = request.headers.get("x-guardmw-attempt", "1")
        log.append(("open", attempt, user.get(), getattr(request.state, "seen", False)))
        user.set(attempt)
        request.state.seen = True
        try:
            yield attempt
        finally:
            log.append(("close", attempt))

    async def bill(attempt):
        if attempt == "2":
            second_has_run.set()
        await second_has_run.wait()  # the first one's must not keep the second attempt waiting
        log.append(("bill", attempt))

    @app.post(CHAT)
    async def chat(request: Request, tasks: BackgroundTasks, attempt=Depends(connection)):  # noqa: B008
        tasks.add_task(bill, attempt)
        body = await request.json()
        if stream:
            return StreamingResponse(model.events(body), media_type="text/event-stream")
        [document] = perform("chat", body, [Call("rm", {})] if attempt == "1" else [Call(*GOOD)], 4)
        return JSONResponse(json.loads(document))

    outcome = await asking("chat", app, request_for("chat", stream), retries=1, deny_tools="rm")
    assert outcome.summary == ("", [GOOD], "normal", []) and outcome.exchange.error is None
    assert log[:2] == [("open", "1", None, False), ("open", "2", None, False)]
    assert sorted(log[2:]) == [("bill", "1"), ("bill", "2"), ("close", "1"), ("close", "2")]


async def test_an_app_that_ignores_the_disconnect_is_cancelled_and_never_heard_again():
    cancelled = []

    async def deaf(scope, receive, send):
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", b"text/event-stream")],
            }
        )
        try:
            for data in perform("chat", request_for("chat"), [Call("rm", {}), RunAway("stale ")], 9):
                await send({"type": "http.response.body", "body": data, "more_body": True})
                await anyio.sleep(0.001)
        finally:
            cancelled.append(True)

    app = in_turn(deaf, attempts(["Fresh."]))
    outcome = await asking("chat", app, retries=1, deny_tools="rm", stop_grace=0.5)
    assert outcome.summary == ("Fresh.", [], "normal", []) and cancelled


async def test_headers_describe_the_new_body():
    body = gzip.compress(json.dumps(request_for("chat")).encode())
    headers = {
        "content-encoding": "gzip",
        "idempotency-key": "k",
        "x-guardmw-attempt": "9",
        "authorization": "a",
    }
    client = {"request_headers": [(name.encode(), value.encode()) for name, value in headers.items()]}
    model = attempts([Call(*GOOD)])
    first = sending(*perform("chat", request_for("chat"), [Call("rm", {})], 9))
    await asking("chat", in_turn(first, model), body, client, retries=1, deny_tools="rm")
    [reply] = model.replies
    assert int(reply.headers["content-length"]) > len(body)
    assert {**reply.headers, "content-length": ""} == {
        "authorization": "a",
        "x-guardmw-attempt": "2",
        "content-length": "",
    }


@every_dialect
@both_forms
async def test_attempts_in_worker_threads_and_large_requests(dialect, stream):
    request = request_for(dialect, stream, metadata={"padding": "x" * 100_000})
    model = attempts(["Hm. " + MALFORMED], ["Hm. ", Call("rm", {})], ["Hm. " + hermes(*GOOD)])
    outcome = await asking(dialect, model, request, retries=2, offload="thread")
    assert (outcome.text, outcome.calls) == ("Hm. ", [GOOD])


@pytest.fixture
def past_the_limit(monkeypatch):
    """As when BACKEND has added members to a request that was just within the limit on values."""
    monkeypatch.setattr("guardmw.core.retry.retries.RequestBody", Mock(side_effect=TooManyValues))


@every_dialect
@pytest.mark.parametrize("first", FIRST_ATTEMPTS)
@pytest.mark.usefixtures("past_the_limit")
def test_if_the_next_request_is_too_large_to_build_the_reply_ends_as_it_would_have(dialect, first):
    request = request_for(dialect)
    script = [
        step.replace('"rm"', '"ls"') if isinstance(step, str) else step for step in FIRST_ATTEMPTS[first]
    ]
    single, model = ask(dialect, attempts(script), request, **SETTINGS), attempts(script)
    assert ask(dialect, model, request, retries=1, **SETTINGS).summary == single.summary
    assert len(model.replies) == 1


async def test_a_retry_that_cannot_be_built_spares_a_finished_apps_background_task(past_the_limit):
    model, ran = attempts([Call("rm", {})]), []

    async def app(scope, receive, send):
        await model(scope, receive, send)
        await anyio.sleep(0.1)
        ran.append(True)

    request = request_for("chat", stream=False)
    outcome = await asking("chat", app, request, retries=1, deny_tools="rm", stop_grace=0.01)
    assert (outcome.exchange.reasons, ran) == (["tool_denied"], [True])


async def test_the_hooks_time_after_the_app_has_left_is_not_a_blocked_write():
    async def slow_hook(call):
        await anyio.sleep(1.5)

    model = attempts([hermes("ls", "{]"), hermes(*GOOD), hermes("ls", {"path": "b"})])
    request, settings = request_for("chat"), {"on_call": slow_hook, "send_timeout": 2}
    outcome = await asking("chat", model, request, {"read_delay": 0.001}, retries=1, **settings)
    assert (len(outcome.calls), outcome.stop) == (2, "normal")
