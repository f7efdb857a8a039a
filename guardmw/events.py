"""The events that dialects and the core share. Nothing here belongs to one wire format.

A dialect's reader turns the app's frames into events. The guard answers with the events that the client
may have, and the dialect's writer turns those into bytes.
"""

from typing import Any

from msgspec import Struct

from guardmw.states import CallState
from guardmw.violations import Violation

# About what it takes to remember one more call or block, however empty. It counts toward MAX_HELD_BYTES.
RECORD_BYTES = 1024

_UNFINISHED = (CallState.OPEN, CallState.NAMED)


class Call(Struct, eq=False):
    """One tool call, compared by identity. Whoever found it fills it in; the guard alone moves its state."""

    choice: int
    name: str = ""
    id: str | None = None
    namespace: str | None = None  # or the toolset, or the MCP server, that the tool belongs to
    free_text: bool = False  # its input is not JSON
    exclusive: bool = False  # its choice has room for no other such call, as with Chat's `function_call`
    needs_normal_stop: bool = False  # it would look just as finished if it had been cut
    has_end_event: bool = False  # its dialect closes each call with an `ArgumentsEnd`
    awaits_arguments: bool = False  # more of them must come, so not even a normal stop finishes it
    copy_of: "Call | None" = None  # if its arguments prove equal to that call's, it is only a repeat
    id_was_reused: bool = False  # by a later call, after this one had its result; so that is no repeat
    origin: Any = None  # the reader's notes for the writer; None for a call parsed from text
    item: dict[str, Any] | None = None  # all of a built-in tool's call, which goes out as it is or not at all
    renamed_to: str | None = None  # by a repair or the hook. `name` stays as the app wrote it
    state: CallState = CallState.OPEN

    @property
    def tool(self) -> str:
        """The name that is checked, and that the client gets."""
        return self.renamed_to or self.name

    @property
    def is_from_text(self) -> bool:
        return self.origin is None

    @property
    def is_finished(self) -> bool:
        """Whether its arguments have closed. A reader asks, to tell a new call from more of this one."""
        return self.state not in _UNFINISHED


class TextDelta(Struct, frozen=True, gc=False):
    """Text for the user. On its way in, it may hold calls in a model's own format."""

    choice: int
    text: str


class ReasoningDelta(Struct, frozen=True, gc=False):
    """Reasoning, set apart by the app or by a parser."""

    choice: int
    text: str


class ArgumentsDelta(Struct, frozen=True):
    """A piece of a call that the app structured. An empty one announces the call, or more of its name."""

    call: Call
    text: str


class ArgumentsPreview(Struct, frozen=True):
    """A piece of a call whose arguments come again, whole. It counts toward the cap, and is not kept."""

    call: Call
    text: str


class ArgumentsEnd(Struct, frozen=True):
    """The app says that no more of a call follows. That alone does not prove it whole."""

    call: Call
    cut: bool = False  # the app says so, whatever the arguments look like


class InvalidArguments(ArgumentsEnd, frozen=True):
    """The reader can make no JSON of what has come of a call."""

    cause: str = ""


class Withdrawal(Struct, frozen=True):
    """The app takes a call back and goes on. With no `call`, another model takes over from all so far."""

    choice: int
    call: Call | None = None
    cause: str = "the app marked it as void"


class Finish(Struct, frozen=True):
    """A choice is over."""

    choice: int
    cut: bool
    has_calls: bool = False  # on the way in, what the app claims; on the way out, what the client got
    violation: Violation | None = None  # on the way out, why a call was withheld
    lost_call: bool = False  # on the way in: the app's own parser failed on a call, and left it out


class Activity(Struct, frozen=True):
    """Work that the guard has no rule for, such as a server-side tool. It holds off the idle timer."""

    choice: int = 0
    text: str = ""  # any that the model generated for it, to count and to watch for loops
    begins: bool = False  # it is a new piece of work, so the model has finished what came before
    is_answer: bool = False  # it stands in place of a call, as a server's own tool or a refusal does
    origin: Any = None  # the reader's notes for the writer


class StreamEnd(Struct, frozen=True, gc=False):
    """The stream's last word, such as `[DONE]`."""


class AppError(Struct, frozen=True, gc=False):
    """The app's own error event."""

    raises: bool = True  # it has the form that makes the SDKs raise


class CallDelta(Struct, frozen=True):
    """A checked call for the client: all of it, or under RELEASE=stream its next piece."""

    call: Call
    arguments: str
    first: bool
    last: bool


Event = (
    TextDelta
    | ReasoningDelta
    | Finish
    | Activity
    | StreamEnd
    | AppError
    | ArgumentsDelta  # these four only go in
    | ArgumentsPreview
    | ArgumentsEnd
    | Withdrawal
    | CallDelta  # this one only comes out
)


class Usage(Struct, frozen=True):
    """Our own token counts, for an ending that the app had no chance to bill."""

    prompt: int
    completion: int


class Ending(Struct, frozen=True):
    """How a reply ends early: as at the token limit, or with `error` as an error with that message."""

    details: dict[str, Any]  # the `guardmw` member
    usage: Usage | None = None
    error: str | None = None
