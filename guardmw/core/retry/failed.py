"""An attempt that has failed. It is kept until the next has begun, so that it can still end the reply."""

from contextlib import suppress
from functools import partial

from guardmw.core.attempt import Attempt
from guardmw.core.opening import AppExit, Opening
from guardmw.dialects.base import Binding, Dialect
from guardmw.dialects.continuation import Continuation
from guardmw.dialects.parser_errors import has_parser_error
from guardmw.events import AppError, Event, Finish, StreamEnd
from guardmw.violations import STALLS, Fault, Reason, Violation

# After a fault, the finish and the usage are usually a few events away. This is how far we read for them.
DRAIN_SECONDS = 1.0
_DRAIN_BYTES = 256 * 1024
_FAR_FROM_THE_END = STALLS | {
    *(Reason.TOOL_CALL_BYTES, Reason.DEPTH, Reason.WHITESPACE, Reason.REPETITION, Reason.IDENTICAL_CALLS)
}


class FailedAttempt:
    """An attempt that has stopped at a fault, and what its app has sent since."""

    def __init__(self, attempt: Attempt, fault: Fault, opening: Opening | None) -> None:
        self.attempt = attempt
        self.fault = fault
        self.opening = opening
        self.exit: AppExit | None = None
        self._tail = bytearray()
        self._final_events: list[Event] = []  # the app's own, after `scan_tail`
        self._has_failed_otherwise = False  # the server's error or filter has ended it
        self._has_run_tool = False  # in the tail

    @property
    def held_bytes(self) -> int:
        frame = self.attempt.unwritten  # of a reply that is not streamed, this is the whole
        return self.attempt.held_bytes + len(self._tail) + (len(frame.raw) if frame else 0)

    def drain(self, data: bytes, app_exit: AppExit | None) -> bool:
        """Keep what the app sends. False once there is no point in waiting for more."""
        self._tail += data
        self.exit = app_exit
        wants_usage = self.attempt.context.request.wants_usage and self.fault.reason not in _FAR_FROM_THE_END
        # A fault with no violation may be only the effect of a server error, which the ending would show.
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
                events += (read := (frame.data and reader.read(frame)) or ())
                continuation.note_usage(frame)
                if any(type(event) is AppError for event in read):
                    self._has_failed_otherwise |= not has_parser_error(dialect, frame)
        self._has_failed_otherwise |= any(type(event) is Finish and event.is_refusal for event in events)
        self._has_run_tool = reader.binding() is Binding.SERVER_TOOL
        self._final_events = [event for event in events if isinstance(event, Finish | StreamEnd | AppError)]

    @property
    def has_ended(self) -> bool:
        """Whether the app has had its last word, and so has reported all its usage."""
        return any(isinstance(event, StreamEnd) for event in self._final_events)

    def why_not_again(self) -> str | None:
        """Why the model must not be asked again, or None. Call `scan_tail` first."""
        if self._has_failed_otherwise and not self.fault.violation:  # which may have caused the fault
            return "the server has refused or failed"
        return Binding.SERVER_TOOL if self._has_run_tool else self.attempt.reader.binding()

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


def _cut_short(tool: str | None) -> None:
    raise Violation(
        Reason.INCOMPLETE_CALL, tool=tool, detail="the model was stopped and could not be asked again"
    )
