"""Time parsers on one call, within a CPU budget, and check what they return."""

import gc
import json
import signal
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass

from benchmarks import workloads

ROUNDS = 5
ENOUGH_SECONDS = 1.0  # a run this long has averaged out its own noise


@dataclass(frozen=True)
class Result:
    seconds: float
    stopped: bool = False  # then `seconds` is a lower bound, and nothing was checked
    fault: str | None = None


class OutOfTime(BaseException):
    """Not an `Exception`, because the peers catch those and carry on."""


def run(contender, spelling, arguments, budget):
    chunks = spelling.chunks(arguments)
    parser = contender(spelling, chunks)

    def stop(*_):
        chunks.clear()  # ends the run even where a bare `except` swallows the exception
        raise OutOfTime  # breaks into a backtracking regex

    signal.signal(signal.SIGPROF, stop)
    # The outputs are kept for checking, and the parsers should not pay for the collector's visits to them.
    gc.collect()
    gc.disable()
    start = time.thread_time()
    with suppress(OutOfTime):
        signal.setitimer(signal.ITIMER_PROF, budget)
        outputs = parser.parse(chunks)
        signal.setitimer(signal.ITIMER_PROF, 0)
    seconds = time.thread_time() - start
    gc.enable()
    if not chunks:
        return Result(seconds, stopped=True)
    return Result(seconds, fault=_fault(list(parser.deltas(outputs)), arguments))


def _fault(deltas, arguments):
    names = [name for name, _ in deltas if name]
    if "".join(names) != workloads.TOOL:
        return f"it names the calls {names}" if names else "it finds no call"
    try:
        returned = json.loads("".join(fragment for _, fragment in deltas if fragment))
    except ValueError:
        return "its arguments are not JSON"
    return None if returned == arguments else "its arguments differ from those written"


def compare(contenders, spelling, arguments, budget):
    """Each contender's median run. They take turns, because a shared machine's speed drifts."""
    runs = {contender: [] for contender in contenders}
    for _ in range(ROUNDS):
        for contender, results in runs.items():
            if sum(result.seconds for result in results) < min(ENOUGH_SECONDS, budget / 2):
                results.append(run(contender, spelling, arguments, budget))
    return {contender.name: _median(results) for contender, results in runs.items()}


def _median(results):
    seconds = statistics.median_low(result.seconds for result in results)
    return next(result for result in results if result.seconds == seconds)
