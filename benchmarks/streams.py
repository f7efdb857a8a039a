"""Recorded streams of the workloads, and a way to play them through the middleware with no server."""

import json
import random
from functools import partial

import anyio

from benchmarks import workloads
from benchmarks.tables import require
from benchmarks.traffic.reading import read
from guardmw.testing import Call, ScriptedModel, Think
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
}
COMMON = {"model": "a-model", "stream": True, "max_tokens": 1}
REQUEST = COMMON | REQUESTS["chat"]


def _padded(dialect, pick, event):
    """Anthropic puts spaces before the closing brace, and OpenAI a member of random length."""
    size = pick.randint(0, 15)
    padding = (
        b" " * size
        if dialect == "messages"
        else b',"obfuscation":"%b"' % pick.randbytes(8).hex()[:size].encode()
    )
    return event.removesuffix(b"}\n\n") + padding + b"}\n\n" if b'"delta"' in event else event


class Stream:
    """`workload` is prose, reasoning, or code or rows that are raw (hermes text) or structured."""

    def __init__(self, workload, size, dialect="chat", padded=False):
        self.path = PATHS[dialect]
        self.request = COMMON | REQUESTS[dialect]
        self.arguments = None
        if workload == "prose":
            step = workloads.prose(size)
        elif workload == "reasoning":
            step = Think(workloads.prose(size))
        else:
            form, _, kind = workload.partition(" ")
            values = getattr(workloads, kind)(size)
            self.arguments = json.dumps(values, ensure_ascii=False)
            raw = writing.render("hermes", [(workloads.TOOL, values)])
            step = raw if form == "raw" else Call(workloads.TOOL, self.arguments)
        self.events = anyio.run(self._record, step)
        if padded:
            self.events = list(map(partial(_padded, dialect, random.Random(0)), self.events))

    async def _record(self, step):
        distinct = {}  # so that millions of events fit in memory
        return [distinct.setdefault(e, e) async for e in ScriptedModel(step).events(self.request, self.path)]

    def check(self, output):
        if self.arguments is None:
            require(output == b"".join(self.events), "prose was changed")
            return
        got, expected = read(output), [(0, workloads.TOOL, self.arguments)]
        calls = [(call.choice, call.name, call.arguments) for call in got.calls]
        require(calls == expected, "the call did not arrive whole")
        require(not any(got.text.values()), "part of the call arrived as text")
        require(got.stopped_normally(0) and not got.error, "the reply did not end normally")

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

    async def play_and_check(self, app):
        output = []
        await self.play(app, output.append)
        self.check(b"".join(output))
