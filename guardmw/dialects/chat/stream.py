"""A streamed Chat reply."""

from collections.abc import Sequence

from guardmw.dialects.chat.calls import CALL_KEYS, Calls
from guardmw.dialects.chat.message import REASONING_KEYS, read_texts, reasoning_members
from guardmw.dialects.choices import JSON, ChoiceStream, cut_reason, read_finish
from guardmw.dialects.jsonio import as_object
from guardmw.dialects.prompts import message_texts
from guardmw.parts import Content, Finish, Fragment, Output, Part, Progress, Release, Request, Thought
from guardmw.sse import Frame

_TEXT_KEYS = frozenset({"content", *REASONING_KEYS})
_DELTA_KEYS = _TEXT_KEYS | {"role", *CALL_KEYS}
_CHOICE_KEYS = frozenset({"index", "delta", "finish_reason"})


def _unread(delta: JSON) -> JSON:
    """The members that the guard does not deal in, such as `refusal`, `audio` or a list as `content`."""
    return {
        key: value
        for key, value in delta.items()
        if key not in _DELTA_KEYS or (key in _TEXT_KEYS and value and not isinstance(value, str))
    }


def _has_news(choice: JSON) -> bool:
    """Whether a choice carries anything beside its delta, such as logprobs."""
    return len(choice) > 2 and any(value for key, value in choice.items() if key not in _CHOICE_KEYS)


class ChatStream(ChoiceStream):
    chunk_type = "chat.completion.chunk"
    id_prefix = "chatcmpl-"
    noise_keys = (b"obfuscation",)

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._calls: dict[int, Calls] = {}
        self._stripped = False  # the chunk being read has lost a member

    def _calls_of(self, index: int) -> Calls:
        if index not in self._calls:
            self._calls[index] = Calls(index, self.request)
        return self._calls[index]

    def read(self, frame: Frame) -> list[Part] | None:
        self._stripped = False
        return super().read(frame)

    def read_choice(self, index: int, choice: JSON) -> list[Part]:
        if "message" in choice:
            self._take_calls_from_message(choice)
        delta = as_object(choice.get("delta"))
        parts = read_texts(index, delta)
        plain = True
        if delta.get("tool_calls") or delta.get("function_call"):
            calls = self._calls_of(index)
            self.held -= calls.held
            parts += calls.read(delta)
            self.held += calls.held
            plain = calls.plain
        if not (len(delta) == 1 and parts) and any((unread := _unread(delta)).values()):
            parts.append(Progress(index, "".join(message_texts([unread]))))
        parts += read_finish(index, choice)
        if len(parts) == 1 and plain and not _has_news(choice):
            self.token_key = _token_key(parts[0], delta)
        return parts

    def _take_calls_from_message(self, choice: JSON) -> None:
        """A few servers put a `message` in a chunk, in place of the delta or to repeat the deltas so far."""
        message = as_object(choice["message"])
        if any(message.get(key) for key in CALL_KEYS):
            calls = {key: message.pop(key) for key in CALL_KEYS if key in message}
            choice["delta"] = choice.get("delta") or ({} if "delta" in choice else calls)
            self._stripped = True

    def must_rewrite(self, outputs: Sequence[Output]) -> bool:
        return self._stripped or (
            bool(self._calls)
            and any(
                isinstance(output, Finish) and not output.cut and self._calls_of(output.choice).finish_reason
                for output in outputs
            )
        )

    def write_choice(self, index: int, choice: JSON, outputs: Sequence[Output]) -> list[JSON]:
        original = as_object(choice.get("delta"))
        calls = self._calls_of(index)
        deltas: list[JSON] = []
        reason = None
        for output in outputs:
            if isinstance(output, Content):
                deltas.append({"content": output.text})
            elif isinstance(output, Thought):
                deltas.append(reasoning_members(original, output.text))
            elif isinstance(output, Release):
                if output.first or output.arguments:
                    deltas.append(calls.write(output))
            elif isinstance(output, Finish):
                normal = calls.finish_reason or choice.get("finish_reason") or "stop"
                reason = cut_reason(choice) if output.cut else normal
        deltas += calls.write_late_members()
        if reason:
            deltas.append({})

        # Accumulators use a choice's index as a list position, so its first chunk always goes out.
        opening = {} if index in self.opened else {"role": original.get("role") or "assistant"}
        unread = _unread(original)
        if not deltas:
            if not (opening or any(unread.values()) or _has_news(choice)):
                return []
            deltas.append({})
        deltas[0] = {**opening, **unread, **deltas[0]}
        choices: list[JSON] = [{"index": index, "delta": delta, "finish_reason": None} for delta in deltas]
        choices[-1] = {**choice, **choices[-1], "finish_reason": reason}
        return choices


def _token_key(part: Part, delta: JSON) -> bytes | None:
    if isinstance(part, Content):
        return b'"content"'
    if isinstance(part, Fragment):
        return b'"input"' if part.call.free_text else b'"arguments"'
    keys = [key for key in REASONING_KEYS if delta.get(key)]
    return b'"%b"' % keys[0].encode() if len(keys) == 1 else None
