"""Events on OpenTelemetry's spans. It is never imported here: if the host has not, there is no span."""

import sys
from contextlib import suppress
from typing import Any

from guardmw.telemetry.logs import printable_fields


def current_span() -> Any:
    """None unless one is being recorded."""
    get_current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    with suppress(Exception):  # no fault of the host's tracing may harm a reply
        if get_current_span and (span := get_current_span()).is_recording():
            return span
    return None


def add_event(span: Any, name: str, fields: dict[str, Any]) -> None:
    """On `span`, which was current when the request began, or else on the one that is now."""
    with suppress(Exception):
        if (span := span or current_span()) is not None and span.is_recording():
            shown = printable_fields(fields)
            span.add_event(name, {key: value for key, value in shown.items() if value not in (None, [])})
