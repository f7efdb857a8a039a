"""One guarded reply: all that a shell may touch.

The shell passes in what the app sends, with the time. After each call it does the `actions`, and then
writes the `outbox` to the client. While `job` is set, it passes in nothing more of the app's.
"""

import math
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from guardmw.core import endings, http
from guardmw.core.actions import Action, EndEarly, Signal
from guardmw.core.attempt import Attempt
from guardmw.core.budget import Account
from guardmw.core.deadlines import Alarm, Deadlines, Times
from guardmw.core.endings import EarlyEnding
from guardmw.core.guard import Guard
from guardmw.core.http import End, Head, Output
from guardmw.core.jobs import ContinueJob
from guardmw.core.limits import Limits
from guardmw.core.monitor import TokenBudget
from guardmw.core.opening import BodyKind, Opening
from guardmw.core.outbox import Outbox
from guardmw.core.parsers import Parsers
from guardmw.core.steps import PAUSE, Job, Pause, Steps
from guardmw.core.unknown import UnknownFrames
from guardmw.dialects.base import Dialect
from guardmw.dialects.framing import Document, EventStream, NotOneDocument
from guardmw.dialects.routes import SIGNATURE_BYTES, identify_reply
from guardmw.events import AppError, Finish, StreamEnd
from guardmw.request import Request
from guardmw.settings import Settings, only_watches, tokenizer_for
from guardmw.states import ReplyState
from guardmw.violations import (
    Reason,
    Unguarded,
    UnguardedCause,
    Violation,
    violation_from,
)

UNDECIDED, ACTIVE, PASSTHROUGH, DONE, TRUNCATED, FAILED, ABANDONED = ReplyState

_EMPTY_CHUNK_BYTES = 64  # so that an app which sends nothing else still takes turns


class AppExit(Enum):
    """How the app left its response."""

    ENDED = auto()  # with the last of the body
    RETURNED = auto()  # without
    RAISED = auto()


