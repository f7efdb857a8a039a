"""Writes a Messages reply."""

from typing import Any

from guardmw.dialects.blocks.reader import JSON, Block, Event
from guardmw.dialects.blocks.writer import Writer
from guardmw.dialects.codec import NOTE_KEY, Note, new_id
from guardmw.dialects.jsonio import as_object, loads
from guardmw.dialects.messages.reader import DELTA, NORMAL_STOPS, START, STOP, MessagesReader
from guardmw.parts import Call, Finish, Output, Release, Request, Thought, Usage

_ERROR_TYPES = {400: "invalid_request_error", 413: "request_too_large", 504: "timeout_error"}
_CUT = {"stop_reason": "max_tokens", "stop_sequence": None}
_DELTA_TEXTS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def error_members(status: int, code: str, message: str, note: Note | None) -> JSON:
    error = {"error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message, "code": code}}
    return error if note is None else {**error, NOTE_KEY: note}


class MessagesWriter(Writer):
    reader: MessagesReader

    def __init__(self, request: Request, reader: MessagesReader) -> None:
        super().__init__(request, reader)
        self._indexes: dict[Block | Call, int] = {}  # of the latest block that the client saw for each
        self._open: dict[Block | Call, None] = {}
        self._own: Block | None = None  # prose that we opened, and close when anything else opens
        self._text = Block({"content_block": {"type": "text"}}, is_text=True)  # the latest text block
        self._thinking = Block({"content_block": {"type": "thinking", "thinking": "", "signature": ""}})
        self._started = False
        self._has_calls = False
        self._with_input: set[Call] = set()
        self._stop: JSON | None = None  # what the client was told of the stop, once it has been

    def keeps_place(self, event: Event) -> bool:
        return event.block in self._open and self._indexes[event.block] == event.data.get("index")

    def forward(self, event: Event, output: Output | None = None) -> None:
        block = event.block
        if block is None:
            self._forward_lifecycle(event, output)
        elif block.call:
            if block.call in self._open:
                self.pass_on(event, {"index": self._indexes[block.call]})
            elif block.call not in self._indexes:
                block.waiting.append(event)
        elif event.kind == START:
            self._open_block(block, event)
        elif event.kind == STOP:
            self._close(block, event)
        else:
            changes: JSON = {"index": self._index_of(block)}
            if isinstance(output, Thought) and output != event.part:
                changes["delta"] = {**event.data["delta"], "thinking": output.text}
            self.pass_on(event, changes)

    def _forward_lifecycle(self, event: Event, output: Output | None) -> None:
        changes: JSON = {}
        if event.kind == "message_start":
            self._started = True
            if self.reader.envelope.get("content"):  # the reader has spelled it out
                changes = {"message": {**self.reader.envelope, "content": []}}
        elif event.kind == "message_delta":
            delta = as_object(event.data.get("delta"))
            if isinstance(output, Finish):
                self._close_all()
                self._stop = self._stop_members(delta["stop_reason"], output)
                changes = {NOTE_KEY: output.breach.note()} if output.breach else {}
            if self._stop and delta.get("stop_reason"):
                changes["delta"] = {**delta, **self._stop}
        elif event.kind == "message_stop":
            self._close_all()
        self.pass_on(event, changes)

    def _stop_members(self, reason: str, finish: Finish) -> JSON:
        if finish.breach and reason in NORMAL_STOPS:
            return _CUT
        if self._has_calls and not finish.cut and reason not in ("tool_use", "pause_turn"):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        return {"stop_reason": reason}

    def write_text(self, text: str, like: Event | None) -> None:
        like = like or Event(DELTA, {"delta": {"type": "text_delta"}}, block=self._text)
        changes = {"index": self._index_of(like.block), "delta": {**like.data["delta"], "text": text}}
        self.pass_on(Event(DELTA, like.data), changes)

    def write_thought(self, text: str) -> None:
        self._close(self._text)
        if self._thinking not in self._open:
            self._open_block(self._thinking)
        index = self._indexes[self._thinking]
        self.emit(DELTA, index=index, delta={"type": "thinking_delta", "thinking": text})

    def write_call(self, release: Release) -> None:
        call = release.call
        if release.first:
            self._open_call(call)
        # The SDK's accumulator raises if the input so far is only whitespace.
        if (
            arguments := release.arguments
            if call in self._with_input
            else release.arguments.lstrip(" \t\r\n")
        ):
            self._with_input.add(call)
            delta = {"type": "input_json_delta", "partial_json": arguments}
            self.emit(DELTA, index=self._indexes[call], delta=delta)
        if release.last:
            self._close(call)

    def _open_call(self, call: Call) -> None:
        block: Block | None = call.origin
        if block is None:
            self._close(self._text)
        opening = block.opening if block else {}
        members = {"type": "tool_use", "id": call.id or new_id("toolu_"), "name": call.name, "input": {}}
        self._begin(call, Event(START, opening), {**as_object(opening.get("content_block")), **members})
        self._has_calls = True
        for event in block.waiting if block else ():
            self.forward(event)

    def _index_of(self, block: Block) -> int:
        """Text that goes on after a call gets a new block."""
        if block not in self._open and (block.is_text or block not in self._indexes):
            self._open_block(block)
        return self._indexes[block]

    def _open_block(self, block: Block, event: Event | None = None) -> None:
        content = as_object(block.opening.get("content_block"))
        if block.is_text:
            content = {**content, "text": ""}
            if block in self._indexes:
                content.pop("citations", None)
            self._text = block
        self._begin(block, event or Event(START, block.opening), content)
        if event is None:
            self._own = block

    def _begin(self, key: Block | Call, event: Event, content: JSON) -> None:
        if self._own:
            self._close(self._own)
        self._indexes[key] = index = self.next_index(event.data.get("index"))
        self._open[key] = None
        self.pass_on(event, {"index": index, "content_block": content})

    def _close(self, key: Block | Call, event: Event | None = None) -> None:
        if key in self._open:
            del self._open[key]
            self.pass_on(event or Event(STOP, {}), {"index": self._indexes[key]})

    def _close_all(self) -> None:
        for key in list(self._open):
            self._close(key)

    def end_softly(self, note: Note, usage: Usage | None) -> None:
        opening_counts = as_object(self.reader.envelope.get("usage"))
        if not self._started:
            counts = {"input_tokens": usage.prompt if usage else 0, "output_tokens": 0}
            identity = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
            message = {**identity, "model": self.request.model or "", "content": [], "usage": counts}
            self.emit("message_start", message={**message, **dict.fromkeys(_CUT)})
        self._close_all()
        if self._stop is None:
            counts = {
                "output_tokens": usage.completion if usage else opening_counts.get("output_tokens") or 0
            }
            if usage and not any(opening_counts.values()):
                counts["input_tokens"] = usage.prompt
            self.emit("message_delta", delta=_CUT, usage=counts | self.reader.usage, **{NOTE_KEY: note})
        self.emit("message_stop")
        self.ended = True

    def end_with_error(self, message: str, note: Note) -> None:
        self.emit("error", **error_members(500, note["reason"], message, note))
        self.ended = True

    def document(self) -> JSON:
        message = dict(self.reader.envelope)
        contents: list[JSON] = []
        pieces: dict[tuple[int, str], list[str]] = {}
        for data in self.queued():
            if data["type"] == START:
                contents.append(dict(data["content_block"]))
            elif data["type"] == DELTA:
                key = _DELTA_TEXTS[data["delta"]["type"]]
                pieces.setdefault((data["index"], key), []).append(data["delta"][key])
            elif data["type"] == "message_delta" and data["delta"]["stop_reason"]:
                message |= data["delta"]
        for (index, key), texts in pieces.items():
            text = "".join(texts)
            contents[index] |= {"input": _input(text)} if key == "partial_json" else {key: text}
        return {**message, "content": contents}


def _input(arguments: str) -> Any:
    """Arguments that are not JSON get this far only while `invalid_arguments` is shadowed."""
    value = loads(arguments.encode(errors="backslashreplace"))
    return arguments if value is None else value
