"""Timers, keep-alives and stopping the app, on asyncio and trio."""

import asyncio
import itertools

import anyio
import pytest
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse

from guardmw.testing import Arguments, Call, Crash, RunAway, ScriptedModel, Sleep, Stall
from tests.harness import DONE, Exchange, chat_request, chunk, guarded, piece, sending
from tests.reliability.clock import virtual_time

pytestmark = [pytest.mark.anyio, virtual_time]

ROLE, WORD, STOP = chunk(role="assistant"), chunk(content="word"), chunk("stop")
ENDLESS_CALL = (Call("rm", '{"a": "'), RunAway(Arguments("abcd")))


def streaming(model, background=None):
    async def app(scope, receive, send):
        response = StreamingResponse(model.events(chat_request()), media_type="text/event-stream")
        response.background = background
        await response(scope, receive, send)

    return app


@pytest.mark.parametrize(
    ("chunks", "settings", "reason"),
    [
        ([], {"first_token_timeout": 0.1}, "first_token_timeout"),
        (
            [ROLE, chunk(content="")],
            {"first_token_timeout": 0.1, "idle_timeout": 0.01},
            "first_token_timeout",
        ),
        ([WORD], {"idle_timeout": 0.1}, "idle_timeout"),
        ([WORD, *[b": ping\n\n", 0.02] * 999], {"idle_timeout": 0.1}, "idle_timeout"),
        ([b"event: ping\ndata: 1\n\n", 0.02] * 999, {"first_token_timeout": 0.1}, "first_token_timeout"),
        ([WORD, 0.02] * 999, {"total_timeout": 0.1}, "total_timeout"),
    ],
)
async def test_timers(chunks, settings, reason):
    result = await guarded(sending(*chunks, 99), stop_grace=0.05, ending="finish", **settings)
    (trip,) = result.trips
    assert (trip.reason, trip.limit, result.complete) == (reason, 0.1, True) and trip.seen >= 0.1
    assert result.body.endswith(DONE) and b'"length"' in result.chunks[-1]


@pytest.mark.parametrize("reason", ["first_token_timeout", "idle_timeout", "total_timeout"])
async def test_by_default_a_timer_ends_the_stream_with_an_error(reason):
    app = sending(ROLE if reason == "first_token_timeout" else WORD, 99)
    result = await guarded(app, stop_grace=0.01, **{reason: 0.05})
    assert (result.reasons, result.chat.error["code"], result.complete) == ([reason], reason, True)


async def test_tokens_hold_off_the_idle_timer():
    model = ScriptedModel("word " * 12, Call("rm", {"a": "x" * 60}), pace=0.03)
    assert (await guarded(model, idle_timeout=0.35)).trips == []


async def test_a_flood_of_calls_does_not_put_off_the_total_timeout():
    calls = [piece(f'{{"a": {number}}}', "ls", number, f"c{number}") for number in range(5000)]
    app = sending(*(step for call in calls for step in (call, 0)), chunk("tool_calls"), DONE)
    assert (await guarded(app, total_timeout=0.05, max_tool_calls=None)).reasons == ["total_timeout"]


async def test_a_slow_client_is_not_idleness():
    result = await guarded(sending(WORD, 0.8, WORD, STOP, DONE), Exchange(read_delay=1.5), idle_timeout=1)
    assert (result.trips, result.chat.finish) == ([], "stop")


async def test_a_stall_after_the_terminator_gets_no_second_ending():
    result = await guarded(sending(WORD, STOP, DONE, 99), idle_timeout=0.05, stop_grace=0.01)
    assert (result.body, result.complete) == (WORD + STOP + DONE, True)


@pytest.mark.parametrize(("stream", "reason"), [(True, "first_token_timeout"), (False, "total_timeout")])
@pytest.mark.parametrize(("ending", "should_retry"), [("finish", "false"), ("auto", None)])
async def test_a_timeout_before_the_headers_is_a_504(stream, reason, ending, should_retry):
    async def app(scope, receive, send):
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    request = chat_request(stream=stream)
    result = await guarded(app, request, first_token_timeout=0.05, total_timeout=0.2, ending=ending)
    assert (result.status, result.json["error"]["code"], result.error) == (504, reason, None)
    assert result.headers.get("x-should-retry") == should_retry


@pytest.mark.parametrize(
    ("prefix", "keep_alive"), [(b"", b": keep-alive\n\n"), (b"id: 1\n", b": keep-alive\n")]
)
async def test_keep_alives_fill_the_silence_inside_a_call(prefix, keep_alive):
    # One chunk, since on a busy machine several would be far enough apart to count as progress.
    chunks = [prefix + ROLE, piece('{"a": "', "rm") + piece("x"), 0.3, piece('"}'), STOP]
    result = await guarded(sending(*chunks), heartbeat=0.05)
    assert result.chunks[1] == result.chunks[2] == keep_alive
    assert result.chat.calls == [("rm", {"a": "x"})]


