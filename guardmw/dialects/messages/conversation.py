"""The conversation in a Messages request."""

from itertools import groupby
from typing import Any

from guardmw.dialects.body import RequestBody
from guardmw.dialects.conversation import Conversation, Role
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_objects

_THINKING = ("thinking", "redacted_thinking")


def _is_result(item: Any) -> bool:
    return as_object(item).get("type") == "tool_result"


class MessagesConversation(Conversation):
    """A result is a block of a user's message on the wire, and an item of its own here."""

    system_member = "system"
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
        return super().to_bytes(messages)

    def role_of(self, item: JSON) -> Role:
        return Role.RESULT if _is_result(item) else super().role_of(item)

    def calls_in(self, item: JSON) -> list[JSON]:
        return [block for block in as_objects(item.get("content")) if block.get("type") == "tool_use"]

    def mend_arguments(self, call: JSON) -> bool:
        if isinstance(call.get("input"), dict):
            return False
        text = as_arguments(call.get("input"))
        call["input"] = {"invalid_arguments": text} if text.strip() else {}
        return True

    def failed_result(self, call: JSON, text: str) -> JSON:
        return {"type": "tool_result", "tool_use_id": call.get("id"), "content": text, "is_error": True}

    def is_signed(self, item: JSON) -> bool:
        return any(block.get("type") in _THINKING for block in as_objects(item.get("content")))

    def says_something(self, item: JSON) -> bool:
        if isinstance(content := item.get("content"), list):
            return any(block.get("type") not in _THINKING for block in as_objects(content))
        return bool(content)
