"""Log records go through the host's structlog or `logging`, or else to stderr. Nothing is configured.

Logging never raises, since a record is written in the middle of a reply that must go on.
"""

import json
import logging
from contextlib import suppress
from typing import Any

import structlog

from guardmw.violations import printable

_NAME = "guardmw"
_LINE = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")


def is_info_heard() -> bool:
    """Unlike a warning, such a record goes only to a host that has asked for it."""
    if structlog.is_configured() and not _structlog_ends_in_logging():
        return True  # only its own filters know
    logger = logging.getLogger(_NAME)
    return (
        logger.isEnabledFor(logging.INFO) and logger.hasHandlers() and not _is_unheard(logger, logging.INFO)
    )


def info(event: str, **fields: Any) -> None:
    """Call this only if `is_info_heard`."""
    _write(logging.INFO, event, fields)


def warning(event: str, **fields: Any) -> None:
    _write(logging.WARNING, event, fields)


def error(event: str, **fields: Any) -> None:
    _write(logging.ERROR, event, fields)


def printable_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """For a renderer that prints a string as it is. Only a traceback keeps its line ends."""
    shown = dict(fields)
    for key, value in fields.items():
        if isinstance(value, str):
            shown[key] = "\n".join(map(printable, value.split("\n") if key == "traceback" else [value]))
        elif isinstance(value, list):
            shown[key] = [printable(item) if isinstance(item, str) else item for item in value]
    return shown


def _write(level: int, event: str, fields: dict[str, Any]) -> None:
    try:
        _to_the_host(level, event, fields)
    except Exception as failure:
        with suppress(Exception):  # stderr may be the sink that failed
            _to_stderr(level, event, fields | {"log_error": type(failure).__name__})


def _to_the_host(level: int, event: str, fields: dict[str, Any]) -> None:
    logger = logging.getLogger(_NAME)
    unheard = _is_unheard(logger, level)
    # Unconfigured, structlog would print to stdout, past the host's handlers and levels.
    if structlog.is_configured() and not (unheard and _structlog_ends_in_logging()):
        write = getattr(structlog.get_logger(_NAME), logging.getLevelName(level).lower())
        write(event, **printable_fields(fields))
    elif unheard or not (_is_configured(logger) or logger.hasHandlers()):
        _to_stderr(level, event, fields)
    else:
        logger.log(level, "%s %s", event, _pairs(fields), extra=printable_fields(fields))


def _pairs(fields: dict[str, Any]) -> str:
    return " ".join(f"{key}={_as_json(value)}" for key, value in fields.items() if value is not None)


def _as_json(value: object) -> str:
    """As JSON, a name that a model chose cannot forge a line or reach a terminal as a control sequence."""
    try:
        return json.dumps(value, default=str)
    except (ValueError, RecursionError):  # arguments with a huge number, or nested too deeply
        return '"..."'


def _is_configured(logger: logging.Logger) -> bool:
    return bool(logger.level or logger.handlers or logger.filters or logger.disabled or not logger.propagate)


def _is_unheard(logger: logging.Logger, level: int) -> bool:
    """Whether the root logger would drop the record. Inside vLLM, a dependency raises its level to ERROR."""
    root = logging.getLogger()
    lowest_handled = min((handler.level for handler in root.handlers), default=logging.NOTSET)
    return not _is_configured(logger) and level < max(root.level, lowest_handled)


def _structlog_ends_in_logging() -> bool:
    return isinstance(structlog.get_config()["logger_factory"], structlog.stdlib.LoggerFactory)


def _to_stderr(level: int, event: str, fields: dict[str, Any]) -> None:
    """As the last resort of `logging` does, but with the time and the level."""
    if level > logging.root.manager.disable:
        handler = logging.StreamHandler()  # made now, since the host may have replaced sys.stderr
        handler.setFormatter(_LINE)
        handler.handle(logging.LogRecord(_NAME, level, __file__, 0, "%s %s", (event, _pairs(fields)), None))
