"""Shows that cost is linear by counting the lines that run, without a clock."""

import sys
import threading
from collections import Counter
from pathlib import Path

import guardmw
from tests.harness import guard

PACKAGE = str(Path(guardmw.__file__).parent)
FEW, MANY = 24, 96


def lines_run(app, exchange, **settings):
    """How often each line of the package runs for a healthy reply, in all threads."""
    counts = Counter()

    def count(frame, kind, argument):
        counts[frame.f_code.co_filename, frame.f_lineno] += 1
        return count

    def trace(frame, kind, argument):
        return count if frame.f_code.co_filename.startswith(PACKAGE) else None

    before = sys.gettrace(), threading.gettrace()
    sys.settrace(trace)
    threading.settrace(trace)
    try:
        result = guard(app, exchange, parse_timeout=None, **settings)
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])
    assert (result.status, result.complete, result.trips) == (200, True, [])
    return counts


def assert_linear(case, **settings):
    """With 4 times the input, a linear line runs 4 times as often and a quadratic one 16 times.

    Lines are judged singly, since at these sizes one quadratic line is lost in the sum.
    """
    few, many = (lines_run(*case(size), **settings) for size in (FEW, MANY))
    busiest = max(few.values())  # the measure for a line that only the larger input reaches
    allowed = {line: 6 * few.get(line, busiest) + 10 * MANY for line in many}
    assert {line: (few[line], count) for line, count in many.items() if count > allowed[line]} == {}
