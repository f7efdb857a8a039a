"""Every kind of fault, after every event of a stream and inside events, in every dialect."""

import logging
from dataclasses import dataclass, replace
from itertools import cycle

import anyio
import pytest
from anyio.lowlevel import checkpoint

from guardmw import GuardMiddleware
from guardmw.core.guard import Guard
from guardmw.testing import Call, Think
from tests.harness import Exchange, hermes
from tests.reliability.clock import Clock
from tests.reliability.readers import has_ended, read, whole_calls, without_stand_ins
from tests.reliability.streams import (
    OF_FRONT_ENDS,
    OF_MODELS,
    PATHS,
    ROUTES,
    TOOLS,
    WITH_STRUCTURED_CALLS,
    WITH_WHOLE_CALLS,
    media_type_of,
    perform,
    request_in,
)
from tests.thinning import sampled

CALLS = [("rm", {"path": "/srv/app/é", "dry_run": True}), ("ls", {})]
BEFORE, AFTER = "So 1 < 2, and then ", "Done."
SCRIPTS = {
    "raw": [BEFORE + "".join(hermes(*call) for call in CALLS) + AFTER],
    "structured": [Think("Hm."), BEFORE, *(Call(*call) for call in CALLS), AFTER],
    "prose": [BEFORE + AFTER],
    "mistaken": [BEFORE, Call(*CALLS[0]), Call("shred", {"path": "/home/7"}), Call(*CALLS[1]), AFTER],
}
TIMEOUT = 10  # on a clock that the test moves
HELD_LIMIT = 2**20


@dataclass(frozen=True)
class Case:
    dialect: str
    script: str
    release: str
    backend: str = "asyncio"
    offload: str = "auto"
    choices: int = 1
    ending: str = "auto"

    @property
    def fails_aloud(self):
        return self.ending == "auto" and self.dialect not in OF_FRONT_ENDS

    @property
    def is_a_variant(self):
        """Another case sends the same events, so this one is cut at fewer points."""
        return (self.backend, self.offload, self.choices) != ("asyncio", "auto", 1)

    def __str__(self):
        return "-".join(map(str, vars(self).values()))


def _with_either_ending(*cases):
    """In turns, since both endings for every case would double the time."""
    endings = cycle(["auto", "finish"])
    return [replace(case, ending=next(endings)) for case in cases]


CASES = [
    *_with_either_ending(
        *(
            Case(dialect, script, release)
            for dialect in WITH_STRUCTURED_CALLS
            for script, release in (("structured", "call"), ("raw", "call"), ("structured", "stream"))
        ),
        Case("chat", "raw", "reply"),
        Case("messages", "structured", "reply"),
        Case("responses", "raw", "stream"),
        Case("text", "raw", "call"),
        Case("text", "raw", "stream"),
    ),
    Case("completions", "prose", "call"),
    Case("chat", "structured", "call", choices=2),
    Case("chat", "raw", "stream", backend="trio"),
    Case("chat", "raw", "call", offload="thread", ending="finish"),
    *(Case(dialect, "raw", "call", ending="finish") for dialect in WITH_WHOLE_CALLS),
    *(Case(dialect, "structured", "call") for dialect in (*WITH_WHOLE_CALLS, *OF_FRONT_ENDS)),
    Case("gemini", "structured", "reply"),
    Case("interactions", "structured", "call"),
    Case("interactions", "raw", "reply", ending="finish"),
]


def _middle(event):
    return len(event) // 2


def _before_the_blank_line(event):
    return len(event) - 1


class Crashed(Exception):
    pass


