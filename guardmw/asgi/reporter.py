"""Tells the log, the metrics and `on_trip` what happened to one request."""

import inspect
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import anyio
import partial_json_parser
from anyio.abc import TaskGroup
from starlette.datastructures import Headers
from starlette.types import Scope

from guardmw import logs
from guardmw.asgi.shared import Shared
from guardmw.asgi.workers import Work
from guardmw.settings import Settings, is_shadowed, only_watches, parser_for
from guardmw.trips import NAME_CHARACTERS, Breach, Reason, Remark, Trip, breach_from

OnTrip = Callable[[Trip], object]

_CALLBACK_SECONDS = 30.0


def _clip(name: str | None) -> str | None:
    return name and name[:NAME_CHARACTERS]


def read_partial(arguments: str) -> dict[str, Any] | None:
    """What a cut call held. For people to read; it must never be run."""
    try:
        value = partial_json_parser.loads(arguments)
    except Exception:  # it raises half a dozen types on text that is not the start of JSON
        return None
    return value if isinstance(value, dict) else None


class Reporter:
    def __init__(
        self,
        scope: Scope,
        dialect: str,
        settings: Settings,
        shared: Shared,
        on_trip: OnTrip | None,
        errands: TaskGroup,
    ) -> None:
        self.errands = errands  # the request is not over until these are
        self.settings = settings  # this and `model` are brought up to date once the request is read
        self.model: str | None = None
        self.began = monotonic()
        self._scope = scope
        self._path: str = scope["path"]
        self._dialect = dialect
        self._workers = shared.workers
        self._metrics = shared.metrics
        self._on_trip = on_trip
        self._request_id: str | None = None

    def _context(self) -> dict[str, Any]:
        if self._request_id is None:
            self._request_id = _clip(Headers(scope=self._scope).get("x-request-id")) or secrets.token_hex(16)
        parser = parser_for(self.settings, self.model)
        name = (
            f"{parser.__module__}:{parser.__qualname__}"
            if isinstance(parser, type)
            else parser and parser.name
        )
        return {
            "request_id": self._request_id,
            "path": _clip(self._path),
            "model": _clip(self.model),
            "dialect": self._dialect,
            "format": name,
        }

    def enforces(self, reason: Reason) -> bool:
        return not (only_watches(self.settings) or is_shadowed(self.settings, reason))

    def report(self, notice: Breach | Remark) -> None:
        """Write the record. Whatever may take time goes on as an errand, and never holds up the reply."""
        if isinstance(notice, Remark):
            facts = {"tool": _clip(notice.tool), "size": notice.size, "detail": notice.detail}
            logs.warning(notice.event, **self._context(), **facts)
            return
        trip = Trip(
            reason=notice.reason,
            limit=notice.limit,
            seen=notice.seen,
            enforced=self.enforces(notice.reason),
            tool=_clip(notice.tool),
            elapsed=round(monotonic() - self.began, 3),
            detail=notice.detail,
            withheld=tuple(name[:NAME_CHARACTERS] for name in notice.withheld),
            **self._context(),
        )
        self._metrics.tripped(self._dialect, trip.reason.value, trip.enforced)
        log_later = self.settings.log_arguments and bool(notice.arguments)
        if not log_later:
            self._log(trip, notice)
        if log_later or self._on_trip:
            self.errands.start_soon(self._follow_up, trip, notice, log_later)

    def _log(self, trip: Trip, breach: Breach) -> None:
        fields = {**vars(trip), "reason": trip.reason.value, "withheld": list(trip.withheld)}
        if not self.settings.log_arguments:
            del fields["partial_arguments"]
        write = logs.error if breach.traceback else logs.warning
        write("guardmw.trip", **fields, **self._error_fields(breach))

    def _error_fields(self, breach: Breach) -> dict[str, Any]:
        if not breach.traceback:
            return {}
        message = f": {breach.error_message}" if self.settings.log_arguments else ""
        return {"traceback": breach.traceback + message}

    async def _follow_up(self, trip: Trip, breach: Breach, log: bool) -> None:
        try:
            if breach.arguments:
                values = await self._workers.run(Work.SCAN, partial(read_partial, breach.arguments))
                trip = replace(trip, partial_arguments=values)
        finally:
            if log:
                self._log(trip, breach)
        if self._on_trip:
            try:
                with anyio.fail_after(_CALLBACK_SECONDS):
                    await self._call(self._on_trip, trip)
            except Exception as error:
                fields = self._error_fields(breach_from(trip.reason, error))
                logs.error("guardmw.on_trip_failed", **self._context(), **fields)

    async def _call(self, callback: OnTrip, trip: Trip) -> None:
        if inspect.iscoroutinefunction(callback):
            result: object = callback(trip)
        else:
            result = await self._workers.run(Work.CALLBACK, partial(callback, trip), abandon=True)
        if inspect.isawaitable(result):
            await result
