"""What the replay of one file found."""

from dataclasses import dataclass, field
from typing import Self

from guardmw.core.actions import RepairedCall, SentCall
from guardmw.violations import LogNote, Reason, Violation

# The limits that a file can be held against, and the setting of each.
LIMITS = {
    Reason.TOOL_CALL_BYTES: "max_tool_call_bytes",
    Reason.TOOL_CALLS: "max_tool_calls",
    Reason.DEPTH: "max_depth",
    Reason.WHITESPACE: "max_whitespace_run",
    Reason.IDENTICAL_CALLS: "max_identical_calls",
    Reason.REPETITION: "max_repetition_bytes",
    Reason.EVENT_BYTES: "max_event_bytes",
    Reason.HELD_BYTES: "max_held_bytes",
    Reason.REQUEST_BYTES: "max_request_bytes",
    Reason.PROMPT_TOKENS: "max_prompt_tokens",
    Reason.COMPLETION_TOKENS: "max_completion_tokens",
}
TIMERS = (Reason.FIRST_TOKEN_TIMEOUT, Reason.IDLE_TIMEOUT, Reason.TOTAL_TIMEOUT, Reason.SEND_TIMEOUT)
NO_ENDING = "The stream stops without an ending."
# What JSON shows of the core's own records.
_SHOWN = {
    "calls": ("choice", "name", "arguments"),
    "stand_ins": ("choice", "name", "arguments"),
    "malformed": ("tool", "size", "detail"),
    "repairs": ("tool", "kind"),
}


@dataclass
class Tripped:
    """A trip, with what only the operator may see."""

    reason: Reason
    enforced: bool
    limit: float | None
    seen: float | None
    tool: str | None
    detail: str | None
    withheld: tuple[str, ...]
    arguments: str  # the start of the cut call's
    event: int | None  # counted from 1, in a stream
    traceback: str | None

    @classmethod
    def of(cls, cause: Violation, event: int | None) -> Self:
        figures = cause.reason, cause.enforced, cause.limit, cause.seen, cause.tool
        detail = cause.detail_with_hint or cause.error_message
        return cls(*figures, detail, cause.withheld, cause.arguments, event, cause.traceback)


@dataclass
class Nearness:
    """How near a figure came to its limit."""

    seen: float
    limit: float | None


@dataclass
class Result:
    """One file's findings, or its `error`."""

    file: str
    error: str | None = None
    kind: str = ""
    dialect: str | None = None
    model: str | None = None
    format: str | None = None
    matched_format: str | None = None  # under `auto`
    looks_like: str | None = None  # the format of a call that was left in the text
    request: str | None = None
    tools: list[str] = field(default_factory=list)
    ending: str | None = None  # the guard's, if it gave one: soft, error or refusal
    calls: list[SentCall] = field(default_factory=list)
    stand_ins: list[SentCall] = field(default_factory=list)
    trips: list[Tripped] = field(default_factory=list)
    malformed: list[LogNote] = field(default_factory=list)
    repairs: list[RepairedCall] = field(default_factory=list)
    limits: dict[Reason, Nearness] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        return 2 if self.error else int(any(trip.enforced for trip in self.trips))

    def as_json(self) -> dict[str, object]:
        if self.error:
            return {"file": self.file, "error": self.error}
        shown = {
            name: [{key: getattr(record, key) for key in keys} for record in getattr(self, name)]
            for name, keys in _SHOWN.items()
        }
        return {**vars(self), **shown, "not_judged": TIMERS}
