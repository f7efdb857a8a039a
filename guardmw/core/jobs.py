"""The kinds of job. Each says what is to be done; `guardmw.runtime.workers` decides where."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from guardmw.core.context import ReplyContext
from guardmw.core.steps import PAUSE, Job, Obstacle, Steps
from guardmw.dialects.tools import as_chat_tools
from guardmw.parsers.events import Parser, ParserEvent
from guardmw.request import Tool
from guardmw.violations import Reason, Violation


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
            if not isinstance(event, ParserEvent):
                raise TypeError(f"a parser returns events such as Text, not {type(event).__name__}")
            for name in event.__struct_fields__:
                value = getattr(event, name)
                if not (isinstance(value, str) or (name == "id" and value is None)):
                    raise TypeError(f"{type(event).__name__}.{name} is a str, not {type(value).__name__}")
        return events


@dataclass
class ParseJob(Job):
    """Give `text` to a custom parser, and fill in its `events` and how long it took."""

    parsers: CustomParsers
    choice: int
    text: str | None
    events: list[ParserEvent] = field(default_factory=list)
    seconds: float = 0.0


@dataclass
class SchemaJob(Job):
    """Check arguments against a schema, and set `error` to the cause or to None."""

    schema: bytes
    arguments: str
    timeout: float
    error: str | None = "the check did not run"


@dataclass
class HookJob(Job):
    """Show a call to `on_call`. Set or clear `denial`; `change` is for another name or other arguments."""

    name: str
    arguments: str
    is_free_text: bool
    id: str | None
    denial: Violation | None = field(default_factory=lambda: Violation(Reason.TOOL_DENIED))
    change: tuple[str, str] | None = None


class ContinueJob(Job):
    """Go on with a reply's own steps in a thread: call `step` until it is false, or time is up."""

    def __init__(self, steps: Steps, context: ReplyContext) -> None:
        self._steps = steps
        self._context = context
        self.stopped_at: Obstacle | None = PAUSE

    def step(self) -> bool:
        context, before = self._context, self._context.parse_seconds
        self.stopped_at = self._steps.advance()
        if seconds := context.parse_seconds - before:
            context.check(Reason.PARSE_TIMEOUT, round(seconds, 7), context.settings.parse_timeout)
            context.check_parse_budget()
        return self.stopped_at is PAUSE
