"""A reply that may ask the model again.

    ACTIVE -> DRAINING -> RETRY_REQUESTED -> RETRYING -> ACTIVE

A stall or a lost upstream may also come while the reply is UNDECIDED, and again while it is RETRYING.
The failed attempt is kept until the next one has begun. If none can, `_cancel_retry` goes back to it.
"""

from guardmw.core.actions import RetryOutcome, Signal, StopApp
from guardmw.core.attempt import Attempt
from guardmw.core.endings import EarlyEnding
from guardmw.core.limits.deadlines import Alarm
from guardmw.core.opening import AppExit, BodyKind, Opening
from guardmw.core.reply import ABANDONED, ACTIVE, DRAINING, RETRY_REQUESTED, RETRYING, UNDECIDED, Reply
from guardmw.core.retry.failed import DRAIN_SECONDS, FailedAttempt
from guardmw.core.retry.retries import CannotStart, Retries
from guardmw.core.steps import Obstacle
from guardmw.dialects.parser_errors import has_parser_error
from guardmw.events import Finish, StreamEnd
from guardmw.states import ReplyState
from guardmw.violations import (
    APP_ERROR,
    PARSER_FAILED,
    STALLS,
    UPSTREAM_LOST,
    Fault,
    UnguardedCause,
    Violation,
)
from guardmw.wire.framing import NotOneDocument
from guardmw.wire.http import NO_RETRY, Head

_BETWEEN_ATTEMPTS = (RETRY_REQUESTED, RETRYING)
_NO_REPLY = "the app gave no reply in the dialect"


