"""One guarded reply: all that a shell may touch.

The shell passes in what the app sends, with the time. After each call it does the `actions`, and then
writes the `outbox` to the client. While `job` is set, it passes in nothing more of the app's.
"""

import math
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from guardmw.core import http
from guardmw.core.actions import Action, EndEarly, Signal
from guardmw.core.attempt import Attempt
from guardmw.core.budget import Account
from guardmw.core.deadlines import Alarm, Deadlines, Times
from guardmw.core.guard import Guard
from guardmw.core.http import End, Head, Output
from guardmw.core.jobs import ContinueJob
from guardmw.core.limits import Limits
from guardmw.core.monitor import TokenBudget
from guardmw.core.opening import BodyKind, Opening
from guardmw.core.parsers import Parsers
from guardmw.core.steps import PAUSE, Job, Pause, Steps
from guardmw.core.unknown import UnknownFrames
from guardmw.dialects.base import Dialect
from guardmw.dialects.framing import Document, EventStream, NotOneDocument
from guardmw.dialects.routes import SIGNATURE_BYTES, identify_reply
from guardmw.events import AppError, Ending, Finish, StreamEnd, Usage
from guardmw.request import Request
from guardmw.settings import Settings, only_watches, tokenizer_for
from guardmw.states import ReplyState
from guardmw.violations import (
    APP_ERROR,
    APP_ERROR_MESSAGE,
    Reason,
    Unguarded,
    UnguardedCause,
    Violation,
    violation_from,
)

UNDECIDED, ACTIVE, PASSTHROUGH, DONE, TRUNCATED, FAILED, ABANDONED = ReplyState

