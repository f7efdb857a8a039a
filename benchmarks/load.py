"""The delay that hostile streams add to paced healthy ones, under uvicorn."""

import argparse
import asyncio
import io
import json
import re
import sys
from statistics import median, quantiles

import aiohttp

from benchmarks.server import CHAT, HOSTILE, MIB, PACE
from benchmarks.streams import REQUEST
from benchmarks.tables import Tables, require
from tests.servers import serve_command

TOKENS = 250
MAX_DELAY_MS = 25
BODY = json.dumps(REQUEST).encode()
LARGE_BODY = json.dumps(
    {**REQUEST, "messages": [{"role": "user", "content": "Hi"}] * (4 * MIB // 35)}
).encode()
STAMP = re.compile(rb'"content": ?"(\d+\.\d+) "')
ENDING = re.compile(rb'"reason":"(\w+)"|"finish_reason": ?"(\w+)"')


def post(session, kind, phase=0, body=BODY):
    # Real streams do not tick together, so each has its own phase.
    query = {"kind": kind, "offset": PACE * phase}
    return session.post(CHAT, params=query, data=body)


async def delays(session, count, hostile):
    """The p99 of the milliseconds from when a healthy token was due until it had been written."""
    found = []

    async def read(number):
        async with post(session, str(TOKENS), number / count) as response:
            stamps = STAMP.findall(await response.read())
        require(len(stamps) == TOKENS, "a healthy stream lost tokens")
        found.extend(float(stamp) * 1000 for stamp in stamps[50:-50])  # while all the streams are running

    async def harass(kind):
        while not healthy.done():
            body = LARGE_BODY if kind == "4 MiB requests" else BODY
            async with post(session, kind, body=io.BytesIO(body)) as response:
                ending = ENDING.findall((await response.read())[-1000:])
            require(ending, f"no ending for {kind}")

    healthy = asyncio.gather(*map(read, range(count)))
    await asyncio.gather(healthy, *map(harass, hostile))
    return quantiles(found, n=100)[98]


async def measure(url, count, rounds):
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(url, connector=connector) as session:
        return [
            [await delays(session, count, hostile) for hostile in ((), HOSTILE * 2)] for _ in range(rounds)
        ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    parser.add_argument("--streams", type=int, default=100, metavar="N", help="healthy ones")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    options = parser.parse_args()
    with serve_command(sys.executable, "-m", "benchmarks.server", "{port}") as server:
        rounds = asyncio.run(measure(server.url, options.streams, options.rounds))
        server.log.write_text("")  # a record for every hostile stream, which would be printed
    with Tables() as tables:
        tables.header("Healthy streams", "p99 delay alone, ms", "Added by hostile streams", "Target")
        added = tables.judged(median(beside - alone for alone, beside in rounds), MAX_DELAY_MS, ".1f")
        tables.row(options.streams, f"{median(alone for alone, _ in rounds):.1f}", *added)


if __name__ == "__main__":
    main()
