"""Calls that a model wrote as text: a choice's parser, and what its events mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from guardmw.buffer import utf8_size
from guardmw.guard.holding import HeldCall, Holding
from guardmw.guard.jobs import SCAN_SLICE, SLICE, CustomParsers, ParseJob, Steps
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import (
    Arguments,
    CallEnd,
    CallStart,
    CallStats,
    IncompleteCall,
    MalformedCall,
    MeasuredEvent,
    ParserEvent,
    Reasoning,
    Text,
)
from guardmw.parts import Call, Content, Thought
from guardmw.trips import Breach, Reason, Remark, breach_from

T = TypeVar("T")

_MANY_EVENTS = 64


class RawCalls(ABC):
    """Applies the events of any parser. The subclasses run one, and measure its calls."""

    slice_size = SCAN_SLICE

    def __init__(self, holding: Holding, single_call: bool) -> None:
        self._holding = holding
        self._limits = holding.limits
        self._most_calls = 1 if single_call else None
        self.open: HeldCall | None = None
        self.incomplete = False  # the text ended inside a call, which may not have shown its name

    @property
    @abstractmethod
    def held(self) -> int: ...

    @abstractmethod
    def feed(self, text: str) -> Steps: ...

    @abstractmethod
    def close(self, cut: bool) -> Steps: ...

    @abstractmethod
    def abandon(self) -> None:
        """A trip ends the reply. Give up the prose, or the whole call, that waited for the next token."""

    def _check(self, measure: CallStats) -> None:
        if held := self.open:
            self._limits.check_call(measure, held.size_limit, held.call.name)
        else:
            self._limits.check_call(measure, self._limits.unnamed_call_bytes, None)

    def _apply(self, event: ParserEvent, scan: bool) -> Steps:
        holding, held = self._holding, self.open
        if isinstance(event, MalformedCall):
            if held:
                holding.cancel(held)
            self.open = None
            tool = held.call.name if held else None
            self._limits.remark(Remark("guardmw.malformed_call", tool, event.cause, utf8_size(event.text)))
        if isinstance(event, Text | Reasoning):
            self._emit(event)
        elif isinstance(event, IncompleteCall):
            self.incomplete = True
        elif isinstance(event, CallStart):
            if held:
                raise Breach(Reason.PARSER_ERROR, detail="the parser started a call inside a call")
            self.open = holding.open(Call(self._holding.choice, event.name, event.id), scan, self._most_calls)
            holding.clear_name(self.open)
        elif held is None:
            raise Breach(Reason.PARSER_ERROR, detail=f"the parser sent {type(event).__name__} outside a call")
        elif isinstance(event, CallEnd):
            if held.scanner and held.scanner.started and not held.scanner.done:
                held.refuse("the JSON is unfinished")
            yield from holding.approve(held)
            self.open = None
        elif scan:
            for start in range(0, len(event.json_fragment), SCAN_SLICE):
                if len(event.json_fragment) > SCAN_SLICE:
                    yield None
                holding.show(held, held.scan(event.json_fragment[start : start + SCAN_SLICE]))
        else:
            held.arguments.write(event.json_fragment)
            holding.show(held, event.json_fragment)

    def _emit(self, event: Text | Reasoning) -> None:
        if event.text:
            kind = Content if isinstance(event, Text) else Thought
            self._holding.outputs.append(kind(self._holding.choice, event.text))


class BuiltInCalls(RawCalls):
    """One of our own parsers, whose calls are valid JSON and come measured."""

    def __init__(self, holding: Holding, single_call: bool, parser: FormatParser) -> None:
        super().__init__(holding, single_call)
        self.parser = parser
        self._parsed: Sequence[MeasuredEvent] | None = None  # on a short path, for `feed` to apply
        self._feeding = False

    @property
    def held(self) -> int:
        return self.parser.stats.size

    def pass_token(self, text: str) -> bool:
        """The short path for prose. After False, `feed` must be given the same text."""
        try:
            events = self.parser.feed(text)
        except Exception as error:
            raise breach_from(Reason.PARSER_ERROR, error) from error
        if len(events) == 1 and type(event := events[0]) is Text and event.text == text:
            return True
        self._parsed = events
        return False

    def hold_token(self, text: str) -> bool:
        """The same, inside a call that the client has not seen."""
        parser, held, limits = self.parser, self.open, self._limits
        assert held
        try:
            events = parser.feed(text)
        except Exception as error:
            raise breach_from(Reason.PARSER_ERROR, error) from error
        if len(events) == 1 and type(event := events[0]) is Arguments:
            held.arguments.write(event.json_fragment)
        elif events:
            self._parsed = events
            return False
        measure = parser.stats
        if (
            measure.size > held.size_limit
            or measure.depth > limits.depth
            or measure.whitespace > limits.whitespace
        ):
            self._check(measure)
        return True

    def feed(self, text: str) -> Steps:
        events, self._parsed = self._parsed, None
        return self._apply_all(self._run(self.parser.feed, text) if events is None else events)

    def close(self, cut: bool) -> Steps:
        return self._apply_all(self._run(self.parser.close, cut))

    def abandon(self) -> None:
        # In the middle of a feed, the parser is already past the place where the reply ends.
        if not (self._feeding or self._parsed):
            # There is no time for a job, so a whole call that needs one is withheld.
            next(self.close(cut=True), None)

    def _run(self, method: Callable[[T], list[MeasuredEvent]], argument: T) -> list[MeasuredEvent]:
        try:
            return method(argument)
        except Exception as error:
            raise breach_from(Reason.PARSER_ERROR, error) from error

    def _apply_all(self, events: Sequence[MeasuredEvent]) -> Steps:
        self._feeding = True
        for event in events:
            if isinstance(event, CallStats):
                self._check(event)
                if self.open:
                    self.open.measure = event
            else:
                yield from self._apply(event, scan=False)
        if self.parser.stats.size:
            self._check(self.parser.stats)
        self._feeding = False


class CustomCalls(RawCalls):
    """A user's parser, which runs in jobs and is trusted with nothing."""

    slice_size = SLICE

    def __init__(self, holding: Holding, single_call: bool, parsers: CustomParsers) -> None:
        super().__init__(holding, single_call)
        self.parsers = parsers
        self._unanswered = 0  # bytes fed since the parser last let go of anything
        self._fed = False

    def abandon(self) -> None:
        """What it keeps cannot be had without running it again."""

    @property
    def held(self) -> int:
        return self._unanswered

    def feed(self, text: str) -> Steps:
        self._fed = True
        self._unanswered += utf8_size(text)
        yield (job := ParseJob(self.parsers, self._holding.choice, text))
        for event in job.events:
            if len(job.events) > _MANY_EVENTS:
                yield None
            yield from self._apply(event, scan=True)
            if isinstance(event, CallEnd) or (isinstance(event, Text | Reasoning) and event.text):
                self._unanswered = 0
        self._check(CallStats(size=self._unanswered))

    def close(self, cut: bool) -> Steps:
        if self._fed:
            yield (job := ParseJob(self.parsers, self._holding.choice, None))
            for event in job.events:
                # The parser cannot know that the reply was cut, and may have repaired the call.
                if not (cut and isinstance(event, CallEnd)):
                    yield from self._apply(event, scan=True)
                elif self.open:
                    break
