"""Each client, as its users would drive it, with a tool that only records its calls.

A driver takes the server's URL and a model's name, and yields a function that streams the reply to a prompt.
The bare SDKs run no tools, so their drivers run whatever looks like a call, as leniently as an agent would.
A framework has one tool and no retries, unless keywords say otherwise.
"""

import ssl
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial

import agents
import anthropic
import openai
import partial_json_parser
import pydantic_ai
from google import genai
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.clients.scenes import RESULT

runs = ContextVar("runs")
new_transport = ContextVar("new_transport", default=None)  # a function, if clients are to have one

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "dry_run": {"type": "boolean"}}}
CREDENTIALS = {"api_key": "unused", "max_retries": 0}
TLS = ssl.create_default_context()  # shared, since making one takes longer than a request
SDK_RETRIES = 2  # the default of openai and anthropic


async def rm(path: str = "DEFAULT", dry_run: bool = False) -> str:
    """Remove a path."""
    runs.get().append({"path": path, "dry_run": dry_run})
    return RESULT


async def ls(path: str = "DEFAULT") -> str:
    """List a directory."""
    runs.get().append({"listed": path})
    return "It is empty."


async def run_leniently(arguments):
    await rm(**partial_json_parser.loads(arguments.strip() or "{}"))


def http_client(sdk):
    factory = new_transport.get()
    return sdk.DefaultAsyncHttpxClient(**({"transport": factory()} if factory else {"verify": TLS}))


def openai_client(url, max_retries=0):
    return openai.AsyncOpenAI(
        base_url=f"{url}/v1", http_client=http_client(openai), api_key="unused", max_retries=max_retries
    )


def anthropic_client(url, max_retries=0):
    return anthropic.AsyncAnthropic(
        base_url=url, http_client=http_client(anthropic), api_key="unused", max_retries=max_retries
    )


def user(prompt):
    return [{"role": "user", "content": prompt}]


def chat_request(model, prompt):
    tool = {"type": "function", "function": {"name": "rm", "parameters": SCHEMA}}
    return {"model": model, "messages": user(prompt), "tools": [tool]}


def responses_request(model, prompt):
    return {
        "model": model,
        "input": prompt,
        "tools": [{"type": "function", "name": "rm", "parameters": SCHEMA}],
    }


def messages_request(model, prompt):
    tool = {"name": "rm", "input_schema": SCHEMA}
    return {"model": model, "messages": user(prompt), "tools": [tool], "max_tokens": 999}


async def chat_iterator(client, model, prompt):
    calls = {}
    async with await client.chat.completions.create(**chat_request(model, prompt), stream=True) as stream:
        async for chunk in stream:
            for call in chunk.choices[0].delta.tool_calls or ():
                calls[call.index] = calls.get(call.index, "") + call.function.arguments
    for arguments in calls.values():
        await run_leniently(arguments)


async def chat_accumulator(client, model, prompt):
    async with client.chat.completions.stream(**chat_request(model, prompt)) as stream:
        async for event in stream:
            if event.type == "tool_calls.function.arguments.done":
                await run_leniently(event.arguments)
        await stream.get_final_completion()


async def responses_iterator(client, model, prompt):
    async with await client.responses.create(**responses_request(model, prompt), stream=True) as stream:
        async for event in stream:
            if event.type == "response.output_item.done" and event.item.type == "function_call":
                await run_leniently(event.item.arguments)


async def responses_accumulator(client, model, prompt):
    async with client.responses.stream(**responses_request(model, prompt)) as stream:
        async for event in stream:
            if event.type in ("response.completed", "response.incomplete"):
                for item in event.response.output:
                    if item.type == "function_call":
                        await run_leniently(item.arguments)
        await stream.get_final_response()


async def messages_iterator(client, model, prompt):
    calls = {}
    async with await client.messages.create(**messages_request(model, prompt), stream=True) as stream:
        async for event in stream:
            if event.type == "content_block_start" and event.content_block.type == "tool_use":
                calls[event.index] = ""
            elif event.type == "content_block_delta" and event.index in calls:
                calls[event.index] += event.delta.partial_json
            elif event.type == "content_block_stop" and event.index in calls:
                await run_leniently(calls[event.index])


