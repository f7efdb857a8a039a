"""The built-in parsers: cost per token, growth with size, and the gain over re-parsing.

python -m benchmarks.parsers [--quick] [FORMAT...]
"""

import argparse
import json
import sys
import time
from functools import partial

import partial_json_parser

from benchmarks import workloads
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import Arguments, CallEnd, CallStats, Text
from guardmw.parsers.registry import find_format
from guardmw.parsers.scanner import ObjectScanner
from tests.parsers import writing

KIB = 1024
SMALL = 16 * KIB
# Of the cost per token. Quadratic work would give 64 by 1 MiB; a busy machine alone can give 2.
MAX_GROWTH = 3.0
MIN_GAIN = 1000
ARGUMENTS = {"code": workloads.code, "rows": workloads.rows, "parameters": workloads.parameters}
CHUNK = json.dumps(
    {
        "id": "chatcmpl-0123456789abcdef01234567",
        "object": "chat.completion.chunk",
        "created": 1700000000,
        "model": "a-model",
        "choices": [{"index": 0, "delta": {"content": "tide"}, "finish_reason": None}],
    }
)


def seconds(work, repeats):
    def once():
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def drain(feed, chunks):
    for chunk in chunks:
        feed(chunk)


def unit():
    """The time of one `json.loads` of a streamed event."""
    return seconds(partial(drain, json.loads, [CHUNK] * 2000), 5) / 2000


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


def cost_and_growth(format, workload, large):
    """The sizes take turns, because a shared machine's speed drifts."""
    sizes = [(checked(format, workload, SMALL)[1], 5), (checked(format, workload, large)[1], 1)]
    rounds = [
        [
            unit(),
            *(seconds(partial(parse, format, chunks), repeats) / len(chunks) for chunks, repeats in sizes),
        ]
        for _ in range(2)
    ]
    decoding, small_token, large_token = map(min, zip(*rounds, strict=True))
    return small_token / decoding, large_token / small_token


def report_formats(formats, large):
    names = ("prose", *ARGUMENTS, "near misses")
    print(f"Per token at 16 KiB, in units of json.loads of an event (and its growth by {large // KIB} KiB)")
    print(f"{'':16}", *(f"{name:>14}" for name in names))
    worst = 0
    for format in formats:
        cells = []
        for workload in names:
            small, growth = cost_and_growth(format, workload, large)
            worst = max(worst, growth)
            cells.append(f"{small:.2f} (x{growth:.2f})")
        print(f"{format:16}", *(f"{cell:>14}" for cell in cells), flush=True)
    print(f"Worst growth: x{worst:.2f} (target: at most x{MAX_GROWTH})\n")
    return worst <= MAX_GROWTH


def report_one_chunk(formats):
    print("One chunk of 1 MiB, in units of json.loads of its arguments")
    for format in formats:
        cells = []
        for workload in ("code", "rows"):
            text, _ = checked(format, workload, KIB * KIB)
            took = seconds(partial(parse, format, [text]), 3)
            decoding = seconds(partial(json.loads, json.dumps(ARGUMENTS[workload](KIB * KIB))), 3)
            cells.append(f"{workload} {took / decoding:5.1f} ({took * 1000:3.0f} ms)")
        print(f"{format:16}", *cells, sep="   ")
    print()


def report_scanner():
    for workload in ("code", "rows"):
        text = json.dumps(ARGUMENTS[workload](SMALL))
        chunks, scanner = writing.tokens(text), ObjectScanner(CallStats())
        if "".join(map(scanner.feed, chunks)) != text or not scanner.done:
            sys.exit(f"the scanner got the {workload} workload wrong")
        took = seconds(lambda chunks=chunks: drain(ObjectScanner(CallStats()).feed, chunks), 9)
        print(f"Scanning structured {workload}: {took / len(chunks) / unit():.2f} units per token")


def report_gain():
    _, chunks = checked("hermes", "code", SMALL)
    decoded = None

    def reparse():
        nonlocal decoded
        seen = ""
        for chunk in chunks[1:-1]:
            seen += chunk
            if seen.strip():
                decoded = partial_json_parser.loads(seen.strip())

    gain = seconds(reparse, 1) / seconds(partial(parse, "hermes", chunks), 9)
    if decoded["arguments"] != workloads.code(SMALL):
        sys.exit("partial-json-parser got the code workload wrong")
    print(f"hermes at 16 KiB: {gain:,.0f} times faster than re-parsing (target: at least {MIN_GAIN:,})")
    return gain >= MIN_GAIN


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("formats", nargs="*", metavar="FORMAT", type=find_format)
    options.add_argument("--quick", action="store_true", help="grow to 128 KiB, not 1 MiB")
    given = options.parse_args()
    formats = [format.name for format in given.formats] or list(writing.WRITERS)
    is_linear = report_formats(formats, 128 * KIB if given.quick else KIB * KIB)
    report_one_chunk(formats if given.formats else ("hermes", "kimi_k2", "qwen3_coder", "pythonic", "gemma4"))
    report_scanner()
    if not (report_gain() and is_linear):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
