"""Tells which built-in format some text has calls in, whatever format it was read as."""

import re
from collections import deque
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from msgspec import Struct

from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import CallEnd, CallStart, MalformedCall, Text
from guardmw.parsers.rows import AutoFormat, ChannelFormat, Format
from guardmw.parsers.table import FORMATS

_SAMPLE_CHARACTERS = 768  # from a marker on: enough for a name and the start of the arguments
_MAX_SAMPLES = 3  # at each end of the text
_LONGEST_MARKER = 100
_RECIPIENT = re.compile(r"to=\S+\Z")  # which may stand before a header's first marker
_HARMONY_SIGNS = ("<|channel|>", "to=functions.")
_UNMARKED = ""  # the sign of a call that has no marker
_THINK_CLOSER = "</think>"  # after which such a call may begin, as at the start


@cache
def _formats_by_sign() -> dict[str, list[Format]]:
    """By each marker that prose is unlikely to hold."""
    index: dict[str, list[Format]] = {}
    for format in (format for format in FORMATS if not isinstance(format, AutoFormat)):
        signs = {text for form in format.forms for text in form.triggers if "<" in text or text[0] == "["}
        signs.update(_HARMONY_SIGNS if isinstance(format, ChannelFormat) else ())
        signs.update(_UNMARKED for form in format.forms if form.unmarked)
        for sign in signs:
            index.setdefault(sign, []).append(format)
    return index


@cache
def _signs() -> re.Pattern[str]:
    signs = filter(None, (*_formats_by_sign(), _THINK_CLOSER))
    return re.compile("|".join(map(re.escape, sorted(signs, key=len, reverse=True))))


class _Sample(Struct):
    """The text from a sign on."""

    sign: str
    text: str = ""
    is_in_code: bool = False  # of Markdown, after some prose

    @property
    def may_be_a_call(self) -> bool:
        text = self.text.lstrip()
        if self.is_in_code and ("`" in text or len(self.text) == _SAMPLE_CHARACTERS):
            return False  # a quoted example, which no format would read as a call
        return self.sign != _UNMARKED or (text.startswith(("{", "[")) and not _signs().match(text))


class _Fit(NamedTuple):
    """How well a format reads a sample. Greater is better."""

    begins_call: bool  # to a declared tool if there are any, and it does not fail
    ends_call: bool
    characters_used: int  # that are not left as prose

    def finds_as_much_as(self, other: "_Fit") -> bool:
        return (self.begins_call, self.ends_call) >= (other.begins_call, other.ends_call)


class FormatSpotter:
    """Keeps a little of a text after its first and last few markers. Large pieces are cheaper to feed."""

    def __init__(self) -> None:
        self._opening = _Sample(_UNMARKED)
        self._first: list[_Sample] = []
        self._last: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)
        self._tail = ""  # in which a marker may have begun
        self._backticks = 0  # before the tail. An odd number have opened code

    @property
    def _samples(self) -> tuple[_Sample, ...]:
        return self._opening, *self._first, *self._last

    def feed(self, text: str) -> None:
        for sample in self._samples:
            sample.text += text[: _SAMPLE_CHARACTERS - len(sample.text)]
        text = self._tail + text
        found = list(_signs().finditer(text))
        room = _MAX_SAMPLES - len(self._first)
        self._first += map(self._sample_at, found[:room])
        self._last += map(self._sample_at, found[room:][-_MAX_SAMPLES:])
        done = max(found[-1].end() if found else 0, len(text) - _LONGEST_MARKER)
        self._backticks += text.count("`", 0, done)
        self._tail = text[done:]

    def _sample_at(self, sign: re.Match[str]) -> _Sample:
        text = sign.string
        if sign[0] == _THINK_CLOSER:
            return _Sample(_UNMARKED, text[sign.end() : sign.end() + _SAMPLE_CHARACTERS])
        recipient = _RECIPIENT.search(text, max(0, sign.start() - _LONGEST_MARKER), sign.start())
        start = (recipient or sign).start()
        has_prose = not self._opening.text.lstrip().startswith("`")
        is_in_code = has_prose and (self._backticks + text.count("`", 0, start)) % 2 == 1
        return _Sample(sign[0], text[start : start + _SAMPLE_CHARACTERS], is_in_code)

    def best_format(self, tools: Mapping[str, Any], unless: Format | None = None) -> Format | None:
        """The first that reads a call best. None if there is none, or if `unless` reads it as well."""
        for sample in self._samples:
            if not sample.may_be_a_call:
                continue
            fits = {format: _fit(format, sample.text, tools) for format in _formats_by_sign()[sample.sign]}
            best = max(fits, key=fits.__getitem__)
            if fits[best].begins_call:
                is_read = unless and _fit(unless, sample.text, tools).finds_as_much_as(fits[best])
                return None if is_read else best
        return None


def _fit(format: Format, sample: str, tools: Mapping[str, Any]) -> _Fit:
    parser = FormatParser(format, tools)
    events = parser.feed(sample) + parser.close(cut=True)
    kinds, names = set(map(type, events)), (event.name for event in events if isinstance(event, CallStart))
    names_a_tool = any(name in tools or not tools for name in names)
    prose = sum(len(event.text) for event in events if isinstance(event, Text))
    return _Fit(names_a_tool and MalformedCall not in kinds, CallEnd in kinds, len(sample) - prose)