async def messages_accumulator(client, model, prompt):
    async with client.messages.stream(**messages_request(model, prompt)) as stream:
        for block in (await stream.get_final_message()).content:
            if block.type == "tool_use":
                await rm(**block.input)


@asynccontextmanager
async def sdk(connect, ask, url, model):
    async with connect(url) as client:
        yield partial(ask, client, model)


@asynccontextmanager
async def langchain(dialect, url, model="m", stream=True, tools=(rm,), max_retries=0):
    options = {"model": model, "streaming": stream, "api_key": "unused", "max_retries": max_retries}
    if dialect == "Messages":
        client = http_client(anthropic)
        chat = ChatAnthropic(base_url=url, max_tokens=999, http_async_client=client, **options)
    else:
        client = http_client(openai)
        options["use_responses_api"] = dialect == "Responses"
        chat = ChatOpenAI(base_url=f"{url}/v1", http_async_client=client, **options)
    agent = create_agent(chat, tools)
    async with client:
        yield lambda prompt: agent.ainvoke({"messages": user(prompt)})


@asynccontextmanager
async def pydantic(dialect, url, model="m", stream=True, tools=(rm,), max_retries=0):
    async with (anthropic_client if dialect == "Messages" else openai_client)(url, max_retries) as client:
        if dialect == "Messages":
            chat = AnthropicModel(model, provider=AnthropicProvider(anthropic_client=client))
        else:
            kind = OpenAIChatModel if dialect == "Chat" else OpenAIResponsesModel
            chat = kind(model, provider=OpenAIProvider(openai_client=client))

        async def read(context, events):
            async for _ in events:
                pass

        yield partial(pydantic_ai.Agent(chat, tools=tools).run, event_stream_handler=read if stream else None)


@asynccontextmanager
async def openai_agents(dialect, url, model="m", stream=True, tools=(rm,), max_retries=0, **options):
    async with openai_client(url, max_retries) as client:
        kind = agents.OpenAIChatCompletionsModel if dialect == "Chat" else agents.OpenAIResponsesModel
        tools = [agents.function_tool(tool, strict_mode=False) for tool in tools]
        agent = agents.Agent("cleaner", model=kind(model, client), tools=tools)
        config = agents.RunConfig(tracing_disabled=True, **options)

        async def ask(prompt):
            async for _ in agents.Runner.run_streamed(agent, prompt, run_config=config).stream_events():
                pass

        yield ask if stream else partial(agents.Runner.run, agent, run_config=config)


@asynccontextmanager
async def tool_runner(url, stream, tools, max_retries, **options):
    async def ask(prompt):
        request = {"model": "m", "max_tokens": 999, "messages": user(prompt), "stream": stream}
        runnable = [anthropic.beta_async_tool(tool) for tool in tools]
        await client.beta.messages.tool_runner(**request, tools=runnable, **options).until_done()

    async with anthropic_client(url, max_retries) as client:
        yield ask


@asynccontextmanager
async def google_genai(url, stream, tools):
    """Functions as tools turn automatic function calling on."""

    async def ask(prompt):
        async for _ in await chat.send_message_stream(prompt):
            pass

    with genai.Client(api_key="unused", vertexai=False, http_options={"base_url": url}) as client:
        async with client.aio:
            chat = client.aio.chats.create(model="m", config={"tools": list(tools)})
            yield ask if stream else chat.send_message


DRIVERS = {
    ("openai, iterator", "Chat"): partial(sdk, openai_client, chat_iterator),
    ("openai, .stream()", "Chat"): partial(sdk, openai_client, chat_accumulator),
    ("openai, iterator", "Responses"): partial(sdk, openai_client, responses_iterator),
    ("openai, .stream()", "Responses"): partial(sdk, openai_client, responses_accumulator),
    ("anthropic, iterator", "Messages"): partial(sdk, anthropic_client, messages_iterator),
    ("anthropic, .stream()", "Messages"): partial(sdk, anthropic_client, messages_accumulator),
    **{("LangChain", name): partial(langchain, name) for name in ("Chat", "Responses", "Messages")},
    **{("pydantic-ai", name): partial(pydantic, name) for name in ("Chat", "Responses", "Messages")},
    **{("openai-agents", name): partial(openai_agents, name) for name in ("Chat", "Responses")},
}
