"""Finding the text in a prompt, for counting its tokens."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from guardmw.dialects.jsonio import dumps

# Across the dialects, text lives under these keys and media under others (`image_url`, `data`, `file`).
_TEXT_KEYS = (
    *("content", "text", "refusal", "reasoning", "reasoning_content", "thinking", "summary"),
    *("tool_calls", "function", "function_call", "custom", "name", "output", "source"),
    *("stdout", "stderr", "action", "command", "commands", "operation", "diff"),
)
_ARGUMENT_KEYS = ("arguments", "input")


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


def request_texts(request: Mapping[str, Any]) -> Iterator[str]:
    """The texts of a decoded request of any dialect."""
    members = [
        request.get(key) for key in ("system", "instructions", "messages", "input", "prompt", "suffix")
    ]
    if not any(member is not None for member in members):
        raise ValueError("a request has messages, input or prompt, and this has none of them")
    yield from message_texts(members)
    yield from tool_texts([*(request.get("tools") or ()), *(request.get("functions") or ())])
