"""Runs targets under atheris, one at a time. Corpora and findings are kept in build/fuzz."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

import fuzz

KEPT = Path(__file__).parent.parent / "build" / "fuzz"


def run(name, seconds, replay):
    import atheris

    with atheris.instrument_imports(include=["guardmw"]):
        target = importlib.import_module(f"fuzz.{name}")
    corpus = KEPT / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-", "-max_len=2048", "-timeout=20"]
    atheris.Setup([name, *flags, "-verbosity=0", replay or str(corpus), "-print_final_stats=1"], target.check)
    atheris.Fuzz()  # exits


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(fuzz.TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--replay", metavar="FILE", help="run one target on a finding")
    options = parser.parse_args()
    names = options.targets or fuzz.TARGETS
    if not set(names) <= set(fuzz.TARGETS) or (options.replay and len(names) > 1):
        parser.error(f"name {'one' if options.replay else 'any'} of {', '.join(fuzz.TARGETS)}")
    if len(names) == 1:
        run(names[0], options.seconds, options.replay)
    command = [sys.executable, "-m", "fuzz", f"--seconds={options.seconds}"]
    failed = [name for name in names if subprocess.run([*command, name]).returncode]
    sys.exit(f"findings in {', '.join(failed)}" if failed else 0)


main()
