"""A streamed reply, a whole one and the library give the same result."""

import json

import pytest

from guardmw import Arguments, CallStart, Text, count_tokens, create_parser
from guardmw.testing import ScriptedModel
from tests.harness import DONE, ENVELOPE, Exchange, chat_request, chunk, guard, sending, sending_json
from tests.recovering import ask, every_dialect, request_for

CALL = "<tool_call>\n<function=ls>\n<parameter=path>\n12\n</parameter>\n<parameter=depth>\n3\n</parameter>\n"
CLOSERS = "</function>\n</tool_call>"


def parse(text, tools):
    parser, prose, calls = create_parser("qwen3_coder", tools), "", []
    for event in parser.feed(text) + parser.close():
        if isinstance(event, Text):
            prose += event.text
        elif isinstance(event, CallStart):
            calls.append([event.name, ""])
        elif isinstance(event, Arguments):
            calls[-1][1] += event.json_fragment
    return prose, [(name, json.loads(arguments)) for name, arguments in calls]


@every_dialect
def test_calls_in_the_text(dialect):
    text = f"Is 1 < 2?{CALL}{CLOSERS}"
    expected = "Is 1 < 2?", [("ls", {"path": "12", "depth": 3})]
    assert parse(text, request_for(dialect)["tools"]) == expected
    for stream in (True, False):
        outcome = ask(dialect, ScriptedModel(text), request_for(dialect, stream), format="qwen3_coder")
        assert outcome.summary == (*expected, "normal", [])


@pytest.mark.parametrize(
    ("message", "settings", "reasons"),
    [
        ({"refusal": "No."}, {"retries": 1}, []),
        ({"refusal": "No. " * 50}, {"tokenizer": len, "max_completion_tokens": 20}, ["completion_tokens"]),
    ],
    ids=["an answer", "counted"],
)
def test_a_refusal(message, settings, reasons, records):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
    whole = sending_json({**ENVELOPE, "object": "chat.completion", "choices": [choice]})
    for stream, app in ((True, sending(chunk(**message), chunk("stop"), DONE)), (False, whole)):
        assert guard(app, chat_request(stream=stream, tool_choice="required"), **settings).reasons == reasons
    assert records("guardmw.retry") == []


@pytest.mark.parametrize(("prompt", "count"), [([5, 6, 7], 3), ([[5, 6], [7, 8]], 4), (["ab", "cde"], 5)])
def test_the_count_of_a_prompt(prompt, count):
    request = {"model": "m", "prompt": prompt}
    exchange = guard(
        sending(), Exchange(request, "/v1/completions"), tokenizer=len, max_prompt_tokens=count - 1
    )
    assert exchange.trips[0].seen == count_tokens(request, len) == count
