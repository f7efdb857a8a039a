"""How a reply ends early: in what state, and with what for the client."""

from typing import NamedTuple

from guardmw.core.attempt import Attempt
from guardmw.dialects.base import Dialect
from guardmw.events import Ending
from guardmw.states import ReplyState
from guardmw.violations import (
    APP_ERROR,
    APP_ERROR_MESSAGE,
    Reason,
    Violation,
    cite_request,
    violation_from,
    wire_details,
)
from guardmw.wire import http
from guardmw.wire.http import End, Gap, Head, Output

_GAP = Gap(0.1)


class EarlyEnding(NamedTuple):
    """`head` is for a client that has had none. `repeat` follows the ending, in a write of its own."""

    state: ReplyState
    head: Head | None
    end: End
    repeat: bytes = b""

    @property
    def body(self) -> list[Output]:
        return [self.end.data, _GAP, End(self.repeat)] if self.repeat else [self.end]


def http_error(
    dialect: Dialect,
    violation: Violation,
    status: int,
    apps_head: Head | None = None,
    may_retry: bool = False,
) -> tuple[Head, End]:
    """The answer to a trip that comes before the headers."""
    body = dialect.error_body(status, violation.reason.value, str(violation), violation.wire_details())
    no_retry = [] if may_retry else [http.NO_RETRY]
    return http.json_response(status, body, [*no_retry, *_request_ids(violation.request_id, apps_head)])


def _request_ids(ours: str | None, apps_head: Head | None) -> http.Headers:
    return http.with_request_id(http.only_request_ids(apps_head.headers if apps_head else []), ours)


def refusal(dialect: Dialect, violation: Violation, apps_head: Head | None, ending: str) -> EarlyEnding:
    """An HTTP error. Unless told not to, the SDKs would retry any 5xx and meet the same limit twice more."""
    may_retry = violation.reason is Reason.SHUTDOWN or (ending == "auto" and violation.is_transient)
    error = http_error(dialect, violation, violation.status, apps_head, may_retry)
    return EarlyEnding(ReplyState.FAILED, *error)


def after_trip(dialect: Dialect, violation: Violation, attempt: Attempt) -> EarlyEnding:
    """The soft ending, or the error ending if the reason or the attempt calls for it."""
    try:
        attempt.end_for_trip(violation)
        usage = attempt.guard.counted_usage()
        if not attempt.guard.is_error(violation):
            data = attempt.end(Ending(violation.wire_details(), usage))
            return EarlyEnding(
                ReplyState.TRUNCATED, http.for_another_body(attempt.head, len(data)), End(data)
            )
    except Exception as error:
        usage = None
        if violation.reason is not Reason.INTERNAL_ERROR:
            violation = violation_from(Reason.INTERNAL_ERROR, error)
            attempt.context.report_trip(violation)
    if not attempt.streamed:
        return refusal(dialect, violation, attempt.head, attempt.context.ending)
    if attempt.context.ending != "auto":
        return _error(attempt, Ending(violation.wire_details(), usage, str(violation)))
    # In mid-stream, some agents take a 503 for a used-up quota.
    status = violation.status if violation.status in (400, 504) else 500
    message = violation.message("a passing server error" if violation.is_transient else None)
    ending = _error(attempt, Ending(violation.wire_details(), usage, message, status))
    return ending._replace(repeat=attempt.writer.bare_error)


def after_app_failure(dialect: Dialect, attempt: Attempt) -> EarlyEnding:
    """The app has raised, or has left a whole reply unfinished."""
    request_id = attempt.context.request_id()
    if not attempt.streamed:
        body = dialect.error_body(502, APP_ERROR, APP_ERROR_MESSAGE)
        error = http.json_response(502, body, _request_ids(request_id, attempt.head))
        return EarlyEnding(ReplyState.FAILED, *error)
    details, message = wire_details(APP_ERROR, request_id), cite_request(APP_ERROR_MESSAGE, request_id)
    return _error(attempt, Ending(details, attempt.guard.counted_usage(), message))


def _error(attempt: Attempt, ending: Ending) -> EarlyEnding:
    return EarlyEnding(ReplyState.FAILED, None, End(attempt.end(ending)))
