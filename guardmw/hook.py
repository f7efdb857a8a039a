"""What the `on_call` hook gets, and what it may answer."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    """A whole call that has passed the built-in checks.

    To change it, return `dataclasses.replace(call, ...)` with another `name` or other `arguments`.
    """

    name: str
    arguments: dict[str, Any] | str  # a string for a tool that takes free text
    id: str | None = None
    model: str | None = None
    path: str = ""
    request_id: str = ""


@dataclass(frozen=True)
class Deny:
    """Withhold the call. The words go to the log and the client's error, or on a retry to the model."""

    why: str = ""
