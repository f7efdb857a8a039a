"""The conversation in a request: the calls of its last turns, and a note at its end."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from guardmw.dialects.body import RequestBody
from guardmw.wire.jsonio import JSON, as_object, as_objects, as_text


class PastCall(NamedTuple):
    """A call in an earlier turn."""

    id: str
    name: str
    arguments: str


class PastResult(NamedTuple):
    """What the client answered to the call with this id."""

    id: str
    value: Any


class Speaker(Enum):
    """Stands for a message, whatever it says."""

    USER = auto()
    MODEL = auto()


Entry = PastCall | PastResult | Speaker
Turn = list[tuple[PastCall, Any]]  # each call with its results


def speaker_of(message: JSON) -> Speaker:
    return Speaker.MODEL if as_text(message.get("role")) == "assistant" else Speaker.USER


def as_result(content: Any) -> Any:
    """Clients move `cache_control` to the latest result, and may wrap its text in a part to carry that."""
    parts = [{key: part[key] for key in part if key != "cache_control"} for part in as_objects(content)]
    if len(parts) == 1 and parts[0].keys() == {"type", "text"}:
        return parts[0]["text"]
    return parts or content


def last_turns(body: RequestBody, member: str, read: Callable[[JSON], Iterable[Entry]]) -> Iterator[Turn]:
    """The model's turns from the latest back, as far as one without a call that has a result.

    `read` gives the entries of one message, in their order.
    """
    turn: Turn = []
    results: dict[str, list[Any]] = {}  # one with no id counts for every call of its turn
    for message in reversed(body.values(member)):
        for entry in reversed([*read(as_object(message))]):
            if turn and (entry is Speaker.USER or isinstance(entry, PastResult)):
                yield turn
                turn, results = [], {}
            if isinstance(entry, PastResult):
                results.setdefault(entry.id, []).append(entry.value)
            elif isinstance(entry, PastCall) and (found := results.get(entry.id) or results.get("")):
                turn.append((entry, found))
            elif entry is Speaker.MODEL and not (turn or results):  # an answer, with no call
                return
    if turn:
        yield turn


def ends_with_user(messages: list[Any]) -> bool:
    """Whether the last word is the user's own, and not a tool's result. System messages do not count."""
    for message in map(as_object, reversed(messages)):
        if message.get("role") not in ("system", "developer"):
            has_result = any(part.get("type") == "tool_result" for part in as_objects(message.get("content")))
            return message.get("role") == "user" and not has_result
    return False


def with_note(body: RequestBody, member: str, note: str, part_type: str = "text") -> bytes:
    """The request with `note` after the user's last words, and before any reply that the client has begun.

    Many chat templates refuse two user messages in a row, so the note joins one that is already there.
    """
    if (text := body.text(member)) is not None:
        return body.replace(**{member: f"{text}\n\n{note}"})
    messages = body.values(member)
    end, last = len(messages), {}
    while end and speaker_of(last := as_object(messages[end - 1])) is Speaker.MODEL:
        end -= 1
    content = last.get("content") if end and last.get("role") == "user" else None
    if isinstance(content, str):
        messages[end - 1] = {**last, "content": f"{content}\n\n{note}"}
    elif isinstance(content, list):
        messages[end - 1] = {**last, "content": [*content, {"type": part_type, "text": note}]}
    else:
        messages.insert(end, {"role": "user", "content": note})
    return body.replace(**{member: messages})
