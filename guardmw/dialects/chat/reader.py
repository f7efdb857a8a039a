"""Reads a Chat reply. A chunk's `delta` and a whole reply's `message` have the same members."""

from guardmw.dialects.base import Binding
from guardmw.dialects.chat.calls import CALL_KEYS, DELTA, MESSAGE_IN_CHUNK, CallReader, Source
from guardmw.dialects.choices import ChunkReader
from guardmw.dialects.prompts import KEYS_WITH_TEXT, message_texts
from guardmw.events import Activity, Event, ReasoningDelta, TextDelta
from guardmw.request import Request
from guardmw.wire.framing import Frame
from guardmw.wire.jsonio import JSON, as_object, as_objects

# Servers and clients are split between the two names, so our own reasoning goes under both.
REASONING_KEYS = ("reasoning_content", "reasoning")
_TEXT_KEYS = frozenset({"content", *REASONING_KEYS})
_DELTA_KEYS = _TEXT_KEYS | {"role", *CALL_KEYS}
_CALL_DELTA_KEYS = _DELTA_KEYS - {*REASONING_KEYS}
_OTHER_KEYS_WITH_TEXT = KEYS_WITH_TEXT - _TEXT_KEYS
_ANSWER_KEYS = frozenset({"refusal", "content", "audio", "images"})  # among the members without a rule


def _has_signed_reasoning(members: JSON) -> bool:
    """As OpenRouter and LiteLLM pass it on. Gemini's signature belongs to a call, and goes with that."""
    blocks = as_objects(members.get("reasoning_details")) + as_objects(members.get("thinking_blocks"))
    return any(
        (block.get("signature") or block.get("data")) and "gemini" not in str(block.get("format"))
        for block in blocks
    )


def _is_other(key: str, value: object) -> bool:
    return key not in _DELTA_KEYS or (key in _TEXT_KEYS and bool(value) and not isinstance(value, str))


def other_members(delta: JSON) -> JSON:
    """Those that the guard has no rule for, such as `refusal`, `audio` or a list as `content`."""
    return {key: value for key, value in delta.items() if _is_other(key, value)}


class ChatStreamReader(ChunkReader):
    """Reads each choice's `delta`."""

    def __init__(self, request: Request, source: Source = DELTA) -> None:
        super().__init__()
        self._source = source
        self._request = request
        self._calls: dict[int, CallReader] = {}
        self._is_signed = False

    def binding(self) -> Binding | None:
        return Binding.SIGNED_REASONING if self._is_signed else None

    def read_choice(self, index: int, choice: JSON, events: list[Event], frame: Frame) -> None:
        delta = choice.get("delta")
        if type(delta) is dict:
            is_token = False
            reasoning = delta.get("reasoning_content")
            if not reasoning or type(reasoning) is not str:
                reasoning = delta.get("reasoning")
            if reasoning and (is_token := type(reasoning) is str):
                events.append(ReasoningDelta(index, reasoning))
            if (text := delta.get("content")) and (is_token := type(text) is str):
                events.append(TextDelta(index, text))
            if not (is_token and _OTHER_KEYS_WITH_TEXT.isdisjoint(delta)):
                self._read_other_members(index, delta, events, is_token)
        if "message" in choice:
            self._take_calls_from_message(index, choice, events, frame)

    def _read_other_members(self, index: int, delta: JSON, events: list[Event], is_token: bool) -> None:
        """Read a delta's calls. Any member without a rule is activity, if it has text or stands alone."""
        has_calls = delta.get("tool_calls") or delta.get("function_call")
        if has_calls:
            self._calls_of(index).read(delta, self._source, events)
        if delta.get("content") or not _CALL_DELTA_KEYS.issuperset(delta):
            others = {key: value for key, value in delta.items() if value and _is_other(key, value)}
            self._is_signed |= bool(others) and _has_signed_reasoning(others)
            if others and not ((is_token or has_calls) and KEYS_WITH_TEXT.isdisjoint(others)):
                is_answer = not _ANSWER_KEYS.isdisjoint(others)
                events.append(Activity(index, "".join(message_texts([others])), is_answer=is_answer))

    def _calls_of(self, index: int) -> CallReader:
        if index not in self._calls:
            self._calls[index] = CallReader(index, self._request, self)
        return self._calls[index]

    def _take_calls_from_message(self, index: int, choice: JSON, events: list[Event], frame: Frame) -> None:
        """A few servers put a `message` in a chunk, in place of the delta or to repeat the deltas so far."""
        message = as_object(choice["message"])
        if not any(message.get(key) for key in CALL_KEYS):
            return
        calls = {key: message.pop(key) for key in CALL_KEYS if key in message}
        choice["delta"] = choice.get("delta") or {}
        frame.rewrite()
        self._calls_of(index).read(calls, MESSAGE_IN_CHUNK, events)