class Bench:
    """One middleware, through which a case's stream is put again and again."""

    def __init__(self, case, monkeypatch, caplog):
        self.case = case
        self.clock = Clock(case.backend, monkeypatch)
        self.request = request_in(case.dialect, n=case.choices, stream_options={"include_usage": True})
        self.events = list(perform(case.dialect, self.request, SCRIPTS[case.script], token_size=13))
        self.calls = [] if case.script == "prose" else CALLS
        self._caplog = caplog

    def sweep(self, trial, inside=(_middle,), **settings):
        """Run `trial(before, after)` for cuts between events, and at each place `inside` some of them."""
        options = {"format": "hermes", "release": self.case.release, "offload": self.case.offload}
        options |= {"routes": ROUTES, "max_held_bytes": HELD_LIMIT, "parse_timeout": None}
        self.middleware = GuardMiddleware(self._serve, ending=self.case.ending, **options, **settings)

        async def run():
            for before, after in self._cuts(inside):
                try:
                    await trial(before, after)
                except AssertionError as error:
                    error.add_note(f"The fault came after {before[-2:]}\nThe client got {self.exchange.body}")
                    raise

        self.clock.run(run)

    def _cuts(self, inside):
        events, gaps = self.events, range(len(self.events) + 1)
        for at in sampled(gaps) if self.case.is_a_variant else gaps:
            yield events[:at], events[at:]
        for at in sampled(range(len(events))):
            for size in (place(events[at]) for place in inside):
                yield [*events[:at], events[at][:size]], [events[at][size:], *events[at + 1 :]]

    async def _serve(self, scope, receive, send):
        async def write(*chunks, more=True):
            for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": more})
                await checkpoint()

        async def listen():
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(listen)
                headers = [(b"content-type", media_type_of(self.case.dialect).encode())]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await self._app(write)
                tasks.cancel_scope.cancel()
        except* Crashed:
            raise Crashed from None

    async def put(self, app, **client):
        """Put the request to `app(write)`, and check what holds whatever happens."""
        self._app, self.exchange = app, Exchange(self.request, PATHS[self.case.dialect], **client)
        self._caplog.clear()
        tasks = len(anyio.get_running_tasks())
        with anyio.CancelScope() as self.server_scope:
            await self.exchange.run(self.middleware)
        assert len(anyio.get_running_tasks()) <= tasks
        assert self.middleware._engine.budget.total == 0

        records = [record for record in self._caplog.records if record.name == "guardmw"]
        self.mistakes = [record for record in records if "handed back" in record.getMessage()]
        assert len(self.mistakes) <= (self.case.script == "mistaken")
        records = [record for record in records if record not in self.mistakes]
        assert [record.args[0] for record in records] in ([], ["guardmw.trip"])
        self.trip = records[0].reason if records else None
        assert all(record.levelno < logging.ERROR for record in records) or self.trip == "internal_error"

        view = read(self.case.dialect, self.exchange.body)
        if view.tail and self.trip and self.case.fails_aloud and not self.exchange.complete:
            # Before a break, an event that passed goes out as it came, even without its last line feed.
            view = read(self.case.dialect, self.exchange.body + b"\n")
        reasons = view.reasons - {record.reason for record in self.mistakes}
        assert reasons <= {self.trip, "app_error"} and len(reasons) <= 1
        assert not (view.tail and self.trip), "half an event"
        for seen in view.choices:
            self._check_choice(view, seen)
        return view

    def _check_choice(self, view, seen):
        calls = whole_calls(view, seen)
        if self.case.release != "stream":
            assert len(calls) == len(seen.calls), "part of a held call came out"
        if self.case.script == "mistaken":
            calls = without_stand_ins(calls, TOOLS)
            assert b"/home/7" not in self.exchange.body
        assert calls == self.calls[: len(calls)]
        if self.case.release == "reply" and self.exchange.complete:
            assert calls in ([], self.calls) or self.case.dialect == "text"
        if self.case.script == "raw":  # a cut may leave the start of a marker, which is then only text
            assert '"name": "' not in seen.text and seen.text[: len(BEFORE)] == BEFORE[: len(seen.text)]
        else:
            assert (BEFORE + AFTER).startswith(seen.text)

    def assert_ended(self, view):
        assert self.exchange.complete and has_ended(self.case.dialect, view)

    def assert_interrupted(self, view, was_over):
        """An agent would take a soft ending for the end of its task."""
        self.assert_ended(view)
        if self.case.fails_aloud and self.case.dialect != "text" and not was_over:
            assert (view.ending, self.trip in view.reasons) == ("error", True)

    def assert_broken_off(self, view):
        """The client's connection breaks, unless only an error event can take back half a call."""
        has_half_a_call = any(len(whole_calls(view, seen)) < len(seen.calls) for seen in view.choices)
        if has_half_a_call or self.exchange.complete:
            assert self.case.release == "stream" and self.trip == "incomplete_call"
            self.assert_interrupted(view, was_over=False)
        else:
            assert view.ending != "error" and not view.reasons - {"tool_denied"}

    def assert_exact(self, view):
        self.assert_ended(view)
        assert (self.trip, self.exchange.error, len(view.choices)) == (None, None, self.case.choices)
        for seen in view.choices:
            assert (seen.text, whole_calls(view, seen), seen.stop) == (BEFORE + AFTER, self.calls, "normal")


