"""Calls that a model wrote as text: a choice's parser, and what its events mean."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import takewhile

from guardmw.buffer import utf8_size
from guardmw.core.calls import policy
from guardmw.core.calls.held import WITHHELD, HeldCall
from guardmw.core.calls.queue import CallQueue
from guardmw.core.context import ReplyContext, hint_for
from guardmw.core.jobs import CustomParsers, ParseJob
from guardmw.core.steps import MANY_EVENTS, PARSER_SLICE, PAUSE, SLICE
from guardmw.events import Call, ReasoningDelta, TextDelta
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import (
    Arguments,
    CallEnd,
    CallStart,
    CallStats,
    IncompleteCall,
    MalformedCall,
    MeasuredEvent,
    Reasoning,
    RepairKind,
    Slip,
    TakeBack,
    Text,
)
from guardmw.violations import MALFORMED_CALL, Fault, LogNote, Reason, Violation, violation_from

_REASONING_BATCH = 64  # characters


class TextCalls(ABC):
    """Applies the events of any parser. The subclasses run one, and measure its calls."""

    slice_size = PARSER_SLICE
    _is_trusted = True  # to give valid JSON, and to measure it

    def __init__(self, queue: CallQueue) -> None:
        self._queue = queue
        self._context = queue.context
        self._steps = queue.steps
        self._passed = queue.passed
        self._open: HeldCall | None = None
        self._last: HeldCall | None = None
        self._hint: str | None = None  # the repair that the failing call may have needed
        self.incomplete: Violation | None = None  # if the text ended in a call, perhaps before its name

    @property
    @abstractmethod
    def held_bytes(self) -> int: ...

    @abstractmethod
    def feed(self, delta: TextDelta) -> None: ...

    @abstractmethod
    def close(self, cut: bool) -> None: ...

    @abstractmethod
    def flush_for_trip(self) -> None:
        """A trip ends the reply. Release the prose, or the whole call, that waited for the next token."""

    def apply_all(self, events: Sequence[MeasuredEvent]) -> None:
        for event in events:
            if len(events) > MANY_EVENTS:
                self._steps.wait_for(PAUSE)
            self._steps.then(self._apply, event)

    def _apply(self, event: MeasuredEvent) -> None:
        held = self._open
        if isinstance(event, MalformedCall):
            self._take_malformed(event)
        elif isinstance(event, (Text, Reasoning)):
            if event.text:
                kind = TextDelta if isinstance(event, Text) else ReasoningDelta
                self._passed.append(kind(self._queue.choice, event.text))
        elif isinstance(event, CallStats):
            self._check(event)
            if held:
                held.stats = event
        elif isinstance(event, IncompleteCall):
            if not (held and held.call.state is WITHHELD):
                self.incomplete = Violation(Reason.INCOMPLETE_CALL, hint=self._hint)
        elif isinstance(event, CallStart):
            self._start(event)
        elif isinstance(event, Slip):
            self._take_slip(event.kind)
        elif held is None:
            raise Violation(
                Reason.PARSER_ERROR, detail=f"the parser sent {type(event).__name__} outside a call"
            )
        elif isinstance(event, Arguments):
            self._add(held, event.json_fragment)
        elif isinstance(event, TakeBack):
            if held.call.state is not WITHHELD:
                held.arguments.take_back(event.size)
        else:
            self._end(held)

    def _start(self, start: CallStart) -> None:
        if self._open:
            raise Violation(Reason.PARSER_ERROR, detail="the parser started a call inside a call")
        queue, request = self._queue, self._context.request
        call = Call(queue.choice, start.name, start.id, exclusive=request.legacy_functions)
        request.resolve(call)
        self._open = held = queue.open(call, scan=not self._is_trusted)
        # We stand in for the server's parser, so we keep the promises that it would have kept.
        if not request.parallel_calls and queue.opened - queue.left_out > 1:
            queue.leave_out(held, "the request allows one call at a time")
            return
        queue.check_name(held)
        if call.tool in request.tools and not request.allows(call.tool, call.namespace):
            queue.leave_out(held, "the request's tool_choice does not allow this tool")
        else:
            queue.start_sending(held)

    def _add(self, held: HeldCall, fragment: str) -> None:
        if held.call.state is WITHHELD:
            return
        if self._is_trusted:
            held.arguments.write(fragment)
        elif len(fragment) <= SLICE:
            fragment = held.scan(fragment)
        else:
            for start in range(0, len(fragment), SLICE):
                self._steps.wait_for(PAUSE)
                self._steps.then(self._add, held, fragment[start : start + SLICE])
            return
        if held.partly_sent:
            self._queue.send_piece(held, fragment)

    def _end(self, held: HeldCall) -> None:
        if held.call.state is not WITHHELD:
            if held.scanner and held.scanner.started and not held.scanner.done:
                held.mark_invalid("the JSON is unfinished")
            self._queue.begin_checks(held)
        self._open, self._last = None, held

    def _take_slip(self, kind: RepairKind) -> None:
        if kind not in self._context.settings.repair:
            self._hint = hint_for(kind)
        elif self._open:
            self._open.repairs |= {kind}
        elif self._last:
            self._last.report_late_repair(kind)

    def _take_malformed(self, malformed: MalformedCall) -> None:
        """Its text goes to the client, unless the model is asked again."""
        call = self._open.call if self._open else Call(self._queue.choice)
        tool = call.tool or None
        if self._open:
            self._queue.drop_malformed(self._open)
        detail = f"{malformed.cause}; {self._hint}" if self._hint else malformed.cause
        self._context.note(LogNote("guardmw.malformed_call", tool, detail, utf8_size(malformed.text)))
        self._queue.note_malformed(call, malformed.cause, malformed.text, self._hint)
        self._open = self._hint = None
        if self._context.attempts.wants_faults:
            self._steps.wait_for(Fault(MALFORMED_CALL, tool, malformed.cause))
        self._steps.then(self._apply, Text(malformed.text))

    def _check(self, stats: CallStats) -> None:
        if held := self._open:
            self._context.check_call(stats, held.size_limit, held.call.tool)
        else:
            self._context.check_call(stats, policy.size_limit(self._context.settings), None)


class BuiltInCalls(TextCalls):
    """One of our own parsers, whose calls are valid JSON and come measured."""

    def __init__(self, queue: CallQueue, parser: FormatParser) -> None:
        super().__init__(queue)
        self._parser = parser
        self._is_ahead = False  # the parser has given events that have not all been applied

    @property
    def held_bytes(self) -> int:
        return self._parser.stats.size

    def feed(self, delta: TextDelta) -> None:
        context = self._context
        began = context.stopwatch()
        try:
            events = self._parser.feed(delta.text)
        except Exception as error:
            raise violation_from(Reason.PARSER_ERROR, error) from error
        context.parse_seconds += context.stopwatch() - began
        event = events[0] if len(events) == 1 else None
        if type(event) is Text and event.text == delta.text and not self._parser.stats.size:
            self._passed.append(delta)
        elif (type(event) is Arguments or not events) and (held := self._open):
            if type(event) is Arguments:
                self._add(held, event.json_fragment)
            held.check_growth(self._parser.stats)
        else:
            self._apply_parsed(events)

    def close(self, cut: bool) -> None:
        self._apply_parsed(_close(self._parser, cut))

    def flush_for_trip(self) -> None:
        if not self._is_ahead:  # otherwise the parser has read past the trip, and that must not go out
            self.close(cut=True)

    def _apply_parsed(self, events: Sequence[MeasuredEvent]) -> None:
        self._is_ahead = True
        self.apply_all(events)
        self._steps.then(self._catch_up)

    def _catch_up(self) -> None:
        if self._parser.stats.size:
            self._check(self._parser.stats)
        self._is_ahead = False


class CustomCalls(TextCalls):
    """A user's parser, which runs in jobs and is trusted with nothing."""

    slice_size = SLICE
    _is_trusted = False

    def __init__(self, queue: CallQueue, parsers: CustomParsers) -> None:
        super().__init__(queue)
        self._job = partial(ParseJob, parsers, queue.choice)
        self._buffered_bytes = 0  # bytes fed since the parser last let go of anything
        self._was_fed = False

    @property
    def held_bytes(self) -> int:
        return self._buffered_bytes

    def flush_for_trip(self) -> None:
        """What it keeps cannot be had without running it again."""

    def feed(self, delta: TextDelta) -> None:
        self._was_fed = True
        self._buffered_bytes += utf8_size(delta.text)
        self._steps.wait_for(job := self._job(delta.text))
        self._steps.then(self._take_answer, job, False)

    def close(self, cut: bool) -> None:
        if self._was_fed:
            self._steps.wait_for(job := self._job(None))
            self._steps.then(self._take_answer, job, cut)

    def _take_answer(self, job: ParseJob, cut: bool) -> None:
        self._context.parse_seconds += job.seconds
        self._context.check_parse_budget()
        events = job.events
        if cut:  # the parser cannot know that, and may have repaired the call
            events = list(takewhile(lambda event: not isinstance(event, CallEnd), events))
        texts = (event.text for event in events if isinstance(event, Text | Reasoning))
        if any(texts) or any(isinstance(event, CallEnd) for event in events):
            self._buffered_bytes = 0
        self.apply_all(events)
        self._steps.then(self._check, CallStats(size=self._buffered_bytes))


