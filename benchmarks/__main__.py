"""Run the benchmarks one after another, each in a fresh process. Fails if any misses a target."""

import argparse
import subprocess
import sys
from time import monotonic

# Those that read the files are first, so that a bad file shows at once.
WITH_FILES = ("traffic", "baseline")
OTHERS = ("parsers", "overhead", "load", "clients", "stalls", "tokens", "false_trips", "report")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("files", nargs="*", metavar="FILE", help="recorded exchanges, as for benchmarks.traffic")
files = parser.parse_args().files

failed = []
for name in (*WITH_FILES, *OTHERS):
    command, began = ["-m", f"benchmarks.{name}", *(files if name in WITH_FILES else [])], monotonic()
    print(f"\n== python {' '.join(command)}", flush=True)
    if subprocess.run([sys.executable, *command], check=False).returncode:
        failed.append(name)
    print(f"\nThat took {monotonic() - began:.0f} s.", flush=True)
if failed:
    sys.exit(f"Failed or missed a target: {', '.join(failed)}")
