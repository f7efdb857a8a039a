"""No client ever runs half a call, whatever cut it, and each takes ENDING=finish in its own way."""

import asyncio
from collections import Counter
from itertools import product

import pytest

from guardmw import GuardMiddleware
from guardmw.testing import ScriptedModel, Stall
from tests.clients.drivers import DRIVERS
from tests.clients.playing import every_client, play_all
from tests.clients.scenes import CAUSES, FORMS, INTENDED, PLACES, Scene, Stage
from tests.dialects.blocks import replay
from tests.servers import serve, wait_until
from tests.thinning import sample

RELEASES = ("call", "reply", "stream")
REASONS = {"cap": "tool_call_bytes", "timeout": "idle_timeout"}
RAISED = {
    "openai, iterator": (None, None, "APIError"),
    ("openai, .stream()", "Chat"): ("LengthFinishReasonError", "LengthFinishReasonError", "APIError"),
    ("openai, .stream()", "Responses"): ("RuntimeError", "RuntimeError", "APIError"),
    "anthropic, iterator": (None, None, "APIStatusError"),
    "anthropic, .stream()": (None, None, "APIStatusError"),
    "LangChain": (None, None, "OpenAIStreamServerError"),
    ("LangChain", "Messages"): (None, None, "APIStatusError"),
    "pydantic-ai": (None, "OutputTokenLimitExceeded", "ModelServerError"),
    ("openai-agents", "Chat"): (None, "ModelBehaviorError", "APIError"),
    ("openai-agents", "Responses"): ("ModelBehaviorError", "ModelBehaviorError", "APIError"),
}


@pytest.fixture(scope="module")
def stage():
    stage = Stage()
    # The server drops a connection after the app's exception, so none is offered for reuse.
    with serve(stage, headers=[("connection", "close")], log_level="critical") as stage.url:
        yield stage


def outcomes_of(client):
    """How a client takes a soft ending after some text, one with no text, and the error ending."""
    text, bare, error = RAISED.get(client) or RAISED[client[0]]
    errors = {"text": text, "bare": bare, "error": error}
    return {ending: f"raises {error}" if error else "returns" for ending, error in errors.items()}


@every_client
def test_a_whole_call_runs_exactly_once(stage, client):
    cases = list(product(RELEASES, map(Scene, FORMS)))
    cases += [("call", Scene(form, preface="bare")) for form in FORMS]
    assert asyncio.run(play_all(client, stage.url, cases)) == dict.fromkeys(cases, ([INTENDED], "returns"))


@every_client
def test_keep_alives_choke_no_client(stage, client):
    cases = [("call", Scene(form, "pause")) for form in FORMS]
    before = stage.keep_alives
    assert asyncio.run(play_all(client, stage.url, cases)) == dict.fromkeys(cases, ([INTENDED], "returns"))
    assert stage.keep_alives > before


@every_client
def test_a_cut_call_never_runs(stage, client):
    # The releases take turns, so that each meets every form, cause and place.
    cases = [
        (RELEASES[(number + number // len(PLACES)) % len(RELEASES)], Scene(*scene))
        for number, scene in enumerate(product(FORMS, CAUSES, PLACES))
    ][:: sample(2, 1)]  # every second one still has each cause in each form and each place
    cases += [("call", Scene(form, "tokens", preface="bare")) for form in FORMS]
    outcomes = outcomes_of(client)
    expected = {
        (release, scene): (
            [],
            outcomes["error" if release == "stream" or scene.cause == "exception" else scene.preface],
        )
        for release, scene in cases
    }
    stage.trips.clear()
    assert asyncio.run(play_all(client, stage.url, cases)) == expected
    wait_until(lambda: len(stage.trips) >= len(cases))
    reasons = Counter(REASONS.get(scene.cause, "incomplete_call") for _, scene in cases)
    assert Counter((trip.reason, trip.tool) for trip in stage.trips) == {
        (r, "rm"): n for r, n in reasons.items()
    }


@pytest.mark.parametrize("dialect", ["Chat", "Responses", "Messages"])
def test_without_the_guard_langchain_runs_a_cut_call(stage, dialect):
    cases = [("call", Scene("structured", "tokens", place)) for place in PLACES]
    results = asyncio.run(play_all(("LangChain", dialect), f"{stage.url}/bare", cases))
    assert [ran for ran, _ in results.values()] == [
        [{"path": path, "dry_run": False}] for path in ("DEFAULT", "/srv/app/cache", "/srv/app")
    ]


@pytest.mark.parametrize("client", [key for key in DRIVERS if key[1] == "Messages"], ids=" ".join)
def test_a_server_tool_that_was_cut_is_not_taken_for_a_call(client):
    block = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    delta = {"type": "input_json_delta", "partial_json": '{"query": "sky'}
    cut = replay(
        {"type": "content_block_start", "index": 1, "content_block": block},
        {"type": "content_block_delta", "index": 1, "delta": delta},
    )
    model, case = ScriptedModel("Searching.", cut, Stall()), ("call", Scene("structured"))
    with serve(GuardMiddleware(model, idle_timeout=0.2, ending="finish")) as url:
        assert asyncio.run(play_all(client, url, [case])) == {case: ([], "returns")}
    assert len(model.replies) == 1
