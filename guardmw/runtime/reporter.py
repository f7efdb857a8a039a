"""Tells the log, the metrics and `on_trip` what the core has reported."""

import os
import re
from collections.abc import Callable, Container, Coroutine
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import anyio

from guardmw.core.actions import (
    MendedHistory,
    RepairedCall,
    Report,
    Retried,
    RetryEnded,
    RetrySkipped,
    SentCall,
    UnparsedCall,
)
from guardmw.core.context import ReplyContext
from guardmw.hook import ToolCall
from guardmw.runtime import outcomes
from guardmw.runtime.captures.capture import Capture
from guardmw.runtime.workers.callbacks import call_back
from guardmw.runtime.workers.threads import Threads, Work
from guardmw.settings import Settings, parser_for, shadows_all, variable
from guardmw.settings.values import spell_parser
from guardmw.telemetry import logs, spans
from guardmw.telemetry.metrics import Metrics
from guardmw.violations import (
    MALFORMED_CALL,
    NAME_CHARACTERS,
    LogNote,
    Reason,
    Trip,
    Unguarded,
    UnguardedCause,
    Violation,
    printable,
    violation_from,
)
from guardmw.wire.http import Headers, header, request_id_in
from guardmw.wire.jsonio import read_partial

StartSoon = Callable[[Callable[[], Coroutine[Any, Any, None]]], object]  # starts a task

_CALLBACK_SECONDS = 30.0
# Agents retry any error whose message has a number such as 429 or 503, and ours cite the request's id.
_NO_STATUSES = str.maketrans("45", "ef")
_VALUES_IN_NAME = re.compile(r"(?:[^\w.:/-]|:/).*", re.DOTALL)
_MAX_UNGUARDED_PATHS = 256  # for each cause; clients choose paths
_ENCODING_HINTS = {
    UnguardedCause.ENCODED_REQUEST: "only gzip and deflate are read, so the model and tools are unknown",
    UnguardedCause.ENCODED_RESPONSE: "add GuardMiddleware before any middleware that compresses",
}


def _clip(name: str | None) -> str | None:
    return name and name[:NAME_CHARACTERS]


def _fields_of(trip: Trip) -> dict[str, Any]:
    return {**vars(trip), "reason": trip.reason.value, "withheld": list(trip.withheld)}


