"""An agent's back end with both guards: `instrument` on the model's stream, the middleware on the browser's.

UPSTREAM_URL=http://127.0.0.1:8080/v1 uvicorn examples.agent_backend:app
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import openai
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

from guardmw import Deny, GuardMiddleware, ToolCall, instrument

MAX_TURNS = 8
FILES = {"/tmp/draft.txt", "/srv/app/main.py"}  # in place of a disk
RM = {"name": "rm", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}


def rm(path: str) -> str:
    FILES.discard(path)
    return f"These files are left: {sorted(FILES)}"


def only_in_tmp(call: ToolCall) -> Deny | None:
    path = os.path.normpath(str(call.arguments.get("path")))
    return None if path.startswith("/tmp/") else Deny("only files under /tmp may be removed")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, openai.AsyncOpenAI]]:
    async with openai.AsyncOpenAI(
        base_url=os.environ.get("UPSTREAM_URL", "http://127.0.0.1:8080/v1"),
        api_key=os.environ.get("OPENAI_API_KEY", "unused"),
    ) as model:
        # Only this guard can stop `rm`, which runs before anything reaches the middleware.
        instrument(model, allow_tools="declared", on_call=only_in_tmp, retries=1)
        yield {"model": model}


app = FastAPI(lifespan=lifespan)
# This one bounds the whole run, and gives the browser keep-alives and a proper ending.
app.add_middleware(GuardMiddleware, routes="/ask=text:token", total_timeout="10m")


async def run_agent(model: openai.AsyncOpenAI, messages: list[Any]) -> AsyncIterator[str]:
    for _ in range(MAX_TURNS):
        text, calls = "", []
        async with await model.chat.completions.create(
            model="model", messages=messages, tools=[{"type": "function", "function": RM}], stream=True
        ) as stream:
            async for chunk in stream:
                for choice in chunk.choices:
                    calls += choice.delta.tool_calls or ()  # the guard sends each in one piece
                    if token := choice.delta.content:
                        text += token
                        yield f"data: {json.dumps({'token': token})}\n\n"
        if not calls:
            break
        made = [call.model_dump(exclude={"index"}) for call in calls]
        messages.append({"role": "assistant", "content": text, "tool_calls": made})
        for call in calls:
            # Once there are two tools, the guard hands a mistake back as a call to an unknown one.
            arguments = json.loads(call.function.arguments)
            result = rm(arguments["path"]) if call.function.name == "rm" else "There is no such tool."
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    yield "data: [DONE]\n\n"


@app.post("/ask")
async def ask(question: str, request: Request) -> StreamingResponse:
    events = run_agent(request.state.model, [{"role": "user", "content": question}])
    return StreamingResponse(events, media_type="text/event-stream")
