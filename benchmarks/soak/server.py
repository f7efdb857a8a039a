"""The soak's server, in a process of its own so that whatever it keeps can be counted."""

import asyncio
import gc
import logging
import os
import re
import socket
import sys
import threading
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from benchmarks.soak.plans import SETTINGS, Plan
from guardmw import GuardMiddleware, Settings
from guardmw.testing import Sleep
from tests.reliability.streams import PATHS, ROUTES, perform

SOCKET_BUFFER = 8192  # small, so that a slow reader is felt at once


class Round(logging.Handler):
    """What the server sees of one round. Every reply waits until all have been asked for."""

    def __init__(self):
        super().__init__()
        self.begin(0)

    def begin(self, streams):
        self.absent, self.running, self.most_running, self.most_held = streams, 0, 0, 0
        self.start = asyncio.Event()
        self.trips, self.others = defaultdict(list), Counter()

    def emit(self, record):
        if record.name == "guardmw" and record.args[0] == "guardmw.trip":
            self.trips[record.request_id].append(record.reason)
        else:
            self.others[repr(record.exc_info[1]) if record.exc_info else record.getMessage()] += 1

    async def reply(self, plan):
        self.absent -= 1
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await self.start.wait()
            for item in perform(plan.dialect, plan.request, plan.script, plan.token_size):
                await asyncio.sleep(item.seconds if isinstance(item, Sleep) else 0)
                if not isinstance(item, Sleep):
                    yield item
                    self.most_held = max(self.most_held, guard._engine.budget.total)
        finally:
            self.running -= 1


async def model(request):
    await request.body()
    plan = Plan.named(request.headers["x-request-id"])
    if plan.request["stream"]:
        return StreamingResponse(current.reply(plan), media_type="text/event-stream")
    return Response(b"".join([item async for item in current.reply(plan)]), media_type="application/json")


def _memory(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


async def begin(request):
    current.begin(int(request.query_params["streams"]))
    return JSONResponse({})


async def start(request):
    while current.absent:
        await asyncio.sleep(0.02)
    current.start.set()
    return JSONResponse({"resident": _memory("VmRSS")})


async def progress(request):
    return JSONResponse({"requests": len(server.server_state.tasks) - 1})


async def outcome(request):
    facts = {name: getattr(current, name) for name in ("trips", "others", "most_held", "most_running")}
    response = JSONResponse({**facts, "peak": _memory("VmHWM")})
    current.trips, current.others = defaultdict(list), Counter()
    return response


async def leftovers(request):
    for _ in range(3):  # a generator that was collected is closed by a task, which leaves more to collect
        gc.collect()
        await asyncio.sleep(0.02)
    return JSONResponse(
        {
            "held": guard._engine.budget.total,
            "replies": current.running,
            "tasks": len(asyncio.all_tasks()),
            "threads": threading.active_count(),
            "files": len(os.listdir("/dev/fd")),
            "blocks": sys.getallocatedblocks(),
        }
    )


@cache
def _settings(kind, dialect, release):
    endless_prose = (kind, dialect) == ("runaway", "completions")
    loops = {"max_repetition_bytes": "2KiB"} if endless_prose else {}
    return Settings(format="hermes", release=release, **SETTINGS.get(kind, {}), **loops)


def settings_for(scope, model):
    plan = Plan.named(dict(scope["headers"])[b"x-request-id"].decode())
    return _settings(plan.kind, plan.dialect, plan.release)


current = Round()
routes = [
    *(Route(path, model, methods=["POST"]) for path in PATHS.values()),
    *(Route(f"/{view.__name__}", view) for view in (begin, start, progress, outcome, leftovers)),
]
guard = GuardMiddleware(
    Starlette(routes=routes), routes=ROUTES, settings_for=settings_for, on_trip=lambda trip: None
)
server = uvicorn.Server(uvicorn.Config(guard, log_config=None, access_log=False, backlog=4096, ws="none"))

if __name__ == "__main__":
    logging.getLogger().addHandler(current)
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER)
        listener.bind(("127.0.0.1", int(sys.argv[1])))
        server.run([listener])
