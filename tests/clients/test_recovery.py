"""Real clients finish a task whose first attempt is broken, from one request."""

import asyncio
import json

import pytest

from guardmw import GuardMiddleware
from guardmw.testing import Call, ScriptedModel, Stall
from tests.clients.drivers import DRIVERS, RESULT, runs
from tests.harness import hermes
from tests.servers import serve
from tests.thinning import thinned

INTENDED = {"path": "/srv/cache", "dry_run": True}
PREAMBLE = "Let me clear that."
# Each is followed by a stall, so its attempt ends only when the guard stops it.
BROKEN = {
    "malformed": [hermes("rm", {"path": "/srv"}), '<tool_call>{"name": "rm", "arguments": {"path": /}}'],
    "schema": [Call("rm", {"path": ["/srv"]}), " Next"],
    "denied": [Call("format_disk", {"path": "/"})],
    "repetition": ["again and " * 4000],
}


def script(request):
    text = json.dumps(request)
    if RESULT in text:
        return ["Done."]
    if "previous reply was discarded" in text:
        return [PREAMBLE, hermes("rm", INTENDED)]
    if "sloppy" in text:
        return [
            PREAMBLE,
            f"<tool_call>{ {'name': 'RM', 'arguments': INTENDED | {'dry_run': 'true'}} }</tool_call>",
        ]
    [fault] = (fault for fault in BROKEN if f"task:{fault}" in text)
    return [PREAMBLE, *BROKEN[fault], Stall()]


class Server:
    """Notes, for each of the client's requests, whether text went out while the first attempt was open."""

    def __init__(self):
        self.model = ScriptedModel(script, token_size=64)
        self.guard = GuardMiddleware(
            self.app,
            format="hermes",
            repair="on",
            retries=1,
            allow_tools="declared",
            validate_arguments=True,
            shadow="none",
        )
        self.requests = []

    async def app(self, scope, receive, send):
        self.requests[-1].append("attempt begins")
        try:
            await self.model(scope, receive, send)
        finally:
            self.requests[-1].append("attempt ends")

    async def __call__(self, scope, receive, send):
        async def noting(message):
            if PREAMBLE.encode() in message.get("body", b"") and "text" not in steps:
                steps.append("text")
            await send(message)

        self.requests.append(steps := [])
        await self.guard(scope, receive, noting)


@pytest.fixture(scope="module")
def server():
    server = Server()
    with serve(server, lifespan="off") as server.url:
        yield server


async def finish_task(client, url, prompt):
    runs.set([])
    async with asyncio.timeout(30), DRIVERS[client](url, "model") as ask:
        await ask(prompt)
    return runs.get()


@pytest.mark.parametrize("client", DRIVERS, ids=" ".join)
@pytest.mark.parametrize("fault", BROKEN)
@thinned
def test_a_broken_first_attempt_goes_unnoticed(server, client, fault, monkeypatch):
    monkeypatch.setattr(
        "guardmw.core.retry.reply.DRAIN_SECONDS", 0.01
    )  # the wait for a stalled attempt's end
    server.requests.clear()
    assert asyncio.run(finish_task(client, server.url, f"task:{fault}")) == [INTENDED]
    first, *later = server.requests
    assert first[:3] == ["attempt begins", "text", "attempt ends"]
    assert first.count("attempt begins") == 2
    assert len(later) <= 1  # an agent sends the tool's result


@pytest.mark.parametrize("client", DRIVERS, ids=" ".join)
def test_a_sloppy_call_runs_as_it_was_meant(server, client):
    server.requests.clear()
    assert asyncio.run(finish_task(client, server.url, "task:sloppy")) == [INTENDED]
    assert server.requests[0].count("attempt begins") == 1