class Reply:
    """Decides what the response is, runs an `Attempt` on it, and ends it."""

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
    ) -> None:
        """When the account's holder is told to give way, the shell calls `interrupt`."""
        self.state = UNDECIDED
        self.job: Job | None = None
        self.actions: deque[Action] = deque()
        self._shadows_all = only_watches(settings)
        self._outbox = Outbox(self._shadows_all)
        self.outbox = self._outbox.queue
        self.limits = Limits(settings, request, self.actions.append, stopwatch)
        tokenizer = tokenizer_for(settings)
        counts = settings.max_completion_tokens or request.wants_usage
        self.tokens = TokenBudget(tokenizer, self.limits) if tokenizer and counts else None
        # These three are known once the reply is over.
        self.passed_unguarded = False
        self.unknown_events = 0
        self.app_ending: Finish | StreamEnd | AppError | None = None

        self._dialect = dialect
        self._request = request
        self._settings = settings
        self._account = account
        self._times = times
        self._deadlines = Deadlines(settings, began, times, request.stream)
        self._steps = Steps()
        self._opening: Opening | None = None
        self._attempt: Attempt | None = None
        self._exit: AppExit | None = None
        self._interruption: Exception | None = None

    @property
    def is_open(self) -> bool:
        return self.state is ACTIVE or self.state is UNDECIDED

    @property
    def held_bytes(self) -> int:
        return self._attempt.held_bytes if self._attempt else 0

    # What the app sends

    def receive_head(self, head: Head, now: float) -> None:
        self._times.now = now
        self._copy_to_client(head)
        if not self.is_open:
            return
        self._opening = opening = Opening(head, self._request.stream, bool(self._dialect.document_member))
        if not 200 <= head.status < 300:
            self._pass_through()
        elif http.compression(head.headers):
            self._cannot_read(UnguardedCause.ENCODED_RESPONSE)
        elif opening.says_stream:
            self._deadlines.expects_tokens = True
            if self._request.stream:  # nothing that the body could say would change the head
                self._open_stream(opening)

    def receive(self, data: bytes, now: float) -> None:
        self._times.now = now
        attempt = self._attempt
        if attempt is None or self._shadows_all:
            self._copy_to_client(data)
            if attempt is None:
                self._receive_opening(data)
                return
        account = self._account
        account.credit -= len(data) or _EMPTY_CHUNK_BYTES
        try:
            attempt.feed(data)
        except Exception as error:
            self._handle(error)
            return
        # With nothing to send, it may have begun to hold something.
        if account.credit < 0 or self._steps.deferred or self.actions or not (self.outbox or account.size):
            self._advance(attempt)

    def receive_end(self, data: bytes, how: AppExit, now: float) -> None:
        """The last of the body, or word that none will come."""
        if how is AppExit.ENDED:
            self._copy_to_client(End(data))
        self._times.now, self._exit = now, how
        if self._attempt:
            self._feed(self._attempt, data)
        elif self._opening:
            self._receive_opening(data)
        else:
            self._pass_through()

    def receive_file(self) -> None:
        """The body is a file that the server sends by itself."""
        if self.is_open and self._opening and http.may_be_a_reply(self._opening.media_type):
            self._cannot_read(UnguardedCause.UNKNOWN_REPLY)
        self._pass_through()

    def _copy_to_client(self, output: Output) -> None:
        if self.state is PASSTHROUGH or (self._shadows_all and self.is_open):
            self.outbox.append(output)

    def _receive_opening(self, data: bytes) -> None:
        opening = self._opening
        if not (opening and self.is_open):
            return
        if (
            self._outbox.has_head
            and data.isspace()
            and data.endswith(b"\n")
            and not (opening.first_bytes or self._exit)
        ):
            self._outbox.add(data)  # the app's own keep-alive
            return
        opening.first_bytes = data = opening.first_bytes + data
        kind = opening.kind(has_ended=self._exit is not None)
        if kind is BodyKind.UNREADABLE and data.strip():
            self._cannot_read(UnguardedCause.UNKNOWN_REPLY)
        elif kind is BodyKind.UNREADABLE:
            self._pass_through()
        elif kind:
            opening.first_bytes = data[:SIGNATURE_BYTES]  # for a hint, should it prove unreadable
            self._feed(self._begin(opening, streamed=kind is BodyKind.STREAM), data)

    def _begin(self, opening: Opening, streamed: bool) -> Attempt:
        dialect, request = self._dialect, self._request
        framing = EventStream() if streamed else Document(dialect.document_member if request.stream else None)
        parsers = Parsers(self._settings, request, dialect.has_calls)
        on_wait = partial(self.actions.append, Signal.DEADLINE_MOVED)
        guard = Guard(self.limits, self._steps, parsers, self.tokens, streamed, on_wait)
        reader, writer = (
            dialect.reader(request, streamed),
            dialect.writer(request, streamed, parsers.parses_text),
        )
        self._attempt = Attempt(framing, reader, guard, writer, self._times, self._outbox.guarded)
        if streamed:
            self._open_stream(opening)
        self._deadlines.expects_tokens = self._outbox.has_head
        return self._attempt

    def _open_stream(self, opening: Opening) -> None:
        self._deadlines.streaming = True
        self._outbox.add(http.for_another_body(opening.head))

    # Running the attempt

    def _feed(self, attempt: Attempt, data: bytes) -> None:
        self._account.credit -= len(data)
        self._steps.deferred.append(partial(attempt.feed, data))
        if self._exit:
            self._steps.then(self._close, attempt, self._exit)
        self._advance(attempt)

    def _close(self, attempt: Attempt, how: AppExit) -> None:
        if how is AppExit.ENDED or (attempt.streamed and (how is AppExit.RETURNED or attempt.is_foreign)):
            attempt.close(orderly=how is AppExit.ENDED)
        elif attempt.streamed:
            attempt.crash()

    def _advance(self, attempt: Attempt, obstacle: Job | Pause | None = None) -> None:
        """Take the deferred steps, as far as one that needs a job."""
        try:
            obstacle = obstacle or self._steps.advance()
            self.limits.check_parse_budget()
        except Exception as error:
            self._handle(error)
            return
        if obstacle or not self._exit:
            self._account.charge(attempt.held_bytes)  # which may end this very reply
        if not self.is_open:
            return
        if obstacle:
            self.job = obstacle if isinstance(obstacle, Job) else ContinueJob(self._steps, self.limits)
            self._times.job_began = self._times.now
            self.actions.append(self.job)
        elif self._exit:
            self._conclude(attempt, self._exit)
        else:
            if self._account.has_had_its_turn():
                self.actions.append(Signal.TAKE_TURNS)
            if self.state is UNDECIDED and attempt.recognised:
                self.state = UNDECIDED.to(ACTIVE)
            elif self.state is UNDECIDED:
                self._account.credit = -1  # so that the next chunk brings us here again

    def resume(self, now: float, error: Exception | None = None) -> None:
        """The job is done, has failed with `error`, or has been cancelled."""
        job, self.job, attempt = self.job, None, self._attempt
        self._times.idle_since += now - self._times.job_began
        self._times.job_began, self._times.now = 0.0, now
        if attempt is None:
            self._steps.clear()
        elif cause := self._interruption or error:
            self._handle(cause)
        else:
            in_threads = PAUSE if self._settings.offload == "thread" else None
            self._advance(attempt, job.stopped_at if isinstance(job, ContinueJob) else in_threads)
            if self._awaits_silence:  # which the timers cannot see during a job
                self.actions.append(Signal.DEADLINE_MOVED)

    def _conclude(self, attempt: Attempt, how: AppExit) -> None:
        """The app has left, and the attempt has dealt with all that it sent."""
        assert self._opening
        has_failed = (
            how is AppExit.RAISED and not attempt.is_foreign if attempt.streamed else how is not AppExit.ENDED
        )
        if has_failed:
            self._end_early(endings.after_app_failure(self._dialect, attempt))
        else:
            data, head = attempt.take_rest(), self._opening.head
            if not attempt.streamed:
                self._outbox.add(head if data is attempt.document else http.for_another_body(head, len(data)))
            # If the app left its body open, so do we, and the server aborts as it would without us.
            self._outbox.add(End(data) if how is AppExit.ENDED else data)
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
        while (self.is_open or self.state is DONE) and not self._interruption:
            due = self._deadlines.take_due(now, self.is_open, self._awaits_silence)
            if due is None:
                break
            if isinstance(due, Violation):
                self._time_out(due)
            elif due is not Alarm.SETTLE:
                self._keep_alive(as_event=due is Alarm.KEEP_ALIVE_EVENT)
            elif attempt := self._attempt:
                self._steps.deferred.append(attempt.settle)
                self._advance(attempt)
        if self.state is ACTIVE and not self.job:
            self._account.charge(self.held_bytes)

    def _time_out(self, violation: Violation) -> None:
        if violation.reason is not Reason.SEND_TIMEOUT and self._is_another_protocol():
            self._cannot_read(UnguardedCause.UNKNOWN_REPLY)  # an ending of ours would only garble it
        elif not self.limits.enforces(violation.reason):
            self.limits.violate(violation)
        elif self.state is DONE:  # but its last write is blocked
            self.limits.report_trip(violation)
            self.actions.append(EndEarly([], app_has_finished=True))
        else:
            self.interrupt(violation)

    def _is_another_protocol(self) -> bool:
        opening, attempt = self._opening, self._attempt
        if opening is None or self.state is not UNDECIDED or self.job:
            return False
        if attempt is None:
            return not http.may_be_a_reply(opening.media_type)
        return attempt.is_another_protocol(opening.says_stream)

    def _keep_alive(self, as_event: bool) -> None:
        attempt = self._attempt
        if data := attempt.keep_alive(as_event and not self.job) if attempt else EventStream().comment():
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
        opening, attempt = self._opening, self._attempt
        self._steps.clear()
        if opening and attempt and isinstance(cause, NotOneDocument):  # start over, as a stream
            self._feed(self._begin(opening, streamed=True), attempt.framing.close())
        elif attempt and attempt.is_written and self._exit:  # too late to matter
            self._conclude(attempt, self._exit)
        else:
            self._trip(cause, opening, attempt)

    def _trip(self, cause: Exception, opening: Opening | None, attempt: Attempt | None) -> None:
        """End the reply for a violation, or for a bug of ours, which harms this reply alone."""
        violation = cause if isinstance(cause, Violation) else violation_from(Reason.INTERNAL_ERROR, cause)
        self.limits.report_trip(violation)
        if not (attempt and attempt.recognised):
            attempt = self._stream_to_end(opening, attempt) if opening and self._outbox.has_head else None
        if opening and attempt:
            self._end_early(endings.after_trip(self._dialect, violation, attempt, opening.head))
        else:
            self._end_early(endings.refusal(self._dialect, violation))

    def _stream_to_end(self, opening: Opening, attempt: Attempt | None) -> Attempt | None:
        """No HTTP error can follow a head, so end as a stream, even if the body began like a document."""
        if not opening.says_stream and self._outbox.take_back_head():
            return None  # there is still time for an HTTP error, which serves better
        return attempt if attempt and attempt.streamed else self._begin(opening, streamed=True)

    def _end_early(self, ending: EarlyEnding) -> None:
        if not self._shadows_all:
            head: list[Output] = [ending.head] if ending.head and not self._outbox.has_head else []
            self.actions.append(EndEarly([*head, ending.end], app_has_finished=self._exit is not None))
        self._leave(PASSTHROUGH if self._shadows_all else ending.state)

    def _cannot_read(self, cause: UnguardedCause) -> None:
        try:
            UnknownFrames(self.limits).refuse_if_asked()
        except Violation as violation:
            self._handle(violation)
        else:
            self._report_unguarded(cause)
            self._pass_through()

    def _report_unguarded(self, cause: UnguardedCause) -> None:
        if self._opening and not self.passed_unguarded:
            self.passed_unguarded = True
            dialect = identify_reply(self._opening.first_bytes[:SIGNATURE_BYTES])
            self.actions.append(Unguarded(cause, None if dialect == self._dialect.name else dialect))

    def _pass_through(self) -> None:
        """This response is not a model's reply. Send what has been kept of it, and leave the rest alone."""
        if not self.is_open:
            return
        if opening := self._opening:
            self._outbox.add(opening.head)
            kept = self._attempt.framing.close() if self._attempt else opening.first_bytes
            if kept or self._exit is AppExit.ENDED:
                self._outbox.add(End(kept) if self._exit is AppExit.ENDED else kept)
        self._leave(PASSTHROUGH)

    def abandon(self) -> None:
        """Nobody is listening any more."""
        if self.is_open:
            self._leave(PASSTHROUGH if self._shadows_all else ABANDONED)

    def _leave(self, state: ReplyState) -> None:
        attempt, self._attempt = self._attempt, None
        self.state = self.state.to(state)
        self._account.charge(0)
        if attempt:
            self.unknown_events, self.app_ending = attempt.unknown.events, attempt.guard.app_ending
            if attempt.is_foreign and (self.unknown_events or self._settings.on_unknown != "refuse"):
                self._report_unguarded(UnguardedCause.UNKNOWN_REPLY)
            elif self.unknown_events:
                self.actions.append(Unguarded(UnguardedCause.UNKNOWN_EVENT))
            if self.job:
                self.actions.append(Signal.CANCEL_JOB)
            else:
                self._steps.clear()
                attempt.guard.free()
        self._opening = None
