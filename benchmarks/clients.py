"""What the guard in a client adds to the openai SDK's CPU, on a stream whose tokens come one by one."""

import asyncio
import sys
from statistics import median
from time import process_time

import httpx2
import openai

import guardmw
from benchmarks import workloads
from benchmarks.streams import KIB
from benchmarks.tables import Tables, require
from guardmw.testing import ScriptedModel
from guardmw.transport import GuardTransport
from tests.harness import chat_request
from tests.servers import serve_command

PACE, ROUNDS, TARGET = 0.002, 5, 1.3
PROSE = workloads.prose(2 * KIB)
model = ScriptedModel(PROSE, pace=PACE)


def instrumented(client):
    guardmw.instrument(client)
    return client


WAYS = {
    "Sync": (httpx2.Client, lambda: instrumented(httpx2.Client())),
    "Sync, with an inner transport": (
        httpx2.Client,
        lambda: httpx2.Client(transport=GuardTransport(httpx2.HTTPTransport())),
    ),
    "Async": (httpx2.AsyncClient, lambda: instrumented(httpx2.AsyncClient())),
}


async def microseconds_each(sdk):
    """Of all the process's threads, for each event."""
    began = process_time()
    stream = sdk.chat.completions.create(**chat_request())
    events = list(stream) if isinstance(sdk, openai.OpenAI) else [event async for event in await stream]
    spent = process_time() - began
    require("".join(event.choices[0].delta.content or "" for event in events) == PROSE, "prose was changed")
    return spent / len(events) * 1e6


async def compare(url, clients):
    kind = openai.OpenAI if isinstance(clients[0], httpx2.Client) else openai.AsyncOpenAI
    sdks = [kind(base_url=f"{url}/v1", api_key="unused", http_client=client) for client in clients]
    _warm_up, *rounds = [[await microseconds_each(sdk) for sdk in sdks] for _ in range(ROUNDS + 1)]
    costs = [f"{median(column):.0f}" for column in zip(*rounds, strict=True)]
    return costs, median(guarded / bare for bare, guarded in rounds)


def main():
    server = [sys.executable, "-m", "uvicorn", "benchmarks.clients:model", "--port", "{port}"]
    with serve_command(*server, "--lifespan", "off", "--log-level", "warning") as served:
        rows = {
            title: asyncio.run(compare(served.url, [new() for new in way])) for title, way in WAYS.items()
        }
    with Tables() as tables:
        tables.header("The openai SDK", "µs for an event, bare", "Guarded", "Ratio", "Target")
        for title, (costs, ratio) in rows.items():
            tables.row(title, *costs, *tables.judged(ratio, TARGET))


if __name__ == "__main__":
    main()
