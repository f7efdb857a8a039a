"""Memory and time of token counting and of repetition detection: `python -m benchmarks.tokens`.

Memory is the growth of the peak resident size, each in a fresh process, and is read from Linux's /proc.
"""

import argparse
import inspect
import json
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics
from time import process_time

import tokenizers

from guardmw import count_tokens
from guardmw.core.limits.repetition import RepetitionDetector
from guardmw.tokens import TokenCounter, load_tokenizer
from tests.tokenizers import count_at_once, real_tokenizer

MB = 1_000_000
OLD_API = tokenizers.__version__.startswith("0.")
SAMPLE = ("".join(topics.values())[:200_000] + inspect.getsource(argparse)).encode("ascii", "ignore").decode()
EVENT = json.dumps(
    {
        "id": "chatcmpl-0123456789abcdef01234567",
        "object": "chat.completion.chunk",
        "created": 1700000000,
        "model": "model",
        "choices": [{"index": 0, "delta": {"content": "text"}, "finish_reason": None}],
    }
).encode()


def text_of(size: int, unit: str = SAMPLE) -> str:
    return "".join([unit] * (size // len(unit)) + [unit[: size % len(unit)]])


def memory(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / MB


def count_once(name: str, size: int, windowed: bool) -> tuple[int, float, float]:
    """Return the count, the MB added to the peak, and the CPU seconds."""
    spec = real_tokenizer(name)
    count = (lambda text: count_tokens(text, spec)) if windowed else (lambda text: count_at_once(spec, text))
    count("warm up")
    text = text_of(size)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    before, started = memory("VmRSS"), process_time()
    return count(text), memory("VmHWM") - before, process_time() - started


def count_many(name: str) -> float:
    """Return the MB that 1,000 different prompts and streams add after the first 200."""
    spec = real_tokenizer(name)
    rng = random.Random(0)
    before = 0.0
    for number in range(1200):
        if number == 200:
            before = memory("VmRSS")
        start = rng.randrange(len(SAMPLE) - 20_000)
        text = f"request {rng.random()} {SAMPLE[start : start + 20_000]}"
        counter = TokenCounter(load_tokenizer(spec))
        for index in range(0, 400, 4):
            counter.feed(text[index : index + 4])
        counter.feed(text[400:])
        assert counter.total() == count_tokens(text, spec)
    return memory("VmRSS") - before


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def cost_per_chunk(feed, chunks) -> float:
    started = process_time()
    for chunk in chunks:
        feed(chunk)
    return (process_time() - started) / len(chunks)


def report(label: str, value: float, unit: str, at_most: float | None = None) -> bool:
    met = at_most is None or value <= at_most
    target = "" if at_most is None else f"  (at most {at_most}: {'met' if met else 'MISSED'})"
    print(f"  {label:<44}{value:8.2f} {unit}{target}")
    return met


def measure_memory(name: str) -> list[bool]:
    old = OLD_API and name == "smollm2"
    count, peak, seconds = in_fresh_process(count_once, name, 20 * MB, True)
    # The old API would need gigabytes for 20 MB at once.
    size = (2 if old else 20) * MB
    if old:
        count, _, seconds = in_fresh_process(count_once, name, size, True)
    expected, peak_at_once, seconds_at_once = in_fresh_process(count_once, name, size, False)
    assert count == expected
    return [
        report("peak, 20 MB in windows", peak, "MB", 40 if old else 10),
        report(f"peak, {size // MB} MB at once", peak_at_once, "MB"),
        report("time in windows", seconds / seconds_at_once, "x at once"),
        report("growth over 1,000 requests", in_fresh_process(count_many, name), "MB", 2),
    ]


def measure_stream(label: str, unit: str, start, finish) -> bool:
    """Feed 4 characters at a time. `finish` checks the result."""
    costs = []
    for size in (1 << 17, 1 << 20):
        text = text_of(size, unit)
        consumer = start()
        costs.append(cost_per_chunk(consumer.feed, [text[index : index + 4] for index in range(0, size, 4)]))
        assert finish(consumer, text)
    decode = min(cost_per_chunk(json.loads, [EVENT] * 10_000) for _ in range(3))
    report(f"{label}: a chunk", costs[1] / decode, f"x json.loads of its event ({costs[1] * 1e6:.2f} us)")
    return report(f"{label}: a chunk of 1 MiB", costs[1] / costs[0], "x one of 128 KiB", 2)


def measure_counter(name: str) -> list[bool]:
    spec = real_tokenizer(name)

    def start() -> TokenCounter:
        return TokenCounter(load_tokenizer(spec))

    def is_exact(counter: TokenCounter, text: str) -> bool:
        return counter.total() == count_at_once(spec, text)

    def is_near(counter: TokenCounter, text: str) -> bool:
        return abs(counter.total() / count_tokens(text, spec) - 1) < 0.001

    letters = "".join(random.Random(0).choices("abcdefghijklmnop", k=1 << 20))
    return [
        measure_stream("prose and code", SAMPLE, start, is_exact),
        measure_stream("no safe cut", letters, start, is_near),
    ]


def measure_repetition() -> list[bool]:
    rng = random.Random(0)
    texts = {
        "prose and code": SAMPLE,
        "runs just under the limit": "".join(f"{number:04}," * 3200 for number in range(70)),
        "nearly periodic": "".join("a" * rng.randint(700, 1100) + "b" for _ in range(1500)),
    }
    return [
        measure_stream(
            label, text, lambda: RepetitionDetector(16384), lambda detector, _: not detector.feed("")
        )
        for label, text in texts.items()
    ]


def main() -> int:
    print("repetition")
    results = measure_repetition()
    for name, library in (("cl100k", "tiktoken"), ("smollm2", f"tokenizers {tokenizers.__version__}")):
        print(library)
        results += measure_counter(name) + measure_memory(name)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