@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])
async def test_a_trip_unwinds_the_generator_and_background_tasks_run(spec_version):
    model, ran = ScriptedModel(*ENDLESS_CALL), []
    app = streaming(model, BackgroundTask(ran.append, True))
    await guarded(app, Exchange(spec_version=spec_version), max_tool_call_bytes=40)
    assert (model.replies[0].stopped, ran) == (True, [True])
    assert model.replies[0].pulled < 20


async def test_a_generator_that_never_awaits_is_stopped():
    counter = itertools.count()

    class Endless:
        def __aiter__(self):
            return self

        async def __anext__(self):
            return WORD if next(counter) else ROLE

    result = await guarded(
        StreamingResponse(Endless(), media_type="text/event-stream"),
        total_timeout=0.05,
        max_repetition_bytes=None,
    )
    assert result.reasons == ["total_timeout"] and next(counter) - len(result.chunks) < 100


async def test_an_app_that_ignores_the_disconnect_is_cancelled_after_the_grace():
    steps = []

    async def app(scope, receive, send):
        try:
            await sending(WORD, 0.15)(scope, receive, send)
            steps.append("graced")
            await anyio.sleep_forever()
        finally:
            steps.append("cancelled")

    await guarded(app, idle_timeout=0.05, stop_grace=0.5)
    assert steps == ["graced", "cancelled"]


@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])
@pytest.mark.parametrize("leave_after", [None, 1])
async def test_only_a_trip_arms_the_grace(leave_after, spec_version):
    ran = []

    async def later():
        await anyio.sleep(0.3)
        ran.append(True)

    app = streaming(ScriptedModel("Hello", Sleep(0.01)), BackgroundTask(later))
    result = await guarded(
        app, Exchange(leave_after=leave_after, spec_version=spec_version), stop_grace=0.01, total_timeout=0.2
    )
    assert (ran, result.trips) == ([True], [])


@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])
@pytest.mark.parametrize("offload", ["auto", "thread"])
async def test_a_disconnect_reaches_the_app_while_a_call_is_held(spec_version, offload):
    model = ScriptedModel(*ENDLESS_CALL, pace=0.002)
    exchange = Exchange(leave_after=2, spec_version=spec_version)
    result = await guarded(streaming(model), exchange, heartbeat=0.03, offload=offload)
    assert (model.replies[0].stopped, result.trips, result.error) == (True, [], None)


async def test_an_app_that_neither_listens_nor_sends_is_cancelled_once_a_write_has_failed():
    exchange = Exchange(leave_after=1, spec_version="2.4")
    result = await guarded(sending(WORD, WORD, 3600), exchange, stop_grace=0.01)
    assert (result.error, result.trips) == (None, [])


async def test_an_app_that_never_listens_gets_the_servers_error():
    result = await guarded(sending(*[WORD] * 999), Exchange(leave_after=2, spec_version="2.4"))
    assert isinstance(result.error, OSError) and result.trips == []


@pytest.mark.parametrize("blocked_at", [0, 5])
async def test_a_client_that_stops_reading_is_dropped(blocked_at):
    model = ScriptedModel(RunAway("word"))
    exchange = Exchange(stop_reading_after=blocked_at)
    result = await guarded(streaming(model), exchange, send_timeout=0.2, idle_timeout=0.1)
    assert (result.reasons, result.complete, result.error) == (["send_timeout"], False, None)
    assert model.replies[0].stopped and model.replies[0].pulled < 12


@pytest.mark.parametrize("blocked_at", [1, 3])
async def test_the_send_timeout_frees_an_app_that_never_listens(blocked_at):
    exchange = Exchange(stop_reading_after=blocked_at)
    result = await guarded(sending(WORD, STOP, DONE), exchange, send_timeout=0.05, stop_grace=None)
    assert (result.reasons, result.complete) == (["send_timeout"], False)


async def test_an_ending_that_nobody_reads_is_given_up():
    app = ScriptedModel("word", Stall())
    result = await guarded(app, Exchange(stop_reading_after=2), idle_timeout=0.05, send_timeout=0.1)
    assert (result.reasons, result.complete) == (["idle_timeout"], False)


async def test_a_trip_waits_for_the_write_in_flight():
    model = ScriptedModel(RunAway("word"))
    result = await guarded(model, Exchange(read_delay=0.04), total_timeout=0.1, ending="finish")
    assert (result.chat.finish, result.chat.done, result.complete) == ("length", True, True)
    result = await guarded(model, Exchange(read_delay=0.04), total_timeout=0.1)
    assert (result.chat.error["code"], result.complete) == ("total_timeout", True)


async def test_the_grace_does_not_tear_the_write_in_flight():
    app = sending(ROLE + piece("{}", "ls") + piece("{", "rm", 1), 99)
    result = await guarded(app, Exchange(read_delay=0.4), total_timeout=0.1, stop_grace=0.01, ending="finish")
    assert (result.chat.calls, result.chat.finish) == ([("ls", {})], "length")
    result = await guarded(app, Exchange(read_delay=0.4), total_timeout=0.1, stop_grace=0.01)
    assert (result.chat.calls, result.chat.error["code"]) == ([("ls", {})], "total_timeout")


