"""The UI message stream of Vercel's AI SDK."""

import re
from collections.abc import Sequence

from guardmw.dialects.base import DETAILS_KEY, DONE, Dialect, Reader, Writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.front_ends import (
    FrontEndFrame,
    FrontEndReader,
    FrontEndWriter,
    call_answered_by,
    encode,
    kept_size,
    read_as,
    read_token,
)
from guardmw.dialects.kept import Kept, KeptText
from guardmw.dialects.whole_calls import as_member, end_of_calls, is_unchanged
from guardmw.events import (
    Activity,
    AppError,
    ArgumentsDelta,
    ArgumentsEnd,
    ArgumentsPreview,
    CallDelta,
    Ending,
    Event,
    Finish,
    ReasoningDelta,
    StreamEnd,
    StructuredCall,
    TextDelta,
    Withdrawal,
)
from guardmw.request import Request
from guardmw.states import CallState
from guardmw.wire.framing import encode_event
from guardmw.wire.jsonio import JSON, as_arguments, as_text, is_placeholder, load_event, load_text

_KNOWN_TYPE = re.compile(
    r"(?:start|finish)(?:-step)?|(?:text|reasoning|tool|data|source)-.+|file|error|abort|message-metadata"
    r"|custom|reset-step|steering-message"
).fullmatch
_TERMINATOR = DONE.decode()
_CLOSERS = {"text-start": "text-end", "reasoning-start": "reasoning-end", "start-step": "finish-step"}
_CUTS = ("length", "error", "content-filter")
_START, _DELTA, _AVAILABLE, _REFUSED = (
    f"tool-input-{kind}" for kind in ("start", "delta", "available", "error")
)
_ACCEPTANCES = ("tool-output-available", "tool-approval-request")  # the server found the call fit to run


class _VercelCall(StructuredCall, kw_only=True):
    """A call, with the parts that have come of it."""

    frames: Kept[str, FrontEndFrame]  # those that go out with it, by type
    deltas: KeptText


class _PartReader(FrontEndReader[_VercelCall]):
    """A front end runs the `input` of `tool-input-available`. The deltas before it are only shown."""

    def read(self, frame: FrontEndFrame) -> list[Event] | None:
        frame.value = part = load_event(frame.data)
        kind = part.get("type") if type(part) is dict else None
        if kind == "text-delta" or kind == "reasoning-delta":
            frame.is_routine = True
            return read_token(TextDelta if kind == "text-delta" else ReasoningDelta, frame)
        if kind in ("finish-step", "reset-step", "finish"):  # a server runs its tools within the step
            self.forget_running()
        if frame.data and frame.data.startswith(DONE):
            frame.value = {"type": _TERMINATOR}
            return read_as(frame, StreamEnd())
        if type(kind) is not str or not _KNOWN_TYPE(kind):
            return None
        if kind.startswith("tool-"):
            return self._read_tool(kind, frame)
        if kind == "reset-step":  # the server runs the step again, and the client forgets what it had of it
            for call in self.release_ids():
                call.deltas.take()
            return [Withdrawal(0), *read_as(frame, Activity())]
        if kind in ("finish", "abort"):
            return read_as(frame, Finish(0, cut=kind == "abort" or part.get("finishReason") in _CUTS))
        return read_as(frame, AppError() if kind == "error" else Activity(begins=kind == "finish-step"))

    def _read_tool(self, kind: str, frame: FrontEndFrame) -> list[Event]:
        id = as_text(frame.value.get("toolCallId"))
        call = self.call_with(id)
        if call and (call.is_finished or not call.awaits_arguments):
            call = None  # it takes no more input
        if kind == _DELTA:
            if call is None:
                return [] if self.call_with(id) else read_as(frame, Activity())
            call.deltas.write(text := as_text(frame.value.get("inputTextDelta")))
            return [ArgumentsPreview(call, text)]
        if kind not in (_START, _AVAILABLE):
            return self._read_outcome(call, kind, frame)
        if kind == _AVAILABLE:
            self.note_running(id)  # or the front end runs it, and then the reply is about to end
        if call is None:
            if frame.value.get("providerExecuted"):  # the model's provider runs this tool
                return read_as(frame, Activity())
            call = self.open_call(_VercelCall(0, frames=Kept(self), deltas=KeptText(self)), id)
        call.name = as_text(frame.value.get("toolName")) or call.name
        call.frames.put(kind, frame, kept_size(frame))
        # A call that looks cut is withheld, unless the server goes on to accept it.
        return [ArgumentsDelta(call, "")] if kind == _START or _looks_cut(call) else _hand_over(call)

    def _read_outcome(self, call: _VercelCall | None, kind: str, frame: FrontEndFrame) -> list[Event]:
        result = self.read_result(frame, is_final=not frame.value.get("preliminary"))
        if call is None:
            return result
        if _AVAILABLE in call.frames and kind in _ACCEPTANCES:  # the server has repaired it
            return [*_hand_over(call), *result]
        call.deltas.take()
        return [Withdrawal(0, call), *result]


