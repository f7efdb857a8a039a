"""A FastAPI model server that has no tool-call parser of its own.

uvicorn examples.fastapi_server:app
"""

from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse, StreamingResponse

from examples import toy_model
from guardmw import GuardMiddleware

app = FastAPI()
# The limits are tight so that you can watch them trip.
app.add_middleware(GuardMiddleware, format="hermes", max_tool_call_bytes="2KiB", idle_timeout="2s")


@app.post("/v1/chat/completions")
async def chat_completions(request: dict[str, Any]) -> Response:
    if not request.get("stream"):
        return JSONResponse(await toy_model.complete(request))
    events = (f"data: {data}\n\n" async for data in toy_model.stream(request))
    return StreamingResponse(events, media_type="text/event-stream")
