"""The server that benchmarks.load measures: healthy and hostile streams, behind the guard."""

import asyncio
import gc
import json
import sys
from functools import cache
from time import monotonic

import uvicorn
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from benchmarks import workloads
from benchmarks.streams import KIB
from guardmw import GuardMiddleware
from tests.parsers import writing

PACE = 0.02
MIB = KIB * KIB
CHAT = "/v1/chat/completions"


def chunk(text, finish=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    envelope = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "a-model"}
    return b"data: %b\n\n" % json.dumps({**envelope, "choices": [choice]}).encode()


@cache
def hostile_reply(kind):
    call = writing.render("hermes", [(workloads.TOOL, workloads.rows(MIB - 64 * KIB))])
    nested = (
        f'<tool_call>{{"name": "{workloads.TOOL}", "arguments": {{"a": ['
        + ("[" * 120 + "]" * 120 + ",") * 4000
    )
    chunks = {
        "megabyte chunks": [chunk(call)],
        "megabytes of events": [b"".join(map(chunk, writing.tokens(call[: 24 * KIB])))],
        "near-miss markers": [chunk(writing.near_misses("hermes", MIB))],
        "deep nesting": [chunk(nested), chunk("[" * MIB)],
        "4 MiB requests": [chunk("Done")],
    }[kind]
    return [*chunks, chunk("", "stop"), b"data: [DONE]\n\n"]


HOSTILE = ("megabyte chunks", "megabytes of events", "near-miss markers", "deep nesting", "4 MiB requests")
STAMPED = chunk("%.4f ")  # encoding each token anew would add to the load that is being measured


async def stamped(count, offset):
    """Each token tells how long after it was due the one before had been written to the socket."""
    due, late = monotonic() + offset, 0.0
    for _ in range(count):
        due += PACE
        await asyncio.sleep(due - monotonic())
        yield STAMPED % late
        late = max(0.0, monotonic() - due)
    yield chunk("", "stop") + b"data: [DONE]\n\n"


async def at_once(chunks):
    for data in chunks:
        yield data
        await asyncio.sleep(0)


async def chat(request):
    async for _ in request.stream():
        pass
    kind, offset = request.query_params["kind"], float(request.query_params.get("offset", 0))
    events = at_once(hostile_reply(kind)) if kind in HOSTILE else stamped(int(kind), offset)
    return StreamingResponse(events, media_type="text/event-stream")


def main():
    for kind in HOSTILE:
        hostile_reply(kind)
    model = Starlette(routes=[Route(CHAT, chat, methods=["POST"])])
    gc.freeze()  # or each full collection would walk the replies
    uvicorn.run(GuardMiddleware(model, format="hermes"), port=int(sys.argv[1]), log_level="warning")


if __name__ == "__main__":
    main()
