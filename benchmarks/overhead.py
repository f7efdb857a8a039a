"""The whole middleware on long streams: growth with size, memory, and recovery's cost."""

import argparse
import gc
import sys
import tracemalloc
from time import process_time

import anyio

from benchmarks.streams import KIB, START, Stream
from benchmarks.tables import Tables, require
from guardmw import GuardMiddleware

ROUNDS = 9
MAX_GROWTH = 12
MAX_WITH_RETRIES = 1.1


async def allow(call):
    return None


RECOVERY = {"retries": 2, "max_repeated_turns": 3, "on_call": allow}


def guarded(app, **settings):
    return GuardMiddleware(app, format="hermes", **settings)


async def seconds(stream, app):
    began = process_time()
    await stream.play(app)
    return process_time() - began


async def growth(small, large):
    """Ten small runs against one large, so that both are long enough to meet the same noise."""
    apps = [guarded(stream.app, max_tool_call_bytes="16MiB", parse_budget=None) for stream in (small, large)]
    await large.play_and_check(apps[1])
    rounds = [
        (sum([await seconds(small, apps[0]) for _ in range(10)]) / 10, await seconds(large, apps[1]))
        for _ in range(3)
    ]
    short, long = map(min, zip(*rounds, strict=True))
    return long / short


async def cost_with(settings, stream):
    apps = guarded(stream.app, **settings), guarded(stream.app)
    await stream.play_and_check(apps[0])
    rounds = [[await seconds(stream, app) for app in apps] for _ in range(ROUNDS)]
    on, off = map(min, zip(*rounds, strict=True))
    return on / off


def print_cpu(tables, largest):
    columns = "With `RETRIES`, over the defaults", "Target", "With all recovery"
    tables.header("Chat", "CPU for ten times the input", "Target", *columns)
    for workload in ("prose", "raw code", "structured rows"):
        small, large = Stream(workload, largest // 10), Stream(workload, largest)
        ratio = anyio.run(growth, small, large)
        retries = tables.judged(anyio.run(cost_with, {"retries": 2}, small), MAX_WITH_RETRIES)
        recovery = f"{anyio.run(cost_with, RECOVERY, small):.2f}"
        tables.row(workload.capitalize(), *tables.judged(ratio, MAX_GROWTH, ".1f"), *retries, recovery)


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
            sys._clear_type_cache()  # which keeps a string for each `finditer`, and belongs to no stream
            used = tracemalloc.get_traced_memory()[0] - before
            tasks.cancel_scope.cancel()
        return used / count

    await stream.play_and_check(guarded(stream.app))
    tracemalloc.start()
    try:
        return await measure(guarded) - await measure(lambda app: app)
    finally:
        tracemalloc.stop()


def print_memory(tables, largest):
    tables.header("A stream of", "KiB held", "KiB taken", "Target")
    for workload, size, count in [
        ("prose", 16 * KIB, 10),
        ("raw code", KIB, 10),
        ("raw code", largest, 1),
        ("structured code", largest, 1),
    ]:
        stream = Stream(workload, min(size, largest))
        held = len((stream.arguments or "").encode()) / KIB
        used = anyio.run(bytes_per_stream, stream, count) / KIB
        require(used > held * 0.9, "nothing was held")
        taken = tables.judged(used, round(64 + 2 * held), ".0f", noise=0)
        tables.row(workload.capitalize(), f"{held:.0f}", *taken)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--size", type=int, default=256, metavar="KIB", help="of the longest reply")
    largest = parser.parse_args().size * KIB
    with Tables() as tables:
        print_cpu(tables, largest)
        print_memory(tables, largest)


if __name__ == "__main__":
    main()
