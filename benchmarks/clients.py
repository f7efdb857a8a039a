"""What the guard in a client adds to the openai SDK's CPU, on a stream whose tokens come one by one."""

import asyncio
import sys
from statistics import median
from time import process_time

import httpx2
import openai

import guardmw
from benchmarks import workloads
from benchmarks.streams import KIB, require, verdict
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


async def compare(title, url, clients):
    kind = openai.OpenAI if isinstance(clients[0], httpx2.Client) else openai.AsyncOpenAI
    sdks = [kind(base_url=f"{url}/v1", api_key="unused", http_client=client) for client in clients]
    _warm_up, *rounds = [[await microseconds_each(sdk) for sdk in sdks] for _ in range(ROUNDS + 1)]
    costs = "".join(f"{median(column):10.0f}" for column in zip(*rounds, strict=True))
    ratio = median(guarded / bare for bare, guarded in rounds)
    print(f"{title:30}{costs}{ratio:8.2f}", verdict(ratio, TARGET), flush=True)
    return ratio <= TARGET


def main():
    server = [sys.executable, "-m", "uvicorn", "benchmarks.clients:model", "--port", "{port}"]
    with serve_command(*server, "--lifespan", "off", "--log-level", "warning") as served:
        print(f"µs of CPU for each event, with one every {PACE * 1000:g} ms.")
        print(f"{'':30}{'bare':>10}{'guarded':>10}{'ratio':>8}")
        met = [asyncio.run(compare(title, served.url, [new() for new in way])) for title, way in WAYS.items()]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