class ReasoningCalls:
    """Looks for calls at the very end of the app's reasoning, where a server's parser may leave them."""

    def __init__(self, parser: FormatParser, context: ReplyContext) -> None:
        self._parser: FormatParser | None = parser
        self._context = context
        self._size_limit = policy.size_limit(context.settings)
        self._unread = ""  # nothing waits for this parser, and a batch costs it little more than a token

    @property
    def held_bytes(self) -> int:
        return self._parser.stats.size if self._parser else 0

    def feed(self, text: str) -> None:
        self._unread += text
        if len(self._unread) >= _REASONING_BATCH:
            self._read()

    def _read(self) -> None:
        text, self._unread = self._unread, ""
        if self._parser:
            began = self._context.stopwatch()
            self._parser.feed(text)  # the reasoning goes out as it is, whatever this says
            self._context.parse_seconds += self._context.stopwatch() - began
            if self._parser.stats.size > self._size_limit:
                self._parser = None

    def close(self) -> list[MeasuredEvent]:
        self._read()
        events = _close(self._parser, cut=False) if self._parser else []
        calls: list[MeasuredEvent] = []
        for event in events:
            if isinstance(event, IncompleteCall) or (isinstance(event, Text) and event.text.strip()):
                calls.clear()
            elif not isinstance(event, Text):
                calls.append(event)
        return calls if any(isinstance(event, CallEnd) for event in calls) else []


def _close(parser: FormatParser, cut: bool) -> list[MeasuredEvent]:
    try:
        return parser.close(cut)
    except Exception as error:
        raise violation_from(Reason.PARSER_ERROR, error) from error
