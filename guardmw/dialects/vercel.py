"""The UI message stream of Vercel's AI SDK."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from guardmw.buffer import TextBuffer
from guardmw.dialects.base import DETAILS_KEY, DONE, Dialect, Reader, Writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.front_ends import FrontEndReader, FrontEndWriter, decoded, encode, read_token
from guardmw.dialects.whole_calls import as_member, end_of_calls, is_unchanged
from guardmw.events import (
    Activity,
    AppError,
    ArgumentsDelta,
    ArgumentsEnd,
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
from guardmw.states import CallState
from guardmw.wire.framing import Frame, encode_event
from guardmw.wire.jsonio import JSON, as_arguments, as_text, is_placeholder, load_event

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


@dataclass
class _CallParts:
    """What has come of one call."""

    start: Frame | None = None
    available: Frame | None = None
    deltas: TextBuffer = field(default_factory=TextBuffer)


class _PartReader(FrontEndReader):
    """A front end runs the `input` of `tool-input-available`. The deltas before it are only shown."""

    def read(self, frame: Frame) -> list[Event] | None:
        frame.value = part = load_event(frame.data)
        kind = part.get("type") if type(part) is dict else None
        if kind == "text-delta" or kind == "reasoning-delta":
            frame.is_routine = True
            return read_token(TextDelta if kind == "text-delta" else ReasoningDelta, frame)
        if kind in ("finish-step", "reset-step", "finish"):  # a server runs its tools within the step
            self.forget_running()
        if frame.data and frame.data.startswith(DONE):
            frame.value, frame.parts = {"type": _TERMINATOR}, StreamEnd()
        elif type(kind) is not str or not _KNOWN_TYPE(kind):
            return None
        elif kind.startswith("tool-"):
            return self._read_tool(kind, frame)
        elif kind == "reset-step":
            return self._read_reset(frame)
        elif kind in ("finish", "abort"):
            frame.parts = Finish(0, cut=kind == "abort" or part.get("finishReason") in _CUTS)
        else:
            frame.parts = AppError() if kind == "error" else Activity(begins=kind == "finish-step")
        return [frame.parts]

    def _read_reset(self, frame: Frame) -> list[Event]:
        """The server runs the step again, and the client forgets what it has had of it."""
        for call in self.release_ids():
            self._drop_deltas(call)
        return [Withdrawal(0, cause="the app marked it as void"), *_pass_unchecked(frame)]

    def _read_tool(self, kind: str, frame: Frame) -> list[Event]:
        id = as_text(frame.value.get("toolCallId"))
        call = self.call_with(id)
        if call and (call.is_finished or not call.awaits_arguments):
            call = None  # it takes no more input
        if kind == _START:
            return self._read_start(call, id, frame)
        if kind == _DELTA:
            return self._read_delta(call, id, frame)
        if kind == _AVAILABLE:
            return self._read_available(call, id, frame)
        return self._read_outcome(call, kind, frame)

    def _read_start(self, call: Call | None, id: str, frame: Frame) -> list[Event]:
        if not (call := self._name_call(call, id, frame)):
            return _pass_unchecked(frame)
        call.origin.start = frame
        return [ArgumentsDelta(call, "")]

    def _read_delta(self, call: Call | None, id: str, frame: Frame) -> list[Event]:
        if call is None:
            return [] if self.call_with(id) else _pass_unchecked(frame)
        text = as_text(frame.value.get("inputTextDelta"))
        self.held_bytes += call.origin.deltas.write(text)
        return [ArgumentsPreview(call, text)]

    def _read_available(self, call: Call | None, id: str, frame: Frame) -> list[Event]:
        """Servers send this for a cut call too, with an `input` that they made up."""
        self.note_running(id)  # or the front end runs it, and then the reply is about to end
        if not (call := self._name_call(call, id, frame)):
            return _pass_unchecked(frame)
        parts: _CallParts = call.origin
        parts.available, deltas = frame, parts.deltas.read()
        is_text = isinstance(frame.value.get("input"), str)
        if deltas.strip() and not is_text and not isinstance(decoded(deltas), dict | list):
            return [ArgumentsDelta(call, "")]  # it is withheld, unless the server goes on to accept it
        return self._hand_over(call)

    def _read_outcome(self, call: Call | None, kind: str, frame: Frame) -> list[Event]:
        is_final = not frame.value.get("preliminary")
        result = self.read_result(frame, is_final)
        if call is None:
            return result
        if call.origin.available and kind in _ACCEPTANCES:  # the server has repaired it
            return [*self._hand_over(call), *result]
        self._drop_deltas(call)
        return [Withdrawal(0, call), *result]

    def _name_call(self, call: Call | None, id: str, frame: Frame) -> Call | None:
        """Open a call if there is none. None for a tool that the model's provider runs."""
        if call is None and frame.value.get("providerExecuted"):
            return None
        call = call or self.open_call(id, "", _CallParts())
        call.name = as_text(frame.value.get("toolName")) or call.name
        self.keep(frame)
        return call

    def _hand_over(self, call: Call) -> list[Event]:
        """Give the guard the call's `input`."""
        self._drop_deltas(call)
        arguments = as_arguments(call.origin.available.value.get("input")) or "{}"
        call.awaits_arguments = False
        if is_placeholder(arguments):  # which is also what a call gets that was cut after its name
            call.needs_normal_stop = True
            return [ArgumentsDelta(call, arguments)]
        call.free_text = not arguments.lstrip().startswith("{")
        end = [ArgumentsEnd(call)] if call.free_text else []
        return [ArgumentsDelta(call, arguments), *end, end_of_calls(0)]

    def _drop_deltas(self, call: Call) -> None:
        self.held_bytes -= call.origin.deltas.size
        call.origin.deltas.clear()


def _pass_unchecked(frame: Frame) -> list[Event]:
    frame.parts = Activity()
    return [frame.parts]


def _changed_input(delta: CallDelta, original: object) -> object:
    """Of the original's type, if it can be."""
    if delta.call.free_text and (isinstance(original, str) or decoded(delta.arguments) is None):
        return delta.arguments
    return as_member(delta)


class _PartWriter(FrontEndWriter):
    """Knows what is open, since a client refuses to close anything else."""

    def __init__(self) -> None:
        super().__init__()
        self._last_word = ""  # the type of a finish, an error or the terminator
        self._shown: set[str] = set()  # the ids of the guard's calls that the client knows

    def forward(self, frame: Frame, events: Sequence[Event]) -> bytes:
        """A client throws at the result of a call that it has not seen."""
        call = frame.parts.origin if type(frame.parts) is Activity else None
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
        parts: _CallParts = delta.call.origin
        assert parts.available
        frames = [frame for frame in (parts.start, parts.available) if frame]
        name, available = {"toolName": delta.call.tool}, parts.available.value
        if is_unchanged(delta, available.get("input")):
            written = b"".join(frame.raw for frame in frames)
        else:
            start = encode(parts.start.value | name) if parts.start else b""
            written = start + encode(
                available | name | {"input": _changed_input(delta, available.get("input"))}
            )
        self._shown.add(as_text(available.get("toolCallId")))
        self.held_bytes -= sum(2 * len(frame.raw) for frame in frames)  # which the reader counted
        parts.start = parts.available = None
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
