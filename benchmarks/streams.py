"""Recorded streams of the workloads, and a way to play them through the middleware with no server."""

import json
import sys

import anyio

from benchmarks import shapes, workloads
from benchmarks.traffic.reading import read
from guardmw.testing import Call, ScriptedModel
from tests.parsers import writing
from tests.reliability.streams import PATHS

KIB = 1024
START = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
END = {"type": "http.response.body", "body": b"", "more_body": False}
FUNCTION = {"name": workloads.TOOL, "parameters": workloads.SCHEMA}
REQUESTS = {
    "chat": {"messages": [], "tools": [{"type": "function", "function": FUNCTION}]},
    "messages": {"messages": [], "tools": [{"name": workloads.TOOL, "input_schema": workloads.SCHEMA}]},
    "responses": {"input": "", "tools": [{"type": "function", **FUNCTION}]},
    "gemini": {"contents": [], "tools": [{"functionDeclarations": [FUNCTION]}]},
    "ollama": {"messages": [], "tools": [{"type": "function", "function": FUNCTION}]},
    "vercel": {"messages": []},
    "ag-ui": {"messages": [], "tools": [FUNCTION]},
}
COMMON = {"model": "a-model", "stream": True, "max_tokens": 1}
REQUEST = COMMON | REQUESTS["chat"]


def require(condition, complaint):
    if not condition:
        sys.exit(f"Wrong output: {complaint}")


class Stream:
    """`workload` is prose, or code or rows that are raw (hermes text) or structured. `shape` is in SHAPES."""

    def __init__(self, workload, size, dialect="chat", shape="plain"):
        self.path = PATHS[dialect]
        self.request = COMMON | REQUESTS[dialect] | ({"n": shapes.CHOICES} if shape == "choices" else {})
        self.arguments = None
        if workload == "prose":
            step = workloads.prose(size)
        else:
            form, _, kind = workload.partition(" ")
            values = getattr(workloads, kind)(size)
            self.arguments = json.dumps(values, ensure_ascii=False)
            raw = writing.render("hermes", [(workloads.TOOL, values)])
            step = raw if form == "raw" else Call(workloads.TOOL, self.arguments)
        self.events = anyio.run(self._record, step)
        for change in shapes.SHAPES[dialect][shape]:
            self.events = change(self.events)

    async def _record(self, step):
        distinct = {}  # so that millions of events fit in memory
        return [distinct.setdefault(e, e) async for e in ScriptedModel(step).events(self.request, self.path)]

    def check(self, output):
        if self.arguments is None:
            require(output == b"".join(self.events), "prose was changed")
            return
        got, choices = read(output), range(self.request.get("n", 1))
        expected = [(choice, workloads.TOOL, self.arguments) for choice in choices]
        calls = [(call.choice, call.name, call.arguments) for call in got.calls]
        require(calls == expected, "the call did not arrive whole")
        require(not any(got.text.values()), "part of the call arrived as text")
        require(all(map(got.stopped_normally, choices)) and not got.error, "the reply did not end normally")

    async def app(self, scope, receive, send):
        await send(START)
        for event in self.events:
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send(END)

    async def play(self, app, keep=None):
        """Put one request to `app`. `keep` gets each chunk of the reply."""
        unread = [{"type": "http.request", "body": json.dumps(self.request).encode()}]

        async def receive():
            return unread.pop() if unread else await anyio.sleep_forever()

        async def send(message):
            if keep:
                keep(message.get("body", b""))

        await app({"type": "http", "method": "POST", "path": self.path, "headers": []}, receive, send)


def verdict(figure, target):
    return f"(target: at most {target:g}{'' if figure <= target else ', MISSED'})"
