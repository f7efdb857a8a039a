"""python -m benchmarks.traffic [--no-cost] [--all] [FILE...]"""

import argparse
import asyncio
import gc
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.traffic import __doc__ as summary
from benchmarks.traffic import cost, exchanges
from benchmarks.traffic.harm import APART, HARM, Finding, examine
from benchmarks.traffic.player import Player
from guardmw import GuardMiddleware, Settings, SettingsError

SHOWN = 10  # findings of each kind


def parse_options(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=summary)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="JSON lines, plain or gzip")
    parser.add_argument("--no-cost", action="store_true", help="look only for harm")
    parser.add_argument("--all", action="store_true", help=f"list every finding, not {SHOWN} of each kind")
    return parser.parse_args(arguments)


async def guarded_paths(recorded):
    """Asks the guard itself: under a cap of one byte, it refuses every request that it watches."""
    probe = Player(partial(GuardMiddleware, max_request_bytes=1, shadow="none"))
    samples = {exchange.path: exchange for exchange in recorded}
    outcomes = {path: await probe.outcome(exchange, []) for path, exchange in samples.items()}
    return {path for path, outcome in outcomes.items() if outcome.status == 413 and outcome.body}


def report_findings(examined, most):
    """Prints the findings by kind, and returns how many exchanges were harmed."""
    lines = defaultdict(list)
    for exchange, findings in examined:
        for kind, detail in {finding.kind: finding.detail for finding in reversed(findings)}.items():
            lines[kind].append(f"    {exchange.name}: {detail}")
    harmed = sum(any(finding.kind in HARM for finding in findings) for _, findings in examined)
    for heading, kinds in ((f"Harm: {harmed:,} of {len(examined):,} exchanges", HARM), ("Not harm", APART)):
        found = [kind for kind in kinds if lines[kind]]
        if found or kinds is HARM:
            print(heading)
            for kind in found:
                print(f"  {kinds[kind]}: {len(lines[kind]):,}", *lines[kind][:most], sep="\n")
                if most and len(lines[kind]) > most:
                    print(f"    and {len(lines[kind]) - most:,} more, which --all lists")
            print(flush=True)
    return harmed


async def run(player, recorded, options, parses_text):
    """Returns what went wrong, in words."""
    paths, examined, timed = await guarded_paths(recorded), [], []
    for exchange in recorded:
        findings = await examine(player, exchange, parses_text)
        if exchange.path not in paths:
            findings.append(Finding("unguarded", repr(exchange.path)))
        elif not any(finding.kind == "crash" for finding in findings):
            timed.append(exchange)
        examined.append((exchange, findings))
    failures = [] if paths else ["No exchange was guarded, so this run shows nothing."]
    if report_findings(examined, None if options.all else SHOWN):
        failures.append("The guard harmed some exchanges.")
    if not options.no_cost:
        gc.freeze()  # or each full collection would walk the recordings
        try:
            costs = await cost.measure(player, timed)
        finally:
            gc.unfreeze()
        cost.print_table(costs)
    return failures


def main(arguments=None):
    options = parse_options(arguments)
    try:
        settings, defaults, player = Settings.from_env(), Settings(), Player(GuardMiddleware)
        recorded = [exchange for file in options.files for exchange in exchanges.load(file)]
    except (exchanges.BadFile, SettingsError) as error:
        print(error, file=sys.stderr)
        return 2
    if not options.files:
        print("No file was given, so these are the project's own captures.\n")
        recorded = exchanges.captures()
    parses_text = (settings.format, settings.reasoning) != (defaults.format, defaults.reasoning)
    failures = asyncio.run(run(player, recorded, options, parses_text))
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # a finding may quote any character
    sys.exit(main())
