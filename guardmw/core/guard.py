"""The guard of one reply: the app's events go in, and those that the client may have come out."""

from collections.abc import Callable, Iterable, Sequence

from guardmw.core.calls.held import APPROVED, PARTIAL_BYTES, WITHHELD, HeldCall
from guardmw.core.calls.parsers import Parsers
from guardmw.core.calls.queue import CallQueue, Release
from guardmw.core.calls.stand_ins import HandBack, is_mistake
from guardmw.core.calls.structured import FinishKind, StructuredCalls
from guardmw.core.calls.text import CustomCalls
from guardmw.core.choice import Choice, Choices
from guardmw.core.context import ReplyContext
from guardmw.core.limits.monitor import TokenBudget
from guardmw.core.steps import MANY_EVENTS, PAUSE, Steps
from guardmw.events import (
    Activity,
    AppError,
    ArgumentsDelta,
    ArgumentsEnd,
    ArgumentsPreview,
    Call,
    Event,
    Finish,
    ReasoningDelta,
    StreamEnd,
    TextDelta,
    Usage,
    Withdrawal,
)
from guardmw.violations import ERRORS, PARSER_FAILED, UPSTREAM_LOST, Fault, Reason, Violation

_OF_CALLS = (Reason.TOOL_CALL_BYTES, Reason.WHITESPACE, Reason.INCOMPLETE_CALL)  # no text trips these


