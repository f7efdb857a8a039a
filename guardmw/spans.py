"""Events on OpenTelemetry's spans. It is never imported here: if the host has not, there is no span."""

import sys
from typing import Any


def current_span() -> Any:
    """None unless one is being recorded."""
    get_current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    span = get_current_span() if get_current_span else None
    return span if span is not None and span.is_recording() else None


def add_event(span: Any, name: str, fields: dict[str, Any]) -> None:
    """On `span`, which was current when the request began, or else on the one that is now."""
    if (span := span or current_span()) is not None and span.is_recording():
        span.add_event(name, {key: value for key, value in fields.items() if value not in (None, [])})
