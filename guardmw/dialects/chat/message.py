"""The text members of a message, which a delta shares."""

from typing import Any

from guardmw.dialects.jsonio import as_text
from guardmw.parts import Content, Part, Thought

# Servers and clients are split between the two names, so our own reasoning goes under both.
REASONING_KEYS = ("reasoning_content", "reasoning")


def read_texts(index: int, message: dict[str, Any]) -> list[Part]:
    parts: list[Part] = []
    if thought := as_text(message.get("reasoning_content")) or as_text(message.get("reasoning")):
        parts.append(Thought(index, thought))
    if text := as_text(message.get("content")):
        parts.append(Content(index, text))
    return parts


def reasoning_members(message: dict[str, Any], text: str) -> dict[str, str]:
    """Put `text` where the app's `message` has its reasoning, or else under both names."""
    return dict.fromkeys([key for key in REASONING_KEYS if as_text(message.get(key))] or REASONING_KEYS, text)
