"""`guardmw report` on a million records: as a sidecar logs them, and with a new model and tool in each."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import structlog

from guardmw.testing import Call, OutOfTokens, ScriptedModel
from tests.harness import guard

SECONDS, MEGABYTES = 30, 100  # for a million records
REPLIES = [*[[Call("ls", {})]] * 8, [Call("ls", "{'a': 1}")], [Call("ls", '{"a": '), OutOfTokens()]]


def real_lines():
    """What the guard logs for each reply, trips and repairs included."""
    for steps in REPLIES:
        with structlog.testing.capture_logs() as records:
            guard(ScriptedModel(*steps))
        yield "".join(json.dumps(record) + "\n" for record in records)


def measure(log):
    began = time.perf_counter()
    command = [sys.executable, "-m", "guardmw.cli", "report", "--json", log]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        total = json.load(process.stdout)["total"]
        *_, usage = os.wait4(process.pid, 0)
    return total["replies"], time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    count, lines, has_missed = parser.parse_args().records, list(real_lines()), False
    for title, is_junk in ("one model", False), ("every name new", True):
        with tempfile.TemporaryDirectory() as folder:
            with (log := Path(folder, "log")).open("w") as file:
                for n, line in enumerate(islice(cycle(lines), count)):
                    file.write(line.replace('"m"', f'"m{n}"').replace('"ls"', f'"t{n}"') if is_junk else line)
            replies, seconds, megabytes = measure(log)
        print(f"{title:<16}{replies:>10,} records {seconds:6.1f} s {megabytes:5.0f} MB")
        has_missed |= replies != count or seconds > SECONDS or megabytes > MEGABYTES
    if has_missed:
        sys.exit(f"The target is all {count:,} records, within {SECONDS} s and {MEGABYTES} MB")


if __name__ == "__main__":
    main()
