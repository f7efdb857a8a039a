"""google-genai's `interactions`, sync and async, behind the middleware and the transport."""

import asyncio
import json
from contextlib import contextmanager

import httpx
import pytest
from google import genai
from google.genai import types
from google.genai._interactions import BadRequestError

from guardmw import GuardMiddleware
from guardmw.testing import Arguments, Call, OutOfTokens, ScriptedModel, Sleep, Think
from guardmw.transport import AsyncGuardTransport, GuardTransport
from tests.harness import event, sending
from tests.servers import serve
from tests.thinning import thinned

pytestmark = thinned

INTENDED = ("rm", {"path": "/srv/é"})
TOOLS = [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in ("rm", "ls")]


def _client(url, **clients):
    return genai.Client(
        api_key="unused", vertexai=False, http_options=types.HttpOptions(base_url=url, **clients)
    )


def _ask_sync(url, settings, request):
    with (
        httpx.Client(transport=settings and GuardTransport(**settings)) as http,
        _client(url, httpx_client=http) as client,
    ):
        reply = client.interactions.create(**request)
        return list(reply) if request["stream"] else reply


async def _ask_async(url, settings, request):
    async with httpx.AsyncClient(transport=settings and AsyncGuardTransport(**settings)) as http:
        with _client(url, httpx_async_client=http) as client:
            reply = await client.aio.interactions.create(**request)
            return [each async for each in reply] if request["stream"] else reply


@pytest.fixture(params=["sync middleware", "sync transport", "async transport"])
def connect(request):
    @contextmanager
    def connect(app, **settings):
        def ask(stream=True, **members):
            asked = url, transport, {"model": "m", "input": "Hi", "tools": TOOLS, "stream": stream, **members}
            return asyncio.run(_ask_async(*asked)) if "async" in request.param else _ask_sync(*asked)

        transport = {"ending": "auto", **settings} if "transport" in request.param else None
        with serve(app if transport else GuardMiddleware(app, **settings)) as url:
            yield ask

    return connect


def summary(reply):
    """The text, each call's id, name and arguments, and the interaction."""
    if not isinstance(reply, list):
        calls = [(step.id, step.name, step.arguments) for step in reply.steps if step.type == "function_call"]
        return reply.output_text, calls, reply
    text, calls = "", {}
    for each in reply:
        assert each.event_type != "UNKNOWN"
        if each.event_type == "step.start" and each.step.type == "function_call":
            calls[each.index] = [each.step.id, each.step.name, ""]
        elif each.event_type == "step.delta" and each.delta.type == "arguments_delta":
            calls[each.index][2] += each.delta.arguments
        elif each.event_type == "step.delta" and each.delta.type == "text":
            text += each.delta.text
    return text, [(id, name, json.loads(text)) for id, name, text in calls.values()], reply[-1].interaction


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_an_agent_gets_past_a_cut_call_in_a_stored_conversation(connect, stream):
    def script(request):
        if "previous_interaction_id" in request:
            return [Think("Hm."), "On it.", Call(*INTENDED)]
        return [Call("rm", '{"path": "/s'), OutOfTokens()]

    with connect(ScriptedModel(script)) as ask:
        _, [(id, name, _)], cut = summary(ask(stream))
        assert (name, cut.status) == ("guardmw_error_call_was_cut_write_less", "incomplete")
        result = {"type": "function_result", "call_id": id, "name": name, "result": "No such tool."}
        _, [call], last = summary(ask(stream, input=[result], previous_interaction_id=cut.id))
    assert (call[1:], last.status) == (INTENDED, "requires_action")


def test_keep_alives(connect):
    held = [step for piece in json.dumps(INTENDED[1]) for step in (Arguments(piece), Sleep(0.005))]
    with connect(ScriptedModel("On it.", Sleep(0.08), Call("rm", ""), *held), heartbeat=0.03) as ask:
        events = ask()
    text, [call], _ = summary(events)
    assert (text, call[1:]) == ("On it.", INTENDED)
    assert "interaction.status_update" in [each.event_type for each in events]


def test_a_denial(connect):
    with connect(ScriptedModel("On it.", Call(*INTENDED)), deny_tools="rm") as ask:
        events = ask()
        with pytest.raises(BadRequestError, match="tool_denied"):
            ask(stream=False)
    text, calls, last = summary(events)
    assert (text, calls, events[-2].error.code, last.status) == ("On it.", [], "tool_denied", "failed")


@pytest.mark.parametrize(("ending", "status"), [("finish", "incomplete"), ("auto", "failed")])
def test_the_sdk_does_not_resume_after_an_ending(connect, ending, status):
    """It would from this checkpoint, since it has seen no output after it."""
    requests = []
    events = [
        {"event_type": "interaction.created", "interaction": {"id": "v1_a", "status": "in_progress"}},
        {"event_type": "interaction.status_update", "status": "in_progress", "continuation_token": "t"},
        {"event_type": "step.start", "index": 0, "step": {"type": "function_call", "id": "c", "name": "rm"}},
    ]

    async def app(scope, receive, send):
        if scope["type"] == "http":
            requests.append(scope["path"])
            await sending(*map(event, events), 0.3)(scope, receive, send)

    with connect(app, idle_timeout=0.1, ending=ending) as ask:
        _, calls, last = summary(ask())
    assert (calls, last.status, len(requests)) == ([], status, 1)
