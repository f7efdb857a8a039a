"""A reply that may ask the model again.

    ACTIVE -> DRAINING -> RETRY_REQUESTED -> RETRYING -> ACTIVE

The failed attempt is kept until the next one has begun. If none can, `_cancel_retry` goes back to it.
"""

from collections.abc import Callable

from guardmw.core.actions import Signal, StopApp
from guardmw.core.attempt import Attempt
from guardmw.core.budget import Account
from guardmw.core.context import GetRequestId
from guardmw.core.deadlines import Alarm, Times
from guardmw.core.opening import AppExit, BodyKind, Opening
from guardmw.core.reply import ACTIVE, DRAINING, RETRY_REQUESTED, RETRYING, Reply
from guardmw.core.retry.retries import DRAIN_SECONDS, CannotStart, FailedAttempt, Retries
from guardmw.core.steps import Obstacle
from guardmw.dialects.base import Dialect
from guardmw.request import Request
from guardmw.settings import Settings
from guardmw.violations import Fault, UnguardedCause
from guardmw.wire.framing import NotOneDocument

_BETWEEN_ATTEMPTS = (RETRY_REQUESTED, RETRYING)


class RetryingReply(Reply):
    """For a shell that obeys `AskAgain`. Until `_allow_retries` it is a plain `Reply`."""

    def __init__(
        self,
        dialect: Dialect,
        request: Request,
        settings: Settings,
        *,
        account: Account,
        times: Times,
        began: float,
        stopwatch: Callable[[], float],
        request_id: GetRequestId,
    ) -> None:
        super().__init__(
            dialect,
            request,
            settings,
            account=account,
            times=times,
            began=began,
            stopwatch=stopwatch,
            request_id=request_id,
        )
        self._retries = Retries(dialect, self.context)
        self._failed: FailedAttempt | None = None  # from DRAINING until the next attempt begins

    def _allow_retries(self, body: bytes) -> None:
        self._retries.body = body
        self.context.attempts.allow(self.context.settings.retries or 0)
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
        if isinstance(obstacle, Fault):
            self._start_draining(attempt, obstacle)
        else:
            super()._stop_at(attempt, obstacle)

    def _trip(self, cause: Exception) -> None:
        if self.state is ACTIVE and self._attempt and (fault := self._retries.fault_in(cause)):
            self._start_draining(self._attempt, fault)
        else:
            super()._trip(cause)

    def _start_draining(self, attempt: Attempt, fault: Fault) -> None:
        attempt.write_text_before_fault()
        self.state, self._attempt, self._failed = self.state.to(DRAINING), None, FailedAttempt(attempt, fault)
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
        if ask := self._retries.ask_again(self._failed):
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
        return self.state is RETRYING

    def _note_recognition(self, attempt: Attempt) -> None:
        if attempt.recognised:
            self._failed = None
        super()._note_recognition(attempt)

    # The app's new answer is no reply that could go on from the failed attempt.

    def _pass_through(self, cause: UnguardedCause | None = None) -> None:
        if self.state is RETRYING:
            self._cancel_retry()
        else:
            super()._pass_through(cause)

    def _take_opening(self, opening: Opening, kind: BodyKind) -> None:
        if self._earlier and (kind is BodyKind.STREAM) != self._earlier.streamed:
            self._cancel_retry()
        else:
            super()._take_opening(opening, kind)

    def _conclude(self, attempt: Attempt) -> None:
        if self.state is RETRYING:
            self._cancel_retry()
        else:
            super()._conclude(attempt)

    def _handle(self, cause: Exception) -> None:
        if self._attempt:
            self._note_recognition(self._attempt)
        if self.state in _BETWEEN_ATTEMPTS and isinstance(cause, CannotStart | NotOneDocument):
            self._cancel_retry()
        else:
            super()._handle(cause)

    def _cancel_retry(self) -> None:
        """Go back to the failed attempt, and end the reply as that would have."""
        failed, was_stopped = self._failed, self.state in _BETWEEN_ATTEMPTS
        assert failed
        self._drop_attempt()
        self.state, self._attempt, self._failed = self.state.to(ACTIVE), failed.attempt, None
        self.context.attempts.make_last()
        if failed.fault.violation:
            self._trip(failed.fault.violation)
            return
        if was_stopped:
            self.actions.append(StopApp(self._app_has_finished))
        failed.resume(was_stopped)
        self._advance(failed.attempt)

    # The reply ends between two attempts.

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
