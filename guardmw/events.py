"""The events that dialects and the core share. Nothing here belongs to one wire format.

A dialect's reader turns the app's frames into events. The guard answers with the events that the client
may have, and the dialect's writer turns those into bytes.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, ClassVar

from msgspec import Struct

from guardmw.states import CallState
from guardmw.violations import Violation

# About what it takes to remember one more call or block, however empty. It counts toward MAX_HELD_BYTES.
RECORD_BYTES = 1024
_TOKEN_LIMITS = ("length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")

_UNFINISHED = (CallState.OPEN, CallState.NAMED)


class Call(Struct, eq=False):
    """One tool call, compared by identity. Whoever found it fills it in; the guard alone moves its state."""

    is_from_text: ClassVar[bool] = True

    choice: int
    name: str = ""
    id: str | None = None
    namespace: str | None = None  # or the toolset, or the MCP server, that the tool belongs to
    free_text: bool = False  # its input is not JSON
    exclusive: bool = False  # its choice has room for no other such call, as with Chat's `function_call`
    needs_normal_stop: bool = False  # it may have been cut, unless the model goes on or stops normally
    has_end_event: bool = False  # its dialect closes each call with an `ArgumentsEnd`
    awaits_arguments: bool = False  # more of them must come, so not even a normal stop finishes it
    copy_of: "Call | None" = None  # if its arguments prove equal to that call's, it is only a repeat
    stands_in_for: "Call | None" = None  # the withheld call whose place this call of the guard's takes
    id_was_reused: bool = False  # a later call took this id after the result, and is not a duplicate
    item: dict[str, Any] | None = None  # all of a built-in tool's call, which goes out as it is or not at all
    renamed_to: str | None = None  # by a repair or the hook. `name` stays as the app wrote it
    state: CallState = CallState.OPEN

    @property
    def tool(self) -> str:
        """The name that is checked, and that the client gets."""
        return self.renamed_to or self.name

    @property
    def is_finished(self) -> bool:
        """Whether its arguments have closed. A reader asks, to tell a new call from more of this one."""
        return self.state not in _UNFINISHED


class StructuredCall(Call):
    """A call in the dialect's own fields. Each dialect's subclass has the reader's notes for the writer."""

    is_from_text: ClassVar[bool] = False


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
    cut: bool = False  # the app marked the call as truncated, even if its arguments look whole


class InvalidArguments(ArgumentsEnd, frozen=True):
    """The reader can make no JSON of what has come of a call."""

    cause: str = ""


class Withdrawal(Struct, frozen=True):
    """The app cancels a call. With no `call`, a fallback model takes over and all unsent calls are void."""

    choice: int
    call: Call | None = None
    cause: str = "the app marked it as void"


class Finish(Struct, frozen=True):
    """A choice is over."""

    choice: int
    cut: bool
    # In: the app says that there were calls. Out: we sent one. After the app's own cut it does not change.
    has_calls: bool = False
    violation: Violation | None = None  # on the way out, why a call was withheld or handed back
    lost_call: bool = False  # on the way in: the app's own parser failed on a call, and left it out
    is_refusal: bool = False  # on the way in: a filter or an error cut it, and no limit on tokens


def refuses(reason: str) -> bool:
    """For the reason of a finish that is a cut, in any dialect."""
    return reason.lower() not in _TOKEN_LIMITS


class Activity(Struct, frozen=True):
    """Work that the guard has no rule for, such as a server-side tool. It holds off the idle timer."""

    choice: int = 0
    text: str = ""  # any that the model generated for it, to count and to watch for loops
    begins: bool = False  # it is a new piece of work, so the model has finished what came before
    is_answer: bool = False  # it stands in place of a call, as a server's own tool or a refusal does
    about: object = None  # what the writer needs in order to write it. Each reader says which type that is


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

    def named(self, *keys: str) -> dict[str, int]:
        """Under an API's keys for the prompt, the completion and their total. An empty key is left out."""
        counts = self.prompt, self.completion, self.prompt + self.completion
        return {key: count for key, count in zip(keys, counts, strict=False) if key}


class Ending(Struct, frozen=True):
    """How a reply ends early: as at the token limit, or with `error` as an error with that message."""

    details: dict[str, Any]  # the `guardmw` member
    usage: Usage | None = None
    error: str | None = None
    status: int = 500  # the HTTP status whose form the error takes. Agents retry a 5xx, and show a 4xx


def by_choice(events: Iterable[Event]) -> dict[int, list[Event]]:
    """Of the events that have passed the guard, those that belong to a choice."""
    groups: dict[int, list[Event]] = {}
    for event in events:
        if isinstance(event, CallDelta):
            groups.setdefault(event.call.choice, []).append(event)
        elif isinstance(event, (TextDelta, ReasoningDelta, Finish, Activity)):
            groups.setdefault(event.choice, []).append(event)
    return groups


def finish_in(events: Iterable[Event]) -> Finish | None:
    return next((event for event in events if isinstance(event, Finish)), None)


def text_in(events: Iterable[Event], kind: type[TextDelta | ReasoningDelta] = TextDelta) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


def _run_of(event: Event) -> object:
    if isinstance(event, (TextDelta, ReasoningDelta)):
        return type(event), event.choice
    return event.call if isinstance(event, CallDelta) else object()


def merge_adjacent(events: list[Event]) -> list[Event]:
    """Merge, in place, the pieces of a text or a call that was cut into slices for scanning."""
    if len(set(map(type, events))) == len(events):
        return events
    merged: list[Event] = []
    for _, group in groupby(events, _run_of):
        first, *rest = run = list(group)
        if rest and isinstance(first, (TextDelta, ReasoningDelta)):
            first = type(first)(first.choice, text_in(run, type(first)))
        elif rest and isinstance(first, CallDelta):
            pieces = [event for event in run if isinstance(event, CallDelta)]
            first = CallDelta(
                first.call, "".join(piece.arguments for piece in pieces), first.first, pieces[-1].last
            )
        merged.append(first)
    events[:] = merged
    return events
