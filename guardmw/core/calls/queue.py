"""A choice's calls, from their first sign until they are sent or withheld.

Only an approved call is sent, except that RELEASE=stream sends pieces of a named call as they pass.
"""

from collections import deque
from enum import Enum, auto

from guardmw.core.actions import SentCall
from guardmw.core.calls import checks, policy, repairs, stand_ins
from guardmw.core.calls.duplicates import EarlierCalls
from guardmw.core.calls.held import (
    APPROVED,
    CHECKING,
    COMPLETE,
    MALFORMED,
    NAMED,
    OPEN,
    PARTIAL_BYTES,
    SENT,
    WITHHELD,
    HeldCall,
)
from guardmw.core.calls.stand_ins import HandBack, Malformed
from guardmw.core.context import ReplyContext
from guardmw.core.retry import faults
from guardmw.core.steps import Obstacles, Steps
from guardmw.dialects.base import Dialect
from guardmw.events import RECORD_BYTES, Call, CallDelta, Event
from guardmw.parsers.fingerprint import fingerprint
from guardmw.settings import Settings
from guardmw.states import CallState
from guardmw.violations import Fault, Reason, Violation
from guardmw.wire.jsonio import load_text

_MAX_MALFORMED = 8


class Release(Enum):
    """RELEASE, as it applies to one attempt."""

    PIECES = auto()  # of a named call, as they pass
    EACH_CALL = auto()  # once it is approved
    AT_FINISH = auto()  # the approved calls, when their choice ends
    ALL_OR_NONE = auto()  # then too, but only if the choice is whole


PIECES, EACH_CALL, AT_FINISH, ALL_OR_NONE = Release


def release_for(settings: Settings, dialect: Dialect, streamed: bool, may_be_voided: bool) -> Release:
    """`may_be_voided`: a retry or a fallback model may yet replace the attempt's calls."""
    asked = settings.release if settings.release in dialect.releases else "call"
    if asked == "reply":
        return ALL_OR_NONE
    if may_be_voided:
        return AT_FINISH
    may_change = settings.repair or settings.on_call is not None
    return PIECES if asked == "stream" and streamed and not may_change else EACH_CALL