@pytest.fixture(params=CASES, ids=str)
def bench(request, monkeypatch, caplog):
    return Bench(request.param, monkeypatch, caplog)


# For the rarer faults: each dialect and each way of holding, but not every pair of them.
fewer_cases = pytest.mark.parametrize("bench", [*CASES[:14:4], *CASES[14::2]], ids=str, indirect=True)


def test_the_app_crashes(bench):
    async def trial(before, after):
        async def app(write):
            await write(*before)
            raise Crashed

        view = await bench.put(app)
        assert isinstance(bench.exchange.error, Crashed) and bench.trip in (None, "incomplete_call")
        if bench.case.fails_aloud:
            return bench.assert_broken_off(view)
        bench.assert_ended(view)
        assert view.reasons or not after
        assert view.ending == "error" or not after or bench.case.dialect == "text"

    bench.sweep(trial, inside=(_middle, _before_the_blank_line))


@pytest.mark.parametrize("ends_the_body", [True, False], ids=["ends", "returns"])
def test_the_app_stops_early(bench, ends_the_body):
    async def trial(before, after):
        async def app(write):
            await write(*before)
            if ends_the_body:
                await write(b"", more=False)

        view = await bench.put(app)
        assert bench.exchange.error is None and bench.trip in (None, "incomplete_call")
        if bench.case.fails_aloud and not ends_the_body:
            bench.assert_broken_off(view)
        elif bench.trip:
            bench.assert_interrupted(view, not after)
            assert view.reasons == {"incomplete_call"}
        else:  # the client sees the same failure as without the guard
            assert bench.exchange.complete == ends_the_body
            assert all(len(whole_calls(view, seen)) == len(seen.calls) for seen in view.choices)

    bench.sweep(trial, inside=(_middle, _before_the_blank_line))


def test_the_client_leaves(bench):
    async def trial(before, after):
        async def app(write):
            await write(*before)
            bench.exchange.leave()
            await write(*after[:2])
            await anyio.sleep_forever()

        await bench.put(app, spec_version=next(versions))
        assert (bench.trip, bench.exchange.error) == (None, None)

    versions = cycle(["2.3", "2.3", "2.4"])  # from 2.4, `send` raises too
    bench.sweep(trial)


def test_the_app_stalls(bench):
    async def trial(before, after):
        async def app(write):
            await write(*before)
            bench.clock.skip(TIMEOUT)
            await anyio.sleep_forever()

        whole = b"".join(before).rpartition(b"\n\n")[0]
        if b"tool-input-available" in whole and b"finish-step" not in whole:
            return  # the server may be running that tool, which is no stall
        view = await bench.put(app)
        assert bench.trip in ("first_token_timeout", "idle_timeout") and bench.exchange.error is None
        assert bench.trip == "idle_timeout" or not view.first.text
        bench.assert_interrupted(view, not after)

    bench.sweep(trial, first_token_timeout=TIMEOUT, idle_timeout=TIMEOUT)


def test_time_runs_out_while_the_app_writes_on(bench):
    async def trial(before, after):
        async def app(write):
            await write(*before)
            bench.clock.skip(TIMEOUT)
            await write(*after)
            await anyio.sleep_forever()

        bench.assert_ended(await bench.put(app, read_delay=next(delays)))
        assert (bench.trip, bench.exchange.error) == ("total_timeout", None)

    delays = cycle([0, 0, 1e-9])  # with one, the timer finds a write in flight
    bench.sweep(trial, total_timeout=TIMEOUT)


