"""The source files of the standard library, as prose and as arguments. None may trip the guard."""

import argparse
import sys
import sysconfig
import tokenize
from itertools import islice
from pathlib import Path

from guardmw.testing import Call, ScriptedModel
from tests.harness import guard, hermes


def sources():
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if "site-packages" not in path.parts:
            try:
                with tokenize.open(path) as file:
                    yield path, file.read()
            except (SyntaxError, UnicodeDecodeError):  # Python's own tests of bad encodings
                continue


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.false_trips", description=__doc__)
    parser.add_argument("--every", type=int, default=8, metavar="N", help="take every Nth file (default: 8)")
    files = size = faults = 0
    for path, source in islice(sources(), 0, None, parser.parse_args().every):
        steps = [source, hermes("rm", {"text": source}), Call("ls", {"text": source})]
        result = guard(ScriptedModel(*steps, token_size=1000), format="hermes")
        files, size = files + 1, size + len(source)
        if result.trips or result.chat.calls != [("rm", {"text": source}), ("ls", {"text": source})]:
            faults += 1
            print(path.name, *(f"{trip.reason} {trip.seen}" for trip in result.trips))
    print(f"{faults} of {files:,} files ({size / 1e6:.0f} million characters) tripped or came out wrong")
    if faults:
        sys.exit(1)


if __name__ == "__main__":
    main()
