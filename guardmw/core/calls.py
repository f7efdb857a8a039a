"""A choice's calls, from their first sign until they are sent or withheld.

Only an approved call is sent, except that RELEASE=stream sends pieces of a named call as they pass.
"""

from collections import Counter, deque
from hashlib import blake2b

import msgspec

from guardmw.buffer import TextBuffer, utf8_size
from guardmw.core.actions import SentCall
from guardmw.core.jobs import SchemaJob
from guardmw.core.limits import Limits
from guardmw.core.steps import Steps
from guardmw.dialects.jsonio import loads
from guardmw.events import RECORD_BYTES, Call, CallDelta, Event
from guardmw.parsers.events import CallStats
from guardmw.parsers.scanner import InvalidJSON, ObjectScanner
from guardmw.states import CallState
from guardmw.violations import Reason, Violation

OPEN, NAMED, COMPLETE, CHECKING, APPROVED, SENT, WITHHELD, MALFORMED = CallState

TWICE_UNDER_ONE_ID = "the app sent it twice under one id"

_SCHEMA_SECONDS = 30.0  # even with PARSE_TIMEOUT off, a client's schema must not keep a worker for good
_MAX_NORMALISED = 256 * 1024  # decoding more would keep the GIL from the loop for too long
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def fingerprint(name: str, arguments: str) -> bytes:
    """Equal for two calls that differ at most in spacing, escapes or the order of keys."""
    data = arguments.encode(errors="surrogatepass")
    if len(data) <= _MAX_NORMALISED:
        try:  # noqa: SIM105
            data = _encode_sorted(msgspec.json.decode(data))
        except (ValueError, msgspec.DecodeError, RecursionError):
            pass
    return blake2b(name.encode(errors="surrogatepass") + b"\0" + data, digest_size=16).digest()


class HeldCall:
    """What the guard keeps of one call."""

    __slots__ = (
        *("_limits", "arguments", "call", "checked_as", "fingerprint", "invalid"),
        *("partly_sent", "scanner", "size_limit", "stats"),
    )

    def __init__(self, call: Call, limits: Limits, scan: bool) -> None:
        self.call = call
        self.arguments = TextBuffer()
        self.stats = CallStats()
        self.size_limit = limits.call_bytes()
        self.scanner = ObjectScanner(self.stats) if scan else None
        self.checked_as: tuple[str, str | None] = ("", None)  # the name and namespace that policy has passed
        self.partly_sent = False
        self.invalid = False  # only while invalid_arguments is shadowed
        self.fingerprint = b""  # from CHECKING on
        self._limits = limits

    def move(self, state: CallState) -> None:
        self.call.state = self.call.state.to(state)

    @property
    def is_blank(self) -> bool:
        return self.scanner is not None and not self.scanner.started

    def scan(self, fragment: str) -> str:
        """Check and keep a fragment that no built-in parser vouches for. Return it fit to send."""
        self.stats.size += len(fragment) if fragment.isascii() else utf8_size(fragment)
        if self.scanner:
            limits = self._limits
            began = limits.stopwatch()
            try:
                fragment = self.scanner.feed(fragment)
            except InvalidJSON as error:
                self.check_limits()  # a limit that was passed first wins, however the text was chunked
                self.mark_invalid(str(error))
            limits.parse_seconds += limits.stopwatch() - began
        self.arguments.write(fragment)
        self.check_growth(self.stats)
        return fragment

    def check_growth(self, stats: CallStats) -> None:
        limits = self._limits
        if stats.size > self.size_limit or stats.depth > limits.depth or stats.whitespace > limits.whitespace:
            limits.check_call(stats, self.size_limit, self.call.name)

    def start_over(self) -> None:
        self.arguments.clear()
        self.scanner = ObjectScanner(self.stats)

    def check_limits(self) -> None:
        self._limits.check_call(self.stats, self.size_limit, self.call.name)

    def mark_invalid(self, cause: str) -> None:
        self._limits.violate(Violation(Reason.INVALID_ARGUMENTS, tool=self.call.name or None, detail=cause))
        self.scanner, self.invalid = None, True


