"""The built-in parsers: how the cost of a token grows with size, and the gain over re-parsing."""

import argparse
import json
import sys
import time
from functools import partial

import partial_json_parser

from benchmarks import workloads
from benchmarks.tables import Tables
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import Arguments, CallEnd, Text
from guardmw.parsers.registry import find_format
from tests.parsers import writing

KIB = 1024
SMALL, LARGE = 4 * KIB, 64 * KIB
MAX_GROWTH = 3.0  # of the cost of a token. Quadratic work would give 16, and a busy machine alone can give 2
MAX_SHARE = 0.001  # of the time that re-parsing takes
ARGUMENTS = {"code": workloads.code, "rows": workloads.rows, "parameters": workloads.parameters}


def seconds(work, repeats):
    def once():
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def drain(feed, chunks):
    for chunk in chunks:
        feed(chunk)


def new_parser(format):
    return FormatParser(find_format(format), {workloads.TOOL: workloads.SCHEMA})


def parse(format, chunks):
    parser = new_parser(format)
    drain(parser.feed, chunks)
    parser.close()


def checked(format, workload, size):
    """The text of a workload and its tokens, once the parser is seen to get them right."""
    if workload in ARGUMENTS:
        arguments = ARGUMENTS[workload](size)
        text = writing.render(format, [(workloads.TOOL, arguments)])
    else:
        text = workloads.prose(size) if workload == "prose" else writing.near_misses(format, size)
    chunks, parser = writing.tokens(text), new_parser(format)
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.close()
    if workload in ARGUMENTS:
        fragments = [event.json_fragment for event in events if isinstance(event, Arguments)]
        is_right = CallEnd() in events and json.loads("".join(fragments)) == arguments
    else:
        is_right = all(type(event) is Text for event in events) and "".join(e.text for e in events) == text
    if not is_right:
        sys.exit(f"{format} got the {workload} workload wrong")
    return text, chunks


def growth(format, workload):
    """The sizes take turns, because a shared machine's speed drifts."""
    sizes = [(checked(format, workload, SMALL)[1], 3), (checked(format, workload, LARGE)[1], 1)]
    rounds = [
        [seconds(partial(parse, format, chunks), repeats) / len(chunks) for chunks, repeats in sizes]
        for _ in range(2)
    ]
    small_token, large_token = map(min, zip(*rounds, strict=True))
    return large_token / small_token


def share_of_reparsing():
    _, chunks = checked("hermes", "code", 16 * KIB)
    decoded = None

    def reparse():
        nonlocal decoded
        seen = ""
        for chunk in chunks[1:-1]:
            seen += chunk
            if seen.strip():
                decoded = partial_json_parser.loads(seen.strip())

    # The machine's speed drifts, so the two take turns.
    rounds = [(seconds(partial(parse, "hermes", chunks), 30), seconds(reparse, 1)) for _ in range(3)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    if decoded["arguments"] != workloads.code(16 * KIB):
        sys.exit("partial-json-parser got the code workload wrong")
    return ours / theirs


def main():
    options = argparse.ArgumentParser(prog="python -m benchmarks.parsers", description=__doc__)
    options.add_argument("formats", nargs="*", metavar="FORMAT", type=find_format)
    formats = [format.name for format in options.parse_args().formats] or list(writing.WRITERS)
    with Tables() as tables:
        tables.header("A token at 64 KiB, over one at 4 KiB", "The worst format", "Its growth", "Target")
        for workload in ("prose", *ARGUMENTS, "near misses"):
            worst, format = max((growth(format, workload), format) for format in formats)
            tables.row(workload.capitalize(), f"`{format}`", *tables.judged(worst, MAX_GROWTH))
        if "hermes" in formats:
            tables.header("`hermes` at 16 KiB, over re-parsing", "Target")
            tables.row(*tables.judged(share_of_reparsing(), MAX_SHARE, ".5f"))


if __name__ == "__main__":
    main()