class CallQueue:
    """Checks one choice's calls, and sends them in the order in which they began."""

    def __init__(
        self, choice: int, context: ReplyContext, steps: Steps, release: Release, passed: list[Event]
    ) -> None:
        self.choice = choice
        self.context = context
        self.steps = steps
        self.passed = passed  # `Guard.passed`, which the writer reads
        self.opened = 0
        self.left_out = 0
        self.sent = 0
        self.handed_back: Violation | None = None  # the first fault that got a stand-in
        self.malformed: list[Malformed] = []  # those that the model has not corrected
        self._release = release
        self._queue: deque[HeldCall] = deque()
        self._approved_bytes = 0  # of the calls in the queue
        self._unapproved: dict[HeldCall, None] = {}
        self._earlier = EarlierCalls()

    @property
    def held_bytes(self) -> int:
        size = self._approved_bytes + (RECORD_BYTES * (self.opened - 1) if self.opened else 0)
        for held in self._unapproved:
            size += held.arguments.size
        return size

    @property
    def is_empty(self) -> bool:
        return not self._queue

    @property
    def names(self) -> list[str]:
        return [held.call.tool for held in self._queue]

    @property
    def first_unapproved(self) -> Call | None:
        return next((held.call for held in self._unapproved), None)

    def open(self, call: Call, scan: bool) -> HeldCall:
        held = HeldCall(call, self.context, scan)
        self._queue.append(held)
        self._unapproved[held] = None
        self.opened += 1
        self.context.tally.open(call)
        self.context.check(Reason.TOOL_CALLS, self.opened, self.context.settings.max_tool_calls, call.name)
        return held

    def check_name(self, held: HeldCall) -> None:
        """Apply the rules that depend on the tool's name, if that is new."""
        call = held.call
        if (call.name, call.namespace) != held.checked_as:
            if self.context.settings.repair:
                repairs.repair_name(held)
            if denial := policy.find_denial(self.context, call):
                held.fail(denial)
            held.checked_as = call.name, call.namespace
            held.size_limit = policy.size_limit(self.context.settings, call)
            held.check_name_length()
        if call.state is OPEN:
            held.move(NAMED)

    def start_sending(self, held: HeldCall) -> None:
        """Under RELEASE=stream, let the client follow a named call, unless it may have to be left out."""
        call = held.call
        if self._release is not PIECES or held.partly_sent or call.state is not NAMED or not call.name:
            return
        if held.fault:
            return
        is_converted = call.free_text and call.is_from_text
        if not (is_converted or self._earlier.may_repeat(call) or (call.exclusive and self.opened > 1)):
            held.partly_sent = True
            self.passed.append(CallDelta(call, held.arguments.read(), first=True, last=False))

    def send_piece(self, held: HeldCall, fragment: str) -> None:
        if held.partly_sent and fragment:
            self.passed.append(CallDelta(held.call, fragment, first=False, last=False))

    def drop_malformed(self, held: HeldCall) -> None:
        """Forget a call that turned out to be text, or another call."""
        if held.partly_sent:
            raise Violation(Reason.INVALID_ARGUMENTS, tool=held.call.tool, detail="the call is malformed")
        if held.call.state is not WITHHELD:
            self._remove(held, MALFORMED)
            self.opened -= 1
            self.context.tally.forget(held.call)

    def note_malformed(self, call: Call, cause: str, text: str, hint: str | None = None) -> None:
        """A call has gone out as text, or the app has dropped it. The choice's finish hands that back."""
        context = self.context
        context.tally.malformed(call, hint)
        is_wanted = context.hand_back is not HandBack.NEVER and context.enforces(Reason.INVALID_ARGUMENTS)
        if is_wanted and len(self.malformed) < _MAX_MALFORMED:
            self.malformed.append(Malformed.of(call, cause, text))

    def leave_out(self, held: HeldCall, cause: str) -> None:
        """Withhold one call and go on with the reply."""
        if held.partly_sent:
            raise Violation(Reason.INCOMPLETE_CALL, tool=held.call.tool, detail=cause)
        self.context.note_withheld(held.call.tool, cause)
        self.context.tally.forget(held.call)
        self.left_out += 1
        self._remove(held, WITHHELD)

    def leave_out_all(self, cause: str) -> None:
        while self._queue:
            self.leave_out(self._queue[-1], cause)

    def mark_cut(self, held: HeldCall) -> None:
        """The app says that a call is cut. It keeps its place, to be named when the choice ends."""
        if held in self._unapproved:
            held.move(WITHHELD)

    def mark_unfinished_as_cut(self) -> None:
        for held in self._unapproved:
            if not held.call.is_finished:
                held.move(WITHHELD)

    def is_queued(self, held: HeldCall) -> bool:
        return held in self._unapproved or held.call.state is APPROVED

    def _remove(self, held: HeldCall, state: CallState) -> None:
        self._approved_bytes -= held.arguments.size if held.call.state is APPROVED else 0
        self._unapproved.pop(held, None)
        if self._queue[-1] is held:
            self._queue.pop()
        else:
            self._queue.remove(held)
        held.arguments.clear()
        if held.call.state is not state:
            held.move(state)
        self._send_approved()

    def begin_checks(self, held: HeldCall) -> None:
        """Nothing more of a call is coming. Make the checks that need all of it, and send what may go."""
        call = held.call
        if not call.name:
            held.mark_invalid("the call has no name")
        self.check_name(held)
        if call.state is NAMED:
            held.move(COMPLETE)
        held.move(CHECKING)
        if held.is_blank:
            self.send_piece(held, held.scan("{}"))
        held.check_limits()
        self.steps.then(self.steps.run, self._check(held))

    def _check(self, held: HeldCall) -> Obstacles:
        """Approve a call. For a fault, try in turn: a retry, a stand-in, and ending the reply."""
        call, context = held.call, self.context
        if held.syntax_error:
            yield from repairs.repair_syntax(held)
        if call.free_text and call.is_from_text:
            _unwrap_free_text(held)
        held.fingerprint = fingerprint(call.name, held.arguments.read())
        if context.settings.repair:
            yield from repairs.repair_values(held)
        if cause := self._earlier.add(held):
            self.leave_out(held, cause)
            return
        if held.repairs:
            repairs.report(held)
        tool = call.tool
        yield from checks.check_whole_call(held)
        if held.fault is None:
            if context.attempts.wants_faults:
                for obstacle in faults.in_call(held, tool):
                    if isinstance(obstacle, Fault):
                        context.tally.blame(call, obstacle.reason, None)
                    yield obstacle
            self._approve(held)
        elif context.hands_back(held.fault):
            if context.attempts.wants_faults:
                yield Fault.of(held.fault, is_resumable=True)
            self._replace(held, held.fault)
        else:
            raise held.fault

    def _replace(self, held: HeldCall, fault: Violation) -> None:
        fault.withheld, fault.arguments = (held.call.tool,), held.arguments.head(PARTIAL_BYTES)
        self._queue.insert(self._queue.index(held), self._stand_in(held.call, fault, was_cut=False))
        self._remove(held, WITHHELD)
        self.report_handed_back(fault)

    def send_stand_in(self, withheld: Call, fault: Violation, was_cut: bool) -> bool:
        """For a choice that is closed. False if the request leaves no room for another call."""
        request = self.context.request
        if self.sent and (request.legacy_functions or not request.parallel_calls):
            return False
        self._send(self._stand_in(withheld, fault, was_cut))
        return True

    def _stand_in(self, withheld: Call, fault: Violation, was_cut: bool) -> HeldCall:
        call, arguments = stand_ins.make(self.context.request, withheld, fault, was_cut)
        self.context.tally.blame(withheld, fault.reason, fault.hint)
        call.state, held = APPROVED, HeldCall(call, self.context, scan=False)
        self._approved_bytes += held.arguments.write(arguments)
        fault.hint = "; ".join(filter(None, (fault.hint, "handed back to the agent")))
        return held

    def report_handed_back(self, fault: Violation) -> None:
        """The first fault is the choice's trip."""
        if self.handed_back:
            self.context.note_withheld(fault.tool, f"{fault.reason}: {fault.detail_with_hint}")
        else:
            self.handed_back = fault
            self.context.report_trip(fault)

    def _approve(self, held: HeldCall) -> None:
        if self.malformed:
            tool, arguments = held.call.tool, held.arguments.read()
            for corrected in [one for one in self.malformed if one.is_corrected_by(tool, arguments)]:
                self.malformed.remove(corrected)
                self.context.tally.forget(corrected.call)
        held.move(APPROVED)
        del self._unapproved[held]
        self._approved_bytes += held.arguments.size
        self._send_approved()

    def _send_approved(self) -> None:
        while self._release in (EACH_CALL, PIECES) and self._queue and self._queue[0].call.state is APPROVED:
            self._send(self._queue.popleft())

    def close(self, whole_reply: bool) -> list[HeldCall]:
        """Send what may go now that the choice is over, and return the calls that may not."""
        if self._release is ALL_OR_NONE and (self.handed_back or self.malformed):
            for held in [held for held in self._queue if held.call.state is APPROVED]:
                if not held.call.stands_in_for:
                    self.leave_out(held, "under RELEASE=reply, another call has failed")
        may_go = self._release is not ALL_OR_NONE or (whole_reply and not self._unapproved)
        kept = []
        while self._queue:
            held = self._queue.popleft()
            if may_go and held.call.state is APPROVED:
                self._send(held)
            else:
                kept.append(held)
        self._unapproved, self._approved_bytes = {}, 0
        return kept

    def _send(self, held: HeldCall) -> None:
        call, arguments = held.call, held.arguments.read()
        held.move(SENT)
        self.sent += 1
        self.context.tally.send(call, held.repairs)
        self._approved_bytes -= held.arguments.size
        held.arguments.clear()
        is_first, is_stand_in = not held.partly_sent, bool(call.stands_in_for)
        self.passed.append(CallDelta(call, arguments if is_first else "", is_first, last=True))
        self.context.emit(SentCall(call.choice, call.tool, arguments, held.stats.size, is_stand_in))

    def free(self) -> None:
        for held in self._queue:
            held.arguments.clear()


def _unwrap_free_text(held: HeldCall) -> None:
    """A model writes a custom tool's call like any other, with the text as its only argument."""
    arguments = load_text(held.arguments.read())
    values = list(arguments.values()) if isinstance(arguments, dict) else []
    if len(values) == 1 and isinstance(values[0], str):
        held.replace_arguments(values[0])
