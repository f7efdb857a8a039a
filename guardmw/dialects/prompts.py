"""Finding the text in a prompt, for counting its tokens."""

from collections.abc import Iterable, Iterator
from typing import Any

from guardmw.wire.jsonio import dumps

# Across the dialects, text lives under these keys and media under others (`image_url`, `data`, `file`).
_TEXT_KEYS = (
    *("content", "text", "refusal", "reasoning", "reasoning_content", "thinking", "summary"),
    *("tool_calls", "function", "function_call", "custom", "name", "output", "source"),
    *("stdout", "stderr", "action", "command", "commands", "operation", "diff"),
    *("parts", "functionCall", "functionResponse"),
)
_ARGUMENT_KEYS = ("arguments", "input", "args", "response")
KEYS_WITH_TEXT = frozenset({*_TEXT_KEYS, *_ARGUMENT_KEYS})


def message_texts(messages: Iterable[Any]) -> Iterator[str]:
    for message in messages:
        pending = [message]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                yield value
            elif isinstance(value, list):
                pending += reversed(value)
            elif isinstance(value, dict):
                pending += (value[key] for key in reversed(_TEXT_KEYS) if key in value)
                if value.get("type") == "text":  # a plain-text document's source
                    pending.append(value.get("data"))
                for key in _ARGUMENT_KEYS:
                    if arguments := value.get(key):
                        pending.append(arguments if isinstance(arguments, str) else dumps(arguments).decode())


def tool_texts(tools: Iterable[Any]) -> Iterator[str]:
    """Templates show the model each tool as JSON."""
    return (dumps(tool).decode() for tool in tools)
