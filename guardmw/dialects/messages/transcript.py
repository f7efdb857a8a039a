"""The conversation of a Messages request."""

from collections.abc import Iterator
from typing import Any

from guardmw.dialects.history import PastCall
from guardmw.dialects.transcript import Message, Transcript, read_content, read_result, role_of
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_text, without


class MessagesTranscript(Transcript):
    def _read(self, item: JSON) -> Iterator[Message]:
        message = Message(role_of(item), members=item, original=item)
        for piece in read_content(item.get("content")):
            block = as_object(piece)
            if block.get("type") == "tool_use":
                arguments = as_arguments(block.get("input"))
                message.calls.append(
                    PastCall(as_text(block.get("id")), as_text(block.get("name")), arguments)
                )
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

    def take_answer_format(self) -> Any:
        config = self._members["output_config"]
        self._members["output_config"] = without(config, "format")
        return config["format"].get("schema")

    def _instruct(self, items: list[Any], instructions: str) -> None:
        self._members["system"] = self._extended(self._body.option("system"), instructions)