class UnguardedLog:
    """Writes `guardmw.unguarded` once for each path and cause, and counts every case."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._paths: dict[UnguardedCause, set[str]] = {}

    def report(self, path: str, unguarded: Unguarded) -> None:
        cause, path = unguarded.cause, path[:NAME_CHARACTERS]
        self._metrics.passed_unguarded(cause.value)
        paths = self._paths.setdefault(cause, set())
        if path not in paths and len(paths) < _MAX_UNGUARDED_PATHS:
            paths.add(path)
            logs.warning("guardmw.unguarded", path=path, cause=cause.value, hint=_hint(path, unguarded))


def _hint(path: str, unguarded: Unguarded) -> str:
    cause, dialect, route = unguarded.cause, unguarded.dialect, f"{variable('routes')}={path}"
    refuse = f"set {variable('on_unknown')}=refuse to end such replies"
    if cause in _ENCODING_HINTS:
        return _ENCODING_HINTS[cause]
    if unguarded.hint and not dialect:
        hint = unguarded.hint.format(route=route)
        can_be_refused = cause in (UnguardedCause.UNKNOWN_REPLY, UnguardedCause.UNKNOWN_EVENT)
        return f"{hint}, or {refuse}" if can_be_refused else hint
    if cause is UnguardedCause.UNKNOWN_EVENT:
        return f"the rest of the reply was guarded; {refuse}"
    if cause is UnguardedCause.UNKNOWN_REQUEST:
        return f"the reply looks like {dialect}, but the request is not as expected; check {route}={dialect}"
    if dialect:
        return f"the reply looks like {dialect}; set {route}={dialect} to guard it, or =off to silence this"
    return f"{refuse}, or {route}=off if no model answers here"


class Reporter:
    """Reports on one request. Whatever may take time gets a task, and never holds up the reply."""

    def __init__(
        self,
        path: str,
        headers: Headers,
        dialect: str,
        settings: Settings,
        *,
        metrics: Metrics,
        unguarded: UnguardedLog,
        threads: Threads,
        start_soon: StartSoon,
    ) -> None:
        # These five are brought up to date once the request is read.
        self.settings = settings
        self.model: str | None = None
        self.tools: Container[str] = ()
        self.metrics = metrics
        self.capture: Capture | None = None

        given_id = _clip(header(headers, b"x-request-id"))
        self.request_id = given_id or os.urandom(16).hex().translate(_NO_STATUSES)
        self._is_id_settled = bool(given_id)
        self._span = spans.current_span()
        self.began = monotonic()
        self._path = path
        self._headers = headers
        self._dialect = dialect
        self._unguarded = unguarded
        self._on_trip = settings.on_trip
        self._threads = threads
        self._start_soon = start_soon
        self._follow_ups: list[tuple[Trip, Violation, bool]] = []
        self._is_following_up = False

    def report(self, report: Report, attempt: int = 1) -> None:
        if isinstance(report, SentCall):
            if not report.is_stand_in:
                self.metrics.call_sent(self._dialect, report.size)
        elif isinstance(report, Unguarded):
            self._unguarded.report(self._path, report)
        elif isinstance(report, RepairedCall):
            self._report_repair(report.kind.value, tool=self._tool_name(report.tool))
        elif isinstance(report, MendedHistory):
            self._report_repair("history", tool=None, defect=report.defect)
        elif isinstance(report, UnparsedCall):
            hint = (
                f"the text has a call in the format {report.format}; set {variable('format')}={report.format}"
            )
            logs.warning("guardmw.unparsed_call", **self.context(), looks_like=report.format, hint=hint)
        elif isinstance(report, Retried):
            self._report_retry(report)
        elif isinstance(report, RetryEnded):
            retry = {"reason": report.retry.fault.reason, "attempt": report.retry.attempt}
            outcome = {"outcome": report.outcome.value, "detail": report.detail}
            logs.warning("guardmw.retry_ended", **self.context(), **retry, **outcome)
        elif isinstance(report, RetrySkipped):
            fault = {"reason": report.fault.reason, "tool": self._tool_name(report.fault.tool)}
            logs.warning("guardmw.not_retried", **self.context(), **fault, detail=report.why)
        elif isinstance(report, LogNote):
            if report.event == "guardmw.malformed_call":
                self.metrics.call_malformed(self._dialect)
                self._note_fault(attempt, MALFORMED_CALL)
            facts = {"tool": self._tool_name(report.tool), "size": report.size, "detail": report.detail}
            logs.warning(report.event, **self.context(), **facts)
        else:
            self._report_trip(report, attempt)

    def report_outcome(self, reply: ReplyContext, was_answered: bool, client_left: bool = False) -> None:
        """Once for each request that was guarded or refused."""
        is_heard, settings, tally = logs.is_info_heard(), self.settings, reply.tally
        if not (is_heard or self.metrics.is_on):
            return
        rows = tally.rows()
        calls = outcomes.calls_by_outcome(rows)
        self.metrics.count_outcomes(
            self.model, was_answered or calls.total() > 0, outcomes.worst(rows).value, calls
        )
        if is_heard:
            logs.info(
                "guardmw.reply",
                **self.context(),
                **outcomes.fields_of(rows, self._tool_name, outcomes.faults_to_retry(reply)),
                from_text=tally.from_text,
                attempts=reply.attempts.number,
                trips=tally.trips,
                enforced=not shadows_all(settings),
                client_left=client_left,
                elapsed=round(monotonic() - self.began, 3),
                **outcomes.client_of(self._headers),
            )

    def adopt_id(self, response_headers: Headers) -> None:
        """Go by the id in the server's own log, unless the client gave one or ours is in use."""
        if not self._is_id_settled:
            self.request_id = _clip(request_id_in(response_headers)) or self.request_id
        self._is_id_settled = True

    def _tool_name(self, name: str | None) -> str | None:
        """A server's parser may have left the whole call in its name, and records have no values."""
        if not name or name in self.tools:
            return _clip(name)
        return _VALUES_IN_NAME.sub("…", name[:NAME_CHARACTERS])

    def _note_fault(self, attempt: int, reason: str, **facts: Any) -> None:
        if self.capture:
            self.capture.note(attempt, {"reason": reason, **facts})

    def tool_call(self, name: str, arguments: dict[str, Any] | str, id: str | None) -> ToolCall:
        """A call as the hook gets it."""
        return ToolCall(name, arguments, id, self.model, self._path, self.request_id)

    def context(self) -> dict[str, Any]:
        """The fields of every record about this request."""
        parser, self._is_id_settled = parser_for(self.settings, self.model), True
        return {
            "request_id": self.request_id,
            "path": _clip(self._path),
            "model": _clip(self.model),
            "dialect": self._dialect,
            "format": parser and spell_parser(parser),
        }

    def _report_repair(self, kind: str, **facts: Any) -> None:
        self.metrics.repaired(self._dialect, kind)
        fields = self.context() | {"kind": kind, **facts}
        logs.warning("guardmw.repaired", **fields)
        spans.add_event(self._span, "guardmw.repaired", fields)

    def _report_retry(self, retried: Retried) -> None:
        fault = retried.fault
        self.metrics.retried(self._dialect, fault.reason)
        self._note_fault(retried.attempt - 1, str(fault.reason))
        fields = self.context() | {
            "reason": fault.reason,
            "attempt": retried.attempt,
            "tool": self._tool_name(fault.tool),
            "detail": fault.violation.detail_with_hint if fault.violation else fault.detail,
            "withheld": [*map(self._tool_name, retried.withheld)],
        }
        logs.warning("guardmw.retry", **fields)
        spans.add_event(self._span, "guardmw.retry", fields)

    def report_replaced_error(self, attempt: int, error: Exception) -> None:
        fields = self._error_fields(violation_from(Reason.INTERNAL_ERROR, error))
        logs.error("guardmw.attempt_raised", **self.context(), attempt=attempt, **fields)

    def _report_trip(self, violation: Violation, attempt: int) -> None:
        trip = Trip(
            reason=violation.reason,
            limit=violation.limit,
            seen=violation.seen,
            enforced=violation.enforced,
            tool=self._tool_name(violation.tool),
            elapsed=round(monotonic() - self.began, 3),
            detail=violation.detail_with_hint,
            withheld=tuple(self._tool_name(name) or "" for name in violation.withheld),
            **self.context(),
        )
        self.metrics.tripped(self._dialect, trip.reason.value, trip.enforced)
        self._note_fault(attempt, trip.reason.value, limit=trip.limit, seen=trip.seen)
        spans.add_event(self._span, "guardmw.trip", _fields_of(trip))
        log_later = self.settings.log_arguments and bool(violation.arguments)
        if not log_later:
            self._log(trip, violation)
        if log_later or self._on_trip is not None:
            self._follow_ups.append((trip, violation, log_later))
            self._start_soon(self._follow_up_in_order)

    def _log(self, trip: Trip, violation: Violation) -> None:
        fields = _fields_of(trip)
        if not self.settings.log_arguments:
            del fields["partial_arguments"]
        write = logs.error if violation.traceback else logs.warning
        write("guardmw.trip", **fields, **self._error_fields(violation))

    def _error_fields(self, violation: Violation) -> dict[str, Any]:
        if not violation.traceback:
            return {}
        message = printable(f": {violation.error_message}") if self.settings.log_arguments else ""
        return {"traceback": violation.traceback + message}

    async def _follow_up_in_order(self) -> None:
        """Only one task empties the queue, so that `on_trip` hears of a reply's trips in their order."""
        if self._is_following_up:
            return
        self._is_following_up = True
        try:
            while self._follow_ups:
                await self._follow_up(*self._follow_ups.pop(0))
        except BaseException:  # the request is cancelled, but each trip still gets its record
            while self._follow_ups:
                trip, violation, log = self._follow_ups.pop(0)
                if log:
                    self._log(trip, violation)
            raise
        finally:
            self._is_following_up = False

    async def _follow_up(self, trip: Trip, violation: Violation, log: bool) -> None:
        try:
            if violation.arguments:
                values = await self._threads.run(Work.SCAN, partial(read_partial, violation.arguments))
                trip = replace(trip, partial_arguments=values)
        except Exception as error:  # as when no thread can be started; raised, it would cancel the reply
            trip = replace(trip, detail=trip.detail or f"the arguments were not read: {type(error).__name__}")
        finally:
            if log:
                self._log(trip, violation)
        if self._on_trip is not None:
            try:
                with anyio.fail_after(_CALLBACK_SECONDS):
                    await call_back(self._threads, Work.CALLBACK, self._on_trip, trip)
            except (Exception, SystemExit) as error:
                fields = self._error_fields(violation_from(trip.reason, error))
                logs.error("guardmw.on_trip_failed", **self.context(), **fields)
