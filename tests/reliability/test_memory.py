"""Nothing that a stream can make the guard keep goes uncounted, and nothing outlives its use."""

import gc
import json
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from itertools import islice

import anyio
import pytest

from guardmw import GuardMiddleware, Settings
from guardmw.testing import Call, Drop
from tests.harness import Exchange, hermes
from tests.reliability.floods import FLOODS
from tests.reliability.offline import Offline
from tests.reliability.past_limits import FILLER
from tests.reliability.streams import PATHS, ROUTES, WITH_STRUCTURED_CALLS, perform, request_in
from tests.servers import ROOT
from tests.thinning import thinned

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@contextmanager
def tracing():
    """Yields a function that gives the bytes allocated since, and not yet freed, with the collector off."""
    gc.disable()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("name", FLOODS)
def test_whatever_is_kept_is_counted(name):
    flood, count = FLOODS[name], 100
    settings = Settings(format="hermes", max_tool_calls=None)
    reply = Offline(flood.dialect, request_in(flood.dialect), settings)
    events = list(islice(flood.events(), 2 * count))
    for event in events[:count]:
        reply.feed(event)
    before = reply.reply.held_bytes
    with tracing() as allocated:
        for event in events[count:]:
            reply.feed(event)
        gc.collect()
        kept = allocated()
    assert not reply.ended
    assert kept < 2.5 * (reply.reply.held_bytes - before) + 16384
    assert (reply.reply.held_bytes > before + 10 * count) == flood.kept


@on_linux
def test_input_past_a_limit_is_refused_at_once_under_a_cap_on_memory():
    command = [sys.executable, "-m", "tests.reliability.past_limits"]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (child.returncode, child.stderr) == (0, "")
    results = [json.loads(line) for line in child.stdout.splitlines()]
    assert len(results) > 100
    assert not [
        result
        for result in results
        if (result["reasons"], result["complete"]) != ([result["reason"]], True)
        or result["taken"] > result["most"]
    ]


@pytest.mark.parametrize("fate", ["trip", "disconnect"])
@pytest.mark.parametrize(
    ("dialect", "structured"),
    [
        *((name, structured) for name in WITH_STRUCTURED_CALLS for structured in (False, True)),
        ("text", False),
    ],
)
@thinned
def test_a_call_is_freed_when_it_stops_being_counted(dialect, structured, fate):
    """Not later, when the app has finished its background work and the collector has come round."""
    arguments = '{"a": "' + FILLER * 4
    script = [Call("rm", arguments) if structured else hermes("rm", arguments)[:-13], Drop()]
    events = list(perform(dialect, request_in(dialect), script, len(FILLER)))
    settings = {"format": "hermes", "routes": ROUTES, "max_tool_call_bytes": len(arguments) + 99}
    exchange = Exchange(request_in(dialect), PATHS[dialect])

    async def app(scope, receive, send):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b":" * 4096 + b"\n", "more_body": True})
        with tracing() as allocated:
            for event in events:
                await send({"type": "http.response.body", "body": event, "more_body": True})
            assert allocated() > len(arguments)
            if fate == "trip":
                await send({"type": "http.response.body", "body": events[-2], "more_body": True})
            assert exchange.complete == (fate == "trip")
            exchange.leave()
            while (await receive())["type"] != "http.disconnect":
                pass
            assert allocated() < len(arguments) / 3

    anyio.run(exchange.run, GuardMiddleware(app, parse_timeout=None, **settings))
    assert exchange.error is None


@on_linux
def test_a_small_soak():
    command = [sys.executable, "-m", "benchmarks.soak", "--streams", "68", "--rounds", "2", "--held", "2"]
    soak = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert soak.returncode == 0, soak.stdout + soak.stderr


@pytest.mark.anyio
@pytest.mark.parametrize("dialect", WITH_STRUCTURED_CALLS)
async def test_many_small_holders_are_stopped_near_the_limit(dialect):
    """Each is charged only now and then, and what they take meanwhile must not add up."""
    limit, streams, taken, trips = 2**20, 100, 0, []
    script = [Call("rm", '{"a": "' + FILLER), Drop()]
    events = list(perform(dialect, request_in(dialect), script, token_size=1000))

    async def app(scope, receive, send):
        nonlocal taken
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for event in events:
            if any(exchange.complete for exchange in exchanges):
                return
            await send({"type": "http.response.body", "body": event, "more_body": True})
            taken += 1000 * (len(event) > 1000)
            await anyio.lowlevel.checkpoint()

    guard = GuardMiddleware(app, max_held_bytes=limit, on_trip=trips.append)
    exchanges = [Exchange(request_in(dialect), PATHS[dialect]) for _ in range(streams)]
    async with anyio.create_task_group() as tasks:
        for exchange in exchanges:
            tasks.start_soon(exchange.run, guard)
    assert "held_bytes" in [trip.reason for trip in trips] and limit / 2 < taken < 1.25 * limit
