"""What the fuzzers found, and that their targets still run."""

import importlib

import pytest

import fuzz
from guardmw import Settings
from guardmw.parsers.events import CallStats
from guardmw.parsers.scanner import ObjectScanner
from guardmw.testing import Call
from tests.reliability.floods import typed
from tests.reliability.offline import Offline
from tests.reliability.streams import WITH_STRUCTURED_CALLS, perform, request_in


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_a_target_passes_its_seeds(name):
    target = importlib.import_module(f"fuzz.{name}")
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        target.check(seed)


def test_a_run_of_whitespace_goes_on_from_a_fragment_that_was_mended():
    scanner = ObjectScanner(measure := CallStats())
    assert scanner.feed('{"a":"\n"  ') + scanner.feed(" }") == '{"a":"\\n"   }'
    assert measure.whitespace == 3


@pytest.mark.parametrize("members", [{}, {"item": None}, {"item": "x"}])
@pytest.mark.parametrize("step", ["added", "done"])
def test_an_item_event_without_an_item_passes_as_it_is(step, members):
    reply = Offline("responses", request_in("responses"), Settings())
    stream = typed("response.output_item.added", output_index=0, item={"type": "message", "id": "msg_1"})
    stream += typed(f"response.output_item.{step}", output_index=0, **members)
    assert reply.feed(stream) + reply.close() == stream
    assert not reply.ended


@pytest.mark.parametrize(
    ("value", "reason"),
    [(b"[" * 10**5 + b"]" * 10**5, "depth"), (b"1" * 5000, "tool_denied")],
    ids=["deep", "long"],
)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", WITH_STRUCTURED_CALLS)
def test_json_too_big_for_python_carries_no_call_past(dialect, stream, value, reason):
    request = request_in(dialect, stream=stream)
    events = perform(dialect, request, [Call("rm", {})], token_size=9)
    body = b"".join(event.replace(b'"name":"rm"', b'"a":%b,"name":"rm"' % value) for event in events)
    reply = Offline(dialect, request, Settings(deny_tools="rm"))
    output = reply.feed(body) + reply.close()
    assert reply.violations[0].reason == reason and b'"id":"call_' not in output.replace(b"call_id", b"id")
