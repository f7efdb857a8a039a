import json
import random
import sysconfig
import tracemalloc
from itertools import groupby
from operator import eq
from pathlib import Path

import pytest

from guardmw.core.limits.repetition import RepetitionDetector
from tests.thinning import sample

CAPTURES = Path(__file__).parents[1] / "data" / "captures"


def longest_run(text, max_period=1024):
    """The definition, by brute force."""
    data = text.encode("utf-8", "surrogatepass")
    longest = 0
    for period in range(1, min(max_period, len(data) // 4) + 1):
        same = bytes(map(eq, data, data[period:]))
        if b"\1" * (3 * period) in same:
            longest = max(longest, period + max(len(list(run)) for equal, run in groupby(same) if equal))
    return longest


class Batching:
    """Feeds a detector as seldom as it allows."""

    def __init__(self, limit):
        self.detector, self.waiting = RepetitionDetector(limit), ""

    def feed(self, text):
        self.waiting += text
        return self.flush() if len(self.waiting) >= self.detector.batch else 0

    def flush(self):
        text, self.waiting = self.waiting, ""
        return self.detector.feed(text)


def detect(text, limit, size):
    detector = Batching(limit)
    for start in range(0, len(text), size):
        detector.feed(text[start : start + size])
    return detector.flush()


def noise(rng, length, alphabet="abcdefghijklmnopqrstuvwxyz "):
    return "".join(rng.choices(alphabet, k=length))


def repeated(unit, length):
    return (unit * (length // len(unit) + 1))[:length]


@pytest.mark.parametrize("seed", range(80))
def test_agrees_with_brute_force_on_either_side_of_the_limit(seed):
    rng = random.Random(seed)
    alphabet = rng.choice(["ab", "aaaaaaab", "abcdef", "aé中😀\ud83d"])
    text = ""
    for _ in range(rng.randint(1, 4)):
        unit = noise(rng, rng.randint(1, rng.choice([3, 12, 40])), alphabet)
        if rng.random() < 0.3:  # a period that is itself nearly periodic
            unit = unit[:4] * rng.randint(2, 9) + rng.choice(alphabet)
        text += noise(rng, rng.randint(0, 30), alphabet) + repeated(unit, int(len(unit) * rng.uniform(3, 7)))
    longest = longest_run(text)
    for limit in {1, max(1, longest // 3), max(1, longest - 1), max(1, longest), rng.randint(1, 400)}:
        for size in (1, rng.randint(2, 50), len(text)):
            assert detect(text, limit, size) == (longest if longest > limit else 0), (limit, size)


@pytest.mark.parametrize("limit", [64, 256, 1000, 3000, 4096, 16384])
@pytest.mark.parametrize("period", [1, 2, 17, 64, 65, 251, 257, 513, 751, 1001, 1023, 1024])
def test_trips_at_the_exact_byte_and_soon(limit, period):
    rng = random.Random(limit + period)
    unit = "#" + noise(rng, period - 1)
    shortest = max(limit + 1, 4 * period)
    for _ in range(sample(1, 4)):
        before = "".join(f"{number}," for number in range(rng.randint(1, 900)))
        assert detect(before + repeated(unit, shortest - 1) + "!" + before, limit, 7) == 0
        assert detect(before + repeated(unit, shortest) + "!" + before, limit, 7) == shortest

        detector = Batching(limit)
        detector.feed(before)
        endless = repeated(unit, shortest + 256)
        assert any(detector.feed(endless[start : start + 4]) for start in range(0, len(endless), 4))


def test_a_period_over_one_kib_is_not_a_loop():
    assert detect(noise(random.Random(0), 1025) * 40, 256, 100) == 0


@pytest.mark.parametrize(("char", "width"), [("é", 2), ("中", 3), ("\ud800", 3), ("😀", 4)])
def test_counts_bytes_and_is_as_prompt_with_wide_characters(char, width):
    detector = Batching(16384)
    fed = next(count for count in range(1, 20000) if detector.feed(char))
    assert 16384 < fed * width <= 16384 + width


def test_a_run_inside_one_huge_chunk_is_found_and_stays_found():
    filler = noise(random.Random(0), 300_000)
    detector = RepetitionDetector(16384)
    assert detector.feed(filler + "<>" * 9000 + filler) == 18000
    assert detector.feed("more") == detector.feed("") == 18000


def test_longest_tells_how_near_the_limit_came():
    detector = RepetitionDetector(16384)
    assert detector.feed("Title " + "-=" * 5000 + " end") == detector.feed("") == 0
    assert detector.longest == 10000


def test_memory_does_not_grow_with_the_limit_or_the_text():
    text = noise(random.Random(0), 1000) * 1000
    tracemalloc.start()
    try:
        detector = RepetitionDetector(1 << 30)
        detector.feed(text)
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*repetition.py")])
    finally:
        tracemalloc.stop()
    assert detector.longest == len(text)
    assert 2048 < sum(trace.size for trace in kept.traces) < 5000


@pytest.mark.parametrize("name", ["chat-loop", "completions-loop"])
def test_real_loops_trip(name):
    lines = (CAPTURES / f"{name}.sse").read_text().splitlines()
    choices = [
        each for line in lines if line.startswith("data: {") for each in json.loads(line[5:])["choices"]
    ]
    text = "".join(each.get("text") or each.get("delta", {}).get("content") or "" for each in choices)
    assert detect(text, 256, 4) == longest_run(text) > 256


def test_the_standard_library_does_not_trip():
    root = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in root.rglob("*.py") if "site-packages" not in path.relative_to(root).parts]
    assert len(paths) > 300
    texts = ((path, path.read_text("utf-8", "surrogateescape")) for path in paths)
    assert [path for path, text in texts if detect(text, 16384, 4096)] == []
