"""Helpers for the dialects that send a call in one event, with its arguments as an object."""

from typing import Any

from msgspec import Raw

from guardmw.events import Activity, ArgumentsDelta, Call, CallDelta, Event
from guardmw.request import Request
from guardmw.wire.decoding import decode_schema
from guardmw.wire.jsonio import as_arguments, as_object

# Outside a string, which is the only place where valid JSON can have them.
_LINE_ENDS = str.maketrans("\r\n", "  ")


def read_whole_call(call: Call, arguments: Any) -> list[Event]:
    return [ArgumentsDelta(call, as_arguments(arguments))]


def end_of_calls(choice: int) -> Activity:
    """Nothing can be added to such a call, so it need not wait for the app's next event."""
    return Activity(choice, begins=True)


class Placeholders:
    """Calls that came with an id and `{}`. The real arguments may follow under that id, so they wait."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._calls: dict[tuple[int, str | None, str], Call] = {}
        self._takes_none: dict[str, bool] = {}  # by tool

    def add(self, call: Call, is_empty: bool) -> Call | None:
        """Note any call, and return the placeholder that announced it."""
        key = call.choice, call.id, call.name
        earlier = self._calls.pop(key, None)
        if is_empty and call.id and not self._takes_no_arguments(call.name):
            self._calls[key] = call
        return earlier

    def end_of_calls(self, choice: int) -> list[Event]:
        """Nothing while a placeholder waits, which the event would release."""
        return [] if self._calls else [end_of_calls(choice)]

    def _takes_no_arguments(self, name: str) -> bool:
        if name not in self._takes_none:
            schema = as_object(decode_schema(self._request.schema_of(name, None)))
            self._takes_none[name] = schema.get("properties") == {} and not schema.get("additionalProperties")
        return self._takes_none[name]


def is_unchanged(delta: CallDelta, arguments: Any) -> bool:
    """Whether the client is to get the call with the app's own name and `arguments`."""
    return delta.call.tool == delta.call.name and delta.arguments == (as_arguments(arguments) or "{}")


def as_member(delta: CallDelta) -> Raw:
    """The arguments, for `dumps` to write as they stand."""
    return Raw(delta.arguments.translate(_LINE_ENDS).encode(errors="backslashreplace"))
