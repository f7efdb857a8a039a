"""Asking the model again within one reply.

An attempt that fails is kept until the next one has begun, so that the reply can still end as it would have.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from guardmw.core.actions import AskAgain, Retried
from guardmw.core.attempt import Attempt
from guardmw.core.context import ReplyContext
from guardmw.core.opening import AppExit
from guardmw.core.retry.preamble import Preamble
from guardmw.dialects.base import Dialect
from guardmw.dialects.body import RequestBody
from guardmw.dialects.continuation import Continuation
from guardmw.events import AppError, Event, Finish, StreamEnd, Usage
from guardmw.violations import MALFORMED_CALL, MISSING_CALL, NAME_CHARACTERS, Fault, Reason, Violation
from guardmw.wire.decoding import TooManyValues
from guardmw.wire.framing import Frame

# After a fault, the finish and the usage are usually a few events away. This is how far we read for them.
DRAIN_SECONDS = 1.0
_DRAIN_BYTES = 256 * 1024
_RUNAWAYS = frozenset(
    {Reason.TOOL_CALL_BYTES, Reason.DEPTH, Reason.WHITESPACE, Reason.REPETITION, Reason.IDENTICAL_CALLS}
)


# A model copies a failed call that it is shown, so these name the fault and quote nothing of the call.
CORRECTIONS: dict[str, str] = {
    MALFORMED_CALL: "{call} was not in the right form{detail}. Write it again, exactly in the required form.",
    MISSING_CALL: "You must answer with a tool call.",
    Reason.INCOMPLETE_CALL: "{call} stopped before its end. Write it again, whole.",
    Reason.INVALID_ARGUMENTS: "{call} had arguments that are not a JSON object{detail}. Write it again.",
    Reason.SCHEMA: "{call} did not fit the tool's schema{detail}. Make the call again, corrected.",
    Reason.TOOL_DENIED: "{call} was refused{detail}. Do not make it again; find another way.",
    Reason.TOOL_CALL_BYTES: "{call} was longer than the limit of {limit} bytes. Make a shorter call.",
    Reason.DEPTH: "{call} was nested more than {limit} levels deep. Make a simpler call.",
    Reason.WHITESPACE: "{call} ran on with whitespace. Write it again, compactly.",
    Reason.REPETITION: "Your reply kept repeating itself. Answer again without repeating.",
    Reason.IDENTICAL_CALLS: "{call} came many times over. Make each call once.",
    Reason.REPEATED_TURNS: "{call} has already given the same result {limit} times. Do something else.",
}


def _correction(fault: Fault) -> str:
    call = f"Your call to {fault.tool[:NAME_CHARACTERS]}" if fault.tool else "Your tool call"
    detail = f": {fault.detail.rstrip('.')}" if fault.detail else ""
    return CORRECTIONS[fault.reason].format(call=call, detail=detail, limit=fault.limit)


class CannotStart(Exception):
    """A later attempt's request is too large to build, or its reply has opened with the app's own error."""


class FailedAttempt:
    """An attempt that has stopped at a fault, and what its app has sent since."""

    def __init__(self, attempt: Attempt, fault: Fault) -> None:
        self.attempt = attempt
        self.fault = fault
        self.exit: AppExit | None = None
        self._tail = bytearray()
        self._final_events: list[Event] = []  # the app's own, after `scan_tail`

    @property
    def held_bytes(self) -> int:
        return self.attempt.held_bytes + len(self._tail)

    def drain(self, data: bytes, app_exit: AppExit | None) -> bool:
        """Keep what the app sends. False once there is no point in waiting for more."""
        self._tail += data
        self.exit = app_exit
        wants_usage = self.attempt.context.request.wants_usage and self.fault.reason not in _RUNAWAYS
        # Without a violation, how the attempt ends decides whether it has failed at all.
        return (wants_usage or not self.fault.violation) and not app_exit and len(self._tail) < _DRAIN_BYTES

    def scan_tail(self, dialect: Dialect, continuation: Continuation) -> None:
        """Find the usage and the endings in all that the guard has not taken."""
        attempt, events = self.attempt, list(self.attempt.waiting_events)
        if attempt.unwritten:
            continuation.note_usage(attempt.unwritten)
        reader = dialect.reader(attempt.context.request, streamed=True)
        rest = attempt.chunk[-_DRAIN_BYTES:] + self._tail[-2 * _DRAIN_BYTES :] if attempt.streamed else b""
        with suppress(RecursionError, Violation):
            for frame in dialect.stream_framing().feed(rest):
                events += (frame.data and reader.read(frame)) or ()
                continuation.note_usage(frame)
        self._final_events = [event for event in events if isinstance(event, Finish | StreamEnd | AppError)]

    @property
    def has_ended(self) -> bool:
        """Whether the app has had its last word, and so has reported all its usage."""
        return any(isinstance(event, StreamEnd) for event in self._final_events)

    @property
    def was_cut_by_the_app(self) -> bool:
        if self.exit is AppExit.RAISED or (self.exit and not self._final_events):
            return True
        return any(
            type(event) is AppError or (type(event) is Finish and event.cut) for event in self._final_events
        )

    def resume(self, was_stopped: bool) -> None:
        """Let the attempt go on from its fault. `was_stopped`: nothing more of it will come."""
        attempt, tail = self.attempt, bytes(self._tail)
        if attempt.exit:  # it had been given all of its reply before the fault
            return
        if self.exit:  # the app left while we drained it
            attempt.feed_later(tail, self.exit)
        elif not was_stopped:  # the app goes on sending
            attempt.feed_later(tail, None)
        elif self._final_events:  # we stopped the app after its finish
            attempt.feed_later(tail, AppExit.ENDED)
        else:  # we stopped it in mid-reply
            attempt.feed_later(tail, None)
            attempt.steps.add_last(partial(_cut_short, self.fault.tool))


class Retries:
    """Decides whether to ask again and with what, and joins the attempts into one reply."""

    def __init__(self, dialect: Dialect, context: ReplyContext) -> None:
        self._dialect = dialect
        self._usage_marker = dialect.usage_marker
        self._context = context
        self.body = b""  # the request that the app took; empty if it may not be asked again
        self._corrections: list[str] = []
        self._counted: Usage | None = None  # for a failed attempt that did not get to report its own
        self._continuation = Continuation(dialect)
        self._preamble = Preamble()

    @property
    def held_bytes(self) -> int:
        return len(self.body) + self._preamble.held_bytes

    def fault_in(self, cause: Exception) -> Fault | None:
        """What the model is to put right, if this is a trip that a retry may avoid."""
        if isinstance(cause, Violation) and cause.is_retryable and cause.reason in CORRECTIONS:
            return Fault.of(cause) if self._context.attempts.may_retry else None
        return None

    def ask_again(self, failed: FailedAttempt) -> AskAgain | None:
        """None if the fault may be only an effect of the app's own token limit or error."""
        fault, guard, number = failed.fault, failed.attempt.guard, self._context.attempts.number + 1
        failed.scan_tail(self._dialect, self._continuation)
        if failed.was_cut_by_the_app and not fault.violation:
            return None
        self._counted = None if failed.has_ended else guard.counted_usage()
        self._corrections.append(_correction(fault))
        self._context.tally.fail(fault.reason, fault.tool)
        self._context.emit(Retried(fault, number, guard.held_names()))
        note = " ".join(["Note: your previous reply was discarded.", *dict.fromkeys(self._corrections)])
        build = partial(_with_note, self._dialect, self.body, note)
        return AskAgain(number, build, len(self.body), app_has_finished=failed.exit is not None)

    def begin(self, earlier: Attempt, events: Sequence[Event]) -> bytes:
        if any(isinstance(event, AppError) for event in events):
            raise CannotStart
        earlier.free()
        self._context.attempts.begin_next()
        self._continuation.start_over(self._counted)
        self._preamble.start_over()
        return earlier.writer.start_over(self._continuation.earlier_usage)

    def edit(self, frame: Frame | None, events: list[Event], streamed: bool) -> None:
        if frame and not (
            self._continuation.needs_only_usage
            and (frame.is_routine or frame.raw.find(self._usage_marker) < 0)  # `in` is slow on bytes
        ):
            self._continuation.edit(frame)
        if events and streamed:
            self._preamble.edit(events)

    def free(self) -> None:
        self.body = b""


def _cut_short(tool: str | None) -> None:
    raise Violation(
        Reason.INCOMPLETE_CALL, tool=tool, detail="the model was stopped and could not be asked again"
    )


def _with_note(dialect: Dialect, body: bytes, note: str) -> bytes:
    try:
        return dialect.with_note(RequestBody(body), note)
    except TooManyValues:  # BACKEND has added the last few
        raise CannotStart from None
