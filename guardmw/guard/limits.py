"""One reply's limits, and what happens when one is passed."""

import math
from collections.abc import Mapping

from guardmw.parsers.events import CallStats
from guardmw.parts import Tool
from guardmw.settings import Settings, is_shadowed, matches
from guardmw.trips import NAME_CHARACTERS, Breach, Reason, Remark

_MOST_REMARKS = 16  # for one reply, so that a model cannot flood the log


def or_infinity(limit: float | None) -> float:
    return math.inf if limit is None else limit


class Limits:
    def __init__(self, settings: Settings, tools: Mapping[str, Tool]) -> None:
        self.settings = settings
        self.tools = tools
        self.depth = or_infinity(settings.max_depth)
        self.whitespace = or_infinity(settings.max_whitespace_run)
        # Until a call shows its name, it may be one of the tool with the most room.
        self.unnamed_call_bytes = max(or_infinity(limit) for _, limit in settings.max_tool_call_bytes)
        self.peaks: dict[Reason, tuple[float, float | None]] = {}  # the nearest (seen, limit) of each
        self.notices: list[Breach | Remark] = []  # for the driver to report
        self._remarks = 0
        self._noticed: set[Reason] = set()

    def enforces(self, reason: Reason) -> bool:
        return not is_shadowed(self.settings, reason)

    def breach(self, breach: Breach) -> None:
        """Raise the breach, unless it is shadowed: that is noticed once, and the reply goes on."""
        if self.enforces(breach.reason):
            raise breach
        if breach.reason not in self._noticed:
            self._noticed.add(breach.reason)
            self.notices.append(breach)

    def remark(self, remark: Remark) -> None:
        self._remarks += 1
        if self._remarks <= _MOST_REMARKS:
            self.notices.append(remark)

    def check(self, reason: Reason, seen: float, limit: float | None, tool: str | None = None) -> None:
        limit = None if limit == math.inf else limit
        peak, peak_limit = self.peaks.get(reason, (0, limit))
        if seen * (peak_limit or 1) >= peak * (limit or 1):
            self.peaks[reason] = seen, limit
        if limit is not None and seen > limit:
            self.breach(Breach(reason, limit, seen, tool or None))

    def check_call(self, measure: CallStats, size_limit: float, tool: str | None) -> None:
        self.check(Reason.DEPTH, measure.depth, self.depth, tool)
        self.check(Reason.WHITESPACE, measure.whitespace, self.whitespace, tool)
        self.check(Reason.TOOL_CALL_BYTES, measure.size, size_limit, tool)

    def call_bytes(self, tool: str) -> float:
        name = tool[:NAME_CHARACTERS]
        rules = self.settings.max_tool_call_bytes
        return or_infinity(next(limit for pattern, limit in rules if matches(name, pattern)))

    def check_policy(self, tool: str) -> None:
        allowed, denied = self.settings.allow_tools, self.settings.deny_tools
        if (allowed is not None and not self._listed(tool, allowed)) or self._listed(tool, denied or ()):
            self.breach(Breach(Reason.TOOL_DENIED, tool=tool))

    def _listed(self, tool: str, patterns: tuple[str, ...]) -> bool:
        return any(
            tool in self.tools if pattern.lower() == "declared" else matches(tool, pattern)
            for pattern in patterns
        )
