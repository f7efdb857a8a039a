"""The longest stall of the event loop while the guard takes one very large reply or request.

`python -m benchmarks.stalls [WORD]` runs the cases whose name has that word. Every run's output is checked.
"""

import asyncio
import gc
import json
import logging
import sys
import time
from functools import partial

from benchmarks.tables import Tables, require
from tests.dialects import large
from tests.dialects.apis import APIS, RESPONSES, Says, wire
from tests.dialects.large import BULK, RM, array
from tests.harness import guarded, hermes, sending

TARGET_MS = 100
# msgspec holds the GIL for one pass over a body, so the densest that MAX_REQUEST_BYTES allows takes longer.
DENSEST, DENSEST_TARGET_MS = "request, 60 MB of empty tools", 250
# The other cases run in the first dialect alone.
IN_EVERY_DIALECT = ("reply, 15 MB of logprobs and a call", "request, 15 MB of turns", "request, 10,000 tools")
RUNS = 3  # the best counts, since other processes can only add to a stall
MB = 10**6
READ = 2**16  # what a server reads from a socket at once
CALLS = [("rm", json.loads(RM.text))]

# A case gives the app, the exchange, the settings and a check of the finished exchange.


def passes(body):
    return lambda result: (result.status, result.reasons) == (200, []) and result.body == body


def trips(reason):
    return lambda result: result.reasons == [reason] and b"secret" not in result.body


def in_reads(body):
    return [body[start : start + READ] for start in range(0, len(body), READ)]


def streaming(body):
    return sending(*(step for read in in_reads(body) for step in (read, 0)))


def logprobs(api, size):
    body = large.with_logprobs(api, size)
    return large.whole(body), api.exchange(stream=False), {}, passes(body)


def logprobs_and_call(api, in_text):
    if in_text:
        body = large.with_logprobs(api, 15 * MB, text="So. " + hermes("rm", RM.text))
    else:
        body = large.with_logprobs(api, 15 * MB, RM)

    def check(result):
        return not result.trips and api.read(result).calls == CALLS

    return large.whole(body), api.exchange(stream=False), {"format": "hermes"}, check


def images(stream):
    parts = large.images(5, 4 * MB)
    body = wire(RESPONSES.stream(*parts)) if stream else json.dumps(RESPONSES.whole(*parts)).encode()
    return streaming(body) if stream else large.whole(body), RESPONSES.exchange(stream), {}, passes(body)


def empty_lists(api, carrier):
    steps = large.with_vendor_member(api, carrier, array(b"[]", 15 * MB))
    return streaming(wire(steps)), api.exchange(), {}, trips("event_bytes")


def odd_value(api, value):
    exchange = large.beside_an_image(api, value, 50 * MB)
    return api.app(RM), exchange, {"deny_tools": "rm"}, trips("tool_denied")


def flood(api, place):
    return api.app(RM), large.with_bulk_in(api, place, 15 * MB), {}, trips("request_bytes")


def recovering(api, place):
    return api.app(RM), large.with_bulk_in(api, place, MB // 2), large.RECOVERY, trips("tool_denied")


def empty_tools(api, members, size, reason):
    return api.app(RM), large.listing(api, members, array(b"{}", size)), {}, trips(reason)


def most_tools(api):
    tools = [api.tool(f"tool_{n}", properties={"path": {"type": "string"}}) for n in range(10_000)]
    exchange = large.listing(api, {"tools": BULK}, json.dumps(tools).encode())
    return api.app(Says("Hi.")), exchange, {"format": "hermes"}, passes(wire(api.stream(Says("Hi."))))


def cases():
    for api in APIS:
        for name, case in {
            "reply, 20 MB of logprobs": partial(logprobs, api, 20 * MB),
            "reply, 15 MB of logprobs and a call": partial(logprobs_and_call, api, in_text=False),
            "reply, 15 MB of logprobs and a call in the text": partial(logprobs_and_call, api, in_text=True),
            "event, 15 MB of [] beside text": partial(empty_lists, api, b"Hello"),
            "event, 15 MB of [] beside a call": partial(empty_lists, api, b'"rm"'),
            "request, 50 MB and a lone surrogate": partial(odd_value, api, b'"\\ud83d"'),
            "request, 50 MB and NaN": partial(odd_value, api, b"NaN"),
            "request, 10,000 tools": partial(most_tools, api),
            DENSEST: partial(empty_tools, api, {"tools": BULK}, 60 * MB, "request_bytes"),
            **{f"request, 15 MB of {place}": partial(flood, api, place) for place in large.BULK_PLACES},
            **{
                f"request, 0.5 MB of {place}, with recovery": partial(recovering, api, place)
                for place in large.BULK_PLACES
            },
        }.items():
            if api is APIS[0] or name in IN_EVERY_DIALECT:
                yield f"{api.name}: {name}", case
    yield "responses: reply, five images of 4 MB", partial(images, stream=False)
    yield "responses: events, five images of 4 MB", partial(images, stream=True)
    for place, (api, members) in large.PLACES.items():
        where = "tools" if place == api.name else place
        yield (
            f"{api.name}: request, 0.5 MB of {{}} in {where}",
            partial(empty_tools, api, members, MB // 2, "request_tools"),
        )


async def longest_stall(work):
    """Run `work` beside a task that wakes every millisecond, and give that task's longest wait."""
    task, longest = asyncio.ensure_future(work), 0.0
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before)
    return longest, task.result()


def run(case):
    app, exchange, settings, check = case()
    if isinstance(exchange.request, bytes):
        exchange.request = in_reads(exchange.request)
    gc.collect()
    stall, result = asyncio.run(longest_stall(guarded(app, exchange, **settings)))
    return stall, result.complete and check(result)


def main():
    logging.getLogger("guardmw").setLevel(logging.ERROR)
    gc.freeze()  # the imported SDKs would lengthen every collection
    chosen = [(name, case) for name, case in cases() if "".join(sys.argv[1:2]) in name]
    if not chosen:
        sys.exit("No case has that word in its name.")
    with Tables() as tables:
        tables.header("Input", "Longest stall, ms", "Target")
        for name, case in chosen:
            stalls, checks = zip(*(run(case) for _ in range(RUNS)), strict=True)
            require(all(checks), name)
            target = DENSEST_TARGET_MS if name.endswith(DENSEST) else TARGET_MS
            tables.row(name, *tables.judged(min(stalls) * 1000, target, ".0f"))


if __name__ == "__main__":
    main()
