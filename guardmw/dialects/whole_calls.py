"""Helpers for the dialects that send a call in one event, with its arguments as an object."""

from typing import Any

from msgspec import Raw

from guardmw.events import Activity, Call, CallDelta, Event, StructuredCall
from guardmw.request import Request
from guardmw.wire.decoding import decode_schema
from guardmw.wire.jsonio import JSON, as_arguments, as_object

# Outside a string, which is the only place where valid JSON can have them.
_LINE_ENDS = str.maketrans("\r\n", "  ")


class WholeCall(StructuredCall, kw_only=True):
    """A call of Gemini's or Ollama's."""

    entry: JSON  # the part or entry in which the app sent it


def entry_of(call: Call | None) -> JSON:
    """Empty for a call that the app did not structure."""
    return call.entry if isinstance(call, WholeCall) else {}


def end_of_calls(choice: int) -> Activity:
    """Nothing can be added to such a call, so it need not wait for the app's next event."""
    return Activity(choice, begins=True)


class Placeholders:
    """Calls that came with an id and `{}`. The real arguments may follow under that id, so they wait."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._calls: dict[tuple[int, str | None, str], WholeCall] = {}
        self._takes_none: dict[str, bool] = {}  # by tool

    def add(self, call: WholeCall, is_empty: bool) -> WholeCall | None:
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