async def test_no_ending_follows_a_write_that_the_app_cancelled():
    async def app(scope, receive, send):
        with anyio.move_on_after(0.05):
            await sending(piece('{"a": 1}', "rm"))(scope, receive, send)
        raise TimeoutError

    result = await guarded(app, Exchange(read_delay=0.1), release="stream")
    assert (result.chunks, result.complete) == ([], False)


async def test_a_blocked_write_of_ours_does_not_keep_the_request():
    app = ScriptedModel(Call("ls", {}), Stall())
    result = await guarded(app, Exchange(stop_reading_after=1), send_timeout=0.1, heartbeat=0.2)
    assert (result.reasons, result.complete) == (["send_timeout"], False)


async def test_an_exception_gets_the_error_ending_and_still_reaches_the_server():
    result = await guarded(ScriptedModel("Hi <", Crash("secret")), format="hermes", ending="finish")
    assert (result.chat.content, result.chat.error["code"], result.trips) == ("Hi <", "app_error", [])
    assert (repr(result.error), b"secret" in result.body) == ("RuntimeError('secret')", False)


async def test_an_exception_after_a_trip_is_not_hidden():
    async def app(scope, receive, send):
        await sending(piece("[", "rm"))(scope, receive, send)
        raise ExceptionGroup("both", [anyio.BrokenResourceError(), KeyError()])

    assert [type(error) for error in (await guarded(app)).error.exceptions] == [KeyError]


@pytest.mark.parametrize(("last", "complete"), [(WORD, False), (piece("{", "rm"), True)])
async def test_an_app_that_just_returns(last, complete):
    async def app(scope, receive, send):
        async def without_the_end(message):
            if "body" in message or "status" in message:
                await send(message)

        await sending(ROLE, last)(scope, receive, without_the_end)

    result = await guarded(app, ending="finish")
    assert (result.complete, result.reasons) == (complete, ["incomplete_call"] * complete)
    result = await guarded(app)
    assert (result.complete, result.chat.calls, result.reasons) == (False, [], ["incomplete_call"] * complete)


async def test_pings_from_another_task_do_not_disturb_a_worker():
    async def app(scope, receive, send):
        async def ping():
            while True:
                await anyio.sleep(0.001)
                await send({"type": "http.response.body", "body": b": ping\n\n", "more_body": True})

        async def pinging(message):
            if not message.get("more_body", "status" in message):
                pings.cancel_scope.cancel()
            await send(message)
            if "status" in message:
                pings.start_soon(ping)

        async with anyio.create_task_group() as pings:
            await ScriptedModel(Call("rm", rows), token_size=20_000)(scope, receive, pinging)

    rows = {"rows": [[n] for n in range(20_000)]}
    assert (await guarded(app)).chat.calls == [("rm", rows)]


async def test_a_write_of_ours_outlasts_the_apps_exit():
    async def app(scope, receive, send):
        await sending(piece('{"a": 1}', "rm"), 0.35)(scope, receive, lambda m: raising_at_the_end(send, m))

    async def raising_at_the_end(send, message):
        if message == {"type": "http.response.body"}:
            raise KeyError
        await send(message)

    result = await guarded(app, Exchange(read_delay=0.2), ending="finish")
    assert (result.chat.calls, result.chat.error["code"]) == ([("rm", {"a": 1})], "app_error")
    result = await guarded(app, Exchange(read_delay=0.2))
    assert (result.chat.calls, result.complete, type(result.error)) == ([("rm", {"a": 1})], False, KeyError)


async def test_a_call_goes_out_in_the_silence_after_a_large_chunk():
    result = await guarded(
        sending(piece('{"a": 1}', "rm") + b": pad\n" * 999, 99),
        total_timeout=1.5,
        heartbeat=1,
        stop_grace=0.01,
    )
    assert result.body.index(b'"rm"') < result.body.index(b": keep-alive")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("cancelled", "reasons"), [("request", []), ("send", ["internal_error"])])
async def test_cancelling_during_a_job_is_a_trip_only_if_the_reply_goes_on(cancelled, reasons, records):
    tasks = {}

    async def hook(call):
        tasks[cancelled].cancel()
        await anyio.sleep_forever()

    async def app(scope, receive, send):
        async def send_in_a_task(message):
            tasks["send"] = asyncio.ensure_future(send(message))
            await asyncio.wait([tasks["send"]])

        steps = piece("{}", "ls", id="c"), chunk("tool_calls"), DONE
        await sending(*steps)(scope, receive, send_in_a_task if cancelled == "send" else send)

    tasks["request"] = asyncio.ensure_future(guarded(app, on_call=hook))
    await asyncio.wait([tasks["request"]])
    assert [record.reason for record in records()] == reasons
