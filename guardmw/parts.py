"""The words that dialects and the guard share. Nothing here belongs to one wire format.

A dialect reads the app's events as `Part`s. The guard answers with `Output`s, which the dialect writes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from guardmw.trips import Breach

# About what it takes to remember one more call or block, however empty. It counts toward MAX_HELD_BYTES.
RECORD_BYTES = 1024


@dataclass(eq=False, slots=True)
class Call:
    """One tool call, compared by identity. A dialect makes those that the app structured."""

    choice: int
    name: str = ""
    id: str | None = None
    free_text: bool = False  # its input is not JSON
    origin: Any = None  # the dialect's own notes; None for a call parsed from text
    namespace: str | None = None
    doubtful: bool = False  # the server closed its JSON, so only what follows shows that it was not cut
    cut: bool = False  # the server says so, whatever the JSON looks like
    whole: bool = False  # set by the guard once the arguments are complete


class Content(Struct, gc=False):
    """Text for the user. On its way in, it may hold calls in a model's own format."""

    choice: int
    text: str


class Thought(Struct, gc=False):
    """Reasoning, set apart by the app or by a parser."""

    choice: int
    text: str


class Fragment(Struct):
    """A piece of a structured call. An empty one announces the call, or news of its name."""

    call: Call
    arguments: str


class CallClosed(Struct):
    """The app says that no more fragments follow. That does not prove the call whole."""

    call: Call
    proven: bool = False  # the reply is known to stop normally


class Finish(Struct):
    """A choice is over. On the way out, `breach` says why a call was withheld."""

    choice: int
    cut: bool
    breach: Breach | None = None


class Progress(Struct):
    """Work that the guard has no rule for, such as a server-side tool. It holds off the idle timer."""

    choice: int = 0
    text: str = ""  # any that the model generated for it, to count and to watch for loops


class Terminator(Struct):
    """The stream's last word."""


class Failure(Struct):
    """The app's own error event."""

    raises: bool = True  # it has the form that makes the SDKs raise


class Release(Struct):
    """A checked call for the client: all of it, or under RELEASE=stream its next piece."""

    call: Call
    arguments: str
    first: bool
    last: bool


Part = Content | Thought | Fragment | CallClosed | Finish | Progress | Terminator | Failure
Output = Content | Thought | Release | Finish | Progress | Terminator | Failure


class Usage(Struct):
    """Our own token counts, for an ending that the app had no chance to bill."""

    prompt: int
    completion: int


@dataclass(frozen=True, slots=True)
class Tool:
    schema: bytes = b""  # as JSON; empty if the request gave none
    description: str | None = None
    namespaced: dict[str, bytes] = field(default_factory=dict)  # the schemas of its namesakes


class Schemas(Mapping[str, Any]):
    """Each tool's schema, decoded when a parser first asks for it."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self._tools = tools
        self._decoded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._decoded:
            try:
                self._decoded[name] = msgspec.json.decode(self._tools[name].schema)
            except (ValueError, msgspec.DecodeError, RecursionError):
                self._decoded[name] = None
        return self._decoded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __iter__(self) -> Iterator[str]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)


@dataclass(slots=True)
class Request:
    """What the guard needs to know of a request."""

    model: str | None = None
    stream: bool = True
    tools: dict[str, Tool] = field(default_factory=dict)
    expects_calls: bool = False  # calls may be parsed from the reply's text
    parsed: bool = False  # set by the guard if it does parse the text, for calls or for reasoning
    single_call: bool = False  # the reply has room for one call only
    choices: int = 1
    wants_usage: bool = False
    prompt_tokens: int | None = None  # filled in when there is a tokenizer
