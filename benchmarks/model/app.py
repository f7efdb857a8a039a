"""A small Chat Completions server with no tool-call parser of its own. It always streams."""

import json

import anyio
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

CHUNK = 4  # characters, about a token


def _event(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 0, "model": "model"}
    return f"data: {json.dumps(chunk | {'choices': [choice]})}\n\n"


async def _stream(text, finish_reason):
    yield _event({"role": "assistant"})
    for start in range(0, len(text), CHUNK):
        yield _event({"content": text[start : start + CHUNK]})
    yield _event({}, finish_reason)
    yield "data: [DONE]\n\n"


def create_app(model, wording):
    async def chat(request):
        body, attempt = await request.json(), int(request.headers.get("x-guardmw-attempt", 1))
        messages = wording(body["messages"]) if attempt > 1 else body["messages"]
        # Each attempt draws anew, as it would without a seed, and yet a run can be repeated.
        asked = messages, body.get("tools"), body["seed"] + attempt, body["temperature"]
        text, finish_reason = await anyio.to_thread.run_sync(model.reply, *asked)
        return StreamingResponse(_stream(text, finish_reason), media_type="text/event-stream")

    return Starlette(routes=[Route("/v1/chat/completions", chat, methods=["POST"])])
