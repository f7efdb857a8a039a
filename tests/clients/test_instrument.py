"""`guardmw.instrument()` reaches each SDK and framework, built as people build them: from a model's name."""

import asyncio
import gc
import ssl
from contextlib import suppress

import agents
import anthropic
import ollama
import openai
import pydantic_ai
import pytest
from google import genai
from langchain.agents import create_agent

import guardmw
from guardmw.testing import Call, ScriptedModel
from tests.clients.drivers import chat_request, messages_request, user
from tests.harness import tool
from tests.servers import serve

# The frameworks keep clients that nobody closes.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Inheritance class AiohttpClientSession",
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
)

GEMINI_TOOLS = {"tools": [{"function_declarations": [{"name": "rm"}]}]}
ran = []


def rm(path: str) -> str:
    """Remove a path."""
    ran.append(path)
    return "It is gone."


@pytest.fixture(scope="module")
def url():
    model = ScriptedModel(
        lambda request: ["Done."] if "It is gone" in str(request) else [Call("rm", {"path": "/srv"})]
    )
    with serve(model) as url, pytest.MonkeyPatch.context() as patch:
        for name in ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST"):
            patch.setenv(name, url)
        patch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"):
            patch.setenv(name, "unused")
        patch.setenv("LANGSMITH_TRACING", "false")
        agents.set_tracing_disabled(True)
        yield url


def run_any_call(reply):
    """A bare SDK runs no tools."""
    if "/srv" in str(reply):
        rm("/srv")


async def read_async(request):
    run_any_call([event.model_dump_json() async for event in await request])


async def with_gemini_async():
    async with genai.Client().aio as client:
        await read_async(client.models.generate_content_stream(model="m", contents="Hi", config=GEMINI_TOOLS))


def with_gemini():
    with genai.Client() as client:
        run_any_call(
            client.models.generate_content(model="m", contents="Hi", config=GEMINI_TOOLS).model_dump()
        )


def openai_agent():
    return agents.Agent("Tidy", model="m", tools=[agents.function_tool(rm)])


async def with_openai_agents_streamed():
    async for _ in agents.Runner.run_streamed(openai_agent(), "Hi").stream_events():
        pass


CHAT, MESSAGES = chat_request("m", "Hi"), messages_request("m", "Hi")
OLLAMA = {"model": "m", "messages": user("Hi"), "tools": [tool("rm")], "stream": True}
USES = {
    "openai": lambda: run_any_call(openai.OpenAI().chat.completions.create(**CHAT)),
    "openai async": lambda: read_async(openai.AsyncOpenAI().chat.completions.create(**CHAT, stream=True)),
    "anthropic": lambda: run_any_call([*anthropic.Anthropic().messages.create(**MESSAGES, stream=True)]),
    "anthropic async": lambda: read_async(
        anthropic.AsyncAnthropic().messages.create(**MESSAGES, stream=True)
    ),
    "google-genai": with_gemini,
    "google-genai async": with_gemini_async,
    "ollama": lambda: run_any_call([*ollama.Client().chat(**OLLAMA)]),
    "ollama async": lambda: read_async(ollama.AsyncClient().chat(**OLLAMA)),
    "LangChain": lambda: [*create_agent("openai:m", [rm]).stream({"messages": "Hi"}, stream_mode="messages")],
    "LangChain async": lambda: create_agent("openai:m", [rm]).ainvoke({"messages": "Hi"}),
    "LangChain on Claude": lambda: create_agent("anthropic:m", [rm]).invoke({"messages": "Hi"}),
    "pydantic-ai": lambda: pydantic_ai.Agent("openai:m", tools=[rm]).run_sync("Hi"),
    "pydantic-ai async on Claude": lambda: pydantic_ai.Agent("anthropic:m", tools=[rm]).run("Hi"),
    "openai-agents": lambda: agents.Runner.run_sync(openai_agent(), "Hi"),
    "openai-agents async": with_openai_agents_streamed,
}


@pytest.fixture(
    scope="module"
)  # openai-agents has one client for the process, which can serve one event loop
def runs(url):
    """A function that gives the paths which one use of a client removes."""

    def runs(use):
        ran.clear()
        if asyncio.iscoroutine(result := use()):
            loop.run_until_complete(result)
        return ran

    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    yield runs
    loop.run_until_complete(loop.shutdown_asyncgens())
    asyncio.set_event_loop(None)
    loop.close()
    gc.collect()


@pytest.mark.parametrize("name", USES)
def test_a_call_runs_unless_it_is_denied(runs, records, name):
    calls = []
    with guardmw.instrument(on_call=calls.append):
        assert runs(USES[name]) == [call.arguments["path"] for call in calls] == ["/srv"]
    with guardmw.instrument(deny_tools="rm"), suppress(Exception):
        runs(USES[name])
    assert not ran and [record.reason for record in records()] == ["tool_denied"]


def test_google_genai_goes_back_to_aiohttp_and_keeps_it_for_options_that_need_it(runs, records):
    async def ask(**options):
        with guardmw.instrument(deny_tools="rm") as handle:
            async with genai.Client(http_options=options).aio as client:
                if not options:
                    handle.uninstrument()
                await read_async(
                    client.models.generate_content_stream(model="m", contents="Hi", config=GEMINI_TOOLS)
                )

    assert runs(ask) == ["/srv"] and not records("guardmw.unguarded")
    assert runs(lambda: ask(async_client_args={"ssl": ssl.create_default_context()})) == ["/srv"]
    assert ["aiohttp" in record.hint for record in records("guardmw.unguarded")] == [True]
