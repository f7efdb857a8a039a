"""A toy inference engine, so that the examples need no weights. Put your own in its place.

It writes tool calls as raw text in the Hermes format, as Qwen models do, and knows nothing of guardmw.
"""

import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import anyio

Json = dict[str, Any]


async def generate(request: Json) -> AsyncIterator[str]:
    """Yield tokens. Words in the last message choose the reply."""
    prompt = str(request["messages"][-1]["content"])
    if "weather" in prompt:
        text = 'Let me look.<tool_call>{"name": "get_weather", "arguments": {"city": "Paris"}}</tool_call>'
    elif "forever" in prompt or "stall" in prompt:
        text = 'Counting.<tool_call>{"name": "write_file", "arguments": {"text": "'
    else:
        text = "Hello! Ask me about the weather, or tell me to count forever or to stall."

    tokens = (text[start : start + 4] for start in range(0, len(text), 4))
    numbers = (f"{number} " for number in itertools.count(1)) if "forever" in prompt else ()
    for token in itertools.chain(tokens, numbers):
        await anyio.sleep(0.001)
        yield token
    if "stall" in prompt:
        await anyio.sleep_forever()


async def stream(request: Json) -> AsyncIterator[str]:
    """Yield the `data` of each event of a streamed Chat Completions reply."""
    head = envelope(request, "chat.completion.chunk")

    def chunk(delta: Json, finish_reason: str | None = None) -> str:
        return json.dumps(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant"})
    async for token in generate(request):
        yield chunk({"content": token})
    yield chunk({}, "stop")
    yield "[DONE]"


async def complete(request: Json) -> Json:
    """Return a whole Chat Completions reply."""
    message = {"role": "assistant", "content": "".join([token async for token in generate(request)])}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return envelope(request, "chat.completion") | {"choices": [choice]}


def envelope(request: Json, kind: str) -> Json:
    reply_id = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": request["model"]}
