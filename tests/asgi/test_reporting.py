"""Log records, `on_trip` and metrics."""

import time

import anyio
import pytest
import structlog
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from guardmw import metrics_app
from guardmw.dialects.chat.reader import ChatStreamReader
from guardmw.dialects.chat.writer import ChatStreamWriter
from guardmw.testing import Call, OutOfTokens, ScriptedModel
from tests.harness import Exchange, chat_request, guard, hermes
from tests.recovering import ask, attempts

CUT = ScriptedModel(hermes("rm", {"path": "/secret/cache", "dry_run": True})[:-38], OutOfTokens())


def test_on_trip_hears_of_a_replys_trips_in_their_order():
    heard = []

    def on_trip(trip):
        time.sleep(0.05 if trip.reason == "depth" else 0)
        heard.append(trip.reason)

    model = ScriptedModel(Call("rm", '{"a": [[[1'), OutOfTokens())
    guard(model, max_depth=2, shadow="depth", on_trip=on_trip)
    assert heard == ["depth", "incomplete_call"]


def test_the_record_has_the_facts_and_no_values(records, caplog):
    (trip,) = guard(CUT, format="qwen25").trips
    (record,) = records()
    facts = {"reason": "incomplete_call", "enforced": True, "path": "/v1/chat/completions", "model": "m"}
    facts |= {"dialect": "chat", "format": "hermes", "tool": "rm", "limit": None, "seen": None}
    assert facts.items() <= vars(record).items() and facts.items() <= vars(trip).items()
    assert (record.request_id, record.elapsed) == (trip.request_id, trip.elapsed)
    assert trip.partial_arguments == {"path": "/secret"}
    assert "secret" not in caplog.text + repr(vars(record)) + repr(trip)


def test_values_are_logged_on_request(records):
    guard(CUT, format="hermes", log_arguments=True, on_trip=None)
    assert [record.partial_arguments for record in records()] == [{"path": "/secret"}]


def test_partial_arguments_are_bounded():
    (trip,) = guard(
        ScriptedModel(Call("rm", {"a": "潮" * 10**6}), token_size=9999), max_repetition_bytes=None
    ).trips
    assert 1000 < len(trip.partial_arguments["a"]) < 20_000


def test_the_hosts_structlog_is_used_and_none_is_configured(records):
    guard(CUT, format="hermes")
    assert not structlog.is_configured()
    try:
        with capture_logs() as entries:
            guard(CUT, format="hermes")
    finally:
        structlog.reset_defaults()
    assert [(entry["event"], entry["log_level"]) for entry in entries] == [
        ("guardmw.trip", "warning"),
        ("guardmw.reply", "info"),
    ]
    assert len(records()) == 1


def test_a_name_cannot_forge_a_log_line(records):
    guard(
        ScriptedModel(Call("x\n\x1b[2J" * 999, {})), chat_request(model="m\n" * 999), allow_tools="declared"
    )
    message = records()[0].getMessage()
    assert message.isprintable() and len(message) < 3000


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failing_callback_harms_nothing(is_async, records):
    def fail(trip):
        raise KeyError("secret")

    async def fail_later(trip):
        await anyio.sleep(0.01)
        fail(trip)

    result = guard(CUT, format="hermes", on_trip=fail_later if is_async else fail)
    (record,) = records("guardmw.on_trip_failed")
    assert (result.chat.finish, result.error) == ("length", None)
    assert record.traceback.endswith("KeyError")


def test_a_callback_does_not_hold_up_the_ending():
    exchange, waited = Exchange(), []

    async def wait_for_the_ending(trip):
        while not exchange.complete:
            await anyio.sleep(0.005)
        waited.append(trip.reason)

    guard(CUT, exchange, format="hermes", max_tool_call_bytes=50, on_trip=wait_for_the_ending)
    assert waited == ["tool_call_bytes"]


@pytest.mark.parametrize("method", [(ChatStreamReader, "read_choice"), (ChatStreamWriter, "write_choice")])
def test_a_bug_of_ours_ends_one_stream(method, monkeypatch, records):
    monkeypatch.setattr(*method, lambda *_: 1 / 0)
    result = guard(ScriptedModel(Call("rm", {})))
    assert (result.chat.error["code"], result.complete, result.error) == ("internal_error", True, None)
    assert [record.traceback.splitlines()[-1] for record in records()] == ["ZeroDivisionError"]


def test_metrics():
    def sample(name, **labels):
        labels |= {"profile": ""} if labels else {}
        return REGISTRY.get_sample_value(f"guardmw_{name}", labels) or 0

    def read():
        return [
            sample("streams_total", dialect="chat"),
            sample("trips_total", dialect="chat", reason="incomplete_call", enforced="true"),
            sample("tool_call_bytes_sum", dialect="chat"),
            sample("parse_seconds_count", dialect="chat"),
            *map(sample, ["held_bytes", "busy_workers", "active_streams"]),
        ]

    before = read()
    request = chat_request(model="chosen-by-client")
    guard(CUT, request, format="hermes", metrics=True, offload="thread")
    guard(ScriptedModel(Call("chosen-by-model", '{"a": 1}')), metrics=True)
    guard(CUT, format="hermes")
    assert [new - old for old, new in zip(before, read(), strict=True)] == [2, 1, 8, 2, 0, 0, 0]
    page = anyio.run(Exchange(method="GET").run, metrics_app()).body
    assert b"guardmw_trips_total" in page and b"chosen-by-model" not in page


def test_recovery_is_counted():
    def read():
        return [
            REGISTRY.get_sample_value(f"guardmw_{name}_total", {"dialect": "chat", "profile": "", **labels})
            or 0
            for name, labels in [
                ("malformed_calls", {}),
                ("retries", {"reason": "malformed_call"}),
                ("repairs", {"kind": "syntax"}),
            ]
        ]

    before = read()
    model = attempts(['<tool_call>{"name": "ls", "arguments": /'], ["<tool_call>{'name': 'ls'}"])
    assert ask("chat", model, repair="on", retries=1, metrics=True).calls == [("ls", {})]
    assert [new - old for old, new in zip(before, read(), strict=True)] == [1, 1, 1]
