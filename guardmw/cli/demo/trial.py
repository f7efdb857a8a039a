"""One request to an app on loopback, as its client sees it."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import uvicorn
from starlette.types import ASGIApp

REQUEST = {
    "model": "scripted",
    "stream": True,
    "messages": [{"role": "user", "content": "Get on with it."}],
    "tools": [
        {"type": "function", "function": {"name": name}} for name in ("get_weather", "write_file", "plot")
    ],
}


@dataclass
class Outcome:
    """What a client got."""

    text: str = ""
    tool: str = ""
    arguments: str = ""
    ending: str | None = None  # None if the client gave up
    seconds: float = 0.0
    frozen: float = 0.0  # the longest time for which the server's event loop could serve nobody

    def add(self, event: dict[str, Any]) -> None:
        if "error" in event:
            self.ending = "error"
        for choice in event.get("choices", []):
            self.text += choice["delta"].get("content") or ""
            for call in choice["delta"].get("tool_calls", []):
                self.tool += call["function"].get("name", "")
                self.arguments += call["function"].get("arguments", "")
            self.ending = choice.get("finish_reason") or self.ending


async def attempt(app: ASGIApp, patience: float) -> Outcome:
    outcome = Outcome()
    async with serving(app) as url, aiohttp.ClientSession() as session:
        watcher = asyncio.create_task(watch_loop(outcome))
        start = time.perf_counter()
        try:
            async with asyncio.timeout(patience), session.post(url, json=REQUEST) as response:
                body = await response.read()
        except TimeoutError:
            pass
        else:
            for line in body.splitlines():
                if line.startswith((b"data: {", b"{")):  # an event, or a refusal
                    outcome.add(json.loads(line.removeprefix(b"data: ")))
        outcome.seconds = time.perf_counter() - start
    watcher.cancel()
    return outcome


async def watch_loop(outcome: Outcome) -> None:
    tick = 0.005
    while True:
        start = time.perf_counter()
        await asyncio.sleep(tick)
        outcome.frozen = max(outcome.frozen, time.perf_counter() - start - tick)


@asynccontextmanager
async def serving(app: ASGIApp) -> AsyncIterator[str]:
    config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=1)
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        await server.startup([listener])  # not `serve`, which would take over Ctrl-C
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions"
        finally:
            await server.shutdown()
