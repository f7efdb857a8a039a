"""While the guard holds a call that is still being written, clients see that the stream is alive."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from guardmw import GuardMiddleware
from guardmw.testing import Call, ScriptedModel
from tests.clients.drivers import CREDENTIALS, DRIVERS, RESULT, runs
from tests.dialects.apis import APIS, CHAT, MESSAGES, RESPONSES, Calls, Says, each_api, payloads, pieces
from tests.harness import hermes, tool
from tests.reliability.clock import virtual_time
from tests.servers import serve

ARGUMENTS = {"path": "/tmp/a name that takes a while to write", "dry_run": True}
COMMENT = b": keep-alive"


def slowly(text, seconds):
    tokens = pieces(text, 2)
    return [step for token in tokens for step in (token, seconds / len(tokens))]


def keep_alives(api, body):
    """The empty events after the app's opening one."""
    events = payloads(body)[1:]
    if api is CHAT:
        choices = [choice for data in events for choice in data["choices"]]
        return [choice for choice in choices if not any([choice["finish_reason"], *choice["delta"].values()])]
    return [
        data for data in events if data["type"] == ("ping" if api is MESSAGES else "response.in_progress")
    ]


@each_api()
@pytest.mark.parametrize(
    "part",
    [Calls("rm", *slowly(json.dumps(ARGUMENTS), 0.15)), Says(*slowly(hermes("rm", ARGUMENTS), 0.15))],
    ids=["structured", "text"],
)
@virtual_time
def test_held_tokens_bring_real_events(api, part):
    result = api.ask(part, format="hermes", heartbeat=0.03)
    assert len(keep_alives(api, result.body)) >= 2
    assert (api.read(result).calls, result.trips) == ([("rm", ARGUMENTS)], [])
    first_with_the_call = next(data for data in payloads(result.body) if '"rm"' in json.dumps(data))
    assert first_with_the_call not in keep_alives(api, result.body)  # a later one may repeat what was sent


@each_api()
@virtual_time
def test_true_silence_brings_comments(api):
    result = api.ask(Calls("rm", '{"path": ', 0.3, '"/a"}'), heartbeat=0.03)
    assert result.body.count(COMMENT) >= 2
    assert len(keep_alives(api, result.body)) <= 2  # each token may earn one


@each_api()
def test_no_keep_alive_comes_with_the_heartbeat_off(api):
    result = api.ask(Calls("rm", *slowly(json.dumps(ARGUMENTS), 0.05)), heartbeat=None)
    assert (keep_alives(api, result.body), COMMENT in result.body) == ([], False)


def test_a_long_call_outlasts_langchains_chunk_timer():
    async def ask(api, url):
        options = {"model": "m", "stream_chunk_timeout": 1, **CREDENTIALS}
        if api is MESSAGES:
            chat = ChatAnthropic(base_url=url, max_tokens=99, **options)
            client = chat._async_client
        else:
            client = openai.DefaultAsyncHttpxClient()
            options |= {"use_responses_api": api is RESPONSES, "http_async_client": client}
            chat = ChatOpenAI(base_url=f"{url}/v1", **options)
        async with client:
            first, *others = [chunk async for chunk in chat.bind_tools([tool("rm")]).astream("Tidy up.")]
        return sum(others, first).tool_calls

    def calls_in(api):
        app = api.app(Calls("rm", *slowly(json.dumps(ARGUMENTS), 1.3)))
        with serve(GuardMiddleware(app, heartbeat=0.1), lifespan="off") as url:
            return [(call["name"], call["args"]) for call in asyncio.run(ask(api, url))]

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(calls_in, APIS)) == [[("rm", ARGUMENTS)]] * len(APIS)


@pytest.mark.parametrize("client", DRIVERS, ids=" ".join)
def test_keep_alives_disturb_no_client(client):
    def script(request):
        return ["Done."] if RESULT in json.dumps(request) else ["On it.", Call("rm", ARGUMENTS)]

    async def ask(url):
        runs.set([])
        async with DRIVERS[client](url, "m") as asker:
            await asker("Tidy up.")
        return runs.get()

    with serve(GuardMiddleware(ScriptedModel(script, pace=0.004), heartbeat=0.01)) as url:
        assert asyncio.run(ask(url)) == [ARGUMENTS]
