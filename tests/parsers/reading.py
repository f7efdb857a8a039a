"""Runs a parser, and checks on the way what holds for every text."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import (
    Arguments,
    CallEnd,
    CallStart,
    CallStats,
    IncompleteCall,
    MalformedCall,
    Reasoning,
    Slip,
    TakeBack,
    Text,
)
from guardmw.parsers.registry import find_format

CASES = [
    json.loads(line)
    for path in sorted((Path(__file__).parents[1] / "data" / "cases").glob("*.jsonl"))
    for line in path.read_text(encoding="utf-8").split("\n")
    if line
]
TOOLS = {
    "tide_at": {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}}},
    "ring_bell": {"properties": {}},
}


def tools_of(case):
    return {tool["function"]["name"]: tool["function"].get("parameters") for tool in case["tools"]}


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@dataclass
class Result:
    # With like neighbours joined, and without Mistral's ids, which are random.
    events: list = field(default_factory=list)

    def joined(self, kind):
        return "".join(event.text for event in self.events if isinstance(event, kind))

    def only(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def unmeasured(self):
        result = Result()
        for event in self.events:
            if not isinstance(event, CallStats | Slip):
                result.add(event)
        return result.events

    @property
    def call_stats(self):
        """The last one of each call."""
        ends = CallEnd | MalformedCall | IncompleteCall
        return [stats for stats, event in pairwise(self.events) if isinstance(event, ends)]

    @property
    def content(self):
        return self.joined(Text)

    @property
    def reasoning(self):
        return self.joined(Reasoning)

    @property
    def raw_calls(self):
        calls, name, arguments = [], None, ""
        for event in self.events:
            if isinstance(event, CallStart):
                assert name is None
                name, arguments = event.name, ""
            elif isinstance(event, Arguments):
                assert name is not None
                arguments += event.json_fragment
            elif isinstance(event, TakeBack):
                arguments = arguments.encode(errors="surrogatepass")[: -event.size].decode(
                    errors="surrogatepass"
                )
            elif isinstance(event, CallEnd):
                assert name is not None
                calls.append((name, arguments))
                name = None
            elif isinstance(event, MalformedCall | IncompleteCall):
                name = None
            elif not isinstance(event, CallStats | Slip):
                assert name is None
        assert name is None
        return calls

    @property
    def calls(self):
        return [(name, json.loads(arguments, parse_constant=refuse)) for name, arguments in self.raw_calls]

    def add(self, event):
        last = self.events[-1] if self.events else None
        if isinstance(event, CallStart) and event.id and event.id.isalnum():
            event = CallStart(event.name)
        if type(event) in (Text, Reasoning, Arguments):
            text = event.json_fragment if isinstance(event, Arguments) else event.text
            assert text
            if type(last) is type(event):
                self.events.pop()
                event = type(event)((last.json_fragment if isinstance(last, Arguments) else last.text) + text)
        self.events.append(event)


def parser_for(format, tools=TOOLS, **options):
    return FormatParser(find_format(format) if isinstance(format, str) else format, tools, **options)


def read_chunks(format, chunks, tools=TOOLS, *, cut=False, **options):
    parser, result = parser_for(format, tools, measured=True, **options), Result()
    for chunk in chunks:
        for event in parser.feed(chunk):
            result.add(event)
    for event in parser.close(cut):
        result.add(event)
    assert parser.stats == CallStats()
    for _, arguments in result.raw_calls:
        assert arguments.lstrip().startswith("{")
    return result


def chunked(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def read(format, text, tools=TOOLS, **options):
    """The result for the whole text, which must also be that of three ways to chunk it."""
    result = read_chunks(format, [text], tools, **options)
    for size in (1, 4, 37):
        assert read_chunks(format, chunked(text, size), tools, **options) == result
    return result
