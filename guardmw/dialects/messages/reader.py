"""Reads a Messages reply."""

from guardmw.dialects.base import Binding
from guardmw.dialects.blocks.reader import CLOSING, IN_ORDER, OPENING, BlockCall, IndexedBlock, IndexedReader
from guardmw.dialects.whole_calls import end_of_calls
from guardmw.events import (
    Activity,
    ArgumentsDelta,
    ArgumentsEnd,
    Call,
    Finish,
    ReasoningDelta,
    StreamEnd,
    Withdrawal,
    refuses,
)
from guardmw.wire.jsonio import JSON, as_arguments, as_index, as_object, as_objects, as_text

START, DELTA, STOP = "content_block_start", "content_block_delta", "content_block_stop"

CALL_STOPS = frozenset({"tool_use", "tool_calls"})
# Anything else, known (`max_tokens`, `refusal`) or not, may have cut a call.
NORMAL_STOPS = CALL_STOPS | {"end_turn", "stop_sequence", "pause_turn", "stop"}


def _opening(content: JSON) -> JSON:
    return {"type": START, "index": None, "content_block": content}


def is_signed(content: JSON) -> bool:
    return content.get("type") == "redacted_thinking" or bool(content.get("signature"))


def _can_resume(stop: JSON) -> bool:
    """Whether a turn has stopped under `resumption`, which leaves a cut block out of the content."""
    resumption = as_object(as_object(stop.get("stop_details")).get("resumption"))
    return bool(stop.get("incomplete_content") or resumption.get("token"))