_EMPTY_CHUNK_BYTES = 64  # so that an app which sends nothing else still takes turns
_APP_ERROR_DETAILS = {"reason": APP_ERROR, "limit": None, "seen": None, "tool": None}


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
        self.outbox: deque[Output] = deque()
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
        # Under SHADOW=all the client gets the app's own messages, and what the guard makes goes nowhere.
        self._shadows_all = only_watches(settings)
        self._guarded_output: deque[Output] = deque(maxlen=0) if self._shadows_all else self.outbox
        self._opening: Opening | None = None
        self._head_sent = False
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

    def receive_head(self, head: Head) -> None:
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
        attempt, account = self._attempt, self._account
        if attempt is None or self._shadows_all:
            self._copy_to_client(data)
            if attempt is None:
                self._receive_opening(data, now)
                return
        account.credit -= len(data) or _EMPTY_CHUNK_BYTES
        attempt.now = now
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
        self._exit = how
        if self._attempt:
            self._feed(self._attempt, data, now)
        elif self._opening:
            self._receive_opening(data, now)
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

    def _receive_opening(self, data: bytes, now: float) -> None:
        opening = self._opening
        if not (opening and self.is_open):
            return
        if (
            self._head_sent
            and data.isspace()
            and data.endswith(b"\n")
            and not (opening.first_bytes or self._exit)
        ):
            self._guarded_output.append(data)  # the app's own keep-alive
            return
        opening.first_bytes = data = opening.first_bytes + data
        kind = opening.kind(has_ended=self._exit is not None)
        if kind is BodyKind.UNREADABLE and data.strip():
            self._cannot_read(UnguardedCause.UNKNOWN_REPLY)
        elif kind is BodyKind.UNREADABLE:
            self._pass_through()
        elif kind:
            opening.first_bytes = data[:SIGNATURE_BYTES]  # for a hint, should it prove unreadable
            self._feed(self._begin(opening, streamed=kind is BodyKind.STREAM), data, now)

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
        self._attempt = Attempt(framing, reader, guard, writer, self._times, self._guarded_output)
        if streamed:
            self._open_stream(opening)
        self._deadlines.expects_tokens = self._head_sent
        return self._attempt

    def _open_stream(self, opening: Opening) -> None:
        self._deadlines.streaming = True
        self._send(http.for_another_body(opening.head))

    def _send(self, output: Output) -> None:
        if not (isinstance(output, Head) and self._head_sent):
            self._guarded_output.append(output)
        self._head_sent = True

    # Running the attempt

    def _feed(self, attempt: Attempt, data: bytes, now: float) -> None:
        self._account.credit -= len(data)
        attempt.now = now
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
            self._times.job_began = attempt.now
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
        self._times.job_began = 0.0
        if attempt is None:
            self._steps.clear()
        elif cause := self._interruption or error:
            self._handle(cause)
        else:
            attempt.now = now
            in_threads = PAUSE if self._settings.offload == "thread" else None
            self._advance(attempt, job.stopped_at if isinstance(job, ContinueJob) else in_threads)
            if self._awaits_silence:  # which the timers cannot see during a job
                self.actions.append(Signal.DEADLINE_MOVED)

    def _conclude(self, attempt: Attempt, how: AppExit) -> None:
        """The app has left, and the attempt has dealt with all that it sent."""
        assert self._opening
        if how is not AppExit.ENDED and not attempt.streamed:
            self._end_early(FAILED, *http.broken_off(self._dialect))
        elif how is AppExit.RAISED and not attempt.is_foreign:
            self._end_early(
                FAILED, End(attempt.end(Ending(_APP_ERROR_DETAILS, self._usage(), APP_ERROR_MESSAGE)))
            )
        else:
            data, head = attempt.take_rest(), self._opening.head
            if not attempt.streamed:
                self._send(head if data is attempt.document else http.for_another_body(head, len(data)))
            # If the app left its body open, so do we, and the server aborts as it would without us.
            self._send(End(data) if how is AppExit.ENDED else data)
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
        while (self.is_open or self.state is DONE) and not self._interruption:
            due = self._deadlines.take_due(now, self.is_open, self._awaits_silence)
            if due is None:
                break
            if isinstance(due, Violation):
                self._time_out(due)
            elif due is not Alarm.SETTLE:
                self._keep_alive(as_event=due is Alarm.KEEP_ALIVE_EVENT)
            elif attempt := self._attempt:
                attempt.now = now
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
        if not isinstance(attempt.framing, EventStream) or attempt.framing.saw_event:
            return False
        return attempt.is_foreign and not (opening.says_stream and attempt.framing.is_between_lines)

    def _keep_alive(self, as_event: bool) -> None:
        attempt = self._attempt
        framing = attempt.framing if attempt else EventStream()
        if isinstance(framing, EventStream) and (framing.saw_event or not (attempt and attempt.is_foreign)):
            event = attempt.writer.keep_alive() if attempt and as_event and not self.job else b""
            self._guarded_output.append(event or framing.comment())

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
            self._feed(self._begin(opening, streamed=True), attempt.framing.close(), attempt.now)
        elif attempt and attempt.is_written and self._exit:  # too late to matter
            self._conclude(attempt, self._exit)
        else:
            self._trip(cause, opening, attempt)

    def _trip(self, cause: Exception, opening: Opening | None, attempt: Attempt | None) -> None:
        """End the reply for a violation, or for a bug of ours, which harms this reply alone."""
        violation = cause if isinstance(cause, Violation) else violation_from(Reason.INTERNAL_ERROR, cause)
        self.limits.report_trip(violation)
        if opening and attempt and attempt.recognised:
            self._end_with(violation, opening, attempt)
        elif opening and self._head_sent and not self._take_back_head(opening):
            # No HTTP error can follow the head. End as a stream, even if the body began like a document.
            self._end_with(
                violation,
                opening,
                attempt if attempt and attempt.streamed else self._begin(opening, streamed=True),
            )
        else:
            self._end_early(FAILED, *http.refusal(self._dialect, violation))

    def _take_back_head(self, opening: Opening) -> bool:
        """Unless the app promised a stream, an HTTP error serves better, if there is still time for one."""
        output = self._guarded_output
        if opening.says_stream or not (output and isinstance(output[0], Head)):
            return False
        output.clear()
        self._head_sent = False
        return True

    def _end_with(self, violation: Violation, opening: Opening, attempt: Attempt) -> None:
        try:
            attempt.end_for_trip(violation)
            usage = self._usage()
            if not attempt.guard.is_error(violation):
                data = attempt.end(Ending(violation.wire_details(), usage))
                self._end_early(TRUNCATED, http.for_another_body(opening.head, len(data)), End(data))
                return
        except Exception as error:
            usage = None
            if violation.reason is not Reason.INTERNAL_ERROR:
                self.limits.report_trip(violation := violation_from(Reason.INTERNAL_ERROR, error))
        if attempt.streamed:
            self._end_early(FAILED, End(attempt.end(Ending(violation.wire_details(), usage, str(violation)))))
        else:
            self._end_early(FAILED, *http.refusal(self._dialect, violation))

    def _usage(self) -> Usage | None:
        prompt = self._request.prompt_tokens
        return Usage(prompt, self.tokens.total()) if self.tokens and prompt is not None else None

    def _end_early(self, state: ReplyState, *ending: Head | End) -> None:
        if not self._shadows_all:
            unsent: list[Output] = [
                output for output in ending if isinstance(output, End) or not self._head_sent
            ]
            self.actions.append(EndEarly(unsent, app_has_finished=self._exit is not None))
        self._leave(PASSTHROUGH if self._shadows_all else state)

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
            self._send(opening.head)
            kept = self._attempt.framing.close() if self._attempt else opening.first_bytes
            if kept or self._exit is AppExit.ENDED:
                self._send(End(kept) if self._exit is AppExit.ENDED else kept)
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
