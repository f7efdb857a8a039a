"""A small agent's task, done against an app on loopback."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import uvicorn
from starlette.types import ASGIApp

TOOLS = ("get_weather", "write_file", "plot")
REQUEST = {
    "model": "scripted",
    "stream": True,
    "tools": [{"type": "function", "function": {"name": name}} for name in TOOLS],
}


@dataclass
class Outcome:
    """What the agent got in its last turn."""

    text: str = ""
    tool: str = ""
    arguments: str = ""
    ending: str | None = None  # None if the agent gave up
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
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await converse(session, url, outcome)
        outcome.seconds = time.perf_counter() - start
    watcher.cancel()
    return outcome


async def converse(session: aiohttp.ClientSession, url: str, outcome: Outcome) -> None:
    """As any agent does, answer a call to an unknown tool with an error, and stop at a reply with no call."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Get on with it."}]
    while True:
        async with session.post(url, json=REQUEST | {"messages": messages}) as response:
            body = await response.read()
        for line in body.splitlines():
            if line.startswith((b"data: {", b"{")):  # an event, or a refusal
                outcome.add(json.loads(line.removeprefix(b"data: ")))
        if outcome.tool in ("", *TOOLS):
            return
        call = {"id": "1", "function": {"name": outcome.tool, "arguments": outcome.arguments}}
        messages.append({"role": "assistant", "content": outcome.text, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "1", "content": f"There is no {outcome.tool}."})
        outcome.text = outcome.tool = outcome.arguments = ""
        outcome.ending = None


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
