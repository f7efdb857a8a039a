"""The conversation in a Responses request."""

from itertools import groupby
from typing import ClassVar

from guardmw.dialects.body import RequestBody
from guardmw.dialects.conversation import Conversation, Role, as_json_object
from guardmw.dialects.responses.items import CALL_TYPES
from guardmw.wire.jsonio import JSON, as_objects, as_text


class ResponsesConversation(Conversation):
    """A call and a piece of reasoning are items of their own. So is a built-in tool's call, which stays."""

    member, system_member = "input", "instructions"
    call_id = result_id = "call_id"
    result_content = "output"
    text_types: ClassVar[dict[str, str]] = {
        "system": "input_text",
        "user": "input_text",
        "assistant": "output_text",
    }

    def __init__(self, body: RequestBody) -> None:
        super().__init__(body)
        kinds = (item.get("type") or item.get("role") for item in as_objects(self.items))
        self.has_hidden_items = any(kind in (None, "item_reference", "compaction") for kind in kinds)

    def role_of(self, item: JSON) -> Role:
        kind = as_text(item.get("type"))
        if kind in CALL_TYPES or kind == "reasoning" or kind.endswith("_call"):
            return Role.MODEL
        return Role.RESULT if kind.removesuffix("_output") in CALL_TYPES else super().role_of(item)

    def calls_in(self, item: JSON) -> list[JSON]:
        return [item] if as_text(item.get("type")) in CALL_TYPES else []

    def mend_arguments(self, call: JSON) -> bool:
        if call["type"] != "function_call":
            return False
        before = call.get("arguments")
        call["arguments"] = as_json_object(before)
        return bool(call["arguments"] != before)

    def failed_result(self, call: JSON, text: str) -> JSON:
        return {"type": f"{call['type']}_output", "call_id": call.get("call_id"), "output": text}

    def is_signed(self, item: JSON) -> bool:
        return bool(item.get("encrypted_content"))

    def says_something(self, item: JSON) -> bool:
        return bool(item.get("content")) if "role" in item else item.get("type") != "reasoning"

    def join(self, role: Role, items: list[JSON]) -> list[JSON]:
        """The calls go last, since a template wants their results right after them."""
        joined: list[JSON] = []
        in_order = sorted(items, key=lambda item: bool(self.calls_in(item)))
        for are_messages, group in groupby(in_order, lambda item: "role" in item):
            run = [*group]
            joined += (
                super().join(role, run) if are_messages and (len(run) > 1 or role is Role.SYSTEM) else run
            )
        return joined
