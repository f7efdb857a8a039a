"""`@thinned` runs a few of a test's combinations: each value of each parameter once, beside varying others.

`@thinned("dialect", "stream")` also runs every combination of those two. `pytest --every-case` runs them all.
"""

import os
from collections import defaultdict
from zlib import crc32

import pytest

thinned = pytest.mark.thinned
every_case = False  # set by conftest.py before any test module is imported


def sample(default, full):
    """The `default` number or choice of inputs, or the `full` one under `--every-case`."""
    return full if every_case else default


def sampled(items):
    """Every third item and the last, or all under `--every-case`. The running test's name picks the third."""
    step, turn = sample(3, 1), crc32(os.environ["PYTEST_CURRENT_TEST"].encode())
    return [item for at, item in enumerate(items) if (at + turn) % step == 0 or at == len(items) - 1]


def _features(item):
    """What a case exercises. The names of one `parametrize` count as one parameter, whose values are rows."""
    values = item.callspec.params
    groups = [mark.args[0] for mark in item.iter_markers("parametrize")]
    groups = [tuple(names.replace(",", " ").split() if isinstance(names, str) else names) for names in groups]
    groups += [(name,) for name in values if not any(name in names for names in groups)]  # fixtures
    groups += [mark.args for mark in item.iter_markers("thinned")]
    return {(names, tuple(id(values.get(name)) for name in names)) for names in groups}


def left_out(items):
    """The same in every run and in every worker."""
    tests, spare = defaultdict(dict), set()
    for item in sorted(items, key=lambda item: crc32(item.nodeid.encode())):
        if hasattr(item, "callspec") and item.get_closest_marker("thinned"):
            tests[item.nodeid.partition("[")[0]][item] = _features(item)
    for cases in tests.values():
        missing = set().union(*cases.values())
        while missing:
            missing -= cases.pop(max(cases, key=lambda item: len(cases[item] & missing)))
        spare.update(cases)
    return spare
