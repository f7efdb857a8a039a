"""What repair, retries, the hook and MAX_REPEATED_TURNS add to the CPU of a healthy stream."""

import sys

import anyio

from benchmarks.overhead import CALL_TARGETS, checked, guarded, seconds
from benchmarks.streams import KIB, Stream, verdict

ROUNDS = 15
TARGET = 1.1


async def allow(call):
    return None


async def ratio(stream):
    everything = guarded(stream.app, repair="on", retries=2, max_repeated_turns=3, on_call=allow)
    nothing = guarded(stream.app)
    await checked(stream, everything)
    times = [(await seconds(stream, everything), await seconds(stream, nothing)) for _ in range(ROUNDS)]
    on, off = map(min, zip(*times, strict=True))
    return on / off


def main():
    print("CPU of a healthy stream with all recovery on, over that with it off (4 characters a chunk)")
    worst = 0
    for size in (KIB, 16 * KIB):
        for workload in ("prose", *CALL_TARGETS):
            ratios = [
                anyio.run(ratio, Stream(workload, size, name)) for name in ("chat", "messages", "responses")
            ]
            cells = "".join(f"{value:7.2f}" for value in ratios)
            print(f"{workload:17}{size // KIB:3} KiB{cells}  {verdict(max(ratios), TARGET)}", flush=True)
            worst = max(worst, *ratios)
    if worst > TARGET:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
