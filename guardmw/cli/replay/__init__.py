"""Run saved replies or raw model text through the current settings.

It shows the calls, the trips and the limits that came near, or for several files a line each and a
summary. The exit status is 1 if a trip was enforced, and 2 if a file could not be replayed.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from guardmw.cli.replay.player import Player
from guardmw.cli.replay.recording import RAW, identify
from guardmw.cli.replay.request import SavedRequest, read_request, request_beside, sibling
from guardmw.cli.replay.result import Result
from guardmw.cli.replay.saved import STDIN, Unreadable, open_saved
from guardmw.cli.terminal import CommandError, tolerant_stdout
from guardmw.dialects import DIALECTS, find_dialect
from guardmw.runtime.workers.runner import Workers
from guardmw.settings import Sources
from guardmw.settings.profiles import Profiles
from guardmw.telemetry.metrics import Metrics
from guardmw.violations import printable


def _dialect(name: str) -> str:
    try:
        if name == RAW or find_dialect(name):
            return name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    raise argparse.ArgumentTypeError(f"invalid choice: {name!r} (choose from {', '.join(DIALECTS)}, {RAW})")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="an SSE stream, a JSON reply or raw model text; - for stdin"
    )
    parser.add_argument(
        "--request",
        metavar="FILE",
        help="the request's body, or a list of tools (default: the .json file of the same name, if any)",
    )
    parser.add_argument(
        "--dialect",
        type=_dialect,
        metavar="NAME",
        help=f"what the files hold: {', '.join(DIALECTS)}, text:PATH or {RAW} (default: as they look)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with each call's whole arguments")


def run(args: argparse.Namespace) -> int:
    if [*args.files, args.request].count(STDIN) > 1:
        raise CommandError("standard input can be read only once")
    profiles = Profiles.load(Sources.read(os.environ), {"capture_dir": None})
    try:
        request = None if args.request is None else read_request(args.request)
    except Unreadable as error:
        raise CommandError(f"{args.request}: {error}") from None
    workers = Workers(profiles.default.settings.max_workers, Metrics())  # which are not a server's
    names, statuses = without_requests(args.files), [0]

    def results() -> Iterator[Result]:
        for name in names:
            result = Result(name)
            try:
                with redirect_stdout(sys.stderr):  # a custom parser may print
                    replay(result, request, args.dialect, profiles, workers)
            except (Unreadable, RecursionError) as error:
                result.error = str(error) if isinstance(error, Unreadable) else "it is nested too deeply"
                print(printable(f"guardmw replay: {name}: {result.error}"), file=sys.stderr)
            statuses.append(result.status)
            yield result

    with tolerant_stdout():
        if args.json:
            # All in ASCII, so that no control character reaches a terminal.
            print(json.dumps([result.as_json() for result in results()], indent=2, default=vars))
        else:
            from guardmw.cli.replay import tables

            tables.show(results(), in_brief=len(names) > 1)
    return max(statuses)


def without_requests(names: Sequence[str]) -> list[str]:
    """So that `captures/*` works, leave out a .json file that is the request of another file."""
    beside = {sibling(name) for name in names}
    return [name for name in names if Path(name) not in beside or not holds_request(name)]


def holds_request(name: str) -> bool:
    try:
        read_request(name)
    except Unreadable:
        return False
    return True


def replay(
    result: Result, request: SavedRequest | None, dialect: str | None, profiles: Profiles, workers: Workers
) -> None:
    with open_saved(result.file) as text:
        request = request or request_beside(result.file)
        dialect = dialect or (request.captured_dialect if request else None)
        recording = identify(text, dialect)
        model = (request and request.model) or recording.model
        Player(recording, request, profiles.for_model(model).settings, result).play(workers)
