"""The CPU that the guard adds to recorded streams."""

from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.tables import Tables
from benchmarks.traffic import wire
from benchmarks.traffic.player import Player
from benchmarks.traffic.reading import read

ROUNDS = 3


@dataclass(frozen=True)
class Cost:
    """Of one stream, in seconds. `sending` is added while its events pass, and `fixed` before and after."""

    group: str
    events: int
    sending: float
    fixed: float


async def measure(guarded, exchanges):
    """The cost of each successful stream. Guarded and bare take turns, and the best counts."""
    bare, costs = Player(lambda app: app), []
    for exchange in exchanges:
        if not wire.is_stream(exchange.response) or exchange.status >= 300:
            continue
        stream, chunks = replace(exchange, content_type="text/event-stream"), wire.events(exchange.response)
        rounds = [
            (*await guarded.seconds(stream, chunks), *await bare.seconds(stream, chunks))
            for _ in range(ROUNDS)
        ]
        sending, rest, bare_sending, bare_rest = map(min, zip(*rounds, strict=True))
        group = f"{exchange.provider} {read(exchange.response).dialect}"
        costs.append(Cost(group, len(chunks), sending - bare_sending, rest - bare_rest))
    return costs


def print_table(costs):
    if not costs:
        print("Cost: there are no streams to time.")
        return
    groups = defaultdict(list)
    for cost in costs:
        groups[cost.group].append(cost)
    tables = Tables()
    tables.header("Cost", "Streams", "Events", "µs added to an event", "µs added to a request")
    for name, group in [*sorted(groups.items()), ("All streams", costs)]:
        events = sum(cost.events for cost in group)
        sending, fixed = sum(cost.sending for cost in group) / events, median(cost.fixed for cost in group)
        tables.row(name, f"{len(group):,}", f"{events:,}", f"{sending * 1e6:,.1f}", f"{fixed * 1e6:,.0f}")
