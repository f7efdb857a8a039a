"""How a reply ends early: in what state, and with what for the client."""

from typing import NamedTuple

from guardmw.core import http
from guardmw.core.attempt import Attempt
from guardmw.core.http import End, Head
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


class EarlyEnding(NamedTuple):
    """`head` is for a client that has had none."""

    state: ReplyState
    head: Head | None
    end: End


def refusal(dialect: Dialect, violation: Violation, apps_head: Head | None) -> EarlyEnding:
    return EarlyEnding(ReplyState.FAILED, *http.refusal(dialect, violation, apps_head=apps_head))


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
            attempt.limits.report_trip(violation)
    if not attempt.streamed:
        return refusal(dialect, violation, attempt.head)
    return _error(attempt, Ending(violation.wire_details(), usage, str(violation)))


def after_app_failure(dialect: Dialect, attempt: Attempt) -> EarlyEnding:
    """The app has raised, or has left a whole reply unfinished."""
    request_id = attempt.limits.request_id()
    if not attempt.streamed:
        return EarlyEnding(ReplyState.FAILED, *http.broken_off(dialect, request_id, attempt.head))
    details, message = wire_details(APP_ERROR, request_id), cite_request(APP_ERROR_MESSAGE, request_id)
    return _error(attempt, Ending(details, attempt.guard.counted_usage(), message))


def _error(attempt: Attempt, ending: Ending) -> EarlyEnding:
    return EarlyEnding(ReplyState.FAILED, None, End(attempt.end(ending)))
