"""Reads sample replies back with each format, and ranks the formats for a `Finding`."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from guardmw.cli.detect.probes import SCHEMAS, Call
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import Reasoning, Text, calls_in
from guardmw.parsers.rows import AutoFormat, Format
from guardmw.parsers.table import FORMATS

THOUGHT = "The log comes first."  # the reasoning in a sample
BUILT_IN = [format for format in FORMATS if not isinstance(format, AutoFormat)]


class Sample(NamedTuple):
    """A reply, the calls that it should hold, and the prompt that it goes on from."""

    text: str
    calls: list[Call]
    prompt: str = ""


class Evidence(NamedTuple):
    """Samples by their probes' names, and what else there is to go by."""

    samples: dict[str, Sample]
    thinking: Sample | None = None  # which has THOUGHT
    prompt: str = ""


class Reading(NamedTuple):
    """What one format makes of one sample."""

    calls: list[Call]
    prose: str
    reasoning: str


@dataclass
class Fit:
    """How well one format reads the evidence."""

    format: Format
    evidence: Evidence
    readings: dict[str, Reading]

    @property
    def misread(self) -> list[str]:
        samples = self.evidence.samples
        return [name for name in samples if _spelt(self.readings[name].calls) != _spelt(samples[name].calls)]

    @property
    def right(self) -> int:
        return len(self.readings) - len(self.misread)

    @cached_property
    def rank(self) -> tuple[int, ...]:
        """Many formats read the same calls. One that leaves markup over, even an end marker, fits less."""
        thinking = self.evidence.thinking
        calls = sum(bool(reading.calls) for reading in self.readings.values())
        reads_reasoning = thinking is not None and THOUGHT in read(self.format, thinking).reasoning
        left_over = sum(len("".join(reading.prose.split())) for reading in self.readings.values())
        return calls, reads_reasoning, -left_over, self.right


@dataclass
class Finding:
    """Without settings, nothing fits, and the notes say why."""

    settings: dict[str, str] = field(default_factory=dict)  # by the names of their fields
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def opens_reasoning(format: Format, prompt: str) -> bool:
    return prompt.rstrip().endswith(tuple(opener.rstrip() for opener, _ in format.reasoning))


def read(format: Format, sample: Sample) -> Reading:
    starts_in_reasoning = opens_reasoning(format, sample.prompt)
    parser = FormatParser(format, SCHEMAS, split_reasoning=True, starts_in_reasoning=starts_in_reasoning)
    events = parser.feed(sample.text) + parser.close()
    calls = [(name, _decoded(arguments)) for name, arguments in calls_in(events)]
    prose = "".join(event.text for event in events if isinstance(event, Text))
    return Reading(calls, prose, "".join(event.text for event in events if isinstance(event, Reasoning)))


def _decoded(arguments: str) -> dict[str, object]:
    try:
        return dict(json.loads(arguments))
    except (ValueError, RecursionError):  # a hostile depth, or a number of thousands of digits
        return {}


def _spelt(calls: list[Call]) -> str:
    """As text, so that True and 1 differ."""
    return json.dumps(calls, sort_keys=True)


def rank(evidence: Iterable[Evidence], model: str, formats: Iterable[Format] = BUILT_IN) -> list[Fit]:
    """The best first. Among equals, that is one whose name is in the model's, or else the table's first."""
    fits = [
        Fit(format, one, {name: read(format, sample) for name, sample in one.samples.items()})
        for one in evidence
        for format in formats
    ]
    return sorted(fits, key=lambda fit: (fit.rank, _likeness(fit.format, model)), reverse=True)


def _likeness(format: Format, model: str) -> int:
    model, *names = (re.sub(r"[\W_]", "", name.lower()) for name in (model, format.name, *format.aliases))
    return max((len(name) for name in names if name in model), default=0)
