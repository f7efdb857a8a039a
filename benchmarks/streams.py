"""Recorded streams of the workloads, and a way to play them through the middleware with no server."""

import json
import sys

import anyio

from benchmarks import workloads
from guardmw.testing import Call, ScriptedModel

KIB = 1024
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
START = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
END = {"type": "http.response.body", "body": b"", "more_body": False}
TOOLS = [{"type": "function", "function": {"name": workloads.TOOL, "parameters": workloads.SCHEMA}}]
REQUEST = {"model": "a-model", "stream": True, "max_tokens": 1, "messages": [], "input": "", "tools": TOOLS}


def require(condition, complaint):
    if not condition:
        sys.exit(f"Wrong output: {complaint}")


class Stream:
    """`workload` is prose, or code or rows that are raw (hermes text) or structured."""

    def __init__(self, workload, size, dialect="chat"):
        self.path = PATHS[dialect]
        self.arguments = None
        if workload == "prose":
            step = workloads.prose(size)
        else:
            form, _, kind = workload.partition(" ")
            values = getattr(workloads, kind)(size)
            self.arguments = json.dumps(values, ensure_ascii=False)
            raw = workloads.render("hermes", [(workloads.TOOL, values)])
            step = raw if form == "raw" else Call(workloads.TOOL, self.arguments)
        self.events = anyio.run(self._record, step)

    async def _record(self, step):
        distinct = {}  # so that millions of events fit in memory
        return [distinct.setdefault(e, e) async for e in ScriptedModel(step).events(REQUEST, self.path)]

    def check(self, output):
        if self.arguments is None:
            require(output == b"".join(self.events), "prose was changed")
        else:
            encoded = json.dumps(self.arguments, ensure_ascii=False).encode()
            require(encoded in output and b'"guardmw"' not in output, "the call did not arrive whole")

    async def app(self, scope, receive, send):
        await send(START)
        for event in self.events:
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send(END)

    async def play(self, app, keep=None):
        """Put one request to `app`. `keep` gets each chunk of the reply."""
        unread = [{"type": "http.request", "body": json.dumps(REQUEST).encode()}]

        async def receive():
            return unread.pop() if unread else await anyio.sleep_forever()

        async def send(message):
            if keep:
                keep(message.get("body", b""))

        await app({"type": "http", "method": "POST", "path": self.path, "headers": []}, receive, send)


def verdict(figure, target):
    return f"(target: at most {target:g}{'' if figure <= target else ', MISSED'})"
