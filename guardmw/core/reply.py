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
from guardmw.core.actions import Action, Signal, Stop
from guardmw.core.attempt import Attempt
from guardmw.core.budget import Holder, MemoryBudget
from guardmw.core.choice import Parsers
from guardmw.core.deadlines import Alarm, Deadlines, Times
from guardmw.core.guard import Guard
from guardmw.core.http import BodyKind, End, Head, Output
from guardmw.core.jobs import ContinueJob
from guardmw.core.limits import Limits
from guardmw.core.monitor import TokenBudget
from guardmw.core.steps import PAUSE, Job, Pause, Steps
from guardmw.dialects.base import Dialect, Writer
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

# After this many of the app's bytes, the memory budget is brought up to date and other streams get a turn.
_TURN_BYTES = 32 * 1024
_FIRST_CHARGE_BYTES = 2048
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
        budget: MemoryBudget,
        evict: Holder,
        times: Times,
        began: float,
        stopwatch: Callable[[], float],
    ) -> None:
        """`evict` is called from other replies, and must lead to `interrupt`. `stopwatch` times parsers."""
        self.state = UNDECIDED
        self.job: Job | None = None
        self.actions: deque[Action] = deque()
        self.outbox: deque[Output] = deque()
        self.limits = Limits(settings, request, self.actions.append, stopwatch)
        self.passed_unguarded = False
        self.unknown_events = 0
        self.app_ending: Finish | StreamEnd | AppError | None = None
        self._dialect = dialect
        self._request = request
        self._settings = settings
        self._watching = only_watches(settings)  # the client gets the app's bytes, whatever the guard makes
        self._budget = budget
        self._evict = evict
        self._charged = 0
        self._until_turn = _TURN_BYTES  # these count the app's bytes
        self._until_charge = self._charge_interval = int(min(_TURN_BYTES, budget.allowance))
        self._deadlines = Deadlines(settings, began, times, request.stream)
        self._times = times
        self._steps = Steps()
        tokenizer = tokenizer_for(settings)
        counts = settings.max_completion_tokens or request.wants_usage
        self.tokens = TokenBudget(tokenizer, self.limits) if tokenizer and counts else None
        self._head: Head | None = None
        self._media_type = ""
        self._head_sent = False
        self._first_bytes = b""  # all of them until there is an attempt; then enough for a hint
        self._attempt: Attempt | None = None
        self._writer: Writer
        self._exit: AppExit | None = None
        self._interruption: Exception | None = None

    @property
    def is_open(self) -> bool:
        return self.state is ACTIVE or self.state is UNDECIDED

    @property
    def held_bytes(self) -> int:
        return self._attempt.held_bytes if self._attempt else len(self._first_bytes)

    # What the app sends

    def receive_head(self, head: Head) -> None:
        self._head, self._media_type = head, http.media_type(head.headers)
        if self.state is PASSTHROUGH or self._watching:
            self._send_head(head)
        if not self.is_open:
            return
        if not 200 <= head.status < 300:
            self.pass_through()
        elif http.compression(head.headers):
            self._cannot_read(UnguardedCause.ENCODED_RESPONSE)
        elif self._media_type == http.EVENT_STREAM:
            self._deadlines.expects_tokens = True
            if self._request.stream:  # nothing that the body could say would change the head
                self._open_stream()

    def receive(self, data: bytes, now: float) -> None:
        attempt = self._attempt
        if attempt is None:
            self._receive_first(data, now)
            return
        if self._watching:
            self.outbox.append(data)
        self._until_charge -= len(data) or 64
        attempt.now = now
        try:
            attempt.feed(data)
        except Exception as error:
            self._fail(error)
            return
        if self._steps.deferred or self.state is not ACTIVE:
            self._run(attempt)
        else:
            self._deliver(attempt)

    def receive_end(self, data: bytes, how: AppExit, now: float) -> None:
        """The last of the body, or word that none will come."""
        if self.state is PASSTHROUGH or (self._watching and self.is_open):
            self.outbox += [End(data)] if how is AppExit.ENDED else []
        if not self.is_open:
            return
        self._exit = how
        if self._attempt is None:
            self._first_bytes += data
            self._decide(now, has_ended=True)
        else:
            self._feed(self._attempt, data, now)

    def _receive_first(self, data: bytes, now: float) -> None:
        if self.state is PASSTHROUGH or (self._watching and self.is_open):
            self.outbox.append(data)
        if not self.is_open:
            return
        is_blank = not data or data.isspace()
        if is_blank and self._head_sent and not self._first_bytes and data.endswith(b"\n"):
            self.outbox += [] if self._watching else [data]  # the app's own keep-alive
            return
        self._first_bytes += data
        if not is_blank or len(self._first_bytes) > SIGNATURE_BYTES:
            self._decide(now, has_ended=False)

    def _decide(self, now: float, has_ended: bool) -> None:
        """Clients ignore the content type, so the first bytes say what the body is."""
        data, is_labelled_stream = self._first_bytes, self._media_type == http.EVENT_STREAM
        kind = http.kind_of_body(data[:SIGNATURE_BYTES], self._request.stream or is_labelled_stream)
        if kind is None and (has_ended or len(data) > SIGNATURE_BYTES):
            is_json = self._media_type.endswith("json")
            kind = (
                BodyKind.STREAM
                if is_labelled_stream
                else BodyKind.DOCUMENT
                if is_json
                else BodyKind.UNREADABLE
            )
        if kind is BodyKind.DOCUMENT and not self._dialect.document_member:
            kind = BodyKind.STREAM if is_labelled_stream else BodyKind.UNREADABLE
        if kind is BodyKind.UNREADABLE:
            self._cannot_read(UnguardedCause.UNKNOWN_REPLY) if data.strip() else self.pass_through()
        elif kind:
            self._first_bytes = data[:SIGNATURE_BYTES]
            self._feed(self._begin(streamed=kind is BodyKind.STREAM), data, now)

    def _begin(self, streamed: bool) -> Attempt:
        dialect, request, limits = self._dialect, self._request, self.limits
        framing = EventStream() if streamed else Document(dialect.document_member if request.stream else None)
        parsers = Parsers(self._settings, request, dialect.has_calls)
        guard = Guard(
            limits,
            self._steps,
            parsers,
            self.tokens,
            streamed,
            partial(self.actions.append, Signal.DEADLINE_MOVED),
        )
        reader = dialect.reader(request, streamed)
        self._writer = dialect.writer(request, streamed, parsers.read_text)
        self._attempt = Attempt(framing, reader, guard, self._writer, limits, self._times, self._steps)
        self._deadlines.expects_tokens = streamed or self._head_sent
        return self._attempt

    def _open_stream(self) -> None:
        assert self._head
        self._deadlines.streaming = True
        self._send_head(http.for_another_body(self._head))

    def _send_head(self, head: Head) -> None:
        if not self._head_sent:
            self._head_sent = True
            self.outbox.append(head)

    # Running the attempt

    def _feed(self, attempt: Attempt, data: bytes, now: float) -> None:
        self._until_charge -= len(data)
        attempt.now = now
        try:
            attempt.feed(data)
            if self._exit:
                self._steps.then(self._close, attempt, self._exit)
        except Exception as error:
            self._fail(error)
        else:
            self._run(attempt)

    def _close(self, attempt: Attempt, how: AppExit) -> None:
        if how is AppExit.ENDED or (how is AppExit.RETURNED and attempt.streamed):
            attempt.close(orderly=how is AppExit.ENDED)
        elif attempt.streamed and not attempt.is_foreign:
            attempt.guard.needs_error = True
            attempt.guard.close(None)
            self._steps.then(attempt.write_rest)

    def _run(self, attempt: Attempt, stopped_at: Job | Pause | None = None) -> None:
        """Take the deferred steps, as far as one that needs a job."""
        try:
            stopped_at = stopped_at or self._steps.advance()
        except Exception as error:
            self._fail(error)
            return
        if stopped_at:
            self.job = stopped_at if isinstance(stopped_at, Job) else ContinueJob(self._steps, self.limits)
            self._times.job_began = attempt.now
            self.actions.append(self.job)
            return
        if self.state is UNDECIDED:
            self.state = UNDECIDED.to(ACTIVE) if attempt.recognised else UNDECIDED
            if attempt.streamed:
                self._open_stream()
        if self._exit:
            self._conclude(attempt, self._exit)
        else:
            self._deliver(attempt)

    def resume(self, now: float, error: Exception | None = None) -> None:
        """The job is done, has failed with `error`, or has been cancelled."""
        job, self.job, attempt = self.job, None, self._attempt
        self._times.idle_since += now - self._times.job_began
        self._times.job_began = 0.0
        if attempt is None:
            self._steps.clear()
        elif cause := self._interruption or error:
            self._fail(cause)
        else:
            attempt.now = now
            in_threads = PAUSE if self._settings.offload == "thread" else None
            self._run(attempt, job.stopped_at if isinstance(job, ContinueJob) else in_threads)

    def _deliver(self, attempt: Attempt) -> None:
        output = attempt.output
        if output:
            if not self._watching:
                self.outbox.append(b"".join(output))
            output.clear()
        elif not self._charged:  # it may have begun to hold something
            self._charge()
        if self._until_charge < 0 or self.actions:
            self._charge()

    def _charge(self) -> None:
        """Bring the budgets up to date. That is due again before what the reply holds can have doubled."""
        self._charged = self.held_bytes
        self._budget.charge(self._evict, self._charged)
        room = max(self._charged, _FIRST_CHARGE_BYTES) if self._charged else _TURN_BYTES
        self._until_turn -= self._charge_interval - self._until_charge
        self._until_charge = self._charge_interval = int(min(room, _TURN_BYTES, self._budget.allowance))
        if self._until_turn < 0:
            self._until_turn = _TURN_BYTES
            self.actions.append(Signal.TAKE_TURNS)
        try:
            self.limits.check_parse_budget()
        except Violation as violation:
            self.interrupt(violation)

    def _conclude(self, attempt: Attempt, how: AppExit) -> None:
        """The app has left, and the attempt has dealt with all that it sent."""
        assert self._head
        streamed = attempt.streamed
        if attempt.is_foreign and not attempt.unknown_events and self._settings.on_unknown == "refuse":
            try:
                self.limits.violate(Violation(Reason.UNKNOWN_REPLY))
            except Violation as violation:
                self._fail(violation)
                return
        data = b"".join(attempt.output)
        if how is not AppExit.ENDED and not streamed:
            self._end_early(FAILED, list(http.broken_off(self._dialect)))
        elif how is AppExit.RAISED and not attempt.is_foreign:
            ending = Ending(_APP_ERROR_DETAILS, self._usage(), APP_ERROR_MESSAGE)
            self._end_early(FAILED, [End(data + self._writer.end(ending))])
        else:
            if not self._watching:
                self._send_head(self._head_for(data, attempt))
                # Without the end of the body, the client gets the abort that it would have got.
                self.outbox.append(End(data) if how is AppExit.ENDED else data + attempt.framing.close())
            self._leave(DONE)

    def _head_for(self, document: bytes, attempt: Attempt) -> Head:
        assert self._head
        return (
            self._head if document is attempt.document else http.for_another_body(self._head, len(document))
        )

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
                self._steps.deferred.append(attempt.guard.settle)
                self._steps.then(attempt.write_rest)
                self._run(attempt)
        if self.is_open and not self.job:
            self._charge()

    def _time_out(self, violation: Violation) -> None:
        if (
            self.state is UNDECIDED
            and violation.reason is not Reason.SEND_TIMEOUT
            and self._is_another_protocol()
        ):
            self._cannot_read(UnguardedCause.UNKNOWN_REPLY)  # an ending of ours would only garble it
            return
        try:
            self.limits.violate(violation)
        except Violation:
            if self.state is DONE:  # but its last write is blocked
                self.limits.report(violation)
                self.actions.append(Stop([], app_has_finished=True))
            else:
                self.interrupt(violation)

    def _is_another_protocol(self) -> bool:
        attempt = self._attempt
        if attempt is None:
            return self._head is not None and not http.may_be_a_reply(self._media_type)
        if self.job or not isinstance(attempt.framing, EventStream) or attempt.framing.saw_event:
            return False
        return attempt.is_foreign and (
            self._media_type != http.EVENT_STREAM or not attempt.framing.is_between_lines
        )

    def _keep_alive(self, as_event: bool) -> None:
        attempt = self._attempt
        framing = attempt.framing if attempt else EventStream()
        if (
            self._watching
            or not isinstance(framing, EventStream)
            or (attempt and attempt.is_foreign and not framing.saw_event)
        ):
            return
        event = self._writer.keep_alive() if as_event and not self.job else b""
        self.outbox.append(event or framing.comment())

    # Ending early

    def interrupt(self, cause: Exception) -> None:
        """End the reply now, or as soon as its job lets go of it."""
        if self.job:
            self._interruption = self._interruption or cause
            self.actions.append(Signal.CANCEL_JOB)
        elif self.is_open:
            self._fail(cause)

    def _fail(self, cause: Exception) -> None:
        """End the reply for a violation, or for a bug of ours, which harms this reply alone."""
        attempt = self._attempt
        if attempt and isinstance(cause, NotOneDocument):
            self._feed(self._begin(streamed=True), attempt.framing.close(), attempt.now)
            return
        violation = cause if isinstance(cause, Violation) else violation_from(Reason.INTERNAL_ERROR, cause)
        self.limits.report(violation)
        # So far a document is only collected, and one whose head has gone out may yet prove to be a stream.
        if (
            self._head_sent
            and not self._watching
            and not (attempt and (attempt.recognised or attempt.streamed))
        ):
            attempt = self._begin(streamed=True)
        if attempt is None or not (attempt.recognised or self._head_sent):
            self._end_early(FAILED, list(http.refusal(self._dialect, violation)))
            return
        try:
            state, ending = self._ending_for(attempt, violation)
        except Exception as error:
            if violation.reason is not Reason.INTERNAL_ERROR:
                self.limits.report(violation := violation_from(Reason.INTERNAL_ERROR, error))
            state, ending = FAILED, self._error_ending(attempt, violation, None)
        self._end_early(state, ending)

    def _ending_for(self, attempt: Attempt, violation: Violation) -> tuple[ReplyState, list[Output]]:
        assert self._head
        attempt.guard.abandon(violation)
        attempt.write_rest()
        streamed = attempt.streamed
        if attempt.guard.is_error(violation) or not (streamed or attempt.recognised):
            return FAILED, self._error_ending(attempt, violation, self._usage())
        data = b"".join([*attempt.output, self._writer.end(Ending(violation.wire_details(), self._usage()))])
        return TRUNCATED, [http.for_another_body(self._head, None if streamed else len(data)), End(data)]

    def _error_ending(self, attempt: Attempt, violation: Violation, usage: Usage | None) -> list[Output]:
        if not attempt.streamed:
            return list(http.refusal(self._dialect, violation))
        ending = Ending(violation.wire_details(), usage, str(violation))
        assert self._head
        return [http.for_another_body(self._head), End(b"".join([*attempt.output, self._writer.end(ending)]))]

    def _usage(self) -> Usage | None:
        prompt = self._request.prompt_tokens
        return Usage(prompt, self.tokens.total()) if self.tokens and prompt is not None else None

    def _end_early(self, state: ReplyState, ending: list[Output]) -> None:
        if not self._watching:
            unsent = [output for output in ending if not (self._head_sent and isinstance(output, Head))]
            self.actions.append(Stop(unsent, app_has_finished=self._exit is not None))
        self._leave(PASSTHROUGH if self._watching else state)

    def _cannot_read(self, cause: UnguardedCause) -> None:
        try:
            if self._settings.on_unknown == "refuse":
                self.limits.violate(Violation(Reason.UNKNOWN_REPLY))
        except Violation as violation:
            self._fail(violation)
        else:
            self._report_unguarded(cause)
            self.pass_through()

    def _report_unguarded(self, cause: UnguardedCause) -> None:
        if not self.passed_unguarded:
            self.passed_unguarded = True
            self.actions.append(Unguarded(cause, identify_reply(self._first_bytes[:SIGNATURE_BYTES])))

    def pass_through(self) -> None:
        """This response is not a model's reply. Send what has been kept of it, and leave the rest alone."""
        if not self.is_open:
            return
        if self._head and not self._watching:
            self._send_head(self._head)
            kept = self._attempt.framing.close() if self._attempt else self._first_bytes
            self.outbox += [End(kept)] if self._exit is AppExit.ENDED else [kept] if kept else []
        self._leave(PASSTHROUGH)

    def abandon(self) -> None:
        """Nobody is listening any more."""
        if self.is_open:
            self._leave(PASSTHROUGH if self._watching else ABANDONED)

    def _leave(self, state: ReplyState) -> None:
        attempt, self._attempt = self._attempt, None
        self.state = self.state.to(state)
        self._budget.charge(self._evict, 0)
        if attempt:
            self.unknown_events, self.app_ending = attempt.unknown_events, attempt.guard.app_ending
            if attempt.is_foreign and (attempt.unknown_events or self._settings.on_unknown != "refuse"):
                self._report_unguarded(UnguardedCause.UNKNOWN_REPLY)
            elif attempt.unknown_events:
                self.actions.append(Unguarded(UnguardedCause.UNKNOWN_EVENT))
            del self._writer
            if self.job:
                self.actions.append(Signal.CANCEL_JOB)
            else:
                self._steps.clear()
                attempt.guard.free()
        self._first_bytes = b""
