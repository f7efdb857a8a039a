"""Work that must not run on the event loop.

The core never waits. Its methods are generators of steps, and whoever drives one does each job before
asking for the next step. A step of None says that heavy work follows, and is a good moment to change threads.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field

from guardmw.dialects.tools import as_chat_tools
from guardmw.guard.schemas import check_arguments
from guardmw.parsers.events import (
    Arguments,
    CallEnd,
    CallStart,
    IncompleteCall,
    Parser,
    ParserEvent,
    Reasoning,
    Text,
)
from guardmw.parts import Tool

_EVENTS = (Text, Reasoning, CallStart, Arguments, CallEnd, IncompleteCall)


@dataclass(eq=False)
class CustomParsers:
    """A user's parsers for one reply, one per choice. Before its first use it can go to another process."""

    parser_class: type
    tools: Mapping[str, Tool]
    _parsers: dict[int, Parser] = field(default_factory=dict)

    def run(self, choice: int, text: str | None) -> list[ParserEvent]:
        """Feed a choice's parser, or with None close it."""
        if choice not in self._parsers:
            self._parsers[choice] = self.parser_class(as_chat_tools(self.tools))
        parser = self._parsers[choice]
        events = list(parser.close() if text is None else parser.feed(text))
        for event in events:
            if not isinstance(event, _EVENTS):
                raise TypeError(f"a parser returns events such as Text, not {type(event).__name__}")
            for name in event.__struct_fields__:
                value = getattr(event, name)
                if not (isinstance(value, str) or (name == "id" and value is None)):
                    raise TypeError(f"{type(event).__name__}.{name} is a str, not {type(value).__name__}")
        return events


@dataclass
class ParseJob:
    parsers: CustomParsers
    choice: int
    text: str | None
    events: list[ParserEvent] = field(default_factory=list)

    def run(self) -> None:
        self.events = self.parsers.run(self.choice, self.text)


@dataclass
class SchemaJob:
    schema: bytes
    arguments: str
    timeout: float
    fault: str | None = "the check did not run"

    def run(self) -> None:
        self.fault = check_arguments(self.schema, self.arguments, self.timeout)


Job = ParseJob | SchemaJob
Steps = Generator[Job | None, None, None]

# Characters that are dealt with in one step. Scanning this many costs about as much as a hop to a worker
# thread and back, and well under a millisecond on the worst text that we know.
SCAN_SLICE = 256
SLICE = 1024  # for text that is only watched, or goes to a custom parser
