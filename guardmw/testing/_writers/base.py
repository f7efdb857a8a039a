"""What the writers share."""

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


def data_event(value: Json) -> bytes:
    return b"data: %s\n\n" % encode(value)


def decoded(part: Part) -> Any:
    """A call's arguments, for a dialect that has them as an object. None if they are cut short."""
    try:
        return None if part.cut else json.loads(part.text or "{}")
    except ValueError:
        return None


def typed_event(name: str, /, **fields: Any) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), encode({"type": name, **fields}))


class Writer(ABC):
    """Writes one reply. `open`, `delta` and `close` concern the last of `parts`."""

    media_type = "text/event-stream; charset=utf-8"

    @staticmethod
    def streams(path: str, request: Mapping[str, Any]) -> bool:
        return bool(request.get("stream"))

    def __init__(self, request: Mapping[str, Any]) -> None:
        prompt = next(filter(None, map(request.get, ("messages", "input", "prompt", "contents"))), "")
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

    def start(self) -> Iterator[bytes]:
        yield from ()

    def open(self, part: Part) -> Iterator[bytes]:
        yield from ()

    @abstractmethod
    def delta(self, part: Part, token: str) -> Iterator[bytes]: ...

    def close(self, part: Part) -> Iterator[bytes]:
        yield from ()

    @abstractmethod
    def finish(self) -> Iterator[bytes]: ...

    @abstractmethod
    def whole(self) -> Json:
        """The finished reply, for a request that did not ask for a stream."""

    def joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)
