"""The conversation in a request: the calls of its last turns, and a note at its end."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from guardmw.dialects.body import RequestBody
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_objects, as_text, without

_RESULT_CLOSER = "</tool_response>"
_UNMIXED_BLOCKS = ("tool_reference", "search_result")  # Anthropic refuses a result that has text beside them


class PastCall(NamedTuple):
    """A call in an earlier turn."""

    id: str
    name: str
    arguments: str

    @classmethod
    def of(cls, id: Any, name: Any, arguments: Any) -> Self:
        return cls(as_text(id), as_text(name), as_arguments(arguments))


class PastResult(NamedTuple):
    """What the client answered to the call with this id."""

    id: str
    value: Any


class Role(Enum):
    """Whose message or item it is."""

    SYSTEM = auto()
    USER = auto()
    MODEL = auto()
    RESULT = auto()  # only in a `Conversation`
    OTHER = auto()  # it stays as it is, and is no turn


ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "user": Role.USER, "assistant": Role.MODEL}
Entry = PastCall | PastResult | Role
Turn = list[tuple[PastCall, Any]]  # each call with its results


def speaker_of(message: JSON) -> Role:
    return Role.MODEL if as_text(message.get("role")) == "assistant" else Role.USER


def as_result(content: Any) -> Any:
    """Clients move `cache_control` to the latest result, and may wrap its text in a part to carry that."""
    parts = [without(part, "cache_control") for part in as_objects(content)]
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
            if turn and (entry is Role.USER or isinstance(entry, PastResult)):
                yield turn
                turn, results = [], {}
            if isinstance(entry, PastResult):
                results.setdefault(entry.id, []).append(entry.value)
            elif isinstance(entry, PastCall) and (found := results.get(entry.id) or results.get("")):
                turn.append((entry, found))
            elif entry is Role.MODEL and not (turn or results):  # an answer, with no call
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
    """The request with `note` at the end of the last result or user's message.

    A new turn would not do: some chat templates refuse one, and many drop all the reasoning before it.
    """
    if (text := body.text(member)) is not None:
        return body.replace(**{member: append_note(text, note)})
    messages = body.values(member)
    for at in reversed(range(len(messages))):
        message = as_object(messages[at])
        if key := _member_for_note(message):
            messages[at] = {**message, key: _content_with_note(message.get(key), note, part_type)}
            break
    return body.replace(**{member: messages})


def _member_for_note(message: JSON) -> str | None:
    kind = as_text(message.get("type"))
    if kind.endswith("_call_output"):  # a built-in tool's output may be a screenshot, or a typed list
        takes_parts = kind in ("function_call_output", "custom_tool_call_output")
        return "output" if isinstance(message.get("output"), str | list if takes_parts else str) else None
    has_text = isinstance(message.get("content"), str | list | None)
    return "content" if has_text and message.get("role") in ("user", "tool", "function") else None


def _content_with_note(content: Any, note: str, part_type: str) -> Any:
    if not isinstance(content, list):
        return append_note(as_text(content), note)
    last = as_object(content[-1]) if content else {}
    key = {"tool_result": "content", part_type: "text"}.get(as_text(last.get("type")))
    inner = last.get(key or "")
    takes_text = not any(block.get("type") in _UNMIXED_BLOCKS for block in as_objects(inner))
    if key and takes_text and isinstance(inner, str | list | None):
        return [*content[:-1], {**last, key: _content_with_note(inner, note, part_type)}]
    return [*content, {"type": part_type, "text": note}]


def append_note(text: str, note: str) -> str:
    """BACKEND=prompt puts a result in a user's message. Templates know it by its closing tag, kept last."""
    words = text.removesuffix(_RESULT_CLOSER).removesuffix("\n") if text.endswith(_RESULT_CLOSER) else text
    return f"{words}\n\n{note}{text[len(words) :]}" if text else note
