"""What all the parts of one reply share, and the one rule for what happens when a limit is broken."""

import math
from collections.abc import Callable
from functools import cached_property

from guardmw.core.actions import Report, UnparsedCall
from guardmw.core.calls import stand_ins
from guardmw.core.calls.stand_ins import HandBack
from guardmw.core.calls.tally import Tally
from guardmw.core.retry.attempts import Attempts
from guardmw.parsers.events import CallStats, RepairKind
from guardmw.parsers.names import DeclaredNames
from guardmw.request import Request
from guardmw.settings import Settings, or_infinity, shadows_all
from guardmw.violations import FATAL, LogNote, Reason, Violation

_MAX_NOTES = 16  # for one reply, so that a model cannot flood the log

Peaks = dict[Reason, tuple[float, float | None]]  # how near each limit came: (seen, limit)
GetRequestId = Callable[[], str | None]  # asked each time, since the app's head may bring another id


class ReplyContext:
    """The settings, the request, and `emit` for reports. `check` compares a figure with its limit."""

    def __init__(
        self,
        settings: Settings,
        request: Request,
        emit: Callable[[Report], None],
        request_id: GetRequestId,
        stopwatch: Callable[[], float] = float,
    ) -> None:
        self.settings = settings
        self.request = request
        self.emit = emit
        self.request_id = request_id
        self.stopwatch = stopwatch
        self.depth = or_infinity(settings.max_depth)
        self.whitespace = or_infinity(settings.max_whitespace_run)
        self.parse_seconds = 0.0  # whoever runs a parser adds to this
        self.attempts = Attempts()
        self.tally = Tally(request, self.attempts)
        self.peaks: Peaks | None = None  # `guardmw replay` sets a dict, to collect them
        self.formats_seen: set[str] | None = None  # and a set, to collect the formats of calls in the text
        self._parse_budget = or_infinity(settings.parse_budget)
        self._notes = 0
        self._shadowed: set[Reason] = set()  # those that have been reported

    def enforces(self, reason: Reason) -> bool:
        """Whether this reason raises. A fatal one always does; under SHADOW=all the reply passes through."""
        return reason in FATAL or reason not in self.settings.shadow

    def violate(self, violation: Violation) -> None:
        """Raise the violation, unless it is shadowed: that is reported once, and the reply goes on."""
        if self.enforces(violation.reason):
            raise violation
        if violation.reason not in self._shadowed:
            self._shadowed.add(violation.reason)
            violation.enforced = False
            self.emit(violation)

    @cached_property
    def ending(self) -> str:
        """ENDING, as it applies to this reply. `auto` is for agents, and not for their front ends."""
        ending = self.settings.ending
        return "finish" if ending == "auto" and self.request.is_for_agent else ending

    @cached_property
    def hand_back(self) -> HandBack:
        is_on = self.ending == "auto" and not shadows_all(self.settings)
        return stand_ins.hand_back_for(self.request) if is_on else HandBack.NEVER

    def hands_back(self, violation: Violation) -> bool:
        return self.hand_back is HandBack.ALLOWED and stand_ins.is_mistake(violation)

    def report_trip(self, violation: Violation) -> None:
        """Report a violation that has been acted on."""
        violation.enforced, violation.request_id = not shadows_all(self.settings), self.request_id()
        self.tally.trip(violation)
        self.emit(violation.with_traceback(None))  # whose frames would keep the reply's text

    @cached_property
    def declared_names(self) -> DeclaredNames:
        return DeclaredNames(self.request.tools)

    def note(self, note: LogNote | UnparsedCall) -> None:
        self._notes += 1
        if self._notes <= _MAX_NOTES:
            self.emit(note)

    def note_withheld(self, tool: str | None, cause: str) -> None:
        self.note(LogNote("guardmw.withheld_call", tool or None, cause))

    def check(self, reason: Reason, seen: float, limit: float | None, tool: str | None = None) -> None:
        if self.peaks is not None:
            _note_peak(self.peaks, reason, seen, None if limit == math.inf else limit)
        if limit is not None and seen > limit:
            self.violate(Violation(reason, limit, seen, tool or None))

    def check_parse_budget(self) -> None:
        if self.parse_seconds > self._parse_budget:
            self.check(Reason.PARSE_BUDGET, round(self.parse_seconds, 6), self._parse_budget)

    def check_call(self, stats: CallStats, size_limit: float, tool: str | None) -> None:
        self.check(Reason.DEPTH, stats.depth, self.depth, tool)
        self.check(Reason.WHITESPACE, stats.whitespace, self.whitespace, tool)
        self.check(Reason.TOOL_CALL_BYTES, stats.size, size_limit, tool)

    def check_unknown_reply(self) -> None:
        """Apply ON_UNKNOWN to something that the guard cannot read."""
        if self.settings.on_unknown == "refuse":
            self.violate(Violation(Reason.UNKNOWN_REPLY))


def hint_for(*kinds: RepairKind) -> str:
    return f"REPAIR={','.join(sorted(kinds))} mends such slips"


def _note_peak(peaks: Peaks, reason: Reason, seen: float, limit: float | None) -> None:
    peak, peak_limit = peaks.get(reason, (0, limit))
    if seen * (peak_limit or 1) >= peak * (limit or 1):
        peaks[reason] = seen, limit
