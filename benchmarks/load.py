"""200 paced streams through real uvicorn: the server's CPU, and the delay that hostile streams add."""

import argparse
import asyncio
import io
import json
import re
import sys
from collections import Counter
from statistics import median, quantiles

import aiohttp

from benchmarks import recovery
from benchmarks.server import CHAT, HOSTILE, MIB, PACE, recordings
from benchmarks.streams import REQUEST, require, verdict
from tests.servers import serve_command

STREAMS = 200
TOKENS = 400
CPU_TARGETS = {"prose": 1.15, "raw code": 1.0, "structured code": 1.0}
RECOVERY_TARGETS = dict.fromkeys(CPU_TARGETS, recovery.TARGET)
MAX_DELAY_MS = 25
BODY = json.dumps(REQUEST).encode()
LARGE_BODY = json.dumps(
    {**REQUEST, "messages": [{"role": "user", "content": "Hi"}] * (4 * MIB // 35)}
).encode()
STAMP = re.compile(rb'"content": ?"(\d+\.\d+) "')
ENDING = re.compile(rb'"reason":"(\w+)"|"finish_reason": ?"(\w+)"')


def post(session, side, kind, phase=0, body=BODY):
    # Real streams do not tick together, so each has its own phase.
    query = {"kind": kind, "offset": PACE * phase}
    return session.post(f"/{side}{CHAT}", params=query, data=body)


async def cpu_seconds(session, side, kind, stream):
    async def clock():
        async with session.get("/cpu") as response:
            return await response.json()

    async def read(number):
        async with post(session, side, kind, number / STREAMS) as response:
            output = await response.read()
        if side == "bare":
            require(output == b"".join(stream.events), "the bare stream was changed")
        else:
            stream.check(output)

    before = await clock()
    await asyncio.gather(*map(read, range(STREAMS)))
    return await clock() - before


async def report_cpu(session, streams, side, base, targets):
    print(f"uvicorn's CPU, {side} over {base}: {STREAMS} streams, a token every {PACE * 1000:g} ms")
    met = True
    for kind, target in targets.items():
        ratios = []
        for order in [(base, side), (side, base)] * 2:
            seconds = {name: await cpu_seconds(session, name, kind, streams[kind]) for name in order}
            ratios.append(seconds[side] / seconds[base])
        spread = f"(from {min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{kind:18}{median(ratios):6.2f} {spread}", verdict(median(ratios), target), flush=True)
        met &= median(ratios) <= target
    return met


async def delays(session, count, hostile):
    """Milliseconds from when a healthy token was due to its write, and how the hostile streams ended."""
    found, endings = [], Counter()

    async def read(number):
        async with post(session, "guarded", str(TOKENS), number / count) as response:
            stamps = STAMP.findall(await response.read())
        require(len(stamps) == TOKENS, "a healthy stream lost tokens")
        found.extend(float(stamp) * 1000 for stamp in stamps[50:-50])  # while all the streams are running

    async def harass(kind):
        while not healthy.done():
            body = LARGE_BODY if kind == "4 MiB requests" else BODY
            async with post(session, "guarded", kind, body=io.BytesIO(body)) as response:
                ending = ENDING.findall((await response.read())[-1000:])
            require(ending, f"no ending for {kind}")
            endings[f"{kind}: {b''.join(ending[-1]).decode()}"] += 1

    healthy = asyncio.gather(*map(read, range(count)))
    await asyncio.gather(healthy, *map(harass, hostile))
    return quantiles(found, n=100)[98], endings


async def report_delay(session, count, hostile=HOSTILE * 2):
    print(f"\np99 delay of {count} healthy streams, alone and beside {len(hostile)} hostile ones")
    added = []
    for _ in range(5):
        alone, _ = await delays(session, count, ())
        beside, endings = await delays(session, count, hostile)
        print(f"{alone:6.1f} ms, then {beside:.1f} ms", flush=True)
        added.append(beside - alone)
    print(*(f"  {count} x {ending}" for ending, count in sorted(endings.items())), sep="\n")
    print(f"Added: {median(added):.1f} ms", verdict(median(added), MAX_DELAY_MS))
    return median(added) <= MAX_DELAY_MS


async def measure(url, streams, delay_streams):
    async with aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0, force_close=True)
    ) as session:
        if delay_streams:
            return await report_delay(session, delay_streams)
        met = [
            await report_cpu(session, streams, "guarded", "bare", CPU_TARGETS),
            await report_cpu(session, streams, "recovering", "guarded", RECOVERY_TARGETS),
            await report_delay(session, STREAMS),
        ]
        return all(met)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    parser.add_argument("--delay", type=int, metavar="N", help="measure only the delay, of N healthy streams")
    options = parser.parse_args()
    streams = recordings()
    with serve_command(sys.executable, "-m", "benchmarks.server", "{port}") as server:
        met = asyncio.run(measure(server.url, streams, options.delay))
        server.log.write_text("")  # a record for every hostile stream, which would be printed
    if not met:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
