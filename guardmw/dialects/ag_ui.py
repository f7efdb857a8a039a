"""AG-UI, the Agent User Interaction protocol, as server-sent events."""

import re
from dataclasses import dataclass, field

from guardmw.buffer import TextBuffer
from guardmw.dialects.base import DETAILS_KEY, Dialect, Reader, Writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.framing import Frame
from guardmw.dialects.front_ends import FrontEndReader, FrontEndWriter, encode, read_token
from guardmw.dialects.jsonio import JSON, as_object, as_text, load_event, loads
from guardmw.dialects.tools import ToolReader
from guardmw.dialects.whole_calls import end_of_calls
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

_KNOWN_TYPE = re.compile(
    r"(?:RUN|STEP|TEXT_MESSAGE|TOOL_CALL|REASONING|THINKING|STATE|MESSAGES|ACTIVITY|SUBAGENT)_[A-Z_]+|RAW|CUSTOM"
).fullmatch
_TOKENS: dict[str, type[TextDelta | ReasoningDelta]] = {
    "TEXT_MESSAGE_CONTENT": TextDelta,
    "TEXT_MESSAGE_CHUNK": TextDelta,
    "REASONING_MESSAGE_CONTENT": ReasoningDelta,
    "REASONING_MESSAGE_CHUNK": ReasoningDelta,
    "THINKING_TEXT_MESSAGE_CONTENT": ReasoningDelta,
}
_START, _ARGS, _END, _CHUNK = (f"TOOL_CALL_{kind}" for kind in ("START", "ARGS", "END", "CHUNK"))
_IDS = ("threadId", "runId")
# What closes each thing that a client wants closed, and the member that says which.
_CLOSERS = {
    "STEP_STARTED": ("STEP_FINISHED", "stepName"),
    **{
        f"{kind}_START": (f"{kind}_END", "messageId")
        for kind in ("TEXT_MESSAGE", "REASONING", "REASONING_MESSAGE", "THINKING", "THINKING_TEXT_MESSAGE")
    },
}
_KEY_OF_CLOSER = dict(_CLOSERS.values())


@dataclass
class _CallEvents:
    """What has come of one call."""

    start: JSON
    end: JSON | None = None
    arguments: TextBuffer = field(default_factory=TextBuffer)


