"""OpenAI Chat Completions and legacy Completions."""

from collections.abc import Iterator
from typing import Any

from guardmw.testing._writers.base import CREATED, Json, Part, Writer, data_event


class ChoicesWriter(Writer):
    """What Chat and Completions share. With `n`, every choice follows the same script."""

    id_prefix: str
    chunk_object: str

    @property
    def indexes(self) -> range:
        return range(self.request.get("n") or 1)

    @property
    def finish_reason(self) -> str:
        return "length" if self.out_of_tokens else "tool_calls" if self.calls else "stop"

    def envelope(self, kind: str, choices: list[Json], **fields: Any) -> Json:
        head = {"id": f"{self.id_prefix}-{self.turn}", "object": kind, "created": CREATED}
        return {**head, "model": self.model, "choices": choices, **fields}

    def usage(self) -> Json:
        written = self.output_tokens * len(self.indexes)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self.prompt_tokens + written,
        }

    def choices(self, finish_reason: str | None, **fields: Any) -> list[Json]:
        return [
            {"index": i, **fields, "logprobs": None, "finish_reason": finish_reason} for i in self.indexes
        ]

    def chunks(self, finish_reason: str | None = None, **fields: Any) -> Iterator[bytes]:
        for choice in self.choices(finish_reason, **fields):
            yield data_event(self.envelope(self.chunk_object, [choice]))

    def terminate(self) -> Iterator[bytes]:
        if (self.request.get("stream_options") or {}).get("include_usage"):
            yield data_event(self.envelope(self.chunk_object, [], usage=self.usage()))
        yield b"data: [DONE]\n\n"


class ChatWriter(ChoicesWriter):
    """Writes Chat Completions."""

    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"

    def start(self) -> Iterator[bytes]:
        return self.chunks(delta={"role": "assistant", "content": ""})

    def open(self, part: Part) -> Iterator[bytes]:
        if part.kind == "call":
            yield from self.chunks(delta={"tool_calls": [{"index": self.calls - 1, **self.call(part)}]})

    def delta(self, part: Part, token: str) -> Iterator[bytes]:
        if part.kind == "call":
            fragment = {"index": self.calls - 1, "function": {"arguments": token}}
            return self.chunks(delta={"tool_calls": [fragment]})
        return self.chunks(delta={"content" if part.kind == "text" else "reasoning_content": token})

    def finish(self) -> Iterator[bytes]:
        yield from self.chunks(self.finish_reason, delta={})
        yield from self.terminate()

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": self.joined("text") or None}
        if reasoning := self.joined("reasoning"):
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = [self.call(part) for part in self.parts if part.kind == "call"]
        return self.envelope(
            "chat.completion", self.choices(self.finish_reason, message=message), usage=self.usage()
        )

    @staticmethod
    def call(part: Part) -> Json:
        return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.text}}


class CompletionsWriter(ChoicesWriter):
    """Writes legacy Completions."""

    id_prefix = "cmpl"
    chunk_object = "text_completion"

    def open(self, part: Part) -> Iterator[bytes]:
        if part.kind != "text":
            raise ValueError(f"the Completions API carries only text, but the script has a {part.kind} step")
        yield from ()

    def delta(self, part: Part, token: str) -> Iterator[bytes]:
        return self.chunks(text=token)

    def finish(self) -> Iterator[bytes]:
        yield from self.chunks(self.finish_reason, text="")
        yield from self.terminate()

    def whole(self) -> Json:
        choices = self.choices(self.finish_reason, text=self.joined("text"))
        return self.envelope("text_completion", choices, usage=self.usage())