class Guard:
    """Hands each event to its choice, and decides what an ending does to the calls that are still held."""

    def __init__(
        self,
        context: ReplyContext,
        steps: Steps,
        parsers: Parsers,
        tokens: TokenBudget | None,
        release: Release,
        on_wait: Callable[[], None],
    ) -> None:
        passed: list[Event] = []
        self.passed = passed
        self._needs_error = False  # a soft ending would mislead the client, whatever the reason
        # How the app ended. A later cut or error overrides a normal finish.
        self.final_event: Finish | StreamEnd | AppError | None = None
        self.context = context
        self.steps = steps
        self._deferred = steps.deferred
        self._tokens = tokens

        def make_choice(index: int) -> Choice:
            if index:  # a reply with several choices is never retried
                context.attempts.make_last()
            queue = CallQueue(index, context, steps, release, passed)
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
        prompt = self.context.request.prompt_tokens
        if self._tokens is None or prompt is None:
            return None
        return Usage(prompt * self.context.attempts.number, self._tokens.total())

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
            if not event.is_refusal:
                then(self._look_for_fault, event)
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

    def _look_for_fault(self, finish: Finish) -> None:
        if self.context.attempts.wants_faults:
            self.steps.run(self._choices[finish.choice].find_fault(finish, self._has_other_answer))

    def _finish(self, finish: Finish) -> None:
        self.context.attempts.make_last()
        index, choice = finish.choice, self._choices[finish.choice]
        if finish.lost_call:
            choice.queue.note_malformed(Call(index), "the server could not parse the call", "")
        if finish.is_refusal:  # the app's own reason says more than a stand-in could
            violation, _ = self._withhold_unfinished([choice], whole=False)
        else:
            violation = self._close_queue(choice, whole=not finish.cut)
            if not (violation or self._has_other_answer):
                choice.count_missing_answer(finish.cut)
        if violation and self.is_error(violation):
            raise violation
        # The app is ending by itself. Reading on keeps its usage, and any other choices.
        if violation and self._has_reported_cut:
            self.context.note_withheld(violation.tool, "another choice was cut too")
            violation.request_id = self.context.request_id()
        elif violation:
            self.context.report_trip(violation)
            self._has_reported_cut = True
        violation = violation or self._finished.get(index)  # a repeated finish keeps the first one's
        self._finished[index] = violation
        has_calls = finish.has_calls if finish.cut else choice.queue.sent > 0
        is_cut = finish.cut or bool(violation)
        self.passed.append(Finish(index, is_cut, has_calls, violation or choice.queue.handed_back))

    def close(self, last: StreamEnd | AppError | None, breaks_off: bool = False) -> None:
        """No more events come. `last` is the app's own last word, if it had one.

        `breaks_off`: the client's connection is about to break, which tells it that the reply has failed.
        """
        may_be_lost = self.context.attempts.wants_faults and self.context.request.expects_calls
        if may_be_lost and not isinstance(last, StreamEnd):
            # Some servers give no finish after a call, so there a body that ends in good order may be whole.
            may_be_whole = self._has_other_answer or self.held_names()
            if last or breaks_off or self._needs_error or not may_be_whole:
                self.steps.wait_for(Fault(PARSER_FAILED if last else UPSTREAM_LOST))
        stop = FinishKind.UNSTATED if isinstance(last, StreamEnd) else FinishKind.CUT
        for index, choice in self._choices.all.items():
            if index not in self._finished or not choice.queue.is_empty:  # a call may follow the finish
                self.steps.then(self._choices[index].close, stop)
        if may_be_lost and not isinstance(last, AppError):
            self.steps.then(self._look_for_fault, Finish(0, cut=False))
        self.steps.then(self._end, last, breaks_off)

    def close_after_crash(self) -> None:
        """The app has raised. Whatever call that cuts gets the error ending."""
        self._needs_error = True
        self.close(None)

    def lose_event(self) -> None:
        """An event could not be read, so any call that is being written may have a hole."""
        for choice in self._choices.all.values():
            choice.queue.mark_unfinished_as_cut()

    def _end(self, last: StreamEnd | AppError | None, breaks_off: bool) -> None:
        self.context.attempts.make_last()
        choices = [*self._choices.all.values()]
        if isinstance(last, StreamEnd) and len(choices) == 1:
            violation = self._close_queue(choices[0], whole=True)
        else:
            violation, _ = self._withhold_unfinished(choices, isinstance(last, StreamEnd))
        if violation and last is None:
            violation.is_upstream_lost = violation.reason is Reason.INCOMPLETE_CALL
        # The app's own error can end the reply, unless we need an error and SDKs would not raise on this one.
        has_failed = breaks_off or isinstance(last, AppError)
        sdks_raise = isinstance(last, AppError) and last.raises
        if violation and not (sdks_raise or (has_failed and not self._needs_error)):
            raise violation
        if violation:
            self.context.report_trip(violation)
        for index, choice in self._choices.all.items():
            if isinstance(last, StreamEnd) and choice.queue.sent and index not in self._finished:
                self._finished[index] = None
                self.passed.append(Finish(index, False, True, choice.queue.handed_back))

    def end_for_trip(self, violation: Violation) -> None:
        """A trip ends the reply: let out what was waiting and is fine, and withhold the rest."""
        self.context.attempts.make_last()
        for choice in self._choices.all.values():
            if choice.text_calls and violation.reason is not Reason.PARSE_TIMEOUT:
                self._try_now(choice.text_calls.flush_for_trip)
            self._try_now(choice.structured.settle)
        kept = [held for choice in self._choices.all.values() for held in choice.queue.close(False)]
        culprit = self._withhold(kept, violation)
        for choice in self._choices.all.values():
            # A call in the text may pass a limit before it shows its name.
            is_in_a_call = culprit or (choice.text_calls and choice.text_calls.incomplete)
            if (is_in_a_call or violation.reason in _OF_CALLS) and not self.is_error(violation):
                self._hand_back(choice.queue, culprit, violation, was_cut=True)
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
        ending = self.context.ending
        # After a soft ending, an agent takes a reply that was interrupted for the end of its task.
        is_interrupted = ending == "auto" and violation.is_transient
        return self._needs_error or violation.reason in ERRORS or ending == "error" or is_interrupted

    def _close_queue(self, choice: Choice, whole: bool) -> Violation | None:
        """The model's turn is over. Return the fault that is left, unless a stand-in has answered it."""
        queue = choice.queue
        violation, culprit = self._withhold_unfinished([choice], whole)
        malformed, queue.malformed = next(iter(queue.malformed), None), []
        if violation:
            if not self._hand_back(queue, culprit, violation, was_cut=not whole):
                return violation
            queue.report_handed_back(violation)
        elif malformed and not queue.handed_back:
            if self.context.hand_back is HandBack.EXHAUSTED:
                return malformed.fault
            if self._hand_back(queue, malformed.call, malformed.fault, was_cut=False):
                queue.report_handed_back(malformed.fault)
        return None

    def _hand_back(self, queue: CallQueue, call: Call | None, violation: Violation, was_cut: bool) -> bool:
        """Send a stand-in for a withheld call, if one may go."""
        if self.context.hand_back is HandBack.EXHAUSTED and is_mistake(violation):
            self._needs_error = True
        if self._needs_error or not self.context.hands_back(violation):
            return False
        return queue.send_stand_in(call or Call(queue.choice), violation, was_cut)

    def _withhold_unfinished(
        self, choices: Iterable[Choice], whole: bool
    ) -> tuple[Violation | None, Call | None]:
        """Send what may go. If anything else is left, return why, and the call to blame."""
        kept, incomplete = [], None
        for choice in choices:
            if not choice.queue.is_empty:
                kept += choice.queue.close(whole and not choice.incomplete)
            incomplete, choice.incomplete = incomplete or choice.incomplete, None
        if not (kept or incomplete):
            return None, None
        faults = (held.fault for held in kept if held.fault)
        violation = next(faults, incomplete) or Violation(Reason.INCOMPLETE_CALL)
        return violation, self._withhold(kept, violation)

    def _withhold(self, calls: list[HeldCall], violation: Violation) -> Call | None:
        """Withhold these calls, name them in the violation, and return the one to blame."""
        if not calls:
            return None
        self._needs_error |= any(held.partly_sent for held in calls)
        unfinished = [held for held in calls if held.call.state is not APPROVED] or calls
        culprit = next((held for held in unfinished if held.call.tool == violation.tool), unfinished[-1])
        violation.tool = violation.tool or culprit.call.tool or None
        violation.withheld += tuple(held.call.tool for held in calls)
        violation.arguments = culprit.arguments.head(PARTIAL_BYTES)
        for held in calls:
            held.arguments.clear()
            if held.call.state is not WITHHELD:
                held.move(WITHHELD)
        return culprit.call

    def free(self) -> None:
        """Free what `held_bytes` counted, without waiting for the garbage collector."""
        for choice in self._choices.all.values():
            choice.free()
        self.passed.clear()
