"""The steps of a script. A plain string is a step too: the model says it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Think:
    """Write `text` in the dialect's reasoning field."""

    text: str


@dataclass(frozen=True)
class Call:
    """Make a structured tool call.

    With a mapping the call is whole, and is closed at once. A string is sent as it is, valid or not,
    and the call stays open: `Arguments` continues it, and a failure that follows cuts it short.
    """

    name: str
    arguments: Mapping[str, Any] | str = ""
    id: str | None = None


@dataclass(frozen=True)
class Arguments:
    """Continue the arguments of the open call."""

    text: str


@dataclass(frozen=True)
class Sleep:
    """Send nothing for a while."""

    seconds: float


@dataclass(frozen=True, init=False)
class RunAway:
    """Repeat `steps` until stopped."""

    steps: tuple["Step", ...]

    def __init__(self, *steps: "Step") -> None:
        if not any(steps):
            raise ValueError("RunAway needs a step to repeat")
        object.__setattr__(self, "steps", steps)


@dataclass(frozen=True)
class Stall:
    """Send nothing more, until stopped."""


@dataclass(frozen=True)
class Crash:
    """Raise `RuntimeError(message)`."""

    message: str = "the scripted model crashed"


@dataclass(frozen=True)
class Drop:
    """End the response body here, without the dialect's ending."""


@dataclass(frozen=True)
class OutOfTokens:
    """Finish here, as a model does at its token limit."""


@dataclass(frozen=True)
class Replay:
    """Send `capture` byte for byte: an event at a time, or in chunks of `chunk_size` bytes.

    A script that begins with this gets no opening events, and one that ends with it gets no ending.
    """

    capture: bytes
    chunk_size: int | None = None


Step = str | Think | Call | Arguments | Sleep | RunAway | Stall | Crash | Drop | OutOfTokens | Replay
