"""One call, as the guard keeps it until it is sent or withheld."""

from guardmw.buffer import TextBuffer, utf8_size
from guardmw.core.actions import RepairedCall
from guardmw.core.calls import policy
from guardmw.core.context import ReplyContext, hint_for
from guardmw.events import Call
from guardmw.parsers.events import CallStats, RepairKind
from guardmw.parsers.repair.syntax import could_repair_json
from guardmw.parsers.scanner import InvalidJSON, ObjectScanner
from guardmw.states import CallState
from guardmw.violations import NAME_CHARACTERS, Reason, Violation

OPEN, NAMED, COMPLETE, CHECKING, APPROVED, SENT, WITHHELD, MALFORMED = CallState

INLINE_REPAIR_BYTES = 2048  # repairing more would keep the event loop waiting
PARTIAL_BYTES = 16384  # of a withheld call, for Trip.partial_arguments
_EMPTY_BYTES = 16  # of `{}` with any usual spacing


class HeldCall:
    """What the guard keeps of one call."""

    __slots__ = (
        *("arguments", "call", "checked_as", "fault", "fingerprint", "invalid", "context"),
        *("partly_sent", "previewed", "repairs", "scanner", "size_limit", "stats", "syntax_error"),
    )

    def __init__(self, call: Call, context: ReplyContext, scan: bool) -> None:
        self.call = call
        self.arguments = TextBuffer()
        self.stats = CallStats()
        self.size_limit = policy.size_limit(context.settings)
        # None for free text and for our own parsers' calls, and from a `syntax_error` or `invalid` on.
        self.scanner = ObjectScanner(self.stats) if scan else None
        self.checked_as: tuple[str, str | None] = ("", None)  # the name and namespace that policy has passed
        self.partly_sent = False
        self.previewed = 0  # bytes of `ArgumentsPreview` so far
        self.invalid = False  # its arguments are not JSON, and that has not ended the reply
        self.fault: Violation | None = None  # to be acted on at its end
        self.syntax_error: str | None = None  # while a repair may yet make the arguments JSON
        self.repairs: frozenset[RepairKind] = frozenset()  # that have been made
        self.fingerprint = b""  # from CHECKING on
        self.context = context

    def move(self, state: CallState) -> None:
        self.call.state = self.call.state.to(state)

    @property
    def is_blank(self) -> bool:
        return self.scanner is not None and not self.scanner.started

    @property
    def is_empty(self) -> bool:
        """Whether its arguments are blank, or an object with no members."""
        is_short = self.scanner is not None and self.arguments.size <= _EMPTY_BYTES
        return is_short and "".join(self.arguments.read().split()) in ("", "{}")

    def scan(self, fragment: str) -> str:
        """Validate and store a fragment from the app or a custom parser. Return the text to send."""
        self.stats.size += len(fragment) if fragment.isascii() else utf8_size(fragment)
        if self.scanner:
            context = self.context
            began = context.stopwatch()
            try:
                fragment = self.scanner.feed(fragment)
            except InvalidJSON as error:
                self.check_limits()  # a limit that was passed first wins, however the text was chunked
                self._take_syntax_error(str(error), fragment)
            context.parse_seconds += context.stopwatch() - began
        self.arguments.write(fragment)
        self.check_growth(self.stats)
        return fragment

    def _take_syntax_error(self, cause: str, fragment: str) -> None:
        if RepairKind.SYNTAX not in self.context.settings.repair:
            is_short = self.stats.size <= INLINE_REPAIR_BYTES
            could_repair = is_short and could_repair_json(self.arguments.read() + fragment)
            self.mark_invalid(cause, could_repair)
        elif self.call.is_finished:
            self.mark_invalid(cause)
        else:
            self.scanner, self.syntax_error = None, cause

    def replace_arguments(self, arguments: str) -> None:
        self.arguments.clear()
        self.arguments.write(arguments)

    def report_late_repair(self, kind: RepairKind) -> None:
        """For a slip that shows only after the call has passed its checks."""
        self.repairs |= {kind}
        self.context.tally.repair_late(self.call, kind)
        self.context.emit(RepairedCall(self.call.tool, kind))

    def check_growth(self, stats: CallStats) -> None:
        context, limit = self.context, self.size_limit
        if stats.size > limit or stats.depth > context.depth or stats.whitespace > context.whitespace:
            context.check_call(stats, limit, self.call.tool)

    def reset_arguments(self) -> None:
        self.arguments.clear()
        self.scanner = ObjectScanner(self.stats)

    def check_limits(self) -> None:
        self.context.check_call(self.stats, self.size_limit, self.call.tool)

    def check_name_length(self) -> None:
        """A name that comes in pieces could grow without end, and policy reads all of it at each piece."""
        call = self.call
        limit = self.size_limit if call.renamed_to else NAME_CHARACTERS  # a repair found values in the name
        if len(call.name) > limit and call.name not in self.context.request.tools:
            detail = "the tool's name is too long"
            self.context.violate(Violation(Reason.TOOL_CALL_BYTES, limit, len(call.name), call.tool, detail))

    def mark_invalid(self, cause: str, could_repair: bool = False) -> None:
        tool, hint = self.call.tool or None, hint_for(RepairKind.SYNTAX) if could_repair else None
        self.fail(Violation(Reason.INVALID_ARGUMENTS, tool=tool, detail=cause, hint=hint))
        self.scanner, self.invalid = None, True

    def fail(self, violation: Violation) -> None:
        """A check has failed. The call is read to its end if it may be handed back, or is being captured."""
        context = self.context
        context.tally.blame(self.call, violation.reason, violation.hint)
        reads_on = context.hands_back(violation) or context.settings.capture_dir
        is_held = self.call.state in (OPEN, NAMED, COMPLETE, CHECKING) and not self.partly_sent
        if reads_on and is_held and context.enforces(violation.reason):
            self.fault = self.fault or violation
        else:
            context.violate(violation)
