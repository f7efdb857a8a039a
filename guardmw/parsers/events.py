"""What a parser reports. Custom parsers return these too."""

from collections.abc import Iterable, Iterator
from enum import StrEnum, auto
from typing import Protocol

from msgspec import Struct


class Text(Struct, frozen=True, gc=False):
    """Prose for the user."""

    text: str


class Reasoning(Struct, frozen=True, gc=False):
    """The model's thinking, without its markers."""

    text: str


class CallStart(Struct, frozen=True, gc=False):
    """A call begins. Without an `id`, the guard makes one."""

    name: str
    id: str | None = None


class Arguments(Struct, frozen=True, gc=False):
    """The next piece of the open call's arguments. Joined, the pieces are one JSON object."""

    json_fragment: str


class CallEnd(Struct, frozen=True, gc=False):
    """The open call is whole."""


class MalformedCall(Text, frozen=True, gc=False):
    """Text that began as a call and failed as one, verbatim. It cancels the open call, if any."""

    cause: str = ""


class IncompleteCall(Struct, frozen=True, gc=False):
    """The reply ended inside a call. `text` is what the model had written of it."""

    text: str


ParserEvent = Text | Reasoning | CallStart | Arguments | CallEnd | IncompleteCall


def calls_in(events: Iterable[object]) -> Iterator[tuple[str, str]]:
    """The name and the arguments of each whole call."""
    name, pieces = "", list[str]()
    for event in events:
        if isinstance(event, CallStart):
            name, pieces = event.name, []
        elif isinstance(event, Arguments):
            pieces.append(event.json_fragment)
        elif isinstance(event, CallEnd):
            yield name, "".join(pieces)


class Parser(Protocol):
    """Turns the text of one choice into events."""

    def feed(self, text: str, /) -> list[ParserEvent]: ...

    def close(self) -> list[ParserEvent]: ...


class CallStats(Struct, gc=False):
    """High-water marks of one call, for the guard to compare with its limits."""

    size: int = 0  # UTF-8 bytes of the call's text
    depth: int = 0  # `{}` is 1
    whitespace: int = 0  # the longest run outside strings and raw values


class RepairKind(StrEnum):
    """What a repair puts right. These are the values of REPAIR."""

    SYNTAX = auto()
    TYPES = auto()
    NAMES = auto()
    UNMARKED = auto()


class Slip(Struct, frozen=True, gc=False):
    """The call that is ending, or has just ended, had a slip, which was repaired if REPAIR has this kind."""

    kind: RepairKind


class TakeBack(Struct, frozen=True, gc=False):
    """A repair withdraws the end of the arguments so far."""

    size: int  # in UTF-8 bytes


# What a `FormatParser` returns. `CallStats` and `Slip` need `measured`, and `TakeBack` needs `repair`.
MeasuredEvent = ParserEvent | CallStats | Slip | TakeBack
