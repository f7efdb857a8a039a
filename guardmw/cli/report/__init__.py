"""Show from the logs how often calls were right, saved and lost.

It reads the guardmw.reply records, and skips every other line.
"""

import argparse
import json
import sys

from guardmw.cli.report.reading import STDIN, Log, size_of
from guardmw.cli.report.totals import Totals
from guardmw.cli.terminal import CommandError, tolerant_stdout
from guardmw.violations import printable

_HOW_TO_MAKE_ONE = (
    "The sidecar writes one for each reply: guardmw serve --upstream URL 2> guard.log. "
    "In a program of your own, call logging.basicConfig(filename='guard.log', level='INFO')"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="*", metavar="LOG", help="plain or gzipped (default: standard input)")
    parser.add_argument("--json", action="store_true", help="print JSON, with every model and tool")


def run(args: argparse.Namespace) -> int:
    from guardmw.cli.report import tables

    if not args.logs and sys.stdin.isatty():
        raise CommandError(f"name a log with guardmw.reply records. {_HOW_TO_MAKE_ONE}")
    logs, totals = [Log(name) for name in args.logs or [STDIN]], Totals()
    with tables.progress(size_of(logs)) as show_progress:
        for log in logs:
            for records in log.read():
                for record in records:
                    totals.add(record)
                show_progress(sum(one.position for one in logs), totals.replies)
    for log in logs:
        for problem in log.problems(is_alone=not totals.replies):
            print(printable(f"guardmw report: {log.name}: {problem}"), file=sys.stderr)
    if not totals.replies:
        raise CommandError(f"there is no guardmw.reply record to count. {_HOW_TO_MAKE_ONE}")
    with tolerant_stdout():
        if args.json:
            print(json.dumps(totals.as_json(), indent=2))
        else:
            tables.show(totals)
    return 0
