"""Results as JSON. It is all ASCII, so no control character reaches a terminal."""

import json
import sys
from collections.abc import Iterable

from guardmw.cli.replay.result import TIMERS, Result


def write_json(results: Iterable[Result]) -> None:
    """One array, written a call at a time."""
    write = sys.stdout.write
    write("[")
    for position, result in enumerate(results):
        write(",\n  {" if position else "\n  {")
        members: dict[str, object] = {"file": result.file, "error": result.error}
        if not result.error:
            members = {**vars(result), "not_judged": TIMERS}
        for place, (key, value) in enumerate(members.items()):
            write(f'{"," if place else ""}\n    "{key}": ')
            if key == "calls":
                _write_calls(result)
            else:
                write(json.dumps(value, indent=2, default=vars).replace("\n", "\n    "))
        write("\n  }")
    write("\n]\n")


def _write_calls(result: Result) -> None:
    sys.stdout.write("[")
    for position, call in enumerate(result.calls):
        members = {"choice": call.choice, "name": call.name, "arguments": call.arguments}
        sys.stdout.write(f"{',' if position else ''}\n      {json.dumps(members)}")
    sys.stdout.write("\n    ]" if result.calls else "]")
