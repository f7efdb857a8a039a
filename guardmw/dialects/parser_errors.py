"""Tells the error with which a server says that it could not parse what its model wrote."""

import re

from guardmw.dialects.base import Dialect
from guardmw.wire.framing import Frame
from guardmw.wire.jsonio import as_object, dumps

_CHARACTERS = 2048  # an error gives its cause first, and may go on to quote the model
_MESSAGES = (
    # llama.cpp. Its "Failed to parse tool call arguments" is about the request's earlier turns.
    "failed to parse input at pos",
    "produced output that does not match the expected",
    # Ollama
    "error parsing tool call",
    "tool call parsing failed",
    "xml syntax error on line",
    "expected element type",
    # openai-harmony, in vLLM and SGLang
    "unexpected tokens remaining in message header",
    "while expecting start token",
    # Groq's codes
    "tool_use_failed",
    "output_parse_failed",
)
_search = re.compile("|".join(_MESSAGES), re.IGNORECASE).search


def is_parser_error(text: str) -> bool:
    return bool(_search(text, 0, _CHARACTERS))


def has_parser_error(dialect: Dialect, frame: Frame | None) -> bool:
    """For an error event. A failed response also repeats the prompt, so only its `error` counts."""
    event = as_object(frame and frame.value)
    return is_parser_error(dumps(dialect.reply_in(event).get("error") or event).decode(errors="replace"))
