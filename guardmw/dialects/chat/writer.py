"""Writes a Chat reply."""

from collections.abc import Sequence

from guardmw.dialects.chat.calls import CALL_KEYS, CallWriter, has_values
from guardmw.dialects.chat.reader import REASONING_KEYS, other_members
from guardmw.dialects.choices import ChunkWriter, finish_reason
from guardmw.events import CallDelta, Event, Finish, ReasoningDelta, TextDelta, finish_in, text_in
from guardmw.request import Request
from guardmw.wire.framing import encode_event
from guardmw.wire.jsonio import JSON, as_object, as_text, dumps, without

_CHOICE_KEYS = frozenset({"index", "delta", "finish_reason"})
_GUARDED_KEYS = frozenset({"role", "content", *CALL_KEYS})


def _reasoning_members(message: JSON, text: str) -> dict[str, str]:
    """Put `text` where the app's `message` has its reasoning, or else under both names."""
    return dict.fromkeys([key for key in REASONING_KEYS if as_text(message.get(key))] or REASONING_KEYS, text)


def _is_plain(delta: JSON) -> bool:
    return _GUARDED_KEYS.issuperset(delta) and type(delta.get("content") or "") is str


def _has_other_members(choice: JSON) -> bool:
    """Whether a choice carries anything that the guard was not given, such as logprobs or a refusal."""
    for key in choice:
        if key not in _CHOICE_KEYS and choice[key]:
            return True
    delta = choice.get("delta")
    return type(delta) is dict and not _is_plain(delta) and any(other_members(delta).values())


class ChatStreamWriter(ChunkWriter):
    """Writes a chunk for each piece of text or of a call, and one for the finish."""

    chunk_type = "chat.completion.chunk"
    id_prefix = "chatcmpl-"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._calls: dict[int, CallWriter] = {}

    def write_choice(self, index: int, choice: JSON, events: Sequence[Event]) -> list[JSON]:
        calls = self._calls.get(index)
        if calls and not (events or calls.updated or _has_other_members(choice)):
            return []
        calls = calls or self._calls.setdefault(index, CallWriter(self.request))
        original = as_object(choice.get("delta"))
        deltas: list[JSON] = []
        reason = None
        for event in events:
            if isinstance(event, TextDelta):
                deltas.append({"content": event.text})
            elif isinstance(event, ReasoningDelta):
                deltas.append(_reasoning_members(original, event.text))
            elif isinstance(event, CallDelta):
                if event.first or event.arguments:
                    deltas.append(calls.write(event))
            elif isinstance(event, Finish):
                reason = finish_reason(choice, event, calls.finish_reason)
        if calls.updated:
            deltas += calls.write_late_members()
        if reason:
            deltas.append({})

        # Accumulators use a choice's index as a list position, so its first chunk always goes out.
        if not deltas and index in self.opened and not _has_other_members(choice):
            return []
        first = {} if index in self.opened else {"role": original.get("role") or "assistant"}
        self.opened.add(index)
        if not _is_plain(original):
            first |= other_members(original)
        deltas[:1] = [first | deltas[0] if deltas else first]
        last = {**choice, "index": index, "delta": deltas.pop(), "finish_reason": reason}
        return [{"index": index, "delta": delta, "finish_reason": None} for delta in deltas] + [last]

    def keep_alive(self) -> bytes:
        index = min(self.opened - self.finished, default=None)
        choices: list[JSON] = [{"index": index, "delta": {}, "finish_reason": None}]
        return b"" if index is None else encode_event(dumps({**self.envelope(), "choices": choices}))


def render_choice(request: Request, choice: JSON, events: Sequence[Event]) -> JSON:
    """Put the text and calls that have passed into the `message` of a whole reply's choice."""
    member = "delta" if choice.get("delta") and not choice.get("message") else "message"
    original = as_object(choice.get(member))
    message = without(original, *(key for key in CALL_KEYS if has_values(original.get(key))))
    calls, entries = CallWriter(request), []
    for event in events:
        if isinstance(event, CallDelta):
            written = calls.write(event, streamed=False)
            entries += written.pop("tool_calls", ())
            message |= written
    if entries:
        message["tool_calls"] = entries

    if as_text(original.get("content")):
        has_calls = any(isinstance(event, CallDelta) for event in events)
        message["content"] = text_in(events) or (None if has_calls else "")
    reasoning = text_in(events, ReasoningDelta)
    if reasoning or any(as_text(original.get(key)) for key in REASONING_KEYS):
        message |= _reasoning_members(original, reasoning)

    rendered = choice if message == original else {**choice, member: message}
    if finish := finish_in(events):
        return {**rendered, "finish_reason": finish_reason(choice, finish, calls.finish_reason)}
    return rendered
