"""Reads a Messages reply."""

from dataclasses import dataclass

from guardmw.dialects.blocks.reader import JSON, Block, Reader, Role, as_index
from guardmw.dialects.jsonio import as_arguments, as_object, as_objects, as_text
from guardmw.parts import Call, CallClosed, Failure, Finish, Fragment, Terminator, Thought

START, DELTA, STOP = "content_block_start", "content_block_delta", "content_block_stop"
_KINDS = frozenset({"message_start", START, DELTA, STOP, "message_delta", "message_stop", "ping", "error"})
_TOKEN_KEYS = {
    "text_delta": b'"text"',
    "thinking_delta": b'"thinking"',
    "input_json_delta": b'"partial_json"',
}

# Anything else, known (`max_tokens`, `refusal`) or not, may have cut a call.
NORMAL_STOPS = frozenset({"end_turn", "stop_sequence", "tool_use", "pause_turn", "stop", "tool_calls"})


@dataclass(eq=False, slots=True)
class ContentBlock(Block):
    # The `input` that a call's block opened with. Deltas replace it, so it counts only if none come.
    spelled_out: bool = False  # it came with the reply's stop reason
    opening_input: str = ""


def _opening(content: JSON) -> JSON:
    return {"type": START, "index": None, "content_block": content}


class MessagesReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self.usage: JSON = {}  # from a `message_delta`; the count of output in `message_start` is a stub
        self._blocks: dict[int | None, ContentBlock] = {}
        self._unclosed_calls: dict[ContentBlock, Call] = {}
        self._token_key: bytes | None = None
        self._finished = False

    def recognises(self, kind: str) -> bool:
        return kind in _KINDS

    def token_key(self, kind: str) -> bytes | None:
        return self._token_key if kind == DELTA else None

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
            self._read_message_delta(data)
        elif kind in ("message_stop", "error"):
            self._close_calls()
            self.add_echo(kind, data, part=Failure() if kind == "error" else Terminator())
        elif kind == "ping":
            self.add(kind, data)
        else:
            self.add_echo(kind, data, self._blocks.get(as_index(data["index"])) if "index" in data else None)

    def read_document(self, document: JSON) -> bool:
        is_message = document.get("type") == "message" or "stop_reason" in document
        if not (is_message and isinstance(document.get("content"), list)):
            return False
        self._start_message({"message": document})
        self._read_message_delta({"delta": {"stop_reason": document.get("stop_reason")}})
        self.add_echo("message_stop", {}, part=Terminator())
        return True

    def _start_message(self, data: JSON) -> None:
        self.envelope = message = as_object(data.get("message"))
        self.add("message_start", data)
        contents = as_objects(message.get("content"))
        reason = as_text(message.get("stop_reason"))
        for index, content in enumerate(contents):
            cut = index == len(contents) - 1 and bool(reason) and reason not in NORMAL_STOPS
            self._blocks[index] = self._spell_out(content, cut)

    def _spell_out(self, content: JSON, cut: bool) -> ContentBlock:
        """Read a block that came whole."""
        thought = as_text(content.get("thinking")) if content.get("type") == "thinking" else ""
        block = self._start(_opening({**content, "thinking": ""} if thought else content))
        if thought:
            delta = {"type": "thinking_delta", "thinking": thought}
            self.add_echo(DELTA, {"delta": delta}, block, Thought(0, thought))
            self.add_echo(STOP, {}, block)  # keeps this thought apart from the next
            return block
        if block.call:
            block.spelled_out = True
            # A server closes the JSON of a call that it cut. Without its last brace, the guard sees the cut.
            arguments = as_arguments(content.get("input"))
            block.opening_input = (
                arguments[:-1] if cut and isinstance(content.get("input"), dict) else arguments
            )
        self._stop({}, block)
        return block

    def _start(self, data: JSON) -> ContentBlock:
        self.keep()
        content = as_object(data.get("content_block"))
        block = ContentBlock(data, is_text=content.get("type") == "text")
        if content.get("type") == "tool_use":
            block.opening_input = as_arguments(content.get("input") or None)
            self._open_call(block, Call(0, as_text(content.get("name")), as_text(content.get("id")) or None))
        elif block.is_text:
            self.add(START, data, Role.OPENING, block)
            if text := as_text(content.get("text")):
                self.add_text(DELTA, {"delta": {"type": "text_delta", "text": text}}, block, text)
        else:
            self.add_echo(START, data, block)
        return block

    def _open_call(self, block: ContentBlock, call: Call) -> None:
        self._unclosed_calls[block] = call
        self.add_call(block, call)

    def _read_delta(self, data: JSON) -> None:
        delta = as_object(data.get("delta"))
        kind, index = as_text(delta.get("type")), as_index(data.get("index"))
        block = self._blocks.get(index)
        self._token_key = _TOKEN_KEYS.get(kind)
        if kind == "text_delta":
            if block is None or not block.is_text:
                self.keep()
                block = self._blocks[index] = ContentBlock(
                    _opening({"type": "text", "text": ""}), is_text=True
                )
            self.add_text(DELTA, data, block, as_text(delta.get("text")))
        elif kind == "input_json_delta" and (block is None or block.is_text or block.call):
            if block is None or block.call is None:
                block = self._blocks[index] = ContentBlock(_opening({"type": "tool_use"}))
                self._open_call(block, Call(0))
            if block.call and (arguments := as_arguments(delta.get("partial_json"))):
                block.opening_input = ""
                self.parts.append(Fragment(block.call, arguments))
        elif kind == "thinking_delta" and (thought := as_text(delta.get("thinking"))):
            self.add_echo(DELTA, data, block, Thought(0, thought))
        elif kind in ("signature_delta", "citations_delta") and not (block and block.call):
            self.add(DELTA, data, block=block)
        else:
            self._token_key = None
            self.add_echo(DELTA, data, block)

    def _stop(self, data: JSON, block: ContentBlock | None) -> None:
        if block and block.call:
            self._close_call(block)
        else:
            self.add(STOP, data, Role.CLOSING if block and block.is_text else Role.PLAIN, block)

    def _close_call(self, block: ContentBlock) -> None:
        if call := self._unclosed_calls.pop(block, None):
            if block.opening_input:
                call.doubtful = not block.spelled_out
                self.parts.append(Fragment(call, block.opening_input))
                block.opening_input = ""
            self.parts.append(CallClosed(call))

    def _close_calls(self) -> None:
        for block in list(self._unclosed_calls):
            self._close_call(block)

    def _read_message_delta(self, data: JSON) -> None:
        self.usage = as_object(data.get("usage")) or self.usage
        reason = as_text(as_object(data.get("delta")).get("stop_reason"))
        if reason and not self._finished:
            self._finished = True
            self._close_calls()
            self.add_echo("message_delta", data, part=Finish(0, cut=reason not in NORMAL_STOPS))
        else:
            self.add("message_delta", data)
