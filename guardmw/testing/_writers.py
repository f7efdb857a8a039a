"""How each API spells a reply, as events and as one JSON body."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
Kind = Literal["text", "reasoning", "call"]

# Nothing in a reply is random or clocked, so equal requests get equal bytes.
CREATED = 1_700_000_000


@dataclass
class Part:
    """A run of text, a run of reasoning, or one call."""

    kind: Kind
    name: str = ""
    id: str = ""
    tokens: list[str] = field(default_factory=list)
    cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.tokens)


def encode(value: Json) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def typed_event(name: str, /, **fields: Any) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), encode({"type": name, **fields}))


class Writer(ABC):
    """Writes one reply. `open`, `delta` and `close` concern the last of `parts`."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        prompt = request.get("messages") or request.get("input") or request.get("prompt") or ""
        self.request = request
        self.model = request.get("model", "scripted")
        self.turn = len(prompt) if isinstance(prompt, list) else 1  # keeps ids apart in a conversation
        self.prompt_tokens = len(str(prompt)) // 4 + 1
        self.output_tokens = 0
        self.parts: list[Part] = []
        self.calls = 0
        self.out_of_tokens = False
        # An endless stream should take no memory, unless its dialect repeats the text at the end.
        self.keeps_tokens = not request.get("stream")

    @abstractmethod
    def start(self) -> Iterator[bytes]: ...

    @abstractmethod
    def open(self, part: Part) -> Iterator[bytes]: ...

    @abstractmethod
    def delta(self, part: Part, token: str) -> Iterator[bytes]: ...

    @abstractmethod
    def close(self, part: Part) -> Iterator[bytes]: ...

    @abstractmethod
    def finish(self) -> Iterator[bytes]: ...

    @abstractmethod
    def whole(self) -> Json:
        """The finished reply, for a request that did not ask for a stream."""

    def joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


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
            yield b"data: %s\n\n" % encode(self.envelope(self.chunk_object, [choice]))

    def close(self, part: Part) -> Iterator[bytes]:
        yield from ()

    def terminate(self) -> Iterator[bytes]:
        if (self.request.get("stream_options") or {}).get("include_usage"):
            yield b"data: %s\n\n" % encode(self.envelope(self.chunk_object, [], usage=self.usage()))
        yield b"data: [DONE]\n\n"


class ChatWriter(ChoicesWriter):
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
    id_prefix = "cmpl"
    chunk_object = "text_completion"

    def start(self) -> Iterator[bytes]:
        yield from ()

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


class ResponsesWriter(Writer):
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


class MessagesWriter(Writer):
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


WRITERS: dict[str, type[Writer]] = {
    "/chat/completions": ChatWriter,
    "/completions": CompletionsWriter,
    "/responses": ResponsesWriter,
    "/messages": MessagesWriter,
}


def writer_for(path: str) -> type[Writer] | None:
    return next((writer for suffix, writer in WRITERS.items() if path.endswith(suffix)), None)
