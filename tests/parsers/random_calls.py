"""Seeded random calls, chunkings and mutations, for any format."""

import re
from functools import cache

import pytest

from tests.parsers.writing import WRITERS, render, tokens
from tests.thinning import sample

every_format = pytest.mark.parametrize("format", WRITERS)
FRAGMENTS = [*"\"'\\\n\t\r\0 {}[](),:=<>|/`éя潮🌊\u2028\ud800", "true", "None", "007", "-1.5", "\\n", "word"]
KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# Where strings have no escapes, these cannot be told from their end.
UNDECIDABLE = re.compile(
    r"""</[^<>]*(param|parameter|arg_value)>|<\|"\|>|<escape>|(^|\n)(</function>|<parameter=)"""
)
_CHANNELS = (
    "<|channel|>analysis<|message|>§ §<|end|><|start|>assistant",
    "<|start|>assistant<|channel|>final<|message|>§ §<|return|>",
)
_MUSE = " to=self<|message|>§ §<|eom|><|start|>assistant", "<|start|>assistant to=user<|message|>§ §<|eot|>"
# Messages to go before and after the calls.
WITH_HEADERS = {
    "harmony": _CHANNELS,
    "beam": _CHANNELS,
    "muse": _MUSE,
    "muse_glimmer": _MUSE,
    "inkling": (
        "<|content_thinking|>§ §<|end_message|>",
        "<|message_model|><|content_text|>§ §<|end_message|>",
    ),
    "functionary_v32": ("all\n§ §>>>", ">>>all\n§ §"),
}
QUOTING = {format for format in WRITERS if "\\n" in render(format, [("a", {"b": "\n"})])}


@cache
def markers_of(format):
    sample = render(format, [("a", {"b": "c"}), ("d", {})])
    return [token for token in tokens(sample) if len(token) > 4] + ["<think>", "</think>"]


def random_string(rng, format):
    pool = FRAGMENTS + markers_of(format)
    while True:
        text = "".join(
            rng.choice(pool) if rng.random() < 0.9 else chr(rng.randrange(0xE000, 0x110000))
            for _ in range(rng.randrange(8))
        )
        if format in QUOTING or not UNDECIDABLE.search(text):
            # dots takes a newline at either end for framing, but does not write one.
            return text.strip("\n") if format == "dots" else text


def random_value(rng, format, depth):
    def key(index):
        bare = depth == 0 or "gemma" in format or format == "minimax_m3"
        return (
            rng.choice(["name", "from", "größe", "k_"]) + str(index) if bare else random_string(rng, format)
        )

    kind = 5 if depth == 0 else rng.randrange(6 if depth < 4 else 4)
    if kind == 5:
        return {key(index): random_value(rng, format, depth + 1) for index in range(rng.randrange(4))}
    if kind == 4:
        return [random_value(rng, format, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 3:
        return rng.choice([None, True, False, 0, -7, 10**30, 2.5, -1e-7, 1e22])
    return random_string(rng, format)


def random_calls(rng, format):
    names = rng.sample(["tide_at", "log-entry", "fs.read", "a"], rng.randint(1, 3))
    calls = [(name, random_value(rng, format, 0)) for name in names]
    return calls, {name: schema_of(arguments) for name, arguments in calls}


def schema_of(value):
    schema = {"type": KINDS.get(type(value), "null")}
    if isinstance(value, dict):
        return schema | {"properties": {key: schema_of(member) for key, member in value.items()}}
    return schema | {"prefixItems": list(map(schema_of, value))} if isinstance(value, list) else schema


def random_chunks(rng, text):
    cuts = sorted(rng.randrange(len(text) + 1) for _ in range(rng.choice([1, len(text) // 8, len(text)])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def splits(text):
    """The text in two chunks, split at every place. By default a fifth of the places, and forty at most."""
    stride = sample(max(5, len(text) // 40 + 1), 1)
    return [[text[:at], text[at:]] for at in range(1 + len(text) % stride, len(text), stride)]


def mutated(rng, format, text):
    pool = FRAGMENTS + markers_of(format)
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        text = rng.choice(
            [
                text[:at] + rng.choice(pool) + text[at:],
                text[:at] + text[at + rng.randint(1, 12) :],
                text[:at] + text[other : other + 60] + text[at:],
                text[:at],
            ]
        )
    return text
