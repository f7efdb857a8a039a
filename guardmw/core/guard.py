"""The guard of one reply: the app's events go in, and those that the client may have come out."""

from collections.abc import Callable, Iterable, Sequence

from guardmw.core.calls import CallQueue
from guardmw.core.choice import Choice, Choices
from guardmw.core.held_call import APPROVED, WITHHELD, HeldCall
from guardmw.core.limits import Limits
from guardmw.core.parsers import Parsers
from guardmw.core.release import Release
from guardmw.core.steps import MANY_EVENTS, PAUSE, Steps
from guardmw.core.structured import FinishKind, StructuredCalls
from guardmw.core.text_calls import CustomCalls
from guardmw.core.token_budget import TokenBudget
from guardmw.events import (
    Activity,
    AppError,
    ArgumentsDelta,
    ArgumentsEnd,
    ArgumentsPreview,
    Event,
    Finish,
    ReasoningDelta,
    StreamEnd,
    TextDelta,
    Usage,
    Withdrawal,
)
from guardmw.violations import ERRORS, MALFORMED_CALL, MISSING_CALL, Fault, Reason, Violation

_PARTIAL_BYTES = 16384  # of a cut call, for Trip.partial_arguments


class Guard:
    """Hands each event to its choice, and decides what an ending does to the calls that are still held."""

    def __init__(
        self,
        limits: Limits,
        steps: Steps,
        parsers: Parsers,
        tokens: TokenBudget | None,
        release: Release,
        on_wait: Callable[[], None],
    ) -> None:
        passed: list[Event] = []
        self.passed = passed
        self._needs_error = False  # the app has raised, or the client has seen part of a withheld call
        self.final_event: Finish | StreamEnd | AppError | None = None  # its first, or a later cut or error
        self.limits = limits
        self.steps = steps
        self._deferred = steps.deferred
        self._tokens = tokens

        def make_choice(index: int) -> Choice:
            limits.may_retry &= index == 0  # a reply with several choices is never retried
            queue = CallQueue(index, limits, steps, release, passed)
            return Choice(queue, StructuredCalls(queue, tokens, on_wait), parsers, tokens)

        self._choices = Choices(make_choice)
        self._finished: dict[int, Violation | None] = {}  # by choice: why a call was withheld, if one was
        self._has_reported_cut = False
        self._has_other_answer = False

    @property
    def held_bytes(self) -> int:
        return self._choices.count_held_bytes()

    @property
    def awaits_silence(self) -> bool:
        return any(choice.structured.awaits_silence for choice in self._choices.all.values())

    def counted_usage(self) -> Usage | None:
        """Of all attempts so far."""
        prompt = self.limits.request.prompt_tokens
        if self._tokens is None or prompt is None:
            return None
        return Usage(prompt * self.limits.attempt, self._tokens.total())

    def held_names(self) -> tuple[str, ...]:
        return tuple(name for choice in self._choices.all.values() for name in choice.queue.names)

    def take(self, events: Sequence[Event]) -> None:
        if len(events) > MANY_EVENTS:
            for start in range(0, len(events), MANY_EVENTS):
                self.steps.wait_for(PAUSE)
                self.steps.then(self.take, events[start : start + MANY_EVENTS])
            return
        for event in events:
            if self._deferred:
                self.steps.then(self.take, [event])
            elif type(event) is TextDelta:
                self._choices[event.choice].take_text(event)
            elif type(event) is ReasoningDelta:
                self._choices[event.choice].take_reasoning(event)
            elif type(event) is ArgumentsDelta:
                self._choices[event.call.choice].structured.take(event)
            elif type(event) is Activity:
                self._take_activity(event)
            else:
                self._take_other(event)

    def _take_activity(self, activity: Activity) -> None:
        self._has_other_answer |= activity.is_answer
        if activity.begins:
            self._choices[activity.choice].structured.settle(moved_on=True)
        if activity.text:
            self.steps.then(self._choices[activity.choice].take_other_text, activity.text)
        self.steps.then(self.passed.append, activity)

    def _take_other(self, event: Event) -> None:
        then = self.steps.then
        if isinstance(event, ArgumentsEnd):
            self._choices[event.call.choice].structured.end_arguments(event)
        elif isinstance(event, ArgumentsPreview):
            self._choices[event.call.choice].structured.take_preview(event)
        elif isinstance(event, Withdrawal):
            if event.call:
                self._choices[event.choice].structured.withdraw(event.call, event.cause)
            else:
                self._choices[event.choice].switch_model(event.cause)
        elif isinstance(event, Finish):
            if event.cut or self.final_event is None:
                self.final_event = event
            if self._tokens:
                self._tokens.check()
            self._choices[event.choice].close(FinishKind.CUT if event.cut else FinishKind.NORMAL)
            if self.limits.may_retry and not event.cut:
                then(self._look_for_fault, self._choices[event.choice], event)
            then(self._finish, event)
        elif isinstance(event, (StreamEnd, AppError)):
            if isinstance(event, AppError) or self.final_event is None:
                self.final_event = event
            self.close(event)
            then(self.passed.append, event)
        else:
            raise TypeError(f"a reader cannot give {event}")

    def settle(self) -> None:
        """The app has been silent for a while after a whole call, so nothing more of it is coming."""
        for index, choice in self._choices.all.items():
            if choice.structured.awaits_silence:
                self._choices[index].structured.settle()  # the lookup marks it for the next memory count

    def _look_for_fault(self, choice: Choice, finish: Finish) -> None:
        """The model has ended its turn by itself."""
        unfinished = choice.queue.first_unapproved
        if unfinished or choice.incomplete:
            self.steps.wait_for(Fault(Reason.INCOMPLETE_CALL.value, unfinished.tool if unfinished else None))
        elif finish.lost_call:
            self.steps.wait_for(Fault(MALFORMED_CALL))
        elif self.limits.request.requires_call and choice.queue.is_empty and not self._has_other_answer:
            self.steps.wait_for(Fault(MISSING_CALL))

    def _finish(self, finish: Finish) -> None:
        self.limits.may_retry = False
        index, choice = finish.choice, self._choices[finish.choice]
        violation = self._withhold_unfinished([choice], whole=not finish.cut)
        if violation and self.is_error(violation):
            raise violation
        # The app is ending by itself. Reading on keeps its usage, and any other choices.
        if violation and self._has_reported_cut:
            self.limits.note_withheld(violation.tool, "another choice was cut too")
            violation.request_id = self.limits.request_id()
        elif violation:
            self.limits.report_trip(violation)
            self._has_reported_cut = True
        violation = violation or self._finished.get(index)  # a repeated finish keeps the first one's
        self._finished[index] = violation
        has_calls = finish.has_calls if finish.cut else choice.queue.sent > 0
        self.passed.append(Finish(index, finish.cut or bool(violation), has_calls, violation))

    def close(self, last: StreamEnd | AppError | None) -> None:
        """No more events come. `last` is the app's own last word, if it had one."""
        stop = FinishKind.UNSTATED if isinstance(last, StreamEnd) else FinishKind.CUT
        for index, choice in self._choices.all.items():
            if index not in self._finished or not choice.queue.is_empty:  # a call may follow the finish
                self.steps.then(self._choices[index].close, stop)
        self.steps.then(self._end, last)

    def close_after_crash(self) -> None:
        """The app has raised. Whatever call that cuts gets the error ending."""
        self._needs_error = True
        self.close(None)

    def lose_event(self) -> None:
        """An event could not be read, so any call that is being written may have a hole."""
        for choice in self._choices.all.values():
            choice.queue.mark_unfinished_as_cut()

    def _end(self, last: StreamEnd | AppError | None) -> None:
        self.limits.may_retry = False
        violation = self._withhold_unfinished(self._choices.all.values(), isinstance(last, StreamEnd))
        # The app's own error can end the reply, unless we need an error and SDKs would not raise on this one.
        apps_error_suffices = isinstance(last, AppError) and (last.raises or not self._needs_error)
        if violation and not apps_error_suffices:
            raise violation
        if violation:
            self.limits.report_trip(violation)
        for index, choice in self._choices.all.items():
            if isinstance(last, StreamEnd) and choice.queue.sent and index not in self._finished:
                self._finished[index] = None
                self.passed.append(Finish(index, cut=False, has_calls=True))

    def end_for_trip(self, violation: Violation) -> None:
        """A trip ends the reply: let out what was waiting and is fine, and withhold the rest."""
        self.limits.may_retry = False
        for choice in self._choices.all.values():
            if choice.text_calls and violation.reason is not Reason.PARSE_TIMEOUT:
                self._try_now(choice.text_calls.flush_for_trip)
            self._try_now(choice.structured.settle)
        kept = [held for choice in self._choices.all.values() for held in choice.queue.close(False)]
        self._withhold(kept, violation)
        parsers = [choice.text_calls for choice in self._choices.all.values()]
        buffered = sum(parser.held_bytes for parser in parsers if isinstance(parser, CustomCalls))
        if buffered and not (violation.detail or violation.traceback):
            violation.detail = f"the parser was holding {buffered} bytes of text"

    def _try_now(self, step: Callable[[], None]) -> None:
        """There is no time for a job, so a whole call that needs one is withheld."""
        self.steps.clear()
        try:
            step()
            while self.steps.advance() is PAUSE:
                pass
        except Violation as violation:
            violation.with_traceback(None)  # whose frames would keep the reply's text
        self.steps.clear()

    def is_error(self, violation: Violation) -> bool:
        return self._needs_error or violation.reason in ERRORS or self.limits.settings.ending == "error"

    def _withhold_unfinished(self, choices: Iterable[Choice], whole: bool) -> Violation | None:
        kept, incomplete = [], None
        for choice in choices:
            if not choice.queue.is_empty:
                kept += choice.queue.close(whole and not choice.incomplete)
            incomplete, choice.incomplete = incomplete or choice.incomplete, None
        if not (kept or incomplete):
            return None
        violation = incomplete or Violation(Reason.INCOMPLETE_CALL)
        self._withhold(kept, violation)
        return violation

    def _withhold(self, calls: list[HeldCall], violation: Violation) -> None:
        """Withhold these calls, and name them in the violation."""
        if not calls:
            return
        self._needs_error |= any(held.partly_sent for held in calls)
        unfinished = [held for held in calls if held.call.state is not APPROVED] or calls
        culprit = next((held for held in unfinished if held.call.tool == violation.tool), unfinished[-1])
        violation.tool = violation.tool or culprit.call.tool or None
        violation.withheld += tuple(held.call.tool for held in calls)
        violation.arguments = culprit.arguments.head(_PARTIAL_BYTES)
        for held in calls:
            held.arguments.clear()
            if held.call.state is not WITHHELD:
                held.move(WITHHELD)

    def free(self) -> None:
        """Free what `held_bytes` counted, without waiting for the garbage collector."""
        for choice in self._choices.all.values():
            choice.free()
        self.passed.clear()
