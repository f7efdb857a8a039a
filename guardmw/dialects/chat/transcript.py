"""The conversation of a Chat request."""

from collections.abc import Iterator
from typing import Any

from guardmw.dialects.history import PastCall
from guardmw.dialects.transcript import Message, Role, Transcript, read_content, read_result, role_of
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_objects, as_text, without


def read_calls(message: JSON) -> Iterator[PastCall]:
    for entry in [*as_objects(message.get("tool_calls")), {"function": message.get("function_call")}]:
        if call := as_object(entry.get("function") or entry.get("custom")):
            arguments = as_arguments(call.get("arguments", call.get("input")))
            yield PastCall(as_text(entry.get("id")), as_text(call.get("name")), arguments)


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