class MessagesReader(IndexedReader):
    """Follows the app's blocks of `content`."""

    kinds = frozenset({"message_start", START, DELTA, STOP, "message_delta", "message_stop", "ping", "error"})
    delta_members = ("type", "partial_json")

    def __init__(self, streamed: bool) -> None:
        super().__init__(streamed)
        self._incomplete_calls: list[Call] = []
        self._has_other_tool = False  # such as `server_tool_use`, which `stop_reason` may be about
        self._finished = False
        self._has_resumed_tool = False  # the server has gone on with a tool that an earlier turn had called
        self._is_signed = False
        self._open_thinking: IndexedBlock | None = None  # whose signature may be yet to come

    def binding(self) -> Binding | None:
        """Even in a whole reply: the next attempt's thinking would be signed over a note."""
        if self._has_other_tool or self._has_resumed_tool:
            return Binding.SERVER_TOOL
        return Binding.SIGNED_REASONING if self._is_signed or self._open_thinking else None

    def read_event(self, kind: str, data: JSON) -> None:
        if kind == DELTA:
            self._read_delta(data)
        elif kind == START:
            self._blocks[as_index(data.get("index"))] = self._start(data)
        elif kind == STOP:
            self._stop(data, self._blocks.get(as_index(data.get("index"))))
        elif kind == "message_start":
            self._start_message(data)
        elif kind == "message_delta":
            self._read_message_delta(data, _can_resume(as_object(data.get("delta"))))
        elif kind == "message_stop":
            self._close_calls()
            self.add_after_guard(kind, data, event=StreamEnd())
        elif kind == "error":
            self._close_calls()
            self.add_error(kind, data)
        elif kind == "ping":
            self.add(kind, data)
        else:
            block = self._blocks.get(as_index(data["index"])) if "index" in data else None
            self.add_after_guard(kind, data, block)

    def read_document(self, document: JSON) -> bool:
        is_message = document.get("type") == "message" or "stop_reason" in document
        if not (is_message and isinstance(document.get("content"), list)):
            return False
        self._start_message({"message": document})
        stop = {"stop_reason": document.get("stop_reason")}
        self._read_message_delta({"delta": stop}, _can_resume(document))
        self.add_after_guard("message_stop", {}, event=StreamEnd())
        return True

    def _start_message(self, data: JSON) -> None:
        message = as_object(data.get("message"))
        self.add("message_start", data)
        contents = as_objects(message.get("content"))
        reason = as_text(message.get("stop_reason"))
        ends_in_cut = bool(reason) and reason not in NORMAL_STOPS and not _can_resume(message)
        fallbacks = [index for index, content in enumerate(contents) if content.get("type") == "fallback"]
        for index, content in enumerate(contents):
            cut = ends_in_cut and index == len(contents) - 1
            self._blocks[index] = self._spell_out(content, cut, void=index < max(fallbacks[-1:], default=0))

    def _spell_out(self, content: JSON, cut: bool, void: bool) -> IndexedBlock:
        """Read a block that came whole. `void`: a fallback follows it."""
        reasoning = as_text(content.get("thinking")) if content.get("type") == "thinking" else ""
        block = self._start(_opening({**content, "thinking": ""} if reasoning else content))
        if reasoning:
            delta = {"type": "thinking_delta", "thinking": reasoning}
            self.add_after_guard(DELTA, {"delta": delta}, block, ReasoningDelta(0, reasoning))
            self.add_after_guard(STOP, {}, block)  # keeps this reasoning apart from the next block's
            self._open_thinking = None
        elif call := self._unclosed_calls.pop(block, None):
            # A server closes the JSON of a call that it cut, so only the stop reason shows that.
            arguments = ArgumentsDelta(call, as_arguments(content.get("input")))
            cut = cut and isinstance(content.get("input"), dict)
            self.events += [Withdrawal(0, call)] if void else [arguments, ArgumentsEnd(call, cut)]
        else:
            self._stop({}, block)
        return block

    def _start(self, data: JSON) -> IndexedBlock:
        self.count_record()
        content = as_object(data.get("content_block"))
        kind = as_text(content.get("type"))
        block = IndexedBlock(data, is_text=kind == "text")
        if kind == "tool_use":
            call = BlockCall(0, as_text(content.get("name")), as_text(content.get("id")) or None)
            call.namespace = as_text(content.get("toolset_name")) or None
            # Any other caller is code that the server is running.
            self._has_resumed_tool |= as_object(content.get("caller")).get("type") not in (None, "direct")
            self._open_call(block, call, content.get("input"))
        elif block.is_text:
            self.add(START, data, OPENING, block)
            if text := as_text(content.get("text")):
                self.add_text(DELTA, {"delta": {"type": "text_delta", "text": text}}, block, text)
        else:
            if kind == "fallback":
                self._unclosed_calls.clear()
                self.events.append(Withdrawal(0, cause="a fallback model took over"))
            self._has_other_tool |= kind.endswith("tool_use")
            self._has_resumed_tool |= kind.endswith("tool_result")
            self.add_after_guard(START, data, block, Activity(begins=True, is_answer=self._has_other_tool))
            if kind in ("thinking", "redacted_thinking"):
                self.events.append(ReasoningDelta(0, ""))
                self._open_thinking = block
                self._is_signed |= is_signed(content)
        return block

    def _read_delta(self, data: JSON) -> None:
        delta, index = data.get("delta"), data.get("index")
        if type(delta) is not dict or type(index) is not int:
            delta, index = as_object(delta), as_index(index)
        kind, block = delta.get("type"), self._blocks.get(index)
        if kind == "text_delta":
            if block is None or not block.is_text:
                self.count_record()
                opening = _opening({"type": "text", "text": ""})
                block = self._blocks[index] = IndexedBlock(opening, is_text=True)
            self.add_text(DELTA, data, block, delta.get("text"))
        elif kind == "input_json_delta" and (block is None or block.is_text or block.call):
            if block is None or block.call is None:
                block = self._blocks[index] = IndexedBlock(_opening({"type": "tool_use"}))
                self._open_call(block, BlockCall(0))
            if len(data) > 3 or len(delta) > 2:
                self._keep_unknown(block, data, delta)
            if block.call and (arguments := as_arguments(delta.get("partial_json"))):
                block.has_arguments = True
                self.events.append(ArgumentsDelta(block.call, arguments))
        elif kind == "thinking_delta" and (reasoning := as_text(delta.get("thinking"))):
            self.add_after_guard(DELTA, data, block, ReasoningDelta(0, reasoning))
        elif kind in ("signature_delta", "citations_delta") and not (block and block.call):
            self._is_signed |= bool(delta.get("signature"))
            self.add(DELTA, data, block=block)
        else:
            self.add_after_guard(DELTA, data, block)

    def _stop(self, data: JSON, block: IndexedBlock | None) -> None:
        if block and block.call:
            if cut := bool(data.get("incomplete")) and block in self._unclosed_calls:
                self._incomplete_calls.append(block.call)
            self._close_call(block, cut)
            self.add(STOP, data, block=block)
        else:
            self._open_thinking = None
            self.add(STOP, data, CLOSING if block and block.is_text else IN_ORDER, block)

    def _read_message_delta(self, data: JSON, can_resume: bool) -> None:
        reason = as_text(as_object(data.get("delta")).get("stop_reason"))
        if not reason or self._finished:
            self.add("message_delta", data)
            return
        self._finished = True
        if can_resume and not self._unclosed_calls:  # so even a call without arguments is whole
            self.events.append(end_of_calls(0))
        self._close_calls()
        if reason in NORMAL_STOPS or reason == "refusal":  # so it was not a limit that cut them
            self.events += (Withdrawal(0, call) for call in self._incomplete_calls)
        claims_calls = reason in CALL_STOPS and not self._has_other_tool
        cut = reason not in NORMAL_STOPS
        finish = Finish(0, cut, claims_calls, is_refusal=cut and refuses(reason))
        self.add_after_guard("message_delta", data, event=finish)
