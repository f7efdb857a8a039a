"""Our parsers beside the streaming Python parsers of vLLM and SGLang. `make bench-peers` installs those."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import workloads
from benchmarks.peers import chart, timing
from benchmarks.peers.importing import importing_peers
from benchmarks.peers.spellings import SPELLINGS

KIB = 1024
# Arguments, their size in KiB, and how many times faster than the faster peer we must be.
TARGETS = ((workloads.code, 16, 5), (workloads.rows, 16, 5), (workloads.code, 128, 15))
CHART = Path(__file__).parents[2] / "docs" / "cost.svg"
# The commonest format, and the one on which the faster peer does best at 128 KiB.
CHART_FORMATS = ("hermes", "qwen3_coder")
CHART_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
ROW = "{:14} {:13} {:>9} {:>9} {:>9} {:>9} {:>7}  {}"


def load_contenders():
    """Ours comes first."""
    with importing_peers("bench-peers"):
        from benchmarks.peers.contenders import Guardmw, Sglang, Vllm
    return Guardmw, Vllm, Sglang


def measure(contenders, spelling, workload, size, budget):
    results = timing.compare(contenders, spelling, workload(size * KIB), budget)
    if (ours := results["guardmw"]).fault or ours.stopped:
        sys.exit(f"guardmw failed on {spelling.title}, {size} KiB: {ours.fault or 'it ran out of time'}")
    return results


def cell(result):
    return f"{'>' * result.stopped}{result.seconds * 1000:,.{int(result.seconds < 0.1)}f}"


def report_row(contenders, spelling, workload, size, target, budget):
    # A small call warms each parser up, and is the only check on one that is then stopped.
    small = {one.name: timing.run(one, spelling, workload(KIB // 2), budget) for one in contenders}
    results = measure(contenders, spelling, workload, size, budget)
    ours, *peers = results.values()
    # A wrong peer stays in the race: leaving it out could only flatter us.
    faster = min(peers, key=lambda result: result.seconds)
    ratio = faster.seconds / ours.seconds
    verdict = "met" if ratio >= target else "UNKNOWN: raise --budget" if faster.stopped else "MISSED"
    for name, result in results.items():
        if fault := result.fault or small[name].fault:
            verdict += f"; {name} is WRONG{'' if result.fault else ' on a small call'}: {fault}"
    shown = f"{'>' * faster.stopped}{ratio:,.1f}"
    title = f"{workload.__name__} {size} KiB"
    print(ROW.format(spelling.title, title, *map(cell, results.values()), shown, target, verdict), flush=True)
    return ratio >= target


def report_table(contenders, spellings, budget):
    print("CPU milliseconds to parse one call, 4 characters a chunk. The ratio is the faster peer's to ours.")
    print(f"'>' marks a lower bound: the peer was stopped after about {budget:g} s.")
    print("Every parser's name and arguments are checked; a stopped peer's on a 512-byte call only.\n")
    print(
        ROW.format("format", "arguments", *(one.name for one in contenders), "ratio", "target", "").rstrip()
    )
    met = [report_row(contenders, spelling, *target, budget) for spelling in spellings for target in TARGETS]
    print(f"\n{sum(met)} of {len(met)} targets met.")
    return all(met)


def chart_lines(contenders, spelling, budget):
    """A peer's line ends with the first size that costs it more than the budget."""
    seconds = {contender.name: {} for contender in contenders}
    for size in CHART_SIZES:
        running = [one for one in contenders if max(seconds[one.name].values(), default=0) < budget]
        # Twice the size can cost a quadratic parser four times the budget, and more on a busy machine.
        results = measure(running, spelling, workloads.code, size, 10 * budget)
        for name, result in results.items():
            if result.fault or result.stopped:
                sys.exit(f"No chart: {name} failed at {size} KiB: {result.fault or 'it ran out of time'}")
            seconds[name][size] = result.seconds
        cells = (f"{name} {chart.duration(result.seconds)}" for name, result in results.items())
        print(f"{spelling.title}, code {size} KiB:", ", ".join(cells), flush=True)
    dashed = spelling.title != CHART_FORMATS[0]
    return [chart.Line(name, spelling.title, dashed, points) for name, points in seconds.items()]


def write_chart(contenders, peers, budget):
    print()
    lines = [line for name in CHART_FORMATS for line in chart_lines(contenders, SPELLINGS[name], budget)]
    subtitle = f"Source code at 4 characters a chunk, beside the Python parsers of {peers}. Log scales."
    CHART.write_text(chart.render("CPU time to parse one streamed tool call", subtitle, lines), "utf-8")
    print(f"Wrote {CHART}")


def main():
    options = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    options.add_argument("formats", nargs="*", metavar="FORMAT", help=f"any of {', '.join(SPELLINGS)}")
    options.add_argument("--budget", type=float, default=4, help="CPU seconds before a peer is stopped (4)")
    options.add_argument("--chart", action="store_true", help="also measure growth and write docs/cost.svg")
    given = options.parse_args()
    if unknown := [name for name in given.formats if name not in SPELLINGS]:
        options.error(f"unknown format {unknown[0]!r}; choose from {', '.join(SPELLINGS)}")
    if not 0 < given.budget <= 3600:
        options.error("--budget must be more than 0 and at most 3600")

    contenders = load_contenders()
    peers = f"vLLM {version('vllm')} and SGLang {version('sglang')}"
    print(f"guardmw beside {peers}, on Python {sys.version.split()[0]}")
    all_met = report_table(contenders, [SPELLINGS[name] for name in given.formats or SPELLINGS], given.budget)
    if given.chart:
        write_chart(contenders, peers, given.budget)
    if not all_met:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
