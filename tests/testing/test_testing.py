"""The scripted model is faithful enough for the real SDKs, and reports how it was stopped."""

import json
from pathlib import Path

import anthropic
import anyio
import httpx2
import openai
import pytest
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from guardmw.testing import (
    Arguments,
    Call,
    Crash,
    Drop,
    OutOfTokens,
    Replay,
    RunAway,
    ScriptedModel,
    Sleep,
    Stall,
    Think,
)
from tests.servers import serve, wait_until
from tests.thinning import thinned

CAPTURES = sorted((Path(__file__).parents[1] / "data" / "captures").glob("*.sse"))
PATHS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
SCRIPT = (
    Think("Which city?"),
    "Let me ",
    Sleep(0.001),
    "look. 🌦",
    Call("weather", {"city": "Zürich"}),
    Call("time", '{"zone": '),
    Arguments('"CET"}'),
)
CALLS = [("weather", {"city": "Zürich"}), ("time", {"zone": "CET"})]

both_forms = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture(scope="module")
def url():
    with serve(ScriptedModel(*SCRIPT)) as url:
        yield url


def openai_client(url):
    # Strict validation checks every event and body against the SDK's own types.
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", _strict_response_validation=True)


def post(model, path, **request):
    return TestClient(model).post(path, json={**ASK, **request})


@both_forms
def test_chat(url, stream):
    with openai_client(url) as client:
        if stream:
            with client.chat.completions.stream(**ASK, n=2, stream_options={"include_usage": True}) as events:
                completion = events.get_final_completion()
        else:
            completion = client.chat.completions.create(**ASK, n=2)
    assert [choice.finish_reason for choice in completion.choices] == ["tool_calls"] * 2
    for message in (choice.message for choice in completion.choices):
        assert (message.reasoning_content, message.content) == ("Which city?", "Let me look. 🌦")
        assert [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls] == CALLS
    assert completion.usage.completion_tokens == 2 * 17


@both_forms
def test_responses(url, stream):
    with openai_client(url) as client:
        if stream:
            with client.responses.stream(model="m", input="Hi") as events:
                numbers = [event.sequence_number for event in events]
                response = events.get_final_response()
            assert numbers == list(range(len(numbers)))
        else:
            response = client.responses.create(model="m", input="Hi")
    assert response.output[0].content[0].text == "Which city?"
    assert response.output_text == "Let me look. 🌦"
    assert [(item.name, json.loads(item.arguments)) for item in response.output[2:]] == CALLS
    assert response.usage.output_tokens == 17


@both_forms
def test_messages(url, stream):
    with anthropic.Anthropic(base_url=url, api_key="none", _strict_response_validation=True) as client:
        if stream:
            with client.messages.stream(**ASK, max_tokens=99) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**ASK, max_tokens=99)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text) == ("Which city?", "Let me look. 🌦")
    assert thinking.signature
    assert [(call.name, call.input) for call in calls] == CALLS
    assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 17)


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # as the SDK calls this API
def test_completions():
    model = ScriptedModel("Once upon", OutOfTokens(), "never said", token_size=5)
    with serve(model) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        chunks = [chunk.choices[0] for chunk in client.completions.create(model="m", prompt="", stream=True)]
        whole = client.completions.create(model="m", prompt="").choices[0]
    assert [(c.text, c.finish_reason) for c in chunks] == [("Once ", None), ("upon", None), ("", "length")]
    assert (whole.text, whole.finish_reason) == ("Once upon", "length")


def weather_script(request):
    if "sunny" in json.dumps(request):
        return ["It is fine."]
    return [Call("weather", {"city": "Paris"})]


async def run_langchain(url, api, tool):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    options = {"model": "m", "api_key": "none", "streaming": True}
    if api == "messages":
        model = ChatAnthropic(base_url=url, max_tokens=99, **options)
    else:
        model = ChatOpenAI(base_url=f"{url}/v1", use_responses_api=api == "responses", **options)
    result = create_agent(model, [tool]).invoke({"messages": ASK["messages"]})
    (model._client if api == "messages" else model.root_client).close()
    return result["messages"][-1].text


async def run_pydantic_ai(url, api, tool):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        client = anthropic.AsyncAnthropic(base_url=url, api_key="none")
        model = AnthropicModel("m", provider=AnthropicProvider(anthropic_client=client))
    else:
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
        kind = OpenAIResponsesModel if api == "responses" else OpenAIChatModel
        model = kind("m", provider=OpenAIProvider(openai_client=client))
    async with client, Agent(model, tools=[tool]).run_stream("Hi") as result:
        return await result.get_output()


async def run_openai_agents(url, api, tool):
    import agents

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
        agent = agents.Agent("a", model=kind("m", client), tools=[agents.function_tool(tool)])
        result = agents.Runner.run_streamed(agent, "Hi", run_config=agents.RunConfig(tracing_disabled=True))
        async for _ in result.stream_events():
            pass
    return result.final_output


