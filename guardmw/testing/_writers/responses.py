"""OpenAI Responses."""

from collections.abc import Iterator, Mapping
from typing import Any

from guardmw.testing._writers.base import CREATED, Json, Part, Writer, typed_event


class ResponsesWriter(Writer):
    """Writes OpenAI Responses."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        super().__init__(request)
        self.keeps_tokens = True
        self.sequence_number = -1

    def start(self) -> Iterator[bytes]:
        yield self.event("created", response=self.response("in_progress"))
        yield self.event("in_progress", response=self.response("in_progress"))

    def open(self, part: Part) -> Iterator[bytes]:
        index = len(self.parts) - 1
        item = self.item(index) | {"status": "in_progress"}
        if part.kind == "call":
            yield self.event("output_item.added", output_index=index, item=item)
        else:
            yield self.event("output_item.added", output_index=index, item=item | {"content": []})
            yield self.part_event("content_part.added", part=self.content(part))

    def delta(self, part: Part, token: str) -> Iterator[bytes]:
        if part.kind == "call":
            yield self.part_event("function_call_arguments.delta", delta=token)
        elif part.kind == "text":
            yield self.part_event("output_text.delta", delta=token, logprobs=[])
        else:
            yield self.part_event("reasoning_text.delta", delta=token)

    def close(self, part: Part) -> Iterator[bytes]:
        if part.kind == "call":
            yield self.part_event("function_call_arguments.done", name=part.name, arguments=part.text)
        else:
            if part.kind == "text":
                yield self.part_event("output_text.done", text=part.text, logprobs=[])
            else:
                yield self.part_event("reasoning_text.done", text=part.text)
            yield self.part_event("content_part.done", part=self.content(part))
        index = len(self.parts) - 1
        yield self.event("output_item.done", output_index=index, item=self.item(index))

    def finish(self) -> Iterator[bytes]:
        response = self.whole()
        yield self.event(response["status"], response=response)

    def whole(self) -> Json:
        return self.response("incomplete" if self.out_of_tokens else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if self.out_of_tokens else None,
            "output": [self.item(index) for index in range(len(self.parts))],
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self.prompt_tokens + self.output_tokens,
            },
        }

    def event(self, suffix: str, **fields: Any) -> bytes:
        self.sequence_number += 1
        return typed_event(f"response.{suffix}", sequence_number=self.sequence_number, **fields)

    def part_event(self, suffix: str, **fields: Any) -> bytes:
        index = len(self.parts) - 1
        if self.parts[index].kind != "call":
            fields["content_index"] = 0
        return self.event(suffix, item_id=self.item_id(index), output_index=index, **fields)

    def response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.turn}",
            "object": "response",
            "created_at": CREATED,
            "status": status,
            "model": self.model,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": self.request.get("tool_choice", "auto"),
            "tools": self.request.get("tools", []),
            "usage": None,
        }

    def item_id(self, index: int) -> str:
        prefix = {"text": "msg", "reasoning": "rs", "call": "fc"}[self.parts[index].kind]
        return f"{prefix}_{self.turn}_{index}"

    def item(self, index: int) -> Json:
        part = self.parts[index]
        head = {"id": self.item_id(index), "status": "incomplete" if part.cut else "completed"}
        if part.kind == "call":
            return {
                **head,
                "type": "function_call",
                "call_id": part.id,
                "name": part.name,
                "arguments": part.text,
            }
        if part.kind == "text":
            return {**head, "type": "message", "role": "assistant", "content": [self.content(part)]}
        return {**head, "type": "reasoning", "summary": [], "content": [self.content(part)]}

    @staticmethod
    def content(part: Part) -> Json:
        if part.kind == "text":
            return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
        return {"type": "reasoning_text", "text": part.text}
