"""Log records go through the host's structlog or `logging`, or else to stderr. Nothing is configured."""

import json
import logging
from typing import Any

import structlog

_NAME = "guardmw"
_LINE = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")


def warning(event: str, **fields: Any) -> None:
    _write(logging.WARNING, event, fields)


def error(event: str, **fields: Any) -> None:
    _write(logging.ERROR, event, fields)


def _write(level: int, event: str, fields: dict[str, Any]) -> None:
    logger = logging.getLogger(_NAME)
    unheard = _is_unheard(logger, level)
    # Unconfigured, structlog would print to stdout, past the host's handlers and levels.
    if structlog.is_configured() and not (unheard and _structlog_ends_in_logging()):
        bound = structlog.get_logger(_NAME)
        (bound.error if level == logging.ERROR else bound.warning)(event, **fields)
        return
    # As JSON, a name that a model chose cannot forge a line or reach a terminal as a control sequence.
    pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in fields.items() if value is not None)
    if unheard or not (_is_configured(logger) or logger.hasHandlers()):
        _to_stderr(logging.LogRecord(_NAME, level, __file__, 0, "%s %s", (event, pairs), None))
    else:
        logger.log(level, "%s %s", event, pairs, extra=fields)


def _is_configured(logger: logging.Logger) -> bool:
    return bool(logger.level or logger.handlers or logger.filters or logger.disabled or not logger.propagate)


def _is_unheard(logger: logging.Logger, level: int) -> bool:
    """Whether the root logger would drop the record. Inside vLLM, a dependency raises its level to ERROR."""
    root = logging.getLogger()
    lowest_handled = min((handler.level for handler in root.handlers), default=logging.NOTSET)
    return not _is_configured(logger) and level < max(root.level, lowest_handled)


def _structlog_ends_in_logging() -> bool:
    return isinstance(structlog.get_config()["logger_factory"], structlog.stdlib.LoggerFactory)


def _to_stderr(record: logging.LogRecord) -> None:
    """As the last resort of `logging` does, but with the time and the level."""
    if record.levelno > logging.root.manager.disable:
        handler = logging.StreamHandler()  # made now, since the host may have replaced sys.stderr
        handler.setFormatter(_LINE)
        handler.handle(record)
