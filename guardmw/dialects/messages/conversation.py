"""The conversation in a Messages request: to be written as text, or to be mended."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from guardmw.dialects.body import RequestBody
from guardmw.dialects.conversation import Conversation, as_object_text
from guardmw.dialects.history import PastCall, Role
from guardmw.dialects.transcript import Message, Transcript, read_content, read_result, role_of
from guardmw.wire.decoding import decode_verbatim
from guardmw.wire.jsonio import JSON, as_object, as_objects

_THINKING = ("thinking", "redacted_thinking")


def _is_result(item: Any) -> bool:
    return as_object(item).get("type") == "tool_result"


class MessagesConversation(Conversation):
    """A result is a block of a user's message on the wire, and an item of its own here."""

    system_member = "system"
    may_begin_with_system = False
    result_id = "tool_use_id"

    def __init__(self, body: RequestBody) -> None:
        super().__init__(body)
        messages, self.items = self.items, []
        for message in messages:
            blocks = as_objects(as_object(message).get("content"))
            if not (any(map(_is_result, blocks)) and message.get("role") == "user"):
                self.items.append(message)
                continue
            for are_results, run in groupby(blocks, _is_result):
                content = [*run]
                self.items += content if are_results else [message | {"content": content}]

    def to_bytes(self, items: list[Any]) -> bytes:
        messages: list[Any] = []
        for previous, item in zip([None, *items], items, strict=False):
            if _is_result(item) and _is_result(previous):
                messages[-1]["content"].append(item)
            elif _is_result(item):
                messages.append({"role": "user", "content": [item]})
            elif _is_result(previous) and self.role_of(as_object(item)) is Role.USER:
                messages[-1] = item | self.message(Role.USER, messages[-1]["content"], item.get("content"))
            else:
                messages.append(item)
        if messages and not self.has_system_prompt and self.role_of(as_object(messages[0])) is Role.SYSTEM:
            return self._body.replace(system=messages[0]["content"], messages=messages[1:])
        return super().to_bytes(messages)

    def role_of(self, item: JSON) -> Role:
        return Role.RESULT if _is_result(item) else super().role_of(item)

    def calls_in(self, item: JSON) -> list[JSON]:
        return [block for block in as_objects(item.get("content")) if block.get("type") == "tool_use"]

    def mend_arguments(self, call: JSON) -> bool:
        if isinstance(call.get("input"), dict):
            return False
        call["input"] = decode_verbatim(as_object_text(call.get("input")).encode(errors="backslashreplace"))
        return True

    def failed_result(self, call: JSON, text: str) -> JSON:
        return {"type": "tool_result", "tool_use_id": call.get("id"), "content": text, "is_error": True}

    def is_signed(self, item: JSON) -> bool:
        return any(block.get("type") in _THINKING for block in as_objects(item.get("content")))

    def says_something(self, item: JSON) -> bool:
        if isinstance(content := item.get("content"), list):
            return any(block.get("type") not in _THINKING for block in as_objects(content))
        return bool(content)


class MessagesTranscript(Transcript):
    format_member = "output_config"

    def _read(self, item: JSON) -> Iterator[Message]:
        message = Message(role_of(item), members=item, original=item)
        for piece in read_content(item.get("content")):
            block = as_object(piece)
            if block.get("type") == "tool_use":
                message.calls.append(PastCall.of(block.get("id"), block.get("name"), block.get("input")))
            elif block.get("type") == "tool_result":
                message.results.append(read_result(block.get("tool_use_id"), block.get("content")))
                if block.get("is_error"):
                    message.results[-1].content.insert(0, "The call failed.")
            elif block.get("type") == "tool_addition":  # its tool is in the system prompt
                message.original = None
            else:
                message.content.append(piece)
        if message.original or message.content or message.calls or message.results:
            yield message

    def _instruct(self, items: list[Any], instructions: str) -> None:
        self._members["system"] = self._extended(self._body.option("system"), instructions)
