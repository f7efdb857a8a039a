"""Decides whether to ask the model again and with what, and joins the attempts into one reply."""

from collections.abc import Sequence
from functools import partial

from guardmw.core.actions import AskAgain, Retried, RetryEnded, RetryOutcome, RetrySkipped
from guardmw.core.attempt import Attempt
from guardmw.core.context import ReplyContext
from guardmw.core.retry import notes
from guardmw.core.retry.failed import FailedAttempt
from guardmw.core.retry.preamble import Preamble
from guardmw.dialects.base import Dialect
from guardmw.dialects.body import RequestBody
from guardmw.dialects.continuation import Continuation
from guardmw.events import AppError, Event, Usage
from guardmw.violations import (
    MISSING_CALL,
    NO_ANSWER,
    PARSER_FAILED,
    STALLS,
    UPSTREAM_LOST,
    Fault,
    Reason,
    Violation,
)
from guardmw.wire.decoding import TooManyValues
from guardmw.wire.framing import Frame

_INTERRUPTIONS = {*STALLS, UPSTREAM_LOST, PARSER_FAILED}  # a reply that is not streamed is then never seen
_FAULTS_OF_CALLS = notes.CORRECTIONS.keys() - {*NO_ANSWER, MISSING_CALL, Reason.REPETITION}


class CannotStart(Exception):
    """A later attempt's request is too large to build, or its reply has opened with the app's own error."""


class Retries:
    """The retries of one reply. Each fault leaves a record of a retry, or of why there is none."""

    def __init__(self, dialect: Dialect, context: ReplyContext) -> None:
        self._dialect = dialect
        self._context = context
        self.body = b""  # the request that the app took; empty if it may not be asked again
        self.preamble = Preamble()
        self.are_used_up = False  # a fault has come after the last one
        self._faults: list[Fault] = []  # one for each retry
        self._running: Retried | None = None  # the latest retry, until its outcome is known
        self._counted: Usage | None = None  # for a failed attempt that did not get to report its own
        self._continuation = Continuation(dialect)

    @property
    def held_bytes(self) -> int:
        return len(self.body) + self.preamble.held_bytes

    def allow(self, body: bytes) -> None:
        context = self._context
        self.body, context.attempts.preamble = body, self.preamble
        stops_loops = context.settings.max_repetition_bytes and context.enforces(Reason.REPETITION)
        self.preamble.holds_loops = bool(stops_loops and context.request.expects_calls)

    def fault_in(self, cause: Exception) -> Fault | None:
        """The fault behind a trip, if a retry may avoid that trip."""
        if not (isinstance(cause, Violation) and cause.is_retryable and self._context.attempts.wants_faults):
            return None
        is_stall = cause.reason in STALLS and self._context.request.expects_calls
        if not (is_stall or cause.reason in notes.CORRECTIONS):
            return None
        return Fault.of(cause.with_traceback(None))  # whose frames would keep the failed attempt alive

    def takes(self, fault: Fault) -> bool:
        """Whether a retry is left for this fault. If not, the reply goes on as it would without RETRIES."""
        request = self._context.request
        self.report_outcome(RetryOutcome.FAILED, fault.reason)
        if request.choices > 1:
            self._skip(fault, "the request wants several choices")
        elif not self.body:
            self._skip(fault, "the server keeps the request, or it has no place for a note")
        elif request.has_mcp_servers and not request.stream and fault.reason in _INTERRUPTIONS:
            self._skip(fault, "the server may have run a tool")
        elif len(self._faults) >= (self._context.settings.retries or 0):
            self.are_used_up = True
            self._context.attempts.make_last()
        return self._context.attempts.wants_faults

    def _skip(self, fault: Fault, why: str) -> None:
        self._context.emit(RetrySkipped(fault, str(why)))
        self._context.attempts.make_last()

    def report_outcome(self, outcome: RetryOutcome, detail: str | None = None) -> None:
        """Report how the latest retry ended, once."""
        if retry := self._running:
            self._running = None
            self._context.emit(RetryEnded(retry, outcome, detail))

    def ask_after(self, failed: FailedAttempt) -> AskAgain | None:
        """None if the client has had, or the server has done, something that a retry cannot take back."""
        attempt = failed.attempt
        failed.scan_tail(self._dialect, self._continuation)
        why = failed.why_not_again()
        if self._context.request.wants_json and self.preamble.read_by_client():
            why = "part of a JSON answer has gone out"
        if why:
            self._skip(failed.fault, why)
            return None
        self._counted = None if failed.has_ended else attempt.guard.counted_usage()
        return self.ask(failed.fault, failed.exit is not None, attempt.guard.held_names())

    def ask(self, fault: Fault, app_has_finished: bool, withheld: tuple[str, ...] = ()) -> AskAgain:
        context = self._context
        self._faults.append(fault)
        self._running = retry = Retried(fault, len(self._faults) + 1, withheld)
        context.tally.fail(fault.reason, fault.tool)
        context.emit(retry)
        build = partial(self._build_request, self.body, [*self._faults])
        return AskAgain(retry.attempt, build, len(self.body), app_has_finished)

    def _build_request(self, body: bytes, faults: list[Fault]) -> bytes:
        note = notes.write(self._context, faults)
        try:
            return self._dialect.with_note(RequestBody(body), note) if note else body
        except TooManyValues:  # BACKEND has added the last few
            raise CannotStart from None

    def count_attempt(self) -> None:
        """Record that the latest retry has taken over from the failed attempt."""
        self._context.attempts.number = len(self._faults) + 1
        self._context.request.has_note = any(fault.reason in notes.CORRECTIONS for fault in self._faults)
        for fault in self._faults:
            if fault.reason in _FAULTS_OF_CALLS:
                self._context.attempts.failed_call = fault.violation or Violation(
                    Reason.INCOMPLETE_CALL, tool=fault.tool, detail="asked again, the model gave no answer"
                )

    # The hooks of an `Attempt`

    def begin(self, earlier: Attempt, events: Sequence[Event]) -> bytes:
        if any(isinstance(event, AppError) for event in events):
            raise CannotStart
        earlier.free()
        self._context.tally.start_over()
        self.count_attempt()
        self._continuation.start_over(self._counted)
        self.preamble.start_over()
        return earlier.writer.start_over(self._continuation.earlier_usage)

    def edit(self, frame: Frame | None, events: list[Event], streamed: bool, is_last: bool = False) -> None:
        if frame:
            self._continuation.edit(frame)
        if self.preamble.is_holding:
            events[:] = self.preamble.without_held(events, is_last)
        elif events and streamed:
            self.preamble.keep(events)

    def free(self) -> None:
        self.body = b""
