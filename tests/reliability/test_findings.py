"""What the fuzzers found, and that their targets still run."""

import importlib

import pytest

import fuzz
from guardmw import Settings
from guardmw.parsers.events import Measure
from guardmw.parsers.scanner import ObjectScanner
from tests.reliability.floods import typed
from tests.reliability.offline import drive, new_reply
from tests.reliability.streams import request_in


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_a_target_passes_its_seeds(name):
    target = importlib.import_module(f"fuzz.{name}")
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        target.check(seed)


def test_a_run_of_whitespace_goes_on_from_a_fragment_that_was_mended():
    scanner = ObjectScanner(measure := Measure())
    assert scanner.feed('{"a":"\n"  ') + scanner.feed(" }") == '{"a":"\\n"   }'
    assert measure.whitespace == 3


@pytest.mark.parametrize("members", [{}, {"item": None}, {"item": "x"}])
@pytest.mark.parametrize("step", ["added", "done"])
def test_an_item_event_without_an_item_passes_as_it_is(step, members):
    reply = new_reply("responses", request_in("responses"), Settings())
    stream = typed("response.output_item.added", output_index=0, item={"type": "message", "id": "msg_1"})
    stream += typed(f"response.output_item.{step}", output_index=0, **members)
    assert drive(reply, reply.feed(stream)) + drive(reply, reply.close(orderly=True)) == stream
    assert not reply.ended
