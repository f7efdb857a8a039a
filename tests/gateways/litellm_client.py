"""Prints what each use of LiteLLM's SDK gets under `instrument()`. litellm_recipes.py runs it."""

import asyncio
import json
import sys
from itertools import product

import guardmw

guardmw.instrument(deny_tools="rm")

import litellm  # noqa: E402

URL = sys.argv[1]
BASES = {
    "openai/m": f"{URL}/v1",
    "hosted_vllm/m": f"{URL}/v1",
    "anthropic/m": URL,
    "gemini/m": URL,
    "ollama_chat/m": URL,
}
TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}]


async def ask(model, prompt, is_async, stream):
    messages = [{"role": "user", "content": prompt}]
    options = {
        "model": model,
        "api_base": BASES[model],
        "api_key": "unused",
        "tools": TOOLS,
        "max_retries": 0,
    }
    try:
        reply = (litellm.acompletion if is_async else litellm.completion)(
            messages=messages, stream=stream, **options
        )
        reply = await reply if is_async else reply
        if stream:
            reply = litellm.stream_chunk_builder(
                [chunk async for chunk in reply] if is_async else list(reply)
            )
    except Exception as error:
        return "denied" if "tool_denied" in str(error) else repr(error)
    return [
        [call.function.name, json.loads(call.function.arguments)]
        for call in reply.choices[0].message.tool_calls or ()
    ]


async def main():
    results = {}
    for model, is_async, stream in product(BASES, (False, True), (False, True)):
        results[f"{model} {is_async=} {stream=}"] = [
            await ask(model, prompt, is_async, stream) for prompt in ("whole", "denied")
        ]
    print(json.dumps(results))


asyncio.run(main())
