"""OpenAI's legacy Completions: text alone, so only the timers and the limits on text apply."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Raw

from guardmw.dialects.base import Dialect, Reader, Writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.choices import (
    ChoiceDocumentReader,
    ChunkReader,
    ChunkWriter,
    document_writer,
    finish_reason,
    read_options,
)
from guardmw.events import Event, TextDelta, finish_in, text_in
from guardmw.request import Request
from guardmw.wire.framing import Frame
from guardmw.wire.jsonio import JSON, as_text


def count_ids(prompt: Iterable[Any]) -> int:
    """How many token ids are in a prompt's items, each of which may be a list of them."""
    items = (item if isinstance(item, list | tuple) else [item] for item in prompt)
    return sum(
        bytes(token).count(b",") + 1 if isinstance(token, Raw) else isinstance(token, int)  # bulk, or one id
        for item in items
        for token in item
    )


class _StreamReader(ChunkReader):
    """Reads `choices[].text`."""

    def read_choice(self, index: int, choice: JSON, events: list[Event], frame: Frame) -> None:
        if text := as_text(choice.get("text")):
            events.append(TextDelta(index, text))


class _StreamWriter(ChunkWriter):
    """Writes one chunk for each choice that has news."""

    chunk_type = "text_completion"
    id_prefix = "cmpl-"

    def write_choice(self, index: int, choice: JSON, events: Sequence[Event]) -> list[JSON]:
        self.opened.add(index)
        reason = finish_reason(choice, finish) if (finish := finish_in(events)) else None
        replacement = {"logprobs": None, **choice, "index": index, "text": text_in(events)}
        return [{**replacement, "finish_reason": reason}] if events else []


def _render_choice(choice: JSON, events: Sequence[Event]) -> JSON:
    """Put back as much of its `text` as has passed."""
    return {**choice, "text": text_in(events)} if as_text(choice.get("text")) else choice


class Completions(Dialect):
    """`POST /v1/completions`."""

    name = "completions"
    prompt_members = ("prompt", "suffix")
    members = ("model", "stream", "stream_options", "n", *prompt_members)
    has_calls = False
    document_member = b'"choices"'
    signature = re.compile(rb'"object": ?"text_completion"')

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        return read_options(body) if body.has("prompt") else None

    def count_prompt_ids(self, body: RequestBody) -> int:
        return count_ids(body.values("prompt"))

    def reader(self, request: Request, streamed: bool) -> Reader:
        return _StreamReader() if streamed else ChoiceDocumentReader(_StreamReader())

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return _StreamWriter(request) if streamed else document_writer(_render_choice)