def test_a_pause_changes_nothing(bench):
    """A keep-alive goes out, and a call that looks whole is released."""

    async def trial(before, after):
        async def app(write):
            await write(*before)
            bench.clock.skip(TIMEOUT)
            while not {b": keep-alive\n\n", b"\n", b" "} & set(bench.exchange.chunks):
                await anyio.sleep(0.02)
            await write(*after)
            await write(b"", more=False)

        bench.assert_exact(await bench.put(app))

    bench.sweep(trial, heartbeat=TIMEOUT)


@pytest.mark.parametrize(
    "bench",
    [Case(dialect, "mistaken", "call") for dialect in OF_MODELS],
    ids=str,
    indirect=True,
)
@pytest.mark.parametrize("fault", ["crash", "end", "stall"])
def test_a_fault_meets_a_mistake_that_is_handed_back(bench, fault):
    async def trial(before, after):
        async def app(write):
            await write(*before)
            if fault == "crash":
                raise Crashed
            if fault == "stall":
                bench.clock.skip(TIMEOUT)
                await anyio.sleep_forever()
            await write(b"", more=False)

        view = await bench.put(app)
        if fault == "crash":
            bench.assert_broken_off(view)
        elif bench.trip:
            bench.assert_interrupted(view, not after)
        if not after:
            assert bench.mistakes and len(view.first.calls) == len(CALLS) + 1

    bench.sweep(trial, inside=(), allow_tools="declared", first_token_timeout=TIMEOUT, idle_timeout=TIMEOUT)


@fewer_cases
def test_the_client_stops_reading(bench):
    async def trial(before, after):
        async def app(write):
            await write(*before)
            bench.exchange.stop_reading_after = len(bench.exchange.chunks)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(wait_out_the_write)
                await write(*after)
                await write(b"", more=False)

        await bench.put(app)
        assert (bench.trip, bench.exchange.error, bench.exchange.complete) == ("send_timeout", None, False)

    async def wait_out_the_write():
        while not bench.exchange._writing:
            await checkpoint()
        bench.clock.skip(TIMEOUT)

    bench.sweep(trial, inside=(), send_timeout=TIMEOUT)


@fewer_cases
def test_the_server_cancels_the_request(bench):
    async def trial(before, after):
        async def app(write):
            await write(*before)
            bench.server_scope.cancel()
            await write(*after[:1])
            await anyio.sleep_forever()

        await bench.put(app)
        assert bench.server_scope.cancelled_caught and bench.trip is None

    bench.sweep(trial, inside=())


@fewer_cases
def test_the_stream_is_evicted(bench):
    """Another stream's growth calls on this one to give way, between any two of its events."""

    async def trial(before, after):
        async def app(write):
            await write(*before)
            budget = bench.middleware._engine.budget
            budget.limit = 0
            budget.charge(print, 0)
            budget.limit = HELD_LIMIT
            await write(*after)
            await write(b"", more=False)

        view = await bench.put(app)
        if bench.trip is None:  # it held nothing
            return bench.assert_exact(view)
        trips.append(bench.trip)
        bench.assert_interrupted(view, not after)

    trips = []
    bench.sweep(trial, inside=() if bench.calls else (_middle,))  # prose is held only inside an event
    assert set(trips) == {"held_bytes"}


@fewer_cases
def test_a_bug_in_the_guard_ends_one_stream(bench, monkeypatch):
    async def trial(before, after):
        async def app(write):
            await write(*before)
            with monkeypatch.context() as patch:
                patch.setattr(Guard, "take", None)
                await write(*after)
                await write(b"", more=False)

        view = await bench.put(app)
        assert (bench.trip, bench.exchange.error) == ("internal_error", None)
        bench.assert_ended(view)
        assert view.reasons == {"internal_error"} or not after
        assert view.ending == "error" or not after or bench.case.dialect == "text"

    bench.sweep(trial, inside=())
