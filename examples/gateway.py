"""A FastAPI gateway to an OpenAI-compatible server. GUARDMW_* variables configure the guard.

UPSTREAM_URL=http://127.0.0.1:8080/v1 uvicorn examples.gateway:app
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import anyio
import httpx2
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse

from guardmw import GuardMiddleware


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, httpx2.AsyncClient]]:
    # By default httpx2 allows 100 connections and 5 s of silence. Both are too few for model streams.
    # Connections are not reused, since llama.cpp closes them unannounced.
    async with httpx2.AsyncClient(
        base_url=os.environ.get("UPSTREAM_URL", "http://127.0.0.1:8080/v1"),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        timeout=httpx2.Timeout(None, connect=10),
    ) as client:
        yield {"client": client}


app = FastAPI(lifespan=lifespan)
app.add_middleware(GuardMiddleware)


async def upstream_reply(request: Request) -> AsyncIterator[httpx2.Response]:
    """Own the upstream connection here, where clean-up follows at once on a trip or a disconnect.

    A `finally` in the streaming generator would have to wait for the garbage collector.
    """
    client: httpx2.AsyncClient = request.state.client
    headers = {
        name: request.headers[name] for name in ("authorization", "content-type") if name in request.headers
    }
    forwarded = client.build_request(
        "POST", "chat/completions", content=await request.body(), headers=headers
    )
    try:
        reply = await client.send(forwarded, stream=True)
    except httpx2.TransportError as error:
        raise HTTPException(502, "The upstream server could not be reached.") from error
    try:
        yield reply
    finally:
        with anyio.CancelScope(shield=True):
            await reply.aclose()


@app.post("/v1/chat/completions")
async def chat_completions(reply: Annotated[httpx2.Response, Depends(upstream_reply)]) -> StreamingResponse:
    return StreamingResponse(
        reply.aiter_bytes(), reply.status_code, media_type=reply.headers.get("content-type")
    )
