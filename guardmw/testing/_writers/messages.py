"""Anthropic Messages."""

import json
from collections.abc import Iterator

from guardmw.testing._writers.base import Json, Part, Writer, typed_event


class MessagesWriter(Writer):
    """Writes Anthropic Messages."""

    SIGNATURE = "c2NyaXB0ZWQ="

    def start(self) -> Iterator[bytes]:
        yield typed_event("message_start", message=self.whole() | {"stop_reason": None})

    def open(self, part: Part) -> Iterator[bytes]:
        block = self.block(part) | ({"signature": ""} if part.kind == "reasoning" else {})
        yield typed_event("content_block_start", index=len(self.parts) - 1, content_block=block)

    def delta(self, part: Part, token: str) -> Iterator[bytes]:
        if part.kind == "call":
            yield self.block_delta(type="input_json_delta", partial_json=token)
        elif part.kind == "text":
            yield self.block_delta(type="text_delta", text=token)
        else:
            yield self.block_delta(type="thinking_delta", thinking=token)

    def close(self, part: Part) -> Iterator[bytes]:
        if part.kind == "reasoning":
            yield self.block_delta(type="signature_delta", signature=self.SIGNATURE)
        yield typed_event("content_block_stop", index=len(self.parts) - 1)

    def finish(self) -> Iterator[bytes]:
        yield typed_event("message_delta", delta=self.stop(), usage={"output_tokens": self.output_tokens})
        yield typed_event("message_stop")

    def whole(self) -> Json:
        return {
            "id": f"msg_{self.turn}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [self.block(part) for part in self.parts],
            **self.stop(),
            "usage": {"input_tokens": self.prompt_tokens, "output_tokens": self.output_tokens},
        }

    def stop(self) -> Json:
        reason = "max_tokens" if self.out_of_tokens else "tool_use" if self.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def block_delta(self, **delta: str) -> bytes:
        return typed_event("content_block_delta", index=len(self.parts) - 1, delta=delta)

    def block(self, part: Part) -> Json:
        if part.kind == "text":
            return {"type": "text", "text": part.text}
        if part.kind == "reasoning":
            return {"type": "thinking", "thinking": part.text, "signature": self.SIGNATURE}
        try:
            arguments = json.loads(part.text)
        except ValueError:
            arguments = {}  # `input` is a JSON value here, so it has no way to be half written
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
