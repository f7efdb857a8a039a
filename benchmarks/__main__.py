"""Run the benchmarks one after another, each in a fresh process. Fails if any misses a target."""

import argparse
import subprocess
import sys

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("files", nargs="*", metavar="FILE", help="recorded exchanges, for benchmarks.traffic")
files = parser.parse_args().files

failed = []
# Traffic is first, so that a bad file shows at once.
for name in (
    "traffic",
    "parsers",
    "overhead",
    "recovery",
    "load",
    "clients",
    "stalls",
    "tokens",
    "false_trips",
    "report",
):
    command = ["-m", f"benchmarks.{name}", *(files if name == "traffic" else [])]
    print(f"\n== python {' '.join(command)}\n", flush=True)
    if subprocess.run([sys.executable, *command], check=False).returncode:
        failed.append(name)
if failed:
    sys.exit(f"Failed or missed a target: {', '.join(failed)}")
