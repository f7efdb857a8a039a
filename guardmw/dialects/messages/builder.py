"""Builds the client's side of a Messages reply."""

from typing import Any

from guardmw.dialects.base import DETAILS_KEY, new_id
from guardmw.dialects.blocks.indexed import IndexedBuilder
from guardmw.dialects.blocks.reader import Block, IndexedBlock, Part, block_of
from guardmw.dialects.messages.reader import DELTA, NORMAL_STOPS, START, STOP, is_signed
from guardmw.events import Call, CallDelta, Ending, Event, Finish
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_index, as_object, decode_arguments

_ERROR_TYPES = {400: "invalid_request_error", 413: "request_too_large", 504: "timeout_error"}
_CUT = {"stop_reason": "max_tokens", "stop_sequence": None}
_TOOL_USE = {"stop_reason": "tool_use", "stop_sequence": None}
_DELTA_TEXTS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}
# For thinking that a parser found. Clients drop a block without one, or send it back as the user's words.
_OWN_SIGNATURE = {"type": "signature_delta", "signature": "Z3VhcmRtdw=="}


def error_members(status: int, code: str, message: str, details: JSON | None) -> JSON:
    error = {"error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message, "code": code}}
    return error if details is None else {**error, DETAILS_KEY: details}


class MessagesBuilder(IndexedBuilder):
    """Adds the events around the blocks, and both endings."""

    start_kind, delta_kind, stop_kind = START, DELTA, STOP
    body_member, text_type = "content_block", "text_delta"

    def __init__(self, request: Request) -> None:
        super().__init__(request, {"type": "text"}, {"type": "thinking", "thinking": "", "signature": ""})
        self._message: JSON = {}  # from `message_start`, whose count of output is a stub
        self._with_input: set[Call] = set()
        self._stop: JSON | None = None  # what the client was told of the stop, once it has been
        self._has_shown_thinking = False  # which was not signed, if the reply is retried after it
        self._left_out: set[Block] = set()

    def note(self, part: Part) -> None:
        if part.kind == "message_start":
            self._message = as_object(part.data.get("message"))
            if self._is_continued:
                self._usage = as_object(self._message.get("usage")) or self._usage
        elif part.kind == "message_delta":
            self._usage = as_object(part.data.get("usage")) or self._usage

    def forward(self, part: Part, event: Event | None = None) -> None:
        if part.kind == START and self._is_signed_over_note(as_object(part.data.get("content_block"))):
            self._left_out.add(part.block)
            self.rewriting = True
        if part.block not in self._left_out:
            super().forward(part, event)

    def _is_signed_over_note(self, content: JSON) -> bool:
        """Claude would refuse such thinking in the client's next request, which lacks the retry's note.

        In a stream the signature comes last, so it is expected unless the server has given none before.
        """
        if content.get("type") not in ("thinking", "redacted_thinking"):
            return False
        self._has_shown_thinking |= not self.request.has_note
        may_be_signed = is_signed(content) or (self.request.stream and not self._has_shown_thinking)
        return self.request.has_note and may_be_signed

    def _forward_lifecycle(self, part: Part, event: Event | None) -> None:
        changes: JSON = {}
        if part.kind == "message_start":
            if self._is_continued:
                return
            self._started = True
            if self._message.get("content"):  # the reader has spelled it out
                changes = {"message": {**self._message, "content": []}}
        elif part.kind == "message_delta":
            delta = as_object(part.data.get("delta"))
            if isinstance(event, Finish):
                self._close_all()
                self._stop = _stop_members(delta["stop_reason"], event, part.event)
                changes = {DETAILS_KEY: event.violation.wire_details()} if event.violation else {}
            if self._stop and delta.get("stop_reason"):
                changes["delta"] = {**delta, **self._stop}
        elif part.kind == "message_stop":
            self._close_all()
        self.pass_on(part, changes)

    def _emptied(self, block: Block, body: JSON) -> JSON:
        if block.is_text:
            body = {**body, "text": ""}
            if block in self._indexes:
                body.pop("citations", None)
        return body

    def _reasoning_delta(self, text: str) -> JSON:
        return {"type": "thinking_delta", "thinking": text}

    def write_call(self, delta: CallDelta) -> None:
        call, block = delta.call, block_of(delta.call, IndexedBlock)
        if delta.first:
            id = self.request.id_for(call)
            self._open_call(call, block, {"type": "tool_use", "id": id, "name": call.tool, "input": {}})
        # The SDK's accumulator raises if the input so far is only whitespace.
        if arguments := delta.arguments if call in self._with_input else delta.arguments.lstrip(" \t\r\n"):
            self._with_input.add(call)
        unknown = block and block.unknown
        of_event, of_delta = (members.take() for members in unknown) if unknown else ({}, {})
        if arguments or of_event or of_delta:
            piece = {"type": "input_json_delta", "partial_json": arguments, **of_delta}
            self.emit(DELTA, index=self._indexes[call], delta=piece, **of_event)
        if delta.last:
            self._close_call(call, block)

    def _close(self, key: Block | Call, part: Part | None = None) -> None:
        if key in self._open:
            if key is self._thinking:
                self.emit(DELTA, index=self._open[key], delta=_OWN_SIGNATURE)
            super()._close(key, part)
            if part and part.data.get("incomplete"):  # the client deletes the block, and its index is free
                self.block_count -= 1

    def write_finish(self) -> None:
        self._close_all()
        self._stop = _TOOL_USE
        self.emit(
            "message_delta", delta=_TOOL_USE, usage={"output_tokens": self._output_tokens(), **self._usage}
        )

    def _output_tokens(self) -> Any:
        return as_object(self._message.get("usage")).get("output_tokens") or 0

    def write_keep_alive(self) -> None:
        self.emit("ping")

    def write_ending(self, ending: Ending) -> None:
        details, usage = ending.details, ending.usage
        if ending.error:
            self.emit("error", **error_members(ending.status, details["reason"], ending.error, details))
            return
        if not self._started:
            counts = {"input_tokens": usage.prompt if usage else 0, "output_tokens": 0}
            identity = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
            message = {**identity, "model": self.request.model or "", "content": [], "usage": counts}
            self.emit("message_start", message={**message, **dict.fromkeys(_CUT)})
        self._close_all()
        if self._stop is None:
            counts = {"output_tokens": usage.completion if usage else self._output_tokens()}
            if usage and not any(as_object(self._message.get("usage")).values()):
                counts["input_tokens"] = usage.prompt
            counts |= self._usage
            if usage and self._is_continued:  # the app's figure may be only that of the earlier attempts
                counts["output_tokens"] = max(usage.completion, as_index(counts["output_tokens"]) or 0)
            self.emit("message_delta", delta=_CUT, usage=counts, **{DETAILS_KEY: details})
        self.emit("message_stop")

    def document(self) -> JSON:
        message = dict(self._message)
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
            contents[index] |= {"input": decode_arguments(text)} if key == "partial_json" else {key: text}
        return {**message, "content": contents}


def _stop_members(reason: str, finish: Finish, claimed: Event | None) -> JSON:
    """The app's own stop reason, unless the guard's `finish` shows it to be false."""
    if finish.cut and finish.violation and reason in NORMAL_STOPS:
        return _CUT
    if finish.cut or finish == claimed or reason == "pause_turn":
        return {"stop_reason": reason}
    return _TOOL_USE if finish.has_calls else {"stop_reason": "end_turn"}
