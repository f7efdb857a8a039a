"""google-genai and ollama read healthy streams, keep-alives and both endings, from either kind of guard."""

import json
from contextlib import contextmanager

import httpx
import ollama
import pytest
from google import genai
from google.genai import errors, types

from guardmw import GuardMiddleware
from guardmw.testing import Call, OutOfTokens, ScriptedModel, Sleep, Stall, Think
from guardmw.transport import GuardTransport
from tests.harness import hermes, tool
from tests.servers import serve
from tests.thinning import thinned

pytestmark = thinned("ask", "stream")

INTENDED = ("rm", {"path": "/srv/é"})


def ask_gemini(url, transport, stream):
    options = types.HttpOptions(base_url=url, httpx_client=httpx.Client(transport=transport))
    config = {"tools": [{"function_declarations": [{"name": "rm"}]}]}
    with genai.Client(api_key="unused", vertexai=False, http_options=options) as client, options.httpx_client:
        chat = client.chats.create(model="m", config=config)
        replies = list(chat.send_message_stream("Hi")) if stream else [chat.send_message("Hi")]
        assert chat.get_history(curated=True), "the turn was dropped"
    parts = [part for reply in replies for part in reply.candidates[0].content.parts]
    calls = [(part.function_call.name, part.function_call.args) for part in parts if part.function_call]
    text = "".join(part.text or "" for part in parts if not part.thought)
    return text, calls, {"STOP": "normal", "MAX_TOKENS": "cut"}[replies[-1].candidates[0].finish_reason]


def ask_ollama(url, transport, stream):
    with ollama.Client(url, transport=transport) as client:
        reply = client.chat("m", [{"role": "user", "content": "Hi"}], tools=[tool("rm")], stream=stream)
        replies = list(reply) if stream else [reply]
    calls = [call.function for reply in replies for call in reply.message.tool_calls or ()]
    text = "".join(reply.message.content for reply in replies)
    stop = {"stop": "normal", "length": "cut"}[replies[-1].done_reason]
    return text, [(call.name, call.arguments) for call in calls], stop


@contextmanager
def as_middleware(model, settings):
    with serve(GuardMiddleware(model, **settings)) as url:
        yield url, None


@contextmanager
def as_transport(model, settings):
    with serve(model) as url:
        yield url, GuardTransport(**settings)


@pytest.fixture(params=[as_middleware, as_transport], ids=["middleware", "transport"])
def guarding(request):
    return request.param


@pytest.fixture(params=[ask_gemini, ask_ollama], ids=["google-genai", "ollama"])
def ask(request, guarding):
    def ask(*steps, stream=True, **settings):
        with guarding(ScriptedModel(*steps), {"format": "hermes", **settings}) as (url, transport):
            return request.param(url, transport, stream)

    return ask


both_forms = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@both_forms
@pytest.mark.parametrize("call", [hermes, Call], ids=["raw", "structured"])
def test_a_healthy_reply(ask, stream, call):
    assert ask(Think("Hm."), "On it.", call(*INTENDED), stream=stream) == ("On it.", [INTENDED], "normal")


def test_keep_alives(ask):
    raw = hermes(*INTENDED)
    held = [step for at in range(0, len(raw), 8) for step in (raw[at : at + 8], Sleep(0.02))]
    steps = Sleep(0.1), "On it.", Sleep(0.1), *held
    assert ask(*steps, heartbeat=0.03) == ("On it.", [INTENDED], "normal")


@pytest.mark.parametrize(("end", "stream"), [(Stall(), True), (OutOfTokens(), True), (OutOfTokens(), False)])
def test_the_soft_ending(ask, end, stream):
    cut = hermes("rm", json.dumps(INTENDED[1])[:-4])[:-13]
    assert ask("On it.", cut, end, stream=stream, idle_timeout=0.3, ending="finish") == ("On it.", [], "cut")


@both_forms
def test_the_error_ending(ask, stream):
    with pytest.raises((errors.ClientError, ollama.ResponseError), match="tool_denied"):
        ask("On it.", Call(*INTENDED), stream=stream, deny_tools="rm")
