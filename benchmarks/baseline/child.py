"""Times whichever guardmw is first on the path. It imports nothing that an old one may lack."""

import asyncio
import gc
import pickle
import sys
from functools import partial
from pathlib import Path

import guardmw
from benchmarks.traffic.player import Player


async def added_seconds(guarded, bare, replies):
    total = 0.0
    for exchange, chunks in replies:
        total += sum(await guarded.seconds(exchange, chunks)) - sum(await bare.seconds(exchange, chunks))
    return total


async def main():
    """For each line with the numbers of a case and of its part, print the CPU time that the guard adds."""
    cases = pickle.loads(Path(sys.argv[1]).read_bytes())
    players = [Player(partial(guardmw.GuardMiddleware, **settings)) for settings, _ in cases]
    bare = Player(lambda app: app)
    gc.freeze()  # or each full collection would walk the cases
    print(Path(guardmw.__file__).parents[1], flush=True)
    for line in sys.stdin:
        case, part = map(int, line.split())
        print(await added_seconds(players[case], bare, cases[case][1][part]), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
