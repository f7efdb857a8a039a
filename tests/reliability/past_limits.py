"""Puts outsized input to the guard, under a cap on the process's memory, and prints how each ended.

Every limit has its default, except that endless events and floods get less room, so as to fill it quickly.
"""

import json
import logging
import re
import resource
from itertools import chain, count, islice, repeat
from pathlib import Path

import anyio

from guardmw import GuardMiddleware
from guardmw.testing import Arguments, Call, RunAway
from guardmw.wire.decoding import MAX_VALUES
from tests.harness import ENVELOPE, event, hermes, piece
from tests.reliability.floods import FLOODS, key
from tests.reliability.streams import (
    OF_FRONT_ENDS,
    PATHS,
    ROUTES,
    WITH_STRUCTURED_CALLS,
    media_type_of,
    path_of,
    perform,
    request_in,
)

MIB = 2**20
ROOM = 256 * MIB  # beyond what the idle process has
BLOCK = 64 * 1024
FILLER = "".join(map(str, range(20000)))[:BLOCK]
JSON = b"application/json"


class Trial:
    """`most`: the bytes that the guard may take from whichever side is endless, before it has refused.

    `mistake`: the reason of a trip that may come first, and is handed back.
    """

    def __init__(self, reason, most, dialect, reply=(), request=None, kind=None, mistake=None, **settings):
        self._mistake = mistake
        self.reason, self.most, kind = reason, most, kind or media_type_of(dialect).encode()
        self._dialect, self._reply, self._kind, self._settings = dialect, iter(reply), kind, settings
        self._request = iter(request or [json.dumps(request_in(dialect, stream=kind != JSON)).encode()])
        self._taken, self._complete, self._trips = 0, False, []

    async def run(self):
        scope = {
            "type": "http",
            "method": "POST",
            "path": path_of(self._dialect, {"stream": self._kind != JSON}),
            "headers": [],
        }
        # Nothing here may be left to a timer, nor tripped by one on a busy machine.
        options = {"format": "hermes", "routes": ROUTES, "parse_timeout": None, "parse_budget": None}
        options |= {"max_event_bytes": 16 * MIB, **self._settings}
        guard = GuardMiddleware(self._app, on_trip=self._trips.append, **options)
        await guard(scope, self._receive, self._send)
        reasons = [trip.reason for trip in self._trips if trip.enforced and trip.reason != self._mistake]
        return {"reasons": reasons, "taken": self._taken, "complete": self._complete}

    async def _receive(self):
        body = next(self._request, None)
        self._taken += len(body or b"")
        return {"type": "http.request", "body": body or b"", "more_body": body is not None}

    async def _send(self, message):
        self._complete = message["type"] == "http.response.body" and not message.get("more_body")

    async def _app(self, scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", self._kind)]})
        for body in self._reply:
            if self._complete or self._taken > 2 * self.most:
                break
            self._taken += len(body)
            await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body"})


def endless(opening, filler):
    return chain([opening], repeat(filler * (BLOCK // len(filler))))


def _trials_of_bytes(dialect, limit):
    def trial(reply, kind=None):
        return Trial("event_bytes", limit + slack, dialect, reply, kind=kind, max_event_bytes=limit)

    slack = 3 * BLOCK
    first = next(perform(dialect, request_in(dialect), ["Hi"], 4))
    for name, filler in {"line": b"x", "event": b"x" if dialect == "ollama" else b"\ndata: x"}.items():
        yield name, trial(endless(first + b"data: ", filler))
    yield "comment", trial(endless(first + b":", b"x"))
    if dialect not in ("text", *OF_FRONT_ENDS):
        yield "document", trial(endless(b'{"', b"x"), kind=JSON)
    if dialect != "text":
        yield "request", Trial("request_bytes", 64 * MIB + slack, dialect, request=endless(b'{"', b"x"))
        yield "deep request", Trial("depth", 2 * MIB, dialect, request=[b'{"a":' + b"[" * (MAX_VALUES // 2)])
        yield "many values", Trial("request_bytes", 2 * MIB, dialect, request=[b'{"a":' + b"[" * MIB])


def _trials_of_calls(dialect, structured):
    def trial(reason, most, *steps, **settings):
        return Trial(reason, most, dialect, perform(dialect, request_in(dialect), steps, BLOCK), **settings)

    def cut_call(opening, more):
        if structured:
            return Call("rm", opening), RunAway(Arguments(more))
        return hermes("rm", opening)[:-13], RunAway(more)

    call = Call if structured else hermes
    yield "string", trial("tool_call_bytes", MIB + 3 * BLOCK, *cut_call('{"a": "', FILLER))
    yield "number", trial("tool_call_bytes", MIB + 3 * BLOCK, *cut_call('{"a": 1', FILLER))
    yield "key", trial("tool_call_bytes", MIB + 3 * BLOCK, *cut_call('{"', FILLER))
    yield "depth", trial("depth", 2 * BLOCK, *cut_call('{"a": ', "[" * BLOCK))
    yield "whitespace", trial("whitespace", 2 * BLOCK, *cut_call("{", " " * BLOCK))
    yield "same calls", trial("identical_calls", BLOCK, RunAway(call("ls", {})))
    yield "calls", trial("tool_calls", 3 * BLOCK, RunAway(call("ls", {}), call("rm", {})))


def _trials_of_choices():
    choices = [{"index": index, "text": "a"} for index in range(MAX_VALUES // 6)]
    yield "an event", Trial("held_bytes", 8 * MIB, "completions", [event({**ENVELOPE, "choices": choices})])
    document = json.dumps({"choices": choices}).encode()
    yield "a document", Trial("held_bytes", 8 * MIB, "completions", [document], kind=JSON)


def trials():
    # A dialect with a framing of its own, and Chat, get all the trials. The others get a small one.
    limits = {"chat": 16 * MIB, "gemini": MIB, "ollama": MIB}
    groups = {dialect: _trials_of_bytes(dialect, limit) for dialect, limit in limits.items()}
    for dialect in [dialect for dialect in PATHS if dialect not in groups]:
        groups[dialect] = islice(_trials_of_bytes(dialect, MIB), 1)
    for dialect in (*WITH_STRUCTURED_CALLS, "interactions", "text"):
        kept = None if dialect == "chat" else 1
        groups[f"{dialect}, raw"] = islice(_trials_of_calls(dialect, False), kept)
        if dialect != "text":
            groups[f"{dialect}, structured"] = islice(_trials_of_calls(dialect, True), kept)
    for dialect in OF_FRONT_ENDS:
        endless_call = perform(
            dialect, request_in(dialect), [Call("rm", '{"a": "'), RunAway(Arguments(FILLER))], BLOCK
        )
        yield f"{dialect}: string", Trial("tool_call_bytes", MIB + 3 * BLOCK, dialect, endless_call)
    groups["choices"] = _trials_of_choices()
    for group, members in groups.items():
        for name, trial in members:
            yield f"{group}: {name}", trial
    for name, flood in FLOODS.items():
        if flood.kept:
            settings = {"max_held_bytes": 2 * BLOCK, "max_tool_calls": None}
            mistake = "invalid_arguments" if name.endswith("broken calls") else None
            yield (
                f"flood of {name}",
                Trial("held_bytes", 6 * BLOCK, flood.dialect, flood.events(), mistake=mistake, **settings),
            )
    name = (piece(name=key(n)) for n in count())
    yield "chat: name", Trial("tool_call_bytes", BLOCK, "chat", name)


async def main():
    for name, trial in trials():
        print(json.dumps({"name": name, "reason": trial.reason, "most": trial.most} | await trial.run()))


if __name__ == "__main__":
    logging.disable()
    idle = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (idle + ROOM, idle + ROOM))
    anyio.run(main)