class _RunReader(FrontEndReader):
    """Judges a call's arguments at its end. Broken ones for the server's own tool are its business."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._front_end_tools = request.tools
        self._chunked: Call | None = None  # in the short form, which any other event ends

    def read(self, frame: Frame) -> list[Event] | None:
        frame.value = event = load_event(frame.data)
        kind = event.get("type") if type(event) is dict else None
        if type(kind) is not str or not (kind in _TOKENS or _KNOWN_TYPE(kind)):
            return None
        before = self._end_chunked(kind, event) if self._chunked else None
        if kind in _TOKENS:
            frame.is_routine, events = True, read_token(_TOKENS[kind], frame)
        else:
            events = self._read_other(kind, frame)
        return before + events if before else events

    def _end_chunked(self, kind: str, event: JSON) -> list[Event]:
        call = self._chunked
        assert call
        if kind == "RAW" or (kind == _CHUNK and event.get("toolCallId") in (None, call.id)):
            return []
        self._chunked = None
        return [] if kind == "RUN_ERROR" else self._end(call, {})

    def _read_other(self, kind: str, frame: Frame) -> list[Event]:
        event, id = frame.value, as_text(frame.value.get("toolCallId"))
        call = self._chunked if kind == _CHUNK else self.calls.get(id)
        if kind == _START or (kind == _CHUNK and call is None):
            start = {key: value for key, value in event.items() if key != "delta"} | {"type": _START}
            name, seen = as_text(event.get("toolCallName")), _CallEvents(start)
            self.calls[id] = call = Call(0, name, id or None, awaits_arguments=True, origin=seen)
            self.keep(frame)
            self._chunked = call if kind == _CHUNK else None
            return [ArgumentsDelta(call, ""), *self._add(call, as_text(event.get("delta")))]
        if kind in (_ARGS, _CHUNK, _END):
            if call is None or call.origin.end is not None:
                return []  # a client would refuse it
            if kind != _END:
                return self._add(call, as_text(event.get("delta")))
            self.keep(frame)
            return self._end(call, event)
        if kind == "TOOL_CALL_RESULT":
            is_broken = call is not None and call.awaits_arguments
            return [*([Withdrawal(0, call)] if is_broken else []), *self.read_result(frame)]
        if kind == "RUN_FINISHED":
            frame.parts = Finish(0, cut=as_object(event.get("outcome")).get("type") == "cancelled")
            return [frame.parts, StreamEnd()]
        frame.parts = AppError() if kind == "RUN_ERROR" else Activity()
        return [frame.parts]

    def _add(self, call: Call, text: str) -> list[Event]:
        self.held_bytes += call.origin.arguments.write(text)
        return [ArgumentsPreview(call, text)]

    def _end(self, call: Call, end: JSON) -> list[Event]:
        """Servers end a cut call too, so that alone proves nothing."""
        seen: _CallEvents = call.origin
        seen.end, arguments = end, seen.arguments.read()
        self.held_bytes -= seen.arguments.size
        seen.arguments.clear()
        is_whole = isinstance(loads(arguments.encode(errors="backslashreplace")), dict)
        if call.name not in self._front_end_tools:
            self.note_running(call.id or "")
            if arguments.strip() and not is_whole:
                return [Activity()]  # the server will tell its model so, and go on
        call.awaits_arguments = False
        return [ArgumentsDelta(call, arguments), end_of_calls(0) if is_whole else ArgumentsEnd(call)]


class _RunWriter(FrontEndWriter):
    """Knows what is open, since a client refuses a run that finishes with anything open."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._ids = request.echoed_members
        self._has_started = self._has_ended = False

    def note(self, event: JSON) -> None:
        kind = event["type"]
        if kind in _CLOSERS:
            closer, key = _CLOSERS[kind]
            self.note_open(closer, as_text(event.get(key)))
        elif kind in _KEY_OF_CLOSER:
            self.note_closed(kind, as_text(event.get(_KEY_OF_CLOSER[kind])))
        elif kind.startswith("RUN_"):
            self._has_started, self._has_ended = True, kind != "RUN_STARTED"
            self._ids = self._ids | {key: event[key] for key in _IDS if key in event}

    def write_call(self, delta: CallDelta) -> bytes:
        seen: _CallEvents = delta.call.origin
        id = {"toolCallId": delta.call.id}
        start = seen.start | {"toolCallName": delta.call.tool}
        arguments, end = {"type": _ARGS, **id, "delta": delta.arguments}, seen.end or {"type": _END, **id}
        return encode(start) + encode(arguments) + encode(end)

    def write_finish(self, frame: Frame, finish: Finish) -> bytes:
        assert finish.violation
        self.note(frame.value)
        metadata = as_object(frame.value.get("metadata")) | {DETAILS_KEY: finish.violation.wire_details()}
        return encode(frame.value | {"metadata": metadata})

    def end(self, ending: Ending) -> bytes:
        if self._has_ended:
            return b""
        note = {"metadata": {DETAILS_KEY: ending.details}}
        if ending.error:
            return encode(
                {"type": "RUN_ERROR", "message": ending.error, "code": ending.details["reason"], **note}
            )
        events: list[JSON] = [] if self._has_started else [{"type": "RUN_STARTED", **self._ids}]
        events += (
            {"type": kind} | ({_KEY_OF_CLOSER[kind]: id} if id else {}) for kind, id in reversed(self.open)
        )
        return b"".join(map(encode, [*events, {"type": "RUN_FINISHED", **self._ids, **note}]))


class AgUi(Dialect):
    """Any route that ROUTES gives this name. The request declares the front end's tools, not the server's."""

    name = "ag-ui"
    prompt_members = ("messages",)
    tool_members = ("tools",)
    members = (*_IDS, *prompt_members, *tool_members)
    has_calls = False
    releases = ("call",)
    signature = re.compile(rb'"type": ?"RUN_STARTED"')

    def read_request(self, body: RequestBody, max_tools: float) -> Request:
        request = Request(lists_all_tools=False, echoed_members={key: body.text(key) or "" for key in _IDS})
        ToolReader(request, max_tools).read_list(body, "tools")
        return request

    def reader(self, request: Request, streamed: bool) -> Reader:
        return _RunReader(request)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return _RunWriter(request)
