"""A log, a metric or a span that fails never harms a reply, and a name stays text in each."""

import io
import logging
import threading

import anyio
import pytest
import structlog
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import Counter, Gauge, Histogram

from guardmw import GuardMiddleware
from guardmw.telemetry import logs
from guardmw.testing import Call, ScriptedModel
from tests.harness import Exchange, chat_request, guard, tool


def fail(*arguments, **keywords):
    raise OSError(28, "No space left on device")


@pytest.fixture
def use_structlog():
    yield structlog.configure
    structlog.reset_defaults()


def check_that_replies_are_whole(**settings):
    app = ScriptedModel("Hi", Call("ls", {}))
    assert guard(app, deny_tools="ls", shadow="tool_denied", **settings).chat.calls == [("ls", {})]
    assert b"tool_denied" in guard(app, deny_tools="ls", **settings).body


def test_a_processor_that_fails(use_structlog, capsys):
    use_structlog(processors=[fail])
    check_that_replies_are_whole()
    lines = capsys.readouterr().err.splitlines()
    assert ['log_error="OSError"' in line for line in lines if "guardmw.trip" in line] == [True, True]


def test_a_handler_that_fails_with_stderr_closed(monkeypatch):
    handler, closed = logging.Handler(), io.StringIO()
    handler.emit = fail
    closed.close()
    monkeypatch.setattr(logging.getLogger("guardmw"), "handlers", [handler])
    monkeypatch.setattr("sys.stderr", closed)
    check_that_replies_are_whole()


def test_a_value_that_cannot_be_written(records):
    logs.warning("guardmw.trip", tool="ls", partial_arguments={"n": 10**5000})
    assert records("guardmw.trip")[0].getMessage() == 'guardmw.trip tool="ls" partial_arguments="..."'


def test_metrics_that_fail(monkeypatch, records):
    for kind, method in [(Counter, "inc"), (Gauge, "inc"), (Gauge, "dec"), (Histogram, "observe")]:
        monkeypatch.setattr(kind, method, fail)
    check_that_replies_are_whole(metrics=True)
    assert [record.detail for record in records("guardmw.metrics_failed")] == ["No space left on device"]


def test_a_span_that_fails(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
    tried = []
    with TracerProvider(shutdown_on_exit=False).get_tracer("test").start_as_current_span("turn") as span:
        monkeypatch.setattr(span, "add_event", lambda *arguments: fail(tried.append(arguments[0])))
        check_that_replies_are_whole()
    assert tried == ["guardmw.trip"] * 2


def test_names_stay_text_under_the_console_renderer(use_structlog):
    name, out = "x\x1bc\x9b\u202e\nforged", io.StringIO()
    renderer = structlog.dev.ConsoleRenderer(colors=False)
    use_structlog(processors=[renderer], logger_factory=structlog.PrintLoggerFactory(out))
    guard(ScriptedModel(Call(name, {})), chat_request(model=name, tools=[tool(name)]), deny_tools="x*")
    assert [line.isprintable() for line in out.getvalue().splitlines()] == [
        True,
        True,
    ]  # the trip and the reply
    assert out.getvalue().count("forged") == 6  # in each, the model once and the tool twice


@pytest.mark.anyio
async def test_hooks_that_hang_take_a_bounded_number_of_threads(records):
    threads, release = [], threading.Event()

    def hook(call):
        threads.append(threading.current_thread())
        release.wait(30)

    app = GuardMiddleware(ScriptedModel(Call("ls", {})), on_call=hook, on_call_timeout=0.05, max_workers=1)
    try:
        for _ in range(7):
            assert b"tool_denied" in (await Exchange().run(app)).body
        assert len(threads) == 4
        assert records("guardmw.trip")[-1].detail == "the hook has hung in 4 threads"
    finally:
        release.set()
    with anyio.fail_after(20):
        while b"tool_denied" in (await Exchange().run(app)).body:
            await anyio.sleep(0.01)
