"""What the guard adds to a token of prose in vLLM's API server, over a scripted engine. Linux only."""

import argparse
import asyncio
from statistics import median

import aiohttp

from benchmarks import workloads
from benchmarks.cpu import cpu_seconds
from benchmarks.streams import REQUESTS
from benchmarks.tables import Tables, require
from benchmarks.traffic import wire
from benchmarks.traffic.reading import read
from tests.vllm.launch import MIDDLEWARE, vllm
from tests.vllm.script import Script

# The engine gives each stream a token every millisecond. With more streams, the server would merge tokens.
STREAMS, TOKENS, ROUNDS = 2, 2000, 9
TARGET = 0.25


async def seconds_for_an_event(site, text, tool_choice):
    async def ask(session):
        messages = [{"role": "user", "content": Script("hermes", text).prompt}]
        members = {"model": "hermes", "stream": True, "messages": messages, "tool_choice": tool_choice}
        async with session.post("/v1/chat/completions", json=REQUESTS["chat"] | members) as response:
            reply = await response.read()
        require(read(reply).text.get(0) == text, f"vLLM answered {reply[:300]!r}")
        return len(wire.events(reply))

    async with aiohttp.ClientSession(site.url) as session:
        before = cpu_seconds(site.server)
        events = await asyncio.gather(*(ask(session) for _ in range(STREAMS)))
        return (cpu_seconds(site.server) - before) / sum(events)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.in_vllm", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="too small to measure anything")
    tokens, rounds = (50, 1) if parser.parse_args().smoke else (TOKENS, ROUNDS)
    text = workloads.prose(tokens)  # the model's tokens are bytes
    with vllm() as bare, vllm(*MIDDLEWARE, format="hermes", backend="vllm") as guarded:
        # The guard sends vLLM this `tool_choice` too.
        sides = (bare, text, "none"), (guarded, text, "auto")
        pairs = [[asyncio.run(seconds_for_an_event(*side)) for side in sides] for _ in range(1 + rounds)][1:]
        for site in bare, guarded:
            site.server.log.write_text("")  # which would be printed
    with Tables() as tables:
        tables.header("µs for a token, bare", "Guarded", "Share added", "Target")
        costs = (f"{median(side) * 1e6:.0f}" for side in zip(*pairs, strict=True))
        tables.row(*costs, *tables.judged(median(after / before - 1 for before, after in pairs), TARGET))


if __name__ == "__main__":
    main()
