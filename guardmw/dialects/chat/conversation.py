"""The conversation in a Chat request: to be written as text, or to be mended."""

from collections.abc import Iterator
from typing import Any

from guardmw.dialects.conversation import Conversation, make_object
from guardmw.dialects.history import PastCall, Role
from guardmw.dialects.transcript import Message, Transcript, read_content, read_result, role_of
from guardmw.wire.jsonio import JSON, as_object, as_objects, without


class ChatConversation(Conversation):
    """Each message is an item."""

    result_id = "tool_call_id"
    results_may_wait = False

    def role_of(self, item: JSON) -> Role:
        return Role.RESULT if item.get("role") == "tool" else super().role_of(item)

    def calls_in(self, item: JSON) -> list[JSON]:
        return as_objects(item.get("tool_calls"))

    def mend_arguments(self, call: JSON) -> bool:
        function = as_object(call.get("function"))
        return bool(function) and make_object(function)  # a custom tool takes any text

    def failed_result(self, call: JSON, text: str) -> JSON:
        return {"role": "tool", "tool_call_id": call.get("id"), "content": text}

    def is_signed(self, item: JSON) -> bool:
        """LiteLLM and OpenRouter carry Claude's thinking in these members."""
        blocks = as_objects(item.get("thinking_blocks") or item.get("reasoning_details"))
        return any(block.get("signature") for block in blocks)

    def drop_blanks(self, item: JSON) -> bool:
        if has_empty_list := item.get("tool_calls") == []:  # vLLM writes one, and OpenAI refuses it
            del item["tool_calls"]
        return super().drop_blanks(item) or has_empty_list

    def says_something(self, item: JSON) -> bool:
        return super().says_something(item) or any(map(item.get, ("function_call", "refusal", "audio")))

    def join(self, role: Role, items: list[JSON]) -> list[JSON]:
        """Only the last of the messages can have calls."""
        return [items[-1] | self.message(role, *(item.get("content") for item in items))]


def read_calls(message: JSON) -> Iterator[PastCall]:
    for entry in [*as_objects(message.get("tool_calls")), {"function": message.get("function_call")}]:
        if call := as_object(entry.get("function") or entry.get("custom")):
            yield PastCall.of(entry.get("id"), call.get("name"), call.get("arguments", call.get("input")))


class ChatTranscript(Transcript):
    tool_members = (*Transcript.tool_members, "functions", "function_call")

    def _read(self, item: JSON) -> Iterator[Message]:
        if item.get("role") in ("tool", "function"):
            yield Message(Role.USER, results=[read_result(item.get("tool_call_id"), item.get("content"))])
        else:
            kept = without(item, "tool_calls", "function_call")
            yield Message(
                role_of(item), read_content(item.get("content")), [*read_calls(item)], [], kept, kept
            )

    def take_answer_format(self) -> Any:
        return as_object(self._members.pop("response_format").get("json_schema")).get("schema")
