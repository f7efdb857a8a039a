"""Runs the rounds, checks them, and exits with 1 if a check fails. Memory is read from Linux's /proc."""

import argparse
import asyncio
import os
import resource
import sys
import time
from collections import Counter

from benchmarks.soak import __doc__ as summary
from benchmarks.soak.client import ask, run_stream
from benchmarks.soak.plans import hoarders, mixture
from guardmw import Settings
from tests.servers import serve_command

MIB = 2**20
# What the crashes and the aborted responses rightly leave in the server's log.
CRASHED = "RuntimeError('the scripted model crashed')"
ABORTED = "ASGI callable returned without completing response."
# Scans and callbacks each have a pool, whose idle threads anyio keeps for a while.
IDLE_THREADS = 2 * Settings().max_workers
# Caches fill up slowly, but one object left by each stream would be a block for each.
SPARE_BLOCKS, BLOCKS_PER_STREAM = 300, 0.25
# What MAX_HELD_BYTES does not count: each stream's own state and buffers, and what is loaded on first use.
SLACK_PER_STREAM, SLACK = 64 * 1024, 6 * MIB


class Soak:
    def __init__(self, port):
        self.port = port
        self.failures = []

    def check(self, passed, failure):
        if not passed:
            self.failures.append(failure)

    async def run(self, streams, rounds, held_limit):
        self.idle = await ask(self.port, "/leftovers")
        # First, while the server has no freed memory in which growth could hide.
        facts = await self.round("all run away", hoarders(streams, held_limit))
        grown, most_held = facts["peak"] - facts["resident"], facts["most_held"]
        print(
            f"  of MAX_HELD_BYTES, the ledger reached {most_held / held_limit:.2f} and resident memory grew "
            f"by {grown / held_limit:.2f}, which is {(grown - held_limit) / streams / 1024:+.1f} KiB a stream"
        )
        self.check(held_limit / 2 < most_held <= held_limit, f"the ledger reached {most_held}")
        self.check(
            grown <= held_limit + SLACK + SLACK_PER_STREAM * streams, f"the runaways took {grown} bytes"
        )

        blocks = [(await self.round("mixed", mixture(streams)))["blocks"] for _ in range(rounds)]
        growth = (blocks[-1] - blocks[0]) / (rounds - 1)
        print(f"memory: {growth:+.0f} blocks a round")
        self.check(growth <= SPARE_BLOCKS + BLOCKS_PER_STREAM * streams, "memory grows from round to round")

    async def round(self, title, plans):
        began, server_idle = time.monotonic(), asyncio.Event()
        await ask(self.port, f"/begin?streams={len(plans)}")
        clients = asyncio.gather(*(run_stream(self.port, plan, server_idle) for plan in plans))
        facts = await ask(self.port, "/start")
        while (await ask(self.port, "/progress"))["requests"]:
            await asyncio.sleep(0.1)
        server_idle.set()
        self.failures += filter(None, await clients)
        facts |= await ask(self.port, "/outcome") | await ask(self.port, "/leftovers")
        self.check_log(plans, facts["trips"], facts["others"])
        self.check_leftovers(facts)
        self.check(facts["most_running"] == len(plans), f"only {facts['most_running']} ran at once")
        trips = Counter(reason for reasons in facts["trips"].values() for reason in reasons)
        print(f"{title}: {len(plans)} streams in {time.monotonic() - began:.1f} s, trips {dict(trips)}")
        print("  then", ", ".join(f"{name} {facts[name]}" for name in self.idle), flush=True)
        return facts

    def check_log(self, plans, trips, others):
        for plan in plans:
            logged = trips.get(plan.name, [])
            right = [[reason] for reason in plan.trips] or [[]]
            self.check(logged in right, f"{plan.name}: logged {logged}")
        kinds = Counter(plan.kind for plan in plans)
        expected = Counter({CRASHED: kinds["crash"], ABORTED: kinds["deaf"]})
        self.check(Counter(others) == expected, f"the server logged {others} in place of {dict(expected)}")

    def check_leftovers(self, facts):
        allowed = {**self.idle, "threads": self.idle["threads"] + IDLE_THREADS, "held": 0, "replies": 0}
        for name in ("held", "replies", "tasks", "threads", "files"):
            self.check(facts[name] <= allowed[name], f"left behind: {name} {facts[name]}")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=summary)
    parser.add_argument("--streams", type=int, default=2000, help="at once, in each round")
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 101), metavar="2..100")
    parser.add_argument("--held", type=int, default=64, metavar="MIB", help="MAX_HELD_BYTES")
    parser.add_argument("--timeout", type=float, default=900, metavar="SECONDS", help="for the whole soak")
    options = parser.parse_args(arguments)

    files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:  # the server inherits this
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, options.streams + 256), most_files))
    except ValueError:
        parser.error(f"this system allows only {most_files} open files, and each stream needs one")

    command = (sys.executable, "-m", "benchmarks.soak.server", "{port}")
    # glibc gives each thread a heap whose freed memory no other can use, which would pass for ours.
    env = {"MALLOC_ARENA_MAX": os.environ.get("MALLOC_ARENA_MAX", "1")}
    with serve_command(*command, env={**env, "GUARDMW_MAX_HELD_BYTES": f"{options.held}MiB"}) as server:
        soak = Soak(int(server.url.rpartition(":")[2]))
        try:
            rounds = soak.run(options.streams, options.rounds, options.held * MIB)
            asyncio.run(asyncio.wait_for(rounds, options.timeout))
        except TimeoutError:
            soak.failures.append(f"not done after {options.timeout:g} s")
    print(*soak.failures[:20], f"{len(soak.failures)} checks failed" if soak.failures else "passed", sep="\n")
    return 1 if soak.failures else 0


if __name__ == "__main__":
    sys.exit(main())
