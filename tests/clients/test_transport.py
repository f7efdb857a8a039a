"""With only the transport, clients run whole calls, and never a cut or denied one."""

import asyncio
from functools import partial
from itertools import cycle, product

import anthropic
import httpx
import openai
import partial_json_parser
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from starlette.responses import RedirectResponse

from guardmw.testing import Call, ScriptedModel, Stall
from guardmw.transport import AsyncGuardTransport, GuardTransport
from tests.clients import drivers
from tests.clients.drivers import CREDENTIALS, DRIVERS, new_transport
from tests.clients.playing import every_client, play_all
from tests.clients.scenes import FORMS, INTENDED, PLACES, Scene, play
from tests.servers import serve
from tests.thinning import sample

GUARD = {"format": "hermes", "max_tool_call_bytes": 128, "ending": "finish", "repair": "off"}
WHOLE = [Scene(form) for form in FORMS]
CAUSES = ("cap", "tokens", "exception", "drop")
CUTS = sample(zip(cycle(FORMS), CAUSES), product(FORMS, CAUSES))
CUT = [Scene(*cut, place) for cut, place in zip(CUTS, cycle(PLACES))]
CONTROL = Scene("structured", "tokens", "value")
HARM = {"path": "/srv/app", "dry_run": False}


@pytest.fixture(scope="module")
def url():
    model = ScriptedModel(play, token_size=16)
    with serve(model, headers=[("connection", "close")], log_level="critical") as url:
        yield url


def runs_of(client, url, scenes, **settings):
    async def play_them():
        new_transport.set(partial(AsyncGuardTransport, **settings) if settings else None)
        return await play_all(client, url, [("call", scene) for scene in scenes])

    return [ran for ran, _ in asyncio.run(play_them()).values()]


@every_client
def test_an_async_client(url, client):
    assert runs_of(client, url, WHOLE + CUT, **GUARD) == [[INTENDED]] * len(WHOLE) + [[]] * len(CUT)
    assert runs_of(client, url, WHOLE, deny_tools="rm", **GUARD) == [[]] * len(WHOLE)
    assert runs_of(client, url, [Scene("structured")]) == [[INTENDED]]  # the control, which nothing denies


@pytest.mark.parametrize("client", [key for key in DRIVERS if key[0] == "LangChain"], ids=" ".join)
def test_without_the_transport_a_cut_call_runs(url, client):
    assert runs_of(client, url, [CONTROL]) == [[HARM]]


def ask_openai(url, http, prompt, rm):
    client = openai.OpenAI(base_url=f"{url}/v1", http_client=http, **CREDENTIALS)
    with client.chat.completions.create(**drivers.chat_request("m", prompt), stream=True) as stream:
        calls = [call for chunk in stream for call in chunk.choices[0].delta.tool_calls or ()]
    if calls:
        rm(**partial_json_parser.loads("".join(call.function.arguments for call in calls) or "{}"))


def ask_anthropic(url, http, prompt, rm):
    client = anthropic.Anthropic(base_url=url, http_client=http, **CREDENTIALS)
    with client.messages.create(**drivers.messages_request("m", prompt), stream=True) as stream:
        deltas = [event.delta for event in stream if event.type == "content_block_delta"]
    if pieces := [delta.partial_json for delta in deltas if delta.type == "input_json_delta"]:
        rm(**partial_json_parser.loads("".join(pieces) or "{}"))


def ask_langchain(kind, url, http, prompt, rm):
    base_url = f"{url}/v1" if kind is ChatOpenAI else url
    chat = kind(model="m", base_url=base_url, streaming=True, max_tokens=999, http_client=http, **CREDENTIALS)
    create_agent(chat, [rm]).invoke({"messages": drivers.user(prompt)})


SYNC_CLIENTS = {
    "openai": (openai.DefaultHttpxClient, ask_openai),
    "openai on httpx": (httpx.Client, ask_openai),
    "anthropic": (anthropic.DefaultHttpxClient, ask_anthropic),
    "LangChain Chat": (openai.DefaultHttpxClient, partial(ask_langchain, ChatOpenAI)),
    "LangChain Messages": (anthropic.DefaultHttpxClient, partial(ask_langchain, ChatAnthropic)),
}


@pytest.mark.parametrize("name", SYNC_CLIENTS)
def test_a_sync_client(url, name):
    http_client, ask = SYNC_CLIENTS[name]

    def runs(scenes, **settings):
        def rm(path: str = "DEFAULT", dry_run: bool = False) -> str:
            """Remove a path."""
            ran.append({"path": path, "dry_run": dry_run})
            return "It is gone."

        ran = []
        with http_client(**({"transport": GuardTransport(**settings)} if settings else {})) as http:
            for scene in scenes:
                try:
                    ask(url, http, scene.prompt, rm)
                except Exception:
                    assert scene.cause == "exception" or "deny_tools" in settings
        return ran

    assert runs(WHOLE + CUT, **GUARD) == [INTENDED] * len(WHOLE)
    assert runs(WHOLE, deny_tools="rm", **GUARD) == []
    assert runs([CONTROL]) == [HARM]


def test_a_redirect_is_followed_and_its_target_is_guarded():
    model = ScriptedModel(Call("rm", {}))
    with (
        serve(model) as url,
        serve(RedirectResponse(f"{url}/v1/chat/completions"), lifespan="off") as old_url,
        openai.DefaultHttpxClient(transport=GuardTransport(deny_tools="rm")) as http,
        pytest.raises(openai.APIError) as caught,
    ):
        ask_openai(old_url, http, "Hi", pytest.fail)
    assert caught.value.code == "tool_denied"


def test_the_sdks_own_timeout_and_retries_still_work():
    model = ScriptedModel(Stall())
    with serve(model) as url, openai.DefaultHttpxClient(transport=GuardTransport()) as http:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=http, max_retries=1)
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(**drivers.chat_request("m", "Hi"), timeout=0.3)
        assert [reply.wait().stopped for reply in model.replies] == [True, True]