class _Duplicates:
    """Tells a call that a server has sent twice from two calls that are merely equal."""

    def __init__(self) -> None:
        self._by_id: set[tuple[str | None, bytes]] = set()
        self._ids: set[str | None] = set()
        self._fingerprints: dict[Call, bytes] = {}
        # Approved calls that have had no twin yet, apart by whether they were parsed from text.
        self._single: dict[bool, Counter[bytes]] = {}

    def may_repeat(self, call: Call) -> bool:
        has_other_form = (not call.is_from_text) in self._single
        return has_other_form or bool(call.copy_of) or (call.id is not None and call.id in self._ids)

    def add(self, call: Call, fingerprint: bytes) -> str | None:
        """Remember a call, and say in what way it repeats an earlier one, if it does."""
        in_text = call.is_from_text
        self._fingerprints[call] = fingerprint
        if call.copy_of and self._fingerprints.get(call.copy_of) == fingerprint:
            return "the app sent it both in deltas and in a message"
        if call.id and not in_text:
            if (call.id, fingerprint) in self._by_id:
                return TWICE_UNDER_ONE_ID
            self._by_id.add((call.id, fingerprint))
            self._ids.add(call.id)
        if (twins := self._single.get(not in_text)) and twins[fingerprint]:
            twins[fingerprint] -= 1
            return "the app sent it both as text and structured"
        self._single.setdefault(in_text, Counter())[fingerprint] += 1
        return None


