"""The CPU that the guard adds to a reply, over what an earlier commit adds. The two take turns."""

import argparse
import asyncio
import json
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import workloads
from benchmarks.streams import KIB, Stream
from benchmarks.tables import Tables, require
from benchmarks.traffic import exchanges, wire
from guardmw import GuardMiddleware
from tests.servers import ROOT

COMMIT = "a9d102f"
HERMES = {"format": "hermes"}
DIALECTS = ("chat", "messages", "responses")
PROCESSES, ROUNDS = 3, 4  # a process's speed depends on where its memory happens to lie
# Recorded replies are short, so most of their cost is for the request, which now also has repair and a tally.
RECORDED_TARGET = 1.2
STREAMS_IN_A_PART = 20  # so that a turn is short, and both sides meet the same noise


@dataclass
class Case:
    """`parts` are lists of exchanges, each with its chunks. `count` is of events, or else of requests."""

    name: str
    settings: dict
    parts: list
    count: int
    target: float | None


def played(stream, settings):
    asyncio.run(stream.play_and_check(GuardMiddleware(stream.app, **settings)))
    request = json.dumps(stream.request).encode()
    return exchanges.Exchange("", "", stream.path, request, 200, "text/event-stream", b""), stream.events


def own_cases(size):
    def case(name, workload, dialect, target, padded=False, settings=HERMES):
        stream = Stream(workload, size, dialect, padded)
        return Case(f"{name}, {dialect}", settings, [[played(stream, settings)]], len(stream.events), target)

    for dialect in DIALECTS:
        target = 0.75 if dialect == "messages" else 0.65
        yield case("Prose", "prose", dialect, target)
        yield case("Reasoning", "reasoning", dialect, target)
        yield case(
            "Prose as a provider pads it, no `FORMAT`", "prose", dialect, target, padded=True, settings={}
        )
        yield case("A held call in the text", "raw code", dialect, 1.0)
        yield case("A held structured call", "structured code", dialect, 1.0)
    stream = Stream("prose", 8)
    stream.request = workloads.agent_request()
    yield Case("An agent's request of 70 KB, for each request", {}, [[played(stream, {})] * 10], 10, None)


def recorded_case(recorded, has_target):
    streams = [
        (exchange, wire.events(exchange.response))
        for exchange in recorded
        if exchange.status < 300 and wire.is_stream(exchange.response)
    ]
    if not streams:
        sys.exit("The files have no successful stream of events.")
    parts = [streams[at : at + STREAMS_IN_A_PART] for at in range(0, len(streams), STREAMS_IN_A_PART)]
    events = sum(len(chunks) for _, chunks in streams)
    return Case(
        f"{len(streams):,} recorded streams", {}, parts, events, RECORDED_TARGET if has_target else None
    )


def check_out(commit, folder):
    archive = subprocess.run(
        ["git", "archive", commit, "guardmw"], cwd=ROOT, capture_output=True, check=False
    )
    if archive.returncode:
        sys.exit(f"This needs a clone that has commit {commit}: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


@contextmanager
def timer(root, cases_file):
    """Gives a function that has a new process time one part of a case, with the guardmw in `root`."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GUARDMW_")}
    env["PYTHONPATH"] = f"{root}{os.pathsep}{ROOT}"
    command = [sys.executable, "-P", "-m", "benchmarks.baseline.child", cases_file]
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        require(Path(child.stdout.readline().strip()).samefile(root), f"the guardmw of {root} was not loaded")

        def seconds(case, part):
            print(case, part, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield seconds


def measure(cases, commit, processes):
    """For each case, the seconds then and now. Each part's best time counts."""
    turns = [(at, part) for at, case in enumerate(cases) for part in range(len(case.parts))]
    times = {turn: [] for turn in turns}
    with tempfile.TemporaryDirectory() as folder:
        check_out(commit, folder)
        file = Path(folder, "cases")
        file.write_bytes(pickle.dumps([(case.settings, case.parts) for case in cases]))
        for _ in range(processes):
            with timer(folder, file) as then, timer(ROOT, file) as now:
                for turn in turns * ROUNDS:
                    times[turn].append((then(*turn), now(*turn)))
    totals = [[0.0, 0.0] for _ in cases]
    for (at, _), pairs in times.items():
        for side, seconds in enumerate(zip(*pairs, strict=True)):
            totals[at][side] += min(seconds)
    return totals


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.baseline", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="as for benchmarks.traffic")
    parser.add_argument("--commit", default=COMMIT, help=f"the targets are set for {COMMIT}")
    parser.add_argument("--smoke", action="store_true", help="too small to measure anything")
    options = parser.parse_args()
    try:
        recorded = [exchange for file in options.files for exchange in exchanges.load(file)]
    except exchanges.BadFile as error:
        sys.exit(str(error))
    cases = [
        *own_cases(128 if options.smoke else 16 * KIB),
        recorded_case(recorded or exchanges.captures(), has_target=bool(recorded)),
    ]
    totals = measure(cases, options.commit, 1 if options.smoke else PROCESSES)
    with Tables() as tables:
        tables.header("Reply", "µs added to an event", f"Over {options.commit}", "Target")
        for case, (then, now) in zip(cases, totals, strict=True):
            tables.row(case.name, f"{now / case.count * 1e6:,.1f}", *tables.judged(now / then, case.target))


if __name__ == "__main__":
    main()
