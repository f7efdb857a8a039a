"""Log records go through the host's structlog set-up, or else through `logging`. Nothing is configured."""

import json
import logging
from typing import Any

import structlog

_NAME = "guardmw"


def warning(event: str, **fields: Any) -> None:
    _write(logging.WARNING, event, fields)


def error(event: str, **fields: Any) -> None:
    _write(logging.ERROR, event, fields)


def _write(level: int, event: str, fields: dict[str, Any]) -> None:
    # Unconfigured, structlog would print to stdout, past the host's handlers and levels.
    if structlog.is_configured():
        logger = structlog.get_logger(_NAME)
        (logger.error if level == logging.ERROR else logger.warning)(event, **fields)
    else:
        # As JSON, a name that a model chose cannot forge a line or reach a terminal as a control sequence.
        pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in fields.items() if value is not None)
        logging.getLogger(_NAME).log(level, "%s %s", event, pairs, extra=fields)
