"""Under ENDING=auto a reply that cannot be saved fails in the form that agents treat rightly."""

import json
import re

import pytest

from guardmw.testing import Call, Crash, Drop, Stall
from tests.harness import sse_events
from tests.recovering import GOOD, ask, attempts, every_dialect, request_for
from tests.reliability.clock import virtual_time
from tests.reliability.streams import WITH_WHOLE_CALLS

pytestmark = virtual_time

CUT = Call("rm", '{"path": "/srv/secret')
CUT_IN_TEXT = '<tool_call>{"name": "rm", "arguments": {"path": "/srv/secret'
# What agents decide by: the type of an error, or in Gemini its code.
RETRIED = {"chat": "server_error", "responses": "server_error", "messages": "timeout_error", "gemini": 504}
SHOWN = {
    "chat": "invalid_request_error",
    "responses": "invalid_prompt",
    "messages": "invalid_request_error",
    "gemini": 400,
}


def error_of(dialect, body):
    """Its kind and its message."""
    if dialect == "ollama":
        return None, json.loads(body.splitlines()[-1])["error"]
    if dialect == "interactions":  # whose errors have no kind
        return None, json.loads(sse_events(body)[-3][1])["error"]["message"]
    last = json.loads(sse_events(body)[-1][1])
    error = last.get("response", last)["error"]
    return error["code" if dialect in ("responses", "gemini") else "type"], error["message"]


@every_dialect
@pytest.mark.parametrize("text", ["So far", CUT_IN_TEXT], ids=["in prose", "in a call"])
def test_a_timeout_is_an_error_that_agents_retry(dialect, text):
    outcome = ask(dialect, attempts([text, Stall()]), idle_timeout=0.05)
    assert outcome.summary[1:] == ([], "error", ["idle_timeout"])
    kind, message = error_of(dialect, outcome.exchange.body)
    assert kind == RETRIED.get(dialect) and "server error" in message


@every_dialect
def test_a_denial_is_an_error_that_agents_show(dialect):
    outcome = ask(dialect, attempts(["So far", Call(*GOOD)]), deny_tools="ls")
    assert outcome.summary == ("So far", [], "error", ["tool_denied"])
    kind, message = error_of(dialect, outcome.exchange.body)
    assert kind == SHOWN.get(dialect) and "server error" not in message


def test_our_request_ids_do_not_look_like_a_status_that_agents_retry():
    ids = [
        ask("chat", attempts([Call(*GOOD)]), deny_tools="ls").exchange.trips[0].request_id for _ in range(150)
    ]
    assert len(set(ids)) == 150 and not any(re.search("429|50[0234]|524", id) for id in ids)


@every_dialect
@pytest.mark.parametrize(
    ("script", "options", "status", "should_retry"),
    [
        ([Call(*GOOD)], {"deny_tools": "ls"}, 400, "false"),
        ([Call(*GOOD)], {"deny_tools": "ls", "ending": "finish"}, 400, "false"),
        ([Stall()], {"total_timeout": 0.05}, 504, None),
        ([Stall()], {"total_timeout": 0.05, "ending": "finish"}, 504, "false"),
    ],
)
def test_statuses_before_the_headers(dialect, script, options, status, should_retry):
    exchange = ask(dialect, attempts(script), request_for(dialect, stream=False), **options).exchange
    assert (exchange.status, exchange.headers.get("x-should-retry")) == (status, should_retry)


@pytest.mark.parametrize("ending", ["auto", "finish", "error"])
def test_a_responses_error_ends_with_a_failed_response(ending):
    body = ask("responses", attempts(["So far", Call(*GOOD)]), deny_tools="ls", ending=ending).exchange.body
    (first, _), (last, data) = sse_events(body)[-2:]
    response = json.loads(data)["response"]
    assert (first, last, response["status"]) == ("error", "response.failed", "failed")
    assert [item["type"] for item in response["output"]] == ["message"]


def test_geminis_error_comes_again_as_bare_json_in_a_write_of_its_own():
    *_, event, bare = ask("gemini", attempts(["So far", Call(*GOOD)]), deny_tools="ls").exchange.chunks
    assert event.endswith(b"data: %b\n" % bare) and json.loads(bare)["error"]["code"] == 400


@every_dialect
@pytest.mark.parametrize(
    ("cut", "reasons"), [([], []), ([CUT], ["incomplete_call"]), ([CUT_IN_TEXT], ["incomplete_call"])]
)
def test_an_exception_breaks_the_connection_as_it_would_without_the_guard(dialect, cut, reasons):
    outcome = ask(dialect, attempts(["So far", *cut, Crash("gone")]))
    exchange = outcome.exchange
    assert (outcome.text, outcome.calls, outcome.stop) == ("So far", [], None)
    assert (exchange.complete, str(exchange.error)) == (False, "gone") and b"secret" not in exchange.body
    assert exchange.reasons == ([] if dialect in WITH_WHOLE_CALLS and cut == [CUT] else reasons)


@every_dialect
def test_a_body_that_just_ends_inside_a_call_gets_an_error_that_agents_retry(dialect):
    outcome = ask(dialect, attempts(["So far", CUT_IN_TEXT, Drop()]))
    assert outcome.summary == ("So far", [], "error", ["incomplete_call"])
    assert "server error" in error_of(dialect, outcome.exchange.body)[1]


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_a_client_that_has_seen_part_of_a_call_still_gets_an_error_event(dialect):
    outcome = ask(dialect, attempts([CUT, Crash("gone")]), release="stream")
    assert outcome.summary[1:] == ([], "error", ["incomplete_call"])
