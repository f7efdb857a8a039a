"""Tells which built-in format some text has calls in, whatever format it was read as."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import CallEnd, CallStart, MalformedCall, Text
from guardmw.parsers.rows import AutoFormat, ChannelFormat, Format
from guardmw.parsers.table import FORMATS

_SAMPLE_CHARACTERS = 768  # from a marker on: enough for a name and the start of the arguments
_MAX_SAMPLES = 3
_LONGEST_MARKER = 100
_RECIPIENT = re.compile(r"to=\S+\Z")  # which may stand before a header's first marker
_HARMONY_SIGNS = ("<|channel|>", "to=functions.")


@cache
def _formats_by_sign() -> dict[str, list[Format]]:
    """By each marker that prose is unlikely to hold. The empty one is for calls that have none."""
    index: dict[str, list[Format]] = {}
    for format in (format for format in FORMATS if not isinstance(format, AutoFormat)):
        signs = {text for form in format.forms for text in form.triggers if "<" in text or text[0] == "["}
        signs.update(_HARMONY_SIGNS if isinstance(format, ChannelFormat) else ())
        signs.update("" for form in format.forms if form.unmarked)
        for sign in signs:
            index.setdefault(sign, []).append(format)
    return index


@cache
def _signs() -> re.Pattern[str]:
    return re.compile(
        "|".join(map(re.escape, sorted(filter(None, _formats_by_sign()), key=len, reverse=True)))
    )


class FormatSpotter:
    """Keeps a little of a text after the first few markers in it. Feed it large pieces, which is cheaper."""

    def __init__(self) -> None:
        self._samples: list[tuple[str, str]] = []  # each sign, and the text from there on
        self._tail: str | None = None  # in which a marker may have begun; None before any text

    def feed(self, text: str) -> None:
        self._samples = [
            (sign, sample + text[: _SAMPLE_CHARACTERS - len(sample)]) for sign, sample in self._samples
        ]
        if self._tail is None and text.lstrip()[:1] in ("{", "["):
            self._samples.append(("", text.lstrip()[:_SAMPLE_CHARACTERS]))
        text, at = (self._tail or "") + text, 0
        while len(self._samples) < _MAX_SAMPLES and (found := _signs().search(text, at)):
            recipient = _RECIPIENT.search(text, max(at, found.start() - _LONGEST_MARKER), found.start())
            start = (recipient or found).start()
            self._samples.append((found[0], text[start : start + _SAMPLE_CHARACTERS]))
            at = found.end()
        self._tail = text[max(at, len(text) - _LONGEST_MARKER) :]

    def best_format(self, tools: Mapping[str, Any], unless: Format | None = None) -> Format | None:
        """The first that reads a call best. None if there is none, or if `unless` reads it as well."""
        for sign, sample in self._samples:
            fits = {format: _fit(format, sample, tools) for format in _formats_by_sign()[sign]}
            best = max(fits, key=fits.__getitem__)
            if fits[best][0]:
                return None if unless and _fit(unless, sample, tools)[:2] >= fits[best][:2] else best
        return None


def _fit(format: Format, sample: str, tools: Mapping[str, Any]) -> tuple[bool, bool, int]:
    """Whether a call begins and does not fail, whether one ends, and how little is left as prose."""
    parser = FormatParser(format, tools)
    events = parser.feed(sample) + parser.close(cut=True)
    kinds = set(map(type, events))
    prose = sum(len(event.text) for event in events if isinstance(event, Text))
    return CallStart in kinds and MalformedCall not in kinds, CallEnd in kinds, -prose
