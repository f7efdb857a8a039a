"""The conversation of a Responses request."""

from collections.abc import Iterator
from typing import Any

from guardmw.dialects.history import PastCall
from guardmw.dialects.responses.items import CALL_TYPES, TOOL_ITEMS
from guardmw.dialects.transcript import (
    Message,
    Role,
    Transcript,
    is_system,
    read_content,
    read_result,
    role_of,
)
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_text, without


class ResponsesTranscript(Transcript):
    member = "input"
    tool_members = (*Transcript.tool_members, "max_tool_calls")
    text_type = "input_text"

    def messages(self) -> Iterator[Message]:
        text = self._body.text("input")
        return super().messages() if text is None else self._read({"role": "user", "content": text})

    def _read(self, item: JSON) -> Iterator[Message]:
        kind, id, members = as_text(item.get("type")), as_text(item.get("call_id")), {"type": "message"}
        if kind in CALL_TYPES:
            name = ".".join(filter(None, (as_text(item.get("namespace")), as_text(item.get("name")))))
            call = PastCall(id, name, as_arguments(item.get(CALL_TYPES[kind][1])))
            yield Message(Role.MODEL, calls=[call], members=members)
        elif kind.removesuffix("_output") in CALL_TYPES:
            yield Message(Role.USER, results=[read_result(id, item.get("output"))], members=members)
        elif kind == "configuration_update":
            if without(item, "type", "id", "tools"):
                yield Message(Role.NOBODY, original=without(item, "tools"))
        elif kind not in (*TOOL_ITEMS, "tool_search_call"):  # whose tools are in the system prompt
            role = role_of(item) if "role" in item else Role.NOBODY
            # With an id, a server takes a message for one of its own, whose content must be in parts.
            yield Message(
                role, read_content(item.get("content")), [], [], without(item, "id", "status"), item
            )

    def take_answer_format(self) -> Any:
        text = self._members["text"]
        self._members["text"] = without(text, "format")
        return text["format"].get("schema")

    def _write(self, message: Message) -> JSON:
        if message.role is Role.MODEL:  # whose only other kind of part is a refusal
            message.content = [as_text(as_object(piece).get("refusal", piece)) for piece in message.content]
        return super()._write(message)

    def _instruct(self, items: list[Any], instructions: str) -> None:
        """A stored response keeps its items and not its `instructions`, so those are the better place."""
        if items and is_system(items[0]) and not self._body.has("instructions"):
            super()._instruct(items, instructions)
        else:
            self._members["instructions"] = self._extended(self._body.option("instructions"), instructions)
