"""What the defaults, and retries, the hook and MAX_REPEATED_TURNS, add to the CPU of a healthy stream."""

import argparse
import asyncio
import gc
import sys
from functools import partial
from pathlib import Path

from benchmarks.overhead import CALL_TARGETS, checked, guarded, seconds
from benchmarks.streams import KIB, Stream, verdict
from benchmarks.traffic import exchanges, wire
from benchmarks.traffic.player import Player
from guardmw import GuardMiddleware

ROUNDS = 15
TARGET = 1.1
TARGETS = {"the defaults": 1.05, "all": TARGET}


async def allow(call):
    return None


NOTHING = {"ending": "finish", "repair": "off", "shadow": "repetition"}
EVERYTHING = {"retries": 2, "max_repeated_turns": 3, "on_call": allow}


async def ratio(stream):
    everything, nothing = guarded(stream.app, **EVERYTHING), guarded(stream.app, **NOTHING)
    await checked(stream, everything)
    times = [(await seconds(stream, everything), await seconds(stream, nothing)) for _ in range(ROUNDS)]
    on, off = map(min, zip(*times, strict=True))
    return on / off


def report_own_streams():
    print("Our own streams in Chat, Messages and Responses, 4 characters a chunk")
    worst = 0
    for size in (KIB, 16 * KIB):
        for workload in ("prose", *CALL_TARGETS):
            ratios = [
                asyncio.run(ratio(Stream(workload, size, name))) for name in ("chat", "messages", "responses")
            ]
            cells = "".join(f"{value:7.2f}" for value in ratios)
            print(f"{workload:17}{size // KIB:3} KiB{cells}  {verdict(max(ratios), TARGET)}", flush=True)
            worst = max(worst, *ratios)
    return worst <= TARGET


async def report_recordings(recorded):
    """The defaults, each further setting, and all. A stream that makes the guard log is not healthy."""
    choices = {
        "nothing": NOTHING,
        "the defaults": {},
        **{name: {name: value} for name, value in EVERYTHING.items()},
        "all": EVERYTHING,
    }
    players = {name: Player(partial(GuardMiddleware, **settings)) for name, settings in choices.items()}
    totals, count = dict.fromkeys(players, 0.0), 0
    gc.freeze()  # or each full collection would walk the recordings
    for exchange in recorded:
        chunks = wire.events(exchange.response)
        is_a_stream = exchange.status < 300 and "event-stream" in exchange.content_type
        if not is_a_stream or (await players["all"].outcome(exchange, chunks)).records:
            continue
        count += 1
        # The first to play a stream finds the processor's caches cold, so the order changes.
        rounds = [
            {name: sum(await players[name].seconds(exchange, chunks)) for name in order}
            for order in [list(players), list(reversed(players))] * 2
        ]
        for name in players:
            totals[name] += min(times[name] for times in rounds)
    off = totals.pop("nothing")
    if not off:
        sys.exit("There are no healthy streams to time.")
    print(f"{count:,} recorded streams")
    for name, total in totals.items():
        print(
            f"{name:24}{total / off:7.2f}  {verdict(total / off, TARGETS[name]) if name in TARGETS else ''}"
        )
    return all(totals[name] / off <= target for name, target in TARGETS.items())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="as for benchmarks.traffic")
    try:
        recorded = [exchange for file in parser.parse_args().files for exchange in exchanges.load(file)]
    except exchanges.BadFile as error:
        sys.exit(str(error))
    print("CPU with recovery on, over that with it off")
    if not (asyncio.run(report_recordings(recorded)) if recorded else report_own_streams()):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
