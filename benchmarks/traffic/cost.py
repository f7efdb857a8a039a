"""The CPU that the guard adds to recorded streams, in units of one `json.loads` of the same events."""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import median
from time import process_time

from benchmarks.streams import verdict
from benchmarks.traffic import wire
from benchmarks.traffic.player import Player
from benchmarks.traffic.reading import read

OVERALL_TARGET = 2.0
PROVIDER_TARGET = 3.5
FIXED_TARGET = 50
ENOUGH_EVENTS = 1000  # a figure from fewer is mostly noise
ROUNDS = 3


@dataclass(frozen=True)
class Cost:
    """Of one stream, in seconds. `sending` is added while its events pass, and `fixed` before and after."""

    group: str
    events: int
    decoding: float
    sending: float
    fixed: float


async def measure(guarded, exchanges):
    """The cost of each successful stream. Guarded, bare and decoding take turns, and the best counts."""
    bare, costs = Player(lambda app: app), []
    for exchange in exchanges:
        chunks = wire.events(exchange.response)
        payloads = [data for data in map(wire.data, chunks) if _is_event(data)]
        if not payloads or exchange.status >= 300:
            continue
        stream = replace(exchange, content_type="text/event-stream")
        rounds = [
            (*await guarded.seconds(stream, chunks), *await bare.seconds(stream, chunks), _decode(payloads))
            for _ in range(ROUNDS)
        ]
        sending, rest, bare_sending, bare_rest, decoding = map(min, zip(*rounds, strict=True))
        group = f"{exchange.provider} {read(exchange.response).dialect}"
        costs.append(Cost(group, len(payloads), decoding, sending - bare_sending, rest - bare_rest))
    return costs


def _is_event(data):
    try:
        return isinstance(json.loads(data), dict)
    except (ValueError, RecursionError):
        return False


def _decode(payloads):
    began = process_time()
    for payload in payloads:
        json.loads(payload)
    return process_time() - began


def _events(costs):
    return sum(cost.events for cost in costs)


def _units(costs):
    decoding = sum(cost.decoding for cost in costs)
    return sum(cost.sending for cost in costs) / decoding if decoding else float("nan")


def report(costs, with_targets):
    """Prints the table, and returns whether every target was met."""
    if not any(cost.decoding for cost in costs):
        print("Cost: there are no streams to time, or too few for this clock.")
        return True
    groups = defaultdict(list)
    for cost in costs:
        groups[cost.group].append(cost)
    unit = sum(cost.decoding for cost in costs) / _events(costs)
    is_judged = with_targets and _events(costs) >= ENOUGH_EVENTS
    rows = [
        (name, group, _units(group), PROVIDER_TARGET if _events(group) >= ENOUGH_EVENTS else None)
        for name, group in sorted(groups.items())
    ]
    rows.append(("All streams", costs, _units(costs), OVERALL_TARGET))
    rows.append(("Fixed cost of a request", None, median(cost.fixed for cost in costs) / unit, FIXED_TARGET))

    width = max(len(name) for name, *_ in rows)
    print(f"Cost: CPU added to each event, in units of one json.loads of it ({unit * 1e6:.1f} µs)")
    print(f"{'':{width}}{'streams':>9}{'events':>10}{'units':>8}")
    met = True
    for name, group, figure, target in rows:
        counts = f"{len(group):9,}{_events(group):10,}" if group else ""
        line = f"{name:{width}}{counts:19}{figure:8.2f}"
        if is_judged and target:
            line += f"  {verdict(figure, target)}"
            met &= figure <= target
        print(line)
    if with_targets and not is_judged:
        print(f"No targets apply to fewer than {ENOUGH_EVENTS:,} events.")
    return met
