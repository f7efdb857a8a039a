"""What the whole middleware adds to a stream: CPU for each event, its growth with size, and memory."""

import argparse
import gc
import json
import sys
import tracemalloc
from time import process_time

import anyio

from benchmarks.shapes import SHAPES
from benchmarks.streams import KIB, START, Stream, require, verdict
from guardmw import GuardMiddleware
from tests.reliability.streams import ROUTES, WITH_STRUCTURED_CALLS

PROSE_TARGETS = {"chat": 1.25, "messages": 1.5}
OTHER_PROSE_TARGET = 1.75
CALL_TARGETS = {"raw code": 1.5, "structured code": 1.5, "raw rows": 2.0, "structured rows": 2.0}
ROUNDS = 9
MAX_GROWTH = 12


def guarded(app, **settings):
    return GuardMiddleware(app, format="hermes", routes=ROUTES, **settings)


async def seconds(stream, app):
    began = process_time()
    await stream.play(app)
    return process_time() - began


async def checked(stream, app):
    output = []
    await stream.play(app, output.append)
    stream.check(b"".join(output))


async def units_per_event(stream):
    """Guarded less bare, over one `json.loads` of each event. The three take turns, and the best counts."""
    app = guarded(stream.app)
    await checked(stream, app)
    payloads = [event.split(b"data: ", 1)[-1].strip() for event in stream.events if b"[DONE]" not in event]

    def decode():
        began = process_time()
        for payload in payloads:
            json.loads(payload)
        return process_time() - began

    times = [(await seconds(stream, app), await seconds(stream, stream.app), decode()) for _ in range(ROUNDS)]
    with_guard, bare, decoding = map(min, zip(*times, strict=True))
    return (with_guard - bare) / decoding, decoding / len(payloads)


def cpu_rows(words):
    """Each workload, dialect and shape whose name holds all of `words`."""
    return [
        (workload, dialect, shape)
        for workload in ("prose", *CALL_TARGETS)
        for dialect, shapes in SHAPES.items()
        for shape in shapes
        if workload == "prose" or dialect in WITH_STRUCTURED_CALLS
        # Responses has no logprobs for a structured call.
        if not (dialect == "responses" and workload.startswith("structured") and "logprobs" in shape)
        if all(word.lower() in f"{workload} {dialect} {shape}" for word in words)
    ]


def report_cpu(rows):
    print("CPU added to each event, in units of one json.loads of it (16 KiB, 4 characters a chunk)")
    print(f"{'':45}{'µs a unit':>10}{'units':>8}")
    met = 0
    for workload, dialect, shape in rows:
        target = CALL_TARGETS.get(workload) or PROSE_TARGETS.get(dialect, OTHER_PROSE_TARGET)
        units, unit = anyio.run(units_per_event, Stream(workload, 16 * KIB, dialect, shape))
        name = f"{workload:17}{dialect:11}{shape:17}"
        print(f"{name}{unit * 1e6:10.1f}{units:8.2f}  {verdict(units, target)}", flush=True)
        met += units <= target
    print(f"{met} of {len(rows)} rows meet their targets.\n")
    return met == len(rows)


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
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="grow to 1 MiB, not 10")
    parser.add_argument("--cpu", action="store_true", help="run only the CPU table")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="WORD", help="run only the CPU rows that match every word"
    )
    options = parser.parse_args()
    if not (rows := cpu_rows(options.only)):
        known = dict.fromkeys(word for row in cpu_rows([]) for word in " ".join(row).split())
        parser.error(f"no row matches {' '.join(options.only)!r}; the words are {', '.join(known)}")
    met = [report_cpu(rows)]
    if not (options.cpu or options.only):
        met += [report_growth((1 if options.quick else 10) * KIB * KIB), report_memory()]
    if not all(met):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
