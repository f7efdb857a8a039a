"""The UI message stream of Vercel's AI SDK."""

import re

from guardmw.dialects.base import DETAILS_KEY, DONE, Dialect, Reader, Writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.framing import Frame, encode_event
from guardmw.dialects.front_ends import FrontEndReader, FrontEndWriter, encode, read_token
from guardmw.dialects.jsonio import JSON, as_arguments, as_text, load_event
from guardmw.dialects.whole_calls import as_member, end_of_calls, is_unchanged
from guardmw.events import (
    Activity,
    AppError,
    ArgumentsDelta,
    ArgumentsPreview,
    Call,
    CallDelta,
    Ending,
    Event,
    Finish,
    ReasoningDelta,
    StreamEnd,
    TextDelta,
    Withdrawal,
)
from guardmw.request import Request

_KNOWN_TYPE = re.compile(
    r"(?:start|finish)(?:-step)?|(?:text|reasoning|tool|data|source)-.+|file|error|abort|message-metadata"
).fullmatch
_TERMINATOR = DONE.decode()
_CLOSERS = {"text-start": "text-end", "reasoning-start": "reasoning-end", "start-step": "finish-step"}
_CUTS = ("length", "error", "content-filter")
_START, _AVAILABLE = "tool-input-start", "tool-input-available"


class _PartReader(FrontEndReader):
    """A front end runs the `input` of `tool-input-available`. The deltas before it are only shown."""

    def read(self, frame: Frame) -> list[Event] | None:
        frame.value = part = load_event(frame.data)
        kind = part.get("type") if type(part) is dict else None
        if kind == "text-delta" or kind == "reasoning-delta":
            frame.is_routine = True
            return read_token(TextDelta if kind == "text-delta" else ReasoningDelta, frame)
        if kind in ("finish-step", "finish"):  # a server runs its tools within the step
            self.forget_running()
        if frame.data and frame.data.startswith(DONE):
            frame.value, frame.parts = {"type": _TERMINATOR}, StreamEnd()
        elif type(kind) is not str or not _KNOWN_TYPE(kind):
            return None
        elif kind.startswith("tool-") and (events := self._read_tool(kind, frame)):
            return events
        elif kind in ("finish", "abort"):
            frame.parts = Finish(0, cut=kind == "abort" or part.get("finishReason") in _CUTS)
        else:
            frame.parts = AppError() if kind == "error" else Activity()
        return [frame.parts]

    def _read_tool(self, kind: str, frame: Frame) -> list[Event]:
        """Nothing for the events of a tool that the model's provider runs."""
        part, id = frame.value, as_text(frame.value.get("toolCallId"))
        call = self.calls.get(id)
        if kind == _AVAILABLE:
            self.note_running(id)  # or the front end runs it, and then the reply is about to end
        if kind in (_START, _AVAILABLE) and (call is None or call.is_finished or not call.awaits_arguments):
            if part.get("providerExecuted"):
                return []
            self.calls[id] = call = Call(0, id=id or None, awaits_arguments=True, origin={})
        if kind not in (_START, _AVAILABLE, "tool-input-delta"):
            events = self.read_result(frame, is_final=not part.get("preliminary"))
            return [Withdrawal(0, call), *events] if call and call.awaits_arguments else events
        if call is None:
            return []
        if kind == "tool-input-delta":
            return [ArgumentsPreview(call, as_text(part.get("inputTextDelta")))]
        call.origin[kind], call.name = frame, as_text(part.get("toolName")) or call.name
        self.keep(frame)
        if kind == _START:
            return [ArgumentsDelta(call, "")]
        call.awaits_arguments = False
        return [ArgumentsDelta(call, as_arguments(part.get("input")) or "{}"), end_of_calls(0)]


class _PartWriter(FrontEndWriter):
    """Knows what is open, since a client refuses to close anything else."""

    def __init__(self) -> None:
        super().__init__()
        self._last_word = ""  # the type of a finish, an error or the terminator

    def note(self, event: JSON) -> None:
        kind, id = event["type"], as_text(event.get("id"))
        if kind in _CLOSERS:
            self.note_open(_CLOSERS[kind], id)
        elif kind in ("finish", "abort", "error", _TERMINATOR):
            self._last_word = kind
        else:  # a client forgets a step's parts with the step
            for closer, closed in list(self.open) if kind == "finish-step" else [(kind, id)]:
                self.note_closed(closer, closed)

    def write_call(self, delta: CallDelta) -> bytes:
        frames: dict[str, Frame] = delta.call.origin
        changes = {"toolName": delta.call.tool}
        available = frames[_AVAILABLE].value
        if is_unchanged(delta, available.get("input")):
            written = b"".join(frame.raw for frame in frames.values())
        else:
            start = encode(frames[_START].value | changes) if _START in frames else b""
            written = start + encode(available | changes | {"input": as_member(delta)})
        self.held_bytes -= sum(2 * len(frame.raw) for frame in frames.values())  # which the reader counted
        frames.clear()
        return written

    def write_finish(self, frame: Frame, finish: Finish) -> bytes:
        assert finish.violation
        self.note(frame.value)
        reason = {"finishReason": "length"} if frame.value["type"] == "finish" else {}
        return encode(frame.value | reason | {DETAILS_KEY: finish.violation.wire_details()})

    def end(self, ending: Ending) -> bytes:
        parts: list[JSON] = []
        if self._last_word == _TERMINATOR:
            return b""
        if ending.error and self._last_word != "error":
            parts = [{"type": "error", "errorText": ending.error, DETAILS_KEY: ending.details}]
        elif not self._last_word:
            parts = [{"type": kind} | ({"id": id} if id else {}) for kind, id in reversed(self.open)]
            parts.append({"type": "finish", "finishReason": "length", DETAILS_KEY: ending.details})
        return b"".join(map(encode, parts)) + encode_event(DONE)


class Vercel(Dialect):
    """Any route that ROUTES gives this name. The request declares no tools."""

    name = "vercel"
    prompt_members = ("messages", "message", "prompt")
    members = ("model", *prompt_members)
    has_calls = False
    releases = ("call",)
    signature = re.compile(rb'data: ?\{"type": ?"(?:start-step|text-start|tool-input-start)"')

    def read_request(self, body: RequestBody, max_tools: float) -> Request:
        return Request(model=body.text("model"), lists_all_tools=False)

    def reader(self, request: Request, streamed: bool) -> Reader:
        return _PartReader()

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return _PartWriter()
