"""Gemini's Interactions API."""

from collections.abc import Iterator
from typing import Any

from guardmw.testing._writers.base import Json, Part, Writer, decoded, encode


def _event(name: str, /, **fields: Any) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), encode({**fields, "event_type": name}))


class InteractionsWriter(Writer):
    """Writes an interaction's steps."""

    SIGNATURE = "c2NyaXB0ZWQ="

    def start(self) -> Iterator[bytes]:
        yield _event("interaction.created", interaction=self._identity() | {"status": "in_progress"})

    def open(self, part: Part) -> Iterator[bytes]:
        kind = "model_output" if part.kind == "text" else "thought"
        step = self._step(part) if part.kind == "call" else {"type": kind}
        yield _event("step.start", index=len(self.parts) - 1, step=step)

    def delta(self, part: Part, token: str) -> Iterator[bytes]:
        if part.kind == "call":
            yield self._delta(type="arguments_delta", arguments=token)
        elif part.kind == "text":
            yield self._delta(type="text", text=token)
        else:
            yield self._delta(type="thought_summary", content={"type": "text", "text": token})

    def close(self, part: Part) -> Iterator[bytes]:
        if part.kind == "reasoning":
            yield self._delta(type="thought_signature", signature=self.SIGNATURE)
        yield _event("step.stop", index=len(self.parts) - 1)

    def finish(self) -> Iterator[bytes]:
        yield _event("interaction.completed", interaction=self._outcome())
        yield b"event: done\ndata: [DONE]\n\n"

    def whole(self) -> Json:
        return self._outcome() | {"steps": [self._step(part) for part in self.parts]}

    def _identity(self) -> Json:
        return {"id": f"v1_{self.turn}", "object": "interaction", "model": self.model}

    def _outcome(self) -> Json:
        status = "incomplete" if self.out_of_tokens else "requires_action" if self.calls else "completed"
        usage = {"total_input_tokens": self.prompt_tokens, "total_output_tokens": self.output_tokens}
        usage["total_tokens"] = self.prompt_tokens + self.output_tokens
        return self._identity() | {"status": status, "usage": usage}

    def _delta(self, **delta: Any) -> bytes:
        return _event("step.delta", index=len(self.parts) - 1, delta=delta)

    def _step(self, part: Part) -> Json:
        content = [{"type": "text", "text": part.text}]
        if part.kind == "text":
            return {"type": "model_output", "content": content}
        if part.kind == "reasoning":
            return {"type": "thought", "summary": content, "signature": self.SIGNATURE}
        # `arguments` is an object here, so it has no way to be half written.
        return {"type": "function_call", "id": part.id, "name": part.name, "arguments": decoded(part) or {}}
