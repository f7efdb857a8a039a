"""The loop that a bare SDK leaves to its user: run each call by its name, and tell the model of any error.

A turn sends the history, adds the reply's calls to it, runs them, and returns their results as messages.
"""

import json
from contextlib import asynccontextmanager
from functools import partial

import ollama

from tests.clients.drivers import SCHEMA, SDK_RETRIES, anthropic_client, ls, openai_client, rm, user

TOOLS = {"rm": rm, "ls": ls}
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in TOOLS]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


async def run(name, arguments):
    try:
        return await TOOLS[name](**json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (KeyError, json.JSONDecodeError) as error:
        return repr(error)


async def chat_turn(client, history, how):
    request = {"model": "m", "messages": history, "tools": CHAT_TOOLS}
    if how == "iterator":
        found = {}
        async with await client.chat.completions.create(**request, stream=True) as stream:
            async for chunk in stream:
                for piece in chunk.choices[0].delta.tool_calls or ():
                    if piece.index in found:
                        found[piece.index].function.arguments += piece.function.arguments
                    else:
                        found[piece.index] = piece
        calls = list(found.values())
    elif how == "helper":
        async with client.chat.completions.stream(**request) as stream:
            calls = (await stream.get_final_completion()).choices[0].message.tool_calls or []
    else:
        calls = (await client.chat.completions.create(**request)).choices[0].message.tool_calls or []
    history.append({"role": "assistant", "tool_calls": [call.to_dict() for call in calls]})
    return [
        {
            "role": "tool",
            "tool_call_id": call.id,
            "content": await run(call.function.name, call.function.arguments),
        }
        for call in calls
    ]


async def responses_turn(client, history, how):
    request = {"model": "m", "input": history, "tools": [{"type": "function", **tool} for tool in FUNCTIONS]}
    if how == "iterator":
        async with await client.responses.create(**request, stream=True) as stream:
            items = [event.item async for event in stream if event.type == "response.output_item.done"]
    elif how == "helper":
        async with client.responses.stream(**request) as stream:
            items = (await stream.get_final_response()).output
    else:
        items = (await client.responses.create(**request)).output
    calls = [item for item in items if item.type == "function_call"]
    history += calls
    return [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": await run(call.name, call.arguments),
        }
        for call in calls
    ]


async def messages_turn(client, history, how):
    tools = [{"name": name, "input_schema": SCHEMA} for name in TOOLS]
    request = {"model": "m", "max_tokens": 999, "messages": history, "tools": tools}
    if how == "iterator":
        blocks, arguments = [], {}
        async with await client.messages.create(**request, stream=True) as stream:
            async for event in stream:
                if event.type == "content_block_start":
                    blocks.append(event.content_block)
                elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
                    id = blocks[event.index].id
                    arguments[id] = arguments.get(id, "") + event.delta.partial_json
    elif how == "helper":
        async with client.messages.stream(**request) as stream:
            blocks, arguments = (await stream.get_final_message()).content, {}
    else:
        blocks, arguments = (await client.messages.create(**request)).content, {}
    calls = [block for block in blocks if block.type == "tool_use"]
    history.append({"role": "assistant", "content": calls})
    results = [
        {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": await run(call.name, arguments.get(call.id, call.input)),
        }
        for call in calls
    ]
    return user(results) if results else []


async def ollama_turn(client, history, how):
    reply = await client.chat("m", history, tools=CHAT_TOOLS, stream=how == "iterator")
    parts = [part async for part in reply] if how == "iterator" else [reply]
    calls = [call for part in parts for call in part.message.tool_calls or ()]
    history.append({"role": "assistant", "tool_calls": calls})
    return [
        {"role": "tool", "content": await run(call.function.name, call.function.arguments)} for call in calls
    ]


APIS = {
    "Chat": (partial(openai_client, max_retries=SDK_RETRIES), chat_turn),
    "Responses": (partial(openai_client, max_retries=SDK_RETRIES), responses_turn),
    "Messages": (partial(anthropic_client, max_retries=SDK_RETRIES), messages_turn),
    "Ollama": (ollama.AsyncClient, ollama_turn),
}


@asynccontextmanager
async def loop(dialect, url, stream, streams_by="iterator"):
    connect, turn = APIS[dialect]

    async def ask(prompt):
        history = user(prompt)
        while results := await turn(client, history, streams_by if stream else "whole"):
            history += results

    async with connect(url) as client:
        yield ask
