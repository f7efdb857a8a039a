"""Run the benchmarks one after another, each in a fresh process. Fails if any misses a target."""

import subprocess
import sys

missed = []
for name in ("parsers", "overhead", "load", "tokens", "false_trips"):
    print(f"\n== python -m benchmarks.{name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
        missed.append(name)
if missed:
    sys.exit(f"Missed a target: {', '.join(missed)}")