class RetryingReply(Reply):
    """Asks its shell for another attempt with `AskAgain`. Before `_allow_retries`, it only logs why not."""

    def _set_up(self) -> None:
        self._retries = Retries(self._dialect, self.context)
        self._failed: FailedAttempt | None = None  # from DRAINING until the next attempt begins
        self.context.attempts.wants_faults = bool(self.context.settings.retries) and not self._shadows_all

    def _allow_retries(self, body: bytes) -> None:
        self._retries.allow(body)
        self._shared = self._shared._replace(retry_hooks=self._retries)

    @property
    def held_bytes(self) -> int:
        failed = self._failed.held_bytes if self._failed else 0
        return super().held_bytes + self._retries.held_bytes + failed

    @property
    def _earlier(self) -> Attempt | None:
        return self._failed.attempt if self._failed else None

    # ACTIVE -> DRAINING. A fault comes as an obstacle in the attempt's steps, or as a violation.

    def _stop_at(self, attempt: Attempt, obstacle: Obstacle) -> None:
        if not isinstance(obstacle, Fault):
            super()._stop_at(attempt, obstacle)
        elif self.state is RETRYING:
            self._could_not_start(_NO_REPLY, obstacle)
        elif self._is_worth_a_retry(attempt, obstacle) and self._retries.takes(obstacle):
            self._start_draining(attempt, obstacle)
        else:
            self.context.attempts.make_last()
            self._advance(attempt)

    def _is_worth_a_retry(self, attempt: Attempt, fault: Fault) -> bool:
        """Of the server's errors, only its parser's are retried here. A client backs off for the others."""
        if fault.reason == PARSER_FAILED:
            return has_parser_error(self._dialect, attempt.unwritten)
        return self.context.attempts.wants_faults and not attempt.is_unrecognised

    def _trip(self, cause: Exception) -> None:
        fault = self._retries.fault_in(cause)
        has_begun = self.state is ACTIVE or (self.state is UNDECIDED and fault and fault.reason in STALLS)
        if fault and has_begun and self._retries.takes(fault):
            head = self._opening.head if self._opening else Head(200, [])
            self._start_draining(self._attempt or Attempt(self._shared, head, True, None), fault)
        else:
            if isinstance(cause, Violation):
                self._retries.report_outcome(RetryOutcome.FAILED, cause.reason.value)
            super()._trip(cause)

    def _conclude(self, attempt: Attempt) -> None:
        context = self.context
        if self.state is RETRYING:
            is_whole = attempt.exit is AppExit.ENDED and self._opening and self._opening.first_bytes.strip()
            self._could_not_start(_NO_REPLY, None if is_whole else Fault(UPSTREAM_LOST))
        elif attempt.was_broken_off and context.attempts.wants_faults and context.request.expects_calls:
            # Half a document, of which the guard has seen nothing.
            self._stop_at(attempt, Fault(UPSTREAM_LOST))
        else:
            super()._conclude(attempt)

    def _start_draining(self, attempt: Attempt, fault: Fault) -> None:
        attempt.write_text_before_fault()
        self.state, self._attempt = self.state.to(DRAINING), None
        self._failed = FailedAttempt(attempt, fault, self._opening)
        self._deadlines.drains_until = self._times.now + DRAIN_SECONDS
        self.actions.append(Signal.DEADLINE_MOVED)
        self._receive_without_attempt(b"", attempt.exit)

    # DRAINING -> RETRY_REQUESTED

    def _receive_without_attempt(self, data: bytes, app_exit: AppExit | None) -> None:
        if self.state is DRAINING:
            if self._failed and not self._failed.drain(data, app_exit):
                self._ask_again()
        elif self.state is not RETRY_REQUESTED:
            super()._receive_without_attempt(data, app_exit)

    def _take_alarm(self, alarm: Alarm) -> None:
        if alarm is Alarm.STOP_DRAINING:
            self._ask_again()
        else:
            super()._take_alarm(alarm)

    def _ask_again(self) -> None:
        assert self._failed
        self._deadlines.drains_until = None
        if ask := self._retries.ask_after(self._failed):
            self.state = DRAINING.to(RETRY_REQUESTED)
            self.actions.append(ask)
        else:
            self._cancel_retry()

    # RETRY_REQUESTED -> RETRYING -> ACTIVE

    def begin_retry(self, now: float) -> bool:
        """The app is about to be called again. False if the reply has ended meanwhile."""
        if self.state is RETRY_REQUESTED:
            self.state, self._opening, self._app_has_finished = self.state.to(RETRYING), None, False
            self._times.now = self._times.idle_since = now
            self._times.has_token = False  # the server queues and reads the prompt again
            self._deadlines.watch_for_stalls_again()
            self.actions.append(Signal.DEADLINE_MOVED)
            self._account.charge(self.held_bytes)  # which may end this very reply
        return self.state is RETRYING

    def _note_recognition(self, attempt: Attempt) -> None:
        if attempt.recognised:
            self._failed = None
        super()._note_recognition(attempt)

    # The app's new answer is no reply that could go on from the failed attempt.

    def _pass_through(self, cause: UnguardedCause | None = None) -> None:
        if self.state is RETRYING:
            self._could_not_start(_NO_REPLY)
        else:
            super()._pass_through(cause)

    def _take_opening(self, opening: Opening, kind: BodyKind) -> None:
        if self._earlier and (kind is BodyKind.STREAM) != self._earlier.streamed:
            self._could_not_start(_NO_REPLY)
        else:
            super()._take_opening(opening, kind)

    def _time_out(self, violation: Violation) -> None:
        if not (self._failed and violation.reason in STALLS and self.context.enforces(violation.reason)):
            super()._time_out(violation)
        elif self.state is DRAINING:
            self._ask_again()
        elif self.state is RETRYING:
            self._could_not_start(violation.reason.value, Fault.of(violation))

    def _handle(self, cause: Exception) -> None:
        if attempt := self._attempt:
            self._note_recognition(attempt)
        if self.state not in _BETWEEN_ATTEMPTS or not isinstance(cause, CannotStart | NotOneDocument):
            super()._handle(cause)
        elif attempt is None:
            self._could_not_start("the request is too large to build")
        elif isinstance(cause, NotOneDocument):
            self._could_not_start(_NO_REPLY)
        else:
            is_parsers = has_parser_error(self._dialect, attempt.unwritten)
            self._could_not_start(
                "the reply opens with an error", Fault(PARSER_FAILED) if is_parsers else None
            )

    def _could_not_start(self, why: str, fault: Fault | None = None) -> None:
        """With a `fault`, yet another retry may do better."""
        self._retries.report_outcome(RetryOutcome.NOT_STARTED, why)
        if fault and self.context.request.expects_calls and self._retries.takes(fault):
            self._drop_attempt()
            self.state = RETRYING.to(RETRY_REQUESTED)
            self.actions.append(self._retries.ask(fault, self._app_has_finished))
        else:
            self._cancel_retry()

    def _cancel_retry(self) -> None:
        """Go back to the failed attempt, and end the reply as that would have."""
        failed, was_stopped = self._failed, self.state in _BETWEEN_ATTEMPTS
        assert failed
        self._drop_attempt()
        self.state, self._attempt, self._failed = self.state.to(ACTIVE), failed.attempt, None
        self._opening = failed.opening
        self._deadlines.watch_for_stalls_again()
        self.context.attempts.make_last()
        if failed.fault.violation:
            self._trip(failed.fault.violation)
            return
        if was_stopped:
            self.actions.append(StopApp(self._app_has_finished))
        failed.resume(was_stopped)
        self._advance(failed.attempt)

    # The reply ends.

    def _end_early(self, ending: EarlyEnding) -> None:
        head = ending.head
        # An SDK would retry the error twice, and have all our attempts made again each time.
        if self._retries.are_used_up and head and head.status >= 400 and NO_RETRY not in head.headers:
            ending = ending._replace(head=Head(head.status, [*head.headers, NO_RETRY]))
        super()._end_early(ending)

    def _leave(self, state: ReplyState) -> None:
        super()._leave(state)
        if isinstance(self.final_event, Finish | StreamEnd) and not self.context.tally.trips:
            self._retries.report_outcome(RetryOutcome.SUCCEEDED)
        elif state is ABANDONED:
            self._retries.report_outcome(RetryOutcome.ABANDONED)
        else:
            self._retries.report_outcome(RetryOutcome.FAILED, None if self.context.tally.trips else APP_ERROR)

    def _attempt_to_end(self) -> Attempt | None:
        if not (self._earlier and self._outbox.has_head):
            return super()._attempt_to_end()
        attempt = self._begin(self._earlier.head, streamed=True)
        if self.state is RETRYING:  # so that the ending has the failed attempt's usage
            attempt.begin([])
        return attempt

    def _drop_attempt(self) -> None:
        super()._drop_attempt()
        if not self.is_open:
            self._retries.free()
            if self._earlier:
                self._earlier.free()
            self._failed = None
