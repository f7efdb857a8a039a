"""One guarded reply. A shell drives the core only through this class.

The shell builds it with an `Account`, and with the `Times` in which it stamps its writes. It passes in
what the app sends, with the time. After each call it does the `actions`, and then writes the `outbox` to
the client. While `job` is set, it passes in nothing more of the app's.

This class knows of one attempt. `retry/reply.py` adds the states between attempts, and `refusals/reply.py`
those before the first.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

from guardmw.core import endings
from guardmw.core.actions import Action, EndEarly, Signal
from guardmw.core.attempt import Attempt, Shared
from guardmw.core.context import GetRequestId, ReplyContext
from guardmw.core.endings import EarlyEnding
from guardmw.core.jobs import ContinueJob
from guardmw.core.limits.budget import Account
from guardmw.core.limits.deadlines import Alarm, Deadlines, Times
from guardmw.core.limits.monitor import TokenBudget
from guardmw.core.opening import AppExit, BodyKind, Opening
from guardmw.core.outbox import Outbox
from guardmw.core.steps import PAUSE, Job, Obstacle
from guardmw.dialects.base import Dialect
from guardmw.dialects.routes import SIGNATURE_BYTES, identify_reply
from guardmw.events import AppError, Finish, StreamEnd
from guardmw.request import Request
from guardmw.settings import Settings, shadows_all, tokenizer_for
from guardmw.states import ReplyState
from guardmw.violations import Reason, Unguarded, UnguardedCause, Violation, violation_from
from guardmw.wire import http
from guardmw.wire.framing import NotOneDocument
from guardmw.wire.http import End, Head, Output

UNDECIDED, REFUSED, RESEND_REQUESTED, ACTIVE, DRAINING, RETRY_REQUESTED, RETRYING, *_ENDS = ReplyState
PASSTHROUGH, DONE, _, FAILED, ABANDONED = _ENDS

_OPEN_STATES = (ACTIVE, UNDECIDED, DRAINING, RETRY_REQUESTED, RETRYING, REFUSED, RESEND_REQUESTED)
_EMPTY_CHUNK_BYTES = 64  # charged for an empty chunk, so that a flood of them still yields to the loop


class Reply:
    """Moves a reply through its states: from the app's head to its end."""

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
        """If the memory budget evicts this reply, the shell calls `interrupt`."""
        self.state = UNDECIDED
        self.job: Job | None = None
        self.actions: deque[Action] = deque()
        self._shadows_all = shadows_all(settings)
        self._outbox = Outbox(self._shadows_all)
        self.outbox = self._outbox.queue
        self.context = context = ReplyContext(settings, request, self.actions.append, request_id, stopwatch)
        tokenizer = tokenizer_for(settings)
        counts = settings.max_completion_tokens or request.wants_usage
        self.tokens = TokenBudget(tokenizer, context) if tokenizer and counts else None
        # These four are known once the reply is over.
        self.was_abandoned = False  # under SHADOW=all the state does not say so
        self.passed_unguarded = False
        self.unknown_events = 0
        self.final_event: Finish | StreamEnd | AppError | None = None

        self._dialect = dialect
        self._account = account
        self._times = times
        self._deadlines = Deadlines(settings, began, times, request.stream)
        on_wait = partial(self.actions.append, Signal.DEADLINE_MOVED)
        self._shared = Shared(dialect, context, self.tokens, times, self._outbox.guarded, on_wait)
        self._opening: Opening | None = None
        self._attempt: Attempt | None = None
        self._app_has_finished = False
        self._interruption: Exception | None = None
        self._set_up()

    def _set_up(self) -> None:
        """A subclass adds its own state here."""

    @property
    def is_open(self) -> bool:
        return self.state in _OPEN_STATES

    @property
    def attempt_number(self) -> int:
        """Of the latest attempt that has begun."""
        return self.context.attempts.number

    @property
    def parse_seconds(self) -> float:
        return self.context.parse_seconds

    @property
    def held_bytes(self) -> int:
        return self._attempt.held_bytes if self._attempt else 0

    # What the app sends

    def receive_head(self, head: Head, now: float) -> None:
        self._times.now, request = now, self.context.request
        self._copy_to_client(head)
        if self.state is not UNDECIDED and self.state is not RETRYING:
            return
        self._opening = opening = Opening(head, self._dialect, request.stream)
        if not 200 <= head.status < 300:
            self._pass_through()
        elif http.compression(head.headers):
            self._pass_through(UnguardedCause.ENCODED_RESPONSE)
        elif opening.says_stream and self.state is UNDECIDED:
            self._deadlines.expects_tokens = True
            if request.stream:  # nothing that the body could say would change the head
                self._open_stream(head)

    def receive(self, data: bytes, now: float) -> None:
        self._times.now = now
        attempt = self._attempt
        if attempt is None or self._shadows_all:
            self._copy_to_client(data)
            if attempt is None:
                self._receive_without_attempt(data, None)
                return
        account = self._account
        account.credit -= len(data) or _EMPTY_CHUNK_BYTES
        try:
            attempt.feed(data)
        except Exception as error:
            attempt.chunk = data
            self._handle(error)
            return
        # Most chunks need nothing more. Go on if a memory count is due, work was deferred, the shell has
        # an action to do, or this was the first frame in the dialect.
        if (
            account.credit < 0
            or attempt.deferred
            or self.actions
            or (self.state is not ACTIVE and attempt.recognised)
            # No output and nothing charged yet: this chunk may be the first one held.
            or not (self.outbox or account.size)
        ):
            attempt.chunk = data
            self._advance(attempt)

    def receive_end(self, data: bytes, app_exit: AppExit, now: float) -> None:
        """The last of the body, or word that none will come."""
        if app_exit is AppExit.ENDED:
            self._copy_to_client(End(data))
        self._times.now, self._app_has_finished = now, True
        if self._attempt is None:
            self._receive_without_attempt(data, app_exit)
        elif not self._attempt.exit:
            self._feed(self._attempt, data, app_exit)

    def receive_file(self) -> None:
        """The body is a file that the server sends by itself."""
        framing = self._dialect.stream_framing
        may_be_a_reply = self._opening and http.may_be_a_reply(self._opening.media_type, framing)
        self._pass_through(UnguardedCause.UNKNOWN_REPLY if may_be_a_reply else None)

    def _copy_to_client(self, output: Output) -> None:
        if self.state is PASSTHROUGH or (self._shadows_all and self.is_open):
            self.outbox.append(output)

    def _receive_without_attempt(self, data: bytes, app_exit: AppExit | None) -> None:
        opening = self._opening
        if opening is None:
            if app_exit:
                self._pass_through()
        elif self._outbox.has_head and not app_exit and opening.is_keep_alive(data):
            self._outbox.add(data)
        elif kind := opening.feed(data, app_exit):
            self._take_opening(opening, kind)

    def _take_opening(self, opening: Opening, kind: BodyKind) -> None:
        streamed, data = kind is BodyKind.STREAM, opening.first_bytes
        if kind is BodyKind.UNREADABLE:
            self._pass_through(UnguardedCause.UNKNOWN_REPLY if data.strip() else None)
        else:
            opening.first_bytes = data[:SIGNATURE_BYTES]  # for a hint, should it prove unreadable
            self._feed(self._begin(opening.head, streamed), data, opening.exit)

    @property
    def _earlier(self) -> Attempt | None:
        """The failed attempt that the next one goes on from."""
        return None

    def _begin(self, head: Head, streamed: bool) -> Attempt:
        self._attempt = Attempt(self._shared, head, streamed, self._earlier)
        if streamed and not self._deadlines.streaming:
            self._open_stream(head)
        self._deadlines.expects_tokens = self._outbox.has_head
        return self._attempt

    def _open_stream(self, head: Head) -> None:
        self._deadlines.streaming = True
        self._outbox.add(http.for_another_body(head))

    # Running the attempt

    def _feed(self, attempt: Attempt, data: bytes, app_exit: AppExit | None) -> None:
        self._account.credit -= len(data)
        attempt.feed_later(data, app_exit)
        self._advance(attempt)

    def _advance(self, attempt: Attempt, obstacle: Obstacle | None = None) -> None:
        """Take the deferred steps, as far as an obstacle."""
        try:
            obstacle = obstacle or attempt.steps.advance()
            self.context.check_parse_budget()
        except Exception as error:
            self._handle(error)
            return
        self._note_recognition(attempt)
        if obstacle or not attempt.exit:
            self._account.charge(self.held_bytes)  # which may end this very reply
        if self._attempt is not attempt:
            return
        if obstacle:
            self._stop_at(attempt, obstacle)
        elif attempt.exit:
            self._conclude(attempt)
        else:
            attempt.chunk = b""
            if self._account.should_yield():
                self.actions.append(Signal.YIELD)

    def _stop_at(self, attempt: Attempt, obstacle: Obstacle) -> None:
        self.job = obstacle if isinstance(obstacle, Job) else ContinueJob(attempt.steps, self.context)
        self._times.job_began = self._times.now
        self.actions.append(self.job)

    def _note_recognition(self, attempt: Attempt) -> None:
        if attempt.recognised and self.state is not ACTIVE:
            self.state = self.state.to(ACTIVE)

    def resume(self, now: float, error: Exception | None = None) -> None:
        """The job is done, has failed with `error`, or has been cancelled."""
        job, self.job, attempt, times = self.job, None, self._attempt, self._times
        times.idle_since += now - times.job_began
        times.job_began, times.now = 0.0, now
        if attempt is None:
            return
        if not self.is_open:
            self._drop_attempt()
        elif cause := self._interruption or error:
            self._interruption = None
            self._handle(cause)
        else:
            in_threads = PAUSE if self.context.settings.offload == "thread" else None
            self._advance(attempt, job.stopped_at if isinstance(job, ContinueJob) else in_threads)
            if self._awaits_silence:  # the SETTLE timer is off during a job, so it starts only now
                self.actions.append(Signal.DEADLINE_MOVED)

    def _conclude(self, attempt: Attempt) -> None:
        """The app has left, and the attempt has dealt with all that it sent."""
        if attempt.was_broken_off:
            self._end_early(endings.after_app_failure(self._dialect, attempt))
        else:
            for output in attempt.last_output():
                self._outbox.add(output)
            self._leave(DONE)

    # Time

    def next_deadline(self, now: float) -> float:
        if not (self.is_open or self.state is DONE):
            return math.inf
        return self._deadlines.next(now, self.is_open, self._awaits_silence)

    @property
    def _awaits_silence(self) -> bool:
        return self._attempt is not None and not self.job and self._attempt.guard.awaits_silence

    def expire(self, now: float) -> None:
        """Act on the timers that have run out."""
        self._times.now = now
        if self._attempt and self._attempt.reader.awaits_tool and not self._awaits_silence:
            self._times.idle_since = now
        while (self.is_open or self.state is DONE) and not self._interruption:
            due = self._deadlines.take_due(now, self.is_open, self._awaits_silence)
            if due is None:
                break
            if isinstance(due, Violation):
                self._time_out(due)
            else:
                self._take_alarm(due)
        if self.is_open and not self.job:
            self._account.charge(self.held_bytes)

    def _take_alarm(self, alarm: Alarm) -> None:
        if alarm is not Alarm.SETTLE:
            self._keep_alive(as_event=alarm is Alarm.KEEP_ALIVE_EVENT and not self.job)
        elif attempt := self._attempt:
            attempt.deferred.append(attempt.settle)
            self._advance(attempt)

    def _time_out(self, violation: Violation) -> None:
        if violation.reason is not Reason.SEND_TIMEOUT and self._is_another_protocol():
            self._pass_through(UnguardedCause.UNKNOWN_REPLY)  # an ending of ours would only garble it
        elif not self.context.enforces(violation.reason):
            self.context.violate(violation)
        elif self.state is DONE:  # but its last write is blocked
            self.context.report_trip(violation)
            self.actions.append(EndEarly([], app_has_finished=True))
        else:
            self.interrupt(violation)

    def _is_another_protocol(self) -> bool:
        opening, attempt = self._opening, self._attempt
        if opening is None or self.state is not UNDECIDED or self.job:
            return False
        if attempt is None:
            return not http.may_be_a_reply(opening.media_type, self._dialect.stream_framing)
        return attempt.is_another_protocol(opening.says_stream)

    def _keep_alive(self, as_event: bool) -> None:
        attempt = self._earlier or self._attempt
        if data := attempt.keep_alive(as_event) if attempt else self._dialect.stream_framing().comment():
            self._outbox.add(data)

    # Ending early

    def interrupt(self, cause: Exception) -> None:
        """End the reply now, or as soon as its job lets go of it."""
        if self.job:
            self._interruption = self._interruption or cause
            self.actions.append(Signal.CANCEL_JOB)
        elif self.is_open:
            self._handle(cause)

    def _handle(self, cause: Exception) -> None:
        """Deal with an exception from the attempt, or a violation from outside it."""
        attempt = self._attempt
        if attempt:
            attempt.steps.clear()
            self._note_recognition(attempt)
        if attempt and isinstance(cause, NotOneDocument):  # start over, as a stream
            self._feed(self._begin(attempt.head, streamed=True), attempt.framing.take_pending(), attempt.exit)
        elif attempt and attempt.is_finished:  # the reply is already complete, so ignore the cause
            self._conclude(attempt)
        else:
            self._trip(cause)

    def _trip(self, cause: Exception) -> None:
        """End the reply for a violation, or for a bug of ours, which harms this reply alone."""
        violation = cause if isinstance(cause, Violation) else violation_from(Reason.INTERNAL_ERROR, cause)
        self.context.report_trip(violation)
        if attempt := self._attempt_to_end():
            self._end_early(endings.after_trip(self._dialect, violation, attempt))
        else:
            apps_head = self._opening.head if self._opening else None
            self._end_early(endings.refusal(self._dialect, violation, apps_head, self.context.ending))

    def _attempt_to_end(self) -> Attempt | None:
        """None if there is still time for an HTTP error, which serves better than an empty reply."""
        attempt, opening, outbox = self._attempt, self._opening, self._outbox
        if attempt and attempt.recognised:
            return attempt
        if not (opening and outbox.has_head) or (not opening.says_stream and outbox.take_back_head()):
            return None
        # End as a stream, even if the body began like a document.
        return attempt if attempt and attempt.streamed else self._begin(opening.head, streamed=True)

    def _end_early(self, ending: EarlyEnding) -> None:
        if not self._shadows_all:
            head: list[Output] = [ending.head] if ending.head and not self._outbox.has_head else []
            self.actions.append(EndEarly([*head, *ending.body], self._app_has_finished))
        self._leave(ending.state)

    def _pass_through(self, cause: UnguardedCause | None = None) -> None:
        """Send what has been kept of this response, and leave the rest alone.

        With a `cause` it may be a model's reply, which we cannot read.
        """
        if self.state is not UNDECIDED and self.state is not ACTIVE:
            return
        if cause:
            try:
                self.context.check_unknown_reply()
            except Violation as violation:
                self._handle(violation)
                return
            self._report_unguarded(cause)
        if opening := self._opening:
            self._outbox.add(opening.head)
            kept = self._attempt.framing.take_pending() if self._attempt else opening.first_bytes
            if kept or opening.exit is AppExit.ENDED:
                self._outbox.add(End(kept) if opening.exit is AppExit.ENDED else kept)
        self._leave(PASSTHROUGH)

    def _report_unguarded(self, cause: UnguardedCause) -> None:
        if self._opening and not self.passed_unguarded:
            self.passed_unguarded = True
            dialect = identify_reply(self._opening.first_bytes[:SIGNATURE_BYTES])
            self.actions.append(
                Unguarded(
                    cause, None if dialect == self._dialect.name else dialect, self._dialect.unknown_hint
                )
            )

    def abandon(self) -> None:
        """Nobody is listening any more."""
        if self.is_open:
            self._leave(ABANDONED)

    def _leave(self, state: ReplyState) -> None:
        self.state = self.state.to(PASSTHROUGH if self._shadows_all and state is not DONE else state)
        self.was_abandoned = state is ABANDONED
        self._account.charge(0)
        if attempt := self._attempt:
            self.unknown_events, self.final_event = attempt.unknown.events, attempt.guard.final_event
            if attempt.is_unrecognised and (
                self.unknown_events or self.context.settings.on_unknown != "refuse"
            ):
                self._report_unguarded(UnguardedCause.UNKNOWN_REPLY)
            elif self.unknown_events:
                self.actions.append(Unguarded(UnguardedCause.UNKNOWN_EVENT))
        self._opening = None
        if self.job:  # a thread may be using the attempt, so `resume` drops it
            self.actions.append(Signal.CANCEL_JOB)
        else:
            self._drop_attempt()

    def _drop_attempt(self) -> None:
        if self._attempt:
            self._attempt.free()
        self._attempt = None
