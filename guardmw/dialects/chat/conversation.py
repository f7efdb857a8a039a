"""The conversation in a Chat request."""

from guardmw.dialects.conversation import Conversation, Role, as_json_object
from guardmw.wire.jsonio import JSON, as_object, as_objects


class ChatConversation(Conversation):
    """Each message is an item."""

    result_id = "tool_call_id"
    results_may_wait = False

    def role_of(self, item: JSON) -> Role:
        return Role.RESULT if item.get("role") == "tool" else super().role_of(item)

    def calls_in(self, item: JSON) -> list[JSON]:
        return as_objects(item.get("tool_calls"))

    def mend_arguments(self, call: JSON) -> bool:
        if not (function := as_object(call.get("function"))):  # a custom tool takes any text
            return False
        before = function.get("arguments")
        function["arguments"] = as_json_object(before)
        return bool(function["arguments"] != before)

    def failed_result(self, call: JSON, text: str) -> JSON:
        return {"role": "tool", "tool_call_id": call.get("id"), "content": text}

    def is_signed(self, item: JSON) -> bool:
        """LiteLLM and OpenRouter carry Claude's thinking in these members."""
        blocks = as_objects(item.get("thinking_blocks") or item.get("reasoning_details"))
        return any(block.get("signature") for block in blocks)

    def says_something(self, item: JSON) -> bool:
        return super().says_something(item) or any(map(item.get, ("function_call", "refusal", "audio")))

    def join(self, role: Role, items: list[JSON]) -> list[JSON]:
        """Only the last of the messages can have calls."""
        return [items[-1] | self.message(role, *(item.get("content") for item in items))]