@pytest.mark.parametrize(
    ("run", "api"),
    [(run, api) for run in (run_langchain, run_pydantic_ai) for api in ("chat", "responses", "messages")]
    + [(run_openai_agents, "chat"), (run_openai_agents, "responses")],
)
def test_an_agent_takes_two_turns(run, api, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    cities = []

    def weather(city: str) -> str:
        """Look at the sky."""
        cities.append(city)
        return "sunny"

    model = ScriptedModel(weather_script)
    with serve(model) as url:
        assert anyio.run(run, url, api, weather) == "It is fine."
    assert cities == ["Paris"]
    assert [reply.request["stream"] for reply in model.replies] == [True, True]


@both_forms
@pytest.mark.parametrize(
    ("path", "ending"),
    [
        ("/v1/chat/completions", '"finish_reason":"length"'),
        ("/v1/responses", '"reason":"max_output_tokens"'),
        ("/v1/messages", '"stop_reason":"max_tokens"'),
    ],
)
def test_the_token_limit_cuts_a_call(path, ending, stream):
    reply = post(ScriptedModel(Call("rm", '{"path": "/sr'), OutOfTokens()), path, stream=stream)
    assert ending in reply.text
    assert '"status":"completed"' not in reply.text


@pytest.mark.parametrize("path", PATHS)
def test_a_dropped_stream_has_no_ending(path):
    whole = post(ScriptedModel("Hello", "!"), path, stream=True).text
    dropped = post(ScriptedModel("Hello", Drop(), "!"), path, stream=True).text
    assert whole.startswith(dropped)
    assert '"o"' in dropped.splitlines()[-2]
    with pytest.raises(json.JSONDecodeError):
        post(ScriptedModel("Hello", Drop()), path).json()


@both_forms
def test_a_crash_reaches_the_server(stream):
    model = ScriptedModel("Hi", Crash("out of memory"))
    with pytest.raises(RuntimeError, match="out of memory"):
        post(model, PATHS[0], stream=stream)
    assert not model.replies[0].stopped


@pytest.mark.parametrize("chunk_size", [None, 97])
@pytest.mark.parametrize("capture", CAPTURES, ids=lambda path: path.stem)
@thinned
def test_a_capture_is_replayed_byte_for_byte(capture, chunk_size):
    data = capture.read_bytes()
    model = ScriptedModel(Replay(data, chunk_size))
    assert post(model, PATHS[0], stream=True).content == data
    assert model.replies[0].pulled == (-(-len(data) // 97) if chunk_size else data.count(b"\n\n"))


@pytest.mark.parametrize("step", [RunAway("again "), RunAway(Call("f", {})), Stall()])
def test_a_disconnect_stops_the_model(step):
    model = ScriptedModel("Hi", step, pace=0.001)
    with serve(model) as url:
        with httpx2.stream("POST", url + PATHS[0], json={**ASK, "stream": True}, headers={"x-user": "7"}):
            reply = wait_until(lambda: model.replies)[0]
            wait_until(lambda: reply.pulled >= 2)
            with pytest.raises(TimeoutError, match="still replying"):
                reply.wait(0.01)
        assert reply.wait().stopped
    assert (reply.path, reply.request["model"], reply.headers["x-user"]) == (PATHS[0], "m", "7")


def test_a_runaway_that_is_not_streamed_never_answers():
    model = ScriptedModel(RunAway("again "))
    with serve(model) as url:
        with pytest.raises(httpx2.ReadTimeout):
            httpx2.post(url + PATHS[0], json=ASK, timeout=httpx2.Timeout(5, read=0.1))
        assert wait_until(lambda: model.replies)[0].wait().stopped


@pytest.mark.parametrize("response", [StreamingResponse, EventSourceResponse])
def test_events_fit_an_endpoint_of_ones_own(response):
    model = ScriptedModel(*SCRIPT)

    async def endpoint(request):
        return response(model.events(await request.json(), request.url.path), media_type="text/event-stream")

    app = Starlette(routes=[Route("/v1/messages", endpoint, methods=["POST"])])
    assert post(app, "/v1/messages", stream=True).content == post(model, "/v1/messages", stream=True).content
    assert [reply.stopped for reply in model.replies] == [False, False]


def test_it_runs_on_trio():
    with TestClient(ScriptedModel("Hi"), backend="trio") as client:
        assert client.post(PATHS[0], json={**ASK, "stream": True}).text.endswith("data: [DONE]\n\n")


def test_a_lone_surrogate_is_escaped():
    assert post(ScriptedModel("\ud83d"), "/v1/completions").json()["choices"][0]["text"] == "\ud83d"


def test_bad_requests_are_refused():
    client = TestClient(ScriptedModel())
    assert client.post("/v1/embeddings", json={}).status_code == 404
    assert client.post(PATHS[0], content=b"[").status_code == 400


@pytest.mark.parametrize(
    ("step", "path", "message"),
    [
        (Arguments("{}"), PATHS[0], "must follow a Call"),
        (Call("f", {}), "/v1/completions", "carries only text"),
        (b"bytes", PATHS[0], "is not a step"),
    ],
)
def test_a_faulty_script_says_what_is_wrong(step, path, message):
    with pytest.raises((TypeError, ValueError), match=message):
        post(ScriptedModel(step), path)