def _input_of(call: _VercelCall) -> object:
    return call.frames[_AVAILABLE].value.get("input")


def _looks_cut(call: _VercelCall) -> bool:
    """Servers send `tool-input-available` for a cut call too, with an `input` that they made up."""
    deltas = call.deltas.read()
    is_text = isinstance(_input_of(call), str)
    return bool(deltas.strip()) and not is_text and not isinstance(load_text(deltas), dict | list)


def _hand_over(call: _VercelCall) -> list[Event]:
    """Give the guard the call's `input`."""
    call.deltas.take()
    arguments = as_arguments(_input_of(call)) or "{}"
    call.awaits_arguments = False
    if is_placeholder(arguments):  # which is also what a call gets that was cut after its name
        call.needs_normal_stop = True
        return [ArgumentsDelta(call, arguments)]
    call.free_text = not arguments.lstrip().startswith("{")
    end = [ArgumentsEnd(call)] if call.free_text else []
    return [ArgumentsDelta(call, arguments), *end, end_of_calls(0)]


def _changed_input(delta: CallDelta, original: object) -> object:
    """Of the original's type, if it can be."""
    if delta.call.free_text and (isinstance(original, str) or load_text(delta.arguments) is None):
        return delta.arguments
    return as_member(delta)


class _PartWriter(FrontEndWriter):
    """Knows what is open, since a client refuses to close anything else."""

    def __init__(self) -> None:
        super().__init__()
        self._last_word = ""  # the type of a finish, an error or the terminator
        self._shown: set[str] = set()  # the ids of the guard's calls that the client knows

    def forward(self, frame: FrontEndFrame, events: Sequence[Event]) -> bytes:
        """A client throws at the result of a call that it has not seen."""
        call = call_answered_by(frame)
        if call and call.state is CallState.WITHHELD:
            id = as_text(frame.value.get("toolCallId"))
            if frame.value["type"] == _REFUSED:
                self._shown.add(id)
            elif id not in self._shown:
                return b""
        return super().forward(frame, events)

    def note(self, event: JSON) -> None:
        kind, id = event["type"], as_text(event.get("id"))
        if kind in _CLOSERS:
            self.note_open(_CLOSERS[kind], id)
        elif kind in ("finish", "abort", "error", _TERMINATOR):
            self._last_word = kind
        elif kind in ("finish-step", "reset-step"):  # a client forgets a step's parts with the step
            for closer, closed, _ in list(self.open):
                if closer != "finish-step" or kind == "finish-step":
                    self.note_closed(closer, closed)
        else:
            self.note_closed(kind, id)

    def write_call(self, delta: CallDelta) -> bytes:
        call = delta.call
        assert isinstance(call, _VercelCall)
        self._shown.add(call.id or "")
        given = _input_of(call)
        start, available = call.frames.take(_START), call.frames.take(_AVAILABLE)
        assert available
        if is_unchanged(delta, given):
            return (start.raw if start else b"") + available.raw
        name = {"toolName": call.tool}
        opening = encode(start.value | name) if start else b""
        return opening + encode(available.value | name | {"input": _changed_input(delta, given)})

    def with_details(self, event: JSON, details: JSON) -> JSON:
        return event | ({"finishReason": "length"} if event["type"] == "finish" else {}) | details

    def end(self, ending: Ending) -> bytes:
        parts: list[JSON] = []
        if self._last_word == _TERMINATOR:
            return b""
        if ending.error and self._last_word != "error":
            parts = [{"type": "error", "errorText": ending.error, DETAILS_KEY: ending.details}]
        elif not self._last_word:
            parts = [{"type": kind} | ({"id": id} if id else {}) for kind, id, _ in reversed(self.open)]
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
        return Request(model=body.text("model"), lists_all_tools=False, is_for_agent=True)

    def reader(self, request: Request, streamed: bool) -> Reader:
        return _PartReader()

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return _PartWriter()