class CallQueue:
    """Checks one choice's calls, and sends them in the order in which they began."""

    def __init__(self, choice: int, limits: Limits, steps: Steps, release: str, passed: list[Event]) -> None:
        self.choice = choice
        self.limits = limits
        self.steps = steps
        self.passed = passed  # the guard's list
        self.opened = 0
        self.left_out = 0
        self.sent = 0
        self._all_or_none = release == "reply"
        self._waits_for_finish = self._all_or_none or limits.request.may_fall_back
        self._sends_pieces = release == "stream" and not self._waits_for_finish
        self._queue: deque[HeldCall] = deque()
        self._approved_bytes = 0  # of the calls in the queue
        self._unapproved: dict[HeldCall, None] = {}
        self._duplicates = _Duplicates()
        self._has_exclusive = False
        self._last_fingerprint = b""
        self._identical = 0

    @property
    def held_bytes(self) -> int:
        text = self._approved_bytes + sum(held.arguments.size for held in self._unapproved)
        return text + RECORD_BYTES * max(self.opened - 1, 0)

    @property
    def is_empty(self) -> bool:
        return not self._queue

    def open(self, call: Call, scan: bool) -> HeldCall:
        held = HeldCall(call, self.limits, scan)
        self._queue.append(held)
        self._unapproved[held] = None
        self.opened += 1
        self.limits.check(Reason.TOOL_CALLS, self.opened, self.limits.settings.max_tool_calls, call.name)
        return held

    def check_name(self, held: HeldCall) -> None:
        """Apply the rules that depend on the tool's name, if that is new."""
        call = held.call
        if (call.name, call.namespace) != held.checked_as:
            self.limits.check_policy(call)
            held.checked_as = call.name, call.namespace
            held.size_limit = self.limits.call_bytes(call)
        if call.state is OPEN:
            held.move(NAMED)

    def start_sending(self, held: HeldCall) -> None:
        """Under RELEASE=stream, let the client follow a named call, unless it may have to be left out."""
        call = held.call
        if not self._sends_pieces or held.partly_sent or call.state is not NAMED or not call.name:
            return
        is_converted = call.free_text and call.is_from_text
        if not (is_converted or self._duplicates.may_repeat(call) or (call.exclusive and self.opened > 1)):
            held.partly_sent = True
            self.passed.append(CallDelta(call, held.arguments.read(), first=True, last=False))

    def send_piece(self, held: HeldCall, fragment: str) -> None:
        if held.partly_sent and fragment:
            self.passed.append(CallDelta(held.call, fragment, first=False, last=False))

    def cancel(self, held: HeldCall) -> None:
        """Forget a call that turned out to be text."""
        if held.partly_sent:
            raise Violation(Reason.INVALID_ARGUMENTS, tool=held.call.name, detail="the call is malformed")
        if held.call.state is not WITHHELD:
            self._remove(held, MALFORMED)
            self.opened -= 1

    def leave_out(self, held: HeldCall, cause: str) -> None:
        """Withhold one call and go on with the reply."""
        if held.partly_sent:
            raise Violation(Reason.INCOMPLETE_CALL, tool=held.call.name, detail=cause)
        self.limits.note_withheld(held.call.name, cause)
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

    def approve(self, held: HeldCall) -> None:
        """Nothing more of a call is coming. Make the checks that need all of it, and send what may go."""
        limits, call = self.limits, held.call
        if not call.name:
            held.mark_invalid("the call has no name")
        self.check_name(held)
        if call.state is NAMED:
            held.move(COMPLETE)
        held.move(CHECKING)
        if held.is_blank:
            self.send_piece(held, held.scan("{}"))
        held.check_limits()
        if call.free_text and call.is_from_text:
            _unwrap_free_text(held)
        arguments = held.arguments.read()
        held.fingerprint = fingerprint(call.name, arguments)
        self._count_identical(held)

        if cause := self._duplicates.add(call, held.fingerprint):
            self._identical -= 1
            self.leave_out(held, cause)
        elif call.exclusive and self._has_exclusive:
            limits.check(Reason.TOOL_CALLS, seen=2, limit=1, tool=call.name)
            self.leave_out(held, "the reply has room for one call only")  # clients would join their names
        else:
            self._has_exclusive |= call.exclusive
            job = self._schema_job(held, arguments)
            if job:
                self.steps.wait_for(job)
            self.steps.then(self._accept, held, job)

    def _count_identical(self, held: HeldCall) -> None:
        self._identical = self._identical + 1 if held.fingerprint == self._last_fingerprint else 1
        self._last_fingerprint = held.fingerprint
        limit = self.limits.settings.max_identical_calls
        self.limits.check(Reason.IDENTICAL_CALLS, self._identical, limit, held.call.name)

    def _schema_job(self, held: HeldCall, arguments: str) -> SchemaJob | None:
        call, settings, request = held.call, self.limits.settings, self.limits.request
        tool = request.tools.get(call.name)
        if not (settings.validate_arguments and tool) or call.free_text or held.invalid:
            return None
        schema = b"" if call.namespace in request.toolsets else tool.schemas.get(call.namespace, tool.schema)
        return SchemaJob(schema, arguments, settings.parse_timeout or _SCHEMA_SECONDS) if schema else None

    def _accept(self, held: HeldCall, job: SchemaJob | None) -> None:
        if job and job.fault:
            self.limits.violate(Violation(Reason.SCHEMA, tool=held.call.name, detail=job.fault))
        held.move(APPROVED)
        del self._unapproved[held]
        self._approved_bytes += held.arguments.size
        self._send_approved()

    def _send_approved(self) -> None:
        while not self._waits_for_finish and self._queue and self._queue[0].call.state is APPROVED:
            self._send(self._queue.popleft())

    def drain(self, whole_reply: bool) -> list[HeldCall]:
        """Send what may go now that the choice is over, and return the calls that may not."""
        may_go = not self._all_or_none or (whole_reply and not self._unapproved)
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
        self._approved_bytes -= held.arguments.size
        held.arguments.clear()
        self.passed.append(
            CallDelta(call, "" if held.partly_sent else arguments, not held.partly_sent, last=True)
        )
        self.limits.emit(SentCall(call.choice, call.name, arguments, held.stats.size))

    def free(self) -> None:
        for held in self._queue:
            held.arguments.clear()


def _unwrap_free_text(held: HeldCall) -> None:
    """A model writes a custom tool's call like any other, with the text as its only argument."""
    arguments = loads(held.arguments.read().encode(errors="backslashreplace"))
    values = list(arguments.values()) if isinstance(arguments, dict) else []
    if len(values) == 1 and isinstance(values[0], str):
        held.arguments.clear()
        held.arguments.write(values[0])
