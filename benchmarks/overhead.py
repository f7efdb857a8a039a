"""What the whole middleware adds to a stream: CPU for each event, its growth with size, and memory."""

import argparse
import gc
import json
import random
import sys
import tracemalloc
from time import process_time

import anyio

from benchmarks.streams import KIB, START, Stream, require, verdict
from guardmw import GuardMiddleware

TARGETS = {"prose": 1.0, "raw code": 1.25, "structured code": 1.25, "raw rows": 1.75, "structured rows": 1.75}
MAX_GROWTH = 12


def guarded(app, **settings):
    return GuardMiddleware(app, format="hermes", **settings)


async def seconds(stream, app):
    began = process_time()
    await stream.play(app)
    return process_time() - began


async def checked(stream, app):
    output = []
    await stream.play(app, output.append)
    stream.check(b"".join(output))


async def units_per_event(stream, rounds=15):
    """Guarded less bare, over one `json.loads` of each event. The three take turns, and the best counts."""
    app = guarded(stream.app)
    await checked(stream, app)
    payloads = [event.partition(b"data: ")[2].strip() for event in stream.events if b"[DONE]" not in event]

    def decode():
        began = process_time()
        for payload in payloads:
            json.loads(payload)
        return process_time() - began

    times = [(await seconds(stream, app), await seconds(stream, stream.app), decode()) for _ in range(rounds)]
    with_guard, bare, decoding = map(min, zip(*times, strict=True))
    return (with_guard - bare) / decoding, decoding / len(payloads)


def padded(stream):
    """As OpenAI sends it, with random padding on every chunk."""
    pick = random.Random(0)
    stream.events = [
        event.replace(b"]}\n\n", b'],"obfuscation":"%x"}\n\n' % pick.getrandbits(pick.randint(4, 60)))
        for event in stream.events
    ]
    return stream


def report_cpu():
    print("CPU added to each event, in units of one json.loads of it (16 KiB, 4 characters a chunk)")
    print(f"{'':18}{'chat':>6}{'padded':>8}{'messages':>10}{'responses':>11}")
    met = True
    for workload, target in TARGETS.items():
        chat, unit = anyio.run(units_per_event, Stream(workload, 16 * KIB))
        others = [padded(Stream(workload, 16 * KIB))]
        others += [Stream(workload, 16 * KIB, dialect) for dialect in ("messages", "responses")]
        pad, messages, responses = (anyio.run(units_per_event, stream, 7)[0] for stream in others)
        cells = f"{chat:6.2f}{pad:8.2f}{messages:10.2f}{responses:11.2f}"
        print(f"{workload:18}{cells}  chat {verdict(chat, target)}")
        met &= chat <= target
    print(f"A unit was {unit * 1e6:.1f} µs for chat.\n")
    return met


async def growth(small, large):
    """Ten small runs against one large, so that both are long enough to meet the same noise."""
    apps = [guarded(stream.app, max_tool_call_bytes="16MiB", parse_budget=None) for stream in (small, large)]
    await checked(large, apps[1])
    rounds = [
        (sum([await seconds(small, apps[0]) for _ in range(10)]) / 10, await seconds(large, apps[1]))
        for _ in range(2)
    ]
    short, long = map(min, zip(*rounds, strict=True))
    return long / short


def report_growth(largest):
    print(f"CPU for ten times the input, up to {largest // KIB:,} KiB")
    met = True
    for workload in ("prose", "raw code", "structured rows"):
        sizes = [Stream(workload, largest // divisor) for divisor in (100, 10, 1)]
        ratios = [anyio.run(growth, *sizes[at : at + 2]) for at in (0, 1)]
        print(f"{workload:18}", *(f"x{ratio:.1f}" for ratio in ratios), verdict(max(ratios), MAX_GROWTH))
        met &= max(ratios) <= MAX_GROWTH
    print()
    return met


async def bytes_per_stream(stream, count):
    """What `count` streams keep while each waits just before its end, less what the bare app keeps."""

    async def measure(wrap):
        waiting = 0

        async def app(scope, receive, send):
            nonlocal waiting
            await send(START)
            for event in stream.events[:-8]:
                await send({"type": "http.response.body", "body": event, "more_body": True})
            waiting += 1
            await anyio.sleep_forever()

        app = wrap(app)
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        async with anyio.create_task_group() as tasks:
            for _ in range(count):
                tasks.start_soon(stream.play, app)
            while waiting < count:
                await anyio.sleep(0.01)
            used = tracemalloc.get_traced_memory()[0] - before
            tasks.cancel_scope.cancel()
        return used / count

    await checked(stream, guarded(stream.app))
    tracemalloc.start()
    try:
        return await measure(guarded) - await measure(lambda app: app)
    finally:
        tracemalloc.stop()


def report_memory():
    print("Memory for each stream, in KiB")
    met = True
    for workload, size, count in [
        ("prose", 16, 20),
        ("raw code", 1, 20),
        ("raw code", 512, 2),
        ("structured code", 512, 2),
    ]:
        stream = Stream(workload, size * KIB)
        held = len((stream.arguments or "").encode()) / KIB
        used = anyio.run(bytes_per_stream, stream, count) / KIB
        require(used > held * 0.9, "nothing was held")
        print(f"{workload:18}{used:7.0f} while holding {held:.0f}", verdict(used, round(64 + 2 * held)))
        met &= used <= 64 + 2 * held
    return met


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--quick", action="store_true", help="grow to 1 MiB, not 10")
    largest = (1 if options.parse_args().quick else 10) * KIB * KIB
    if not all([report_cpu(), report_growth(largest), report_memory()]):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
