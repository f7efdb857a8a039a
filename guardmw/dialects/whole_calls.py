"""What the dialects share in which a call comes whole, in one event, with its arguments as an object."""

from typing import Any

from msgspec import Raw

from guardmw.dialects.jsonio import as_arguments
from guardmw.events import Activity, ArgumentsDelta, Call, CallDelta, Event

# Outside a string, which is the only place where valid JSON can have them.
_LINE_ENDS = str.maketrans("\r\n", "  ")


def read_whole_call(call: Call, arguments: Any) -> list[Event]:
    return [ArgumentsDelta(call, as_arguments(arguments))]


def end_of_calls(choice: int) -> Activity:
    """Nothing can be added to such a call, so it need not wait for the app's next event."""
    return Activity(choice, begins=True)


def is_unchanged(delta: CallDelta, arguments: Any) -> bool:
    """Whether the client is to get the call with the app's own name and `arguments`."""
    return delta.call.tool == delta.call.name and delta.arguments == (as_arguments(arguments) or "{}")


def as_member(delta: CallDelta) -> Raw:
    """The arguments, for `dumps` to write as they stand."""
    return Raw(delta.arguments.translate(_LINE_ENDS).encode(errors="backslashreplace"))
