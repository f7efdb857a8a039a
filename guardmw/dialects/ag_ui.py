"""AG-UI, the Agent User Interaction protocol, as server-sent events."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from guardmw.dialects.base import DETAILS_KEY, Dialect, Reader, Writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.front_ends import (
    FrontEndFrame,
    FrontEndReader,
    FrontEndWriter,
    encode,
    kept_size,
    read_as,
    read_token,
)
from guardmw.dialects.kept import DeltaMembers, Kept, KeptText
from guardmw.dialects.tools import ToolReader
from guardmw.dialects.whole_calls import end_of_calls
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
from guardmw.parsers.fingerprint import fingerprint
from guardmw.request import Request
from guardmw.wire.jsonio import (
    JSON,
    as_arguments,
    as_object,
    as_objects,
    as_text,
    load_event,
    load_text,
    without,
)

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
_RESULT, _SNAPSHOT = "TOOL_CALL_RESULT", "MESSAGES_SNAPSHOT"
_IDS = ("threadId", "runId")
_SUBAGENT = "subagentRunId"
# What closes each thing that a client wants closed, and the member that says which.
_CLOSERS = {
    "SUBAGENT_STARTED": ("SUBAGENT_ERROR", _SUBAGENT),
    "STEP_STARTED": ("STEP_FINISHED", "stepName"),
    **{
        f"{kind}_START": (f"{kind}_END", "messageId")
        for kind in ("TEXT_MESSAGE", "REASONING", "REASONING_MESSAGE", "THINKING", "THINKING_TEXT_MESSAGE")
    },
}
_KEY_OF_CLOSER = dict(_CLOSERS.values())


class _Stage(Enum):
    """How far a call has come. Some servers end it when the next begins, and send the rest later."""

    OPEN = auto()
    WHOLE = auto()  # it has ended, and its arguments are an object
    UNFINISHED = auto()  # it has ended without one, and the guard has what came
    BROKEN = auto()  # the same for the server's own tool, but the reader keeps what came until the result
    IN_SNAPSHOT = auto()  # it has no events of its own


class _AgUiCall(StructuredCall, kw_only=True):
    """A call, with the events that have come of it."""

    start: JSON
    arguments: KeptText
    delta_members: DeltaMembers
    stage: _Stage = _Stage.OPEN
    end: JSON | None = None

    def hand_over(self, stage: _Stage) -> ArgumentsDelta:
        """Give the guard the arguments."""
        self.stage, self.awaits_arguments = stage, False
        return ArgumentsDelta(self, self.arguments.take())


class _Snapshot(NamedTuple):
    """A snapshot with calls that a front end might run."""

    pending: list[JSON]  # entries of its messages' `toolCalls`
    opened: list[_AgUiCall]  # for those that had no events of their own


def _calls_without_result(messages: Iterable[JSON]) -> list[tuple[JSON, JSON]]:
    """Each with its message."""
    calls: dict[str, list[tuple[JSON, JSON]]] = {}
    for message in messages:
        if message.get("role") == "tool":
            calls.pop(as_text(message.get("toolCallId")), None)
        for entry in as_objects(message.get("toolCalls")):
            calls.setdefault(as_text(entry.get("id")), []).append((message, entry))
    return [call for namesakes in calls.values() for call in namesakes]


def _fingerprint_of(function: JSON) -> bytes:
    return fingerprint(as_text(function.get("name")), as_arguments(function.get("arguments")) or "{}")


class _RunReader(FrontEndReader[_AgUiCall]):
    """Judges a call's arguments at its end. Broken ones for the server's own tool are its business."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._front_end_tools = request.tools
        self._past_calls = Counter(request.pending_calls)
        self._chunked: _AgUiCall | None = None  # in the short form, which any other event ends

    def read(self, frame: FrontEndFrame) -> list[Event] | None:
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

    def _read_other(self, kind: str, frame: FrontEndFrame) -> list[Event]:
        event, id = frame.value, as_text(frame.value.get("toolCallId"))
        call = self._chunked if kind == _CHUNK else self.call_with(id)
        if kind == _START or (kind == _CHUNK and call is None):
            start = without(event, "delta") | {"type": _START}
            call = self._open(start, as_text(event.get("toolCallName")))
            self.held_bytes += kept_size(frame)
            self._chunked = call if kind == _CHUNK else None
            return [ArgumentsDelta(call, ""), *self._add(call, as_text(event.get("delta")))]
        if kind in (_ARGS, _CHUNK):
            if call is None:
                return []
            self.held_bytes += call.delta_members.add(event)
            return self._add(call, as_text(event.get("delta")))
        if kind == _END:
            if call is None or call.stage is not _Stage.OPEN:
                return []  # a client would refuse it
            self.held_bytes += kept_size(frame)
            return self._end(call, event)
        if kind == _RESULT:
            verdict = self._judge_at_result(call) if call and call.awaits_arguments else []
            return [*verdict, *self.read_result(frame)]
        if kind == _SNAPSHOT:
            return self._read_snapshot(frame)
        if kind == "RUN_FINISHED":
            is_cancelled = as_object(event.get("outcome")).get("type") == "cancelled"
            return [*read_as(frame, Finish(0, cut=is_cancelled)), StreamEnd()]
        return read_as(frame, AppError() if kind == "RUN_ERROR" else Activity())

    def _open(self, start: JSON, name: str) -> _AgUiCall:
        members = DeltaMembers("type", "toolCallId", "toolCallName", "parentMessageId", "delta")
        call = _AgUiCall(0, name, start=start, arguments=KeptText(self), delta_members=members)
        return self.open_call(call, as_text(start.get("toolCallId")))

    def _add(self, call: _AgUiCall, text: str) -> list[Event]:
        if call.stage in (_Stage.OPEN, _Stage.BROKEN) and not call.is_finished:
            call.arguments.write(text)
            return [ArgumentsPreview(call, text)]
        return [ArgumentsDelta(call, text)] if call.stage is _Stage.UNFINISHED else []

    def _end(self, call: _AgUiCall, end: JSON) -> list[Event]:
        """Servers end a cut call too, so that alone proves nothing."""
        call.end, arguments = end, call.arguments.read()
        is_servers = call.name not in self._front_end_tools
        if is_servers:
            self.note_running(call.id or "")
        if isinstance(load_text(arguments), dict):
            return [call.hand_over(_Stage.WHOLE), end_of_calls(0)]
        if is_servers and arguments.strip():
            call.stage = _Stage.BROKEN
            return [Activity()]  # the server will tell its model so, and go on
        return [call.hand_over(_Stage.UNFINISHED), ArgumentsEnd(call)]

    def _judge_at_result(self, call: _AgUiCall) -> list[Event]:
        if call.stage is _Stage.BROKEN and isinstance(load_text(call.arguments.read()), dict):
            return [call.hand_over(_Stage.WHOLE)]
        call.arguments.take()
        return [Withdrawal(0, call)]

    def _read_snapshot(self, frame: FrontEndFrame) -> list[Event]:
        """The guard gets each call that has no result, unless it or the front end has had that call."""
        snapshot, events = _Snapshot(pending=[], opened=[]), list[Event]()
        copies = Counter[tuple[str, bytes]]()
        for message, entry in _calls_without_result(as_objects(frame.value.get("messages"))):
            id, function = as_text(entry.get("id")), as_object(entry.get("function"))
            copies[key := (id, _fingerprint_of(function))] += 1
            known = None if self.has_result(id) else self.call_with(id)
            if copies[key] <= self._past_calls[key] and not (known and known.name == function.get("name")):
                continue
            snapshot.pending.append(entry)
            if not known:
                start = {"type": _START, "toolCallId": id, "parentMessageId": message.get("id")}
                call = self._open(start, as_text(function.get("name")))
                call.arguments.write(as_arguments(function.get("arguments")) or "{}")
                snapshot.opened.append(call)
                events += call.hand_over(_Stage.IN_SNAPSHOT), end_of_calls(0)
        return events + read_as(frame, Activity(about=snapshot if snapshot.pending else None))


def _owner_of(event: JSON) -> str:
    """Each subagent has its own names for steps. Other ids hold for the whole run."""
    return as_text(event.get(_SUBAGENT)) if event["type"].startswith("STEP_") else ""


def _closing_event(closer: str, id: str, owner: str, ending: Ending) -> JSON:
    members = {"type": closer, _SUBAGENT: owner, _KEY_OF_CLOSER[closer]: id}
    if closer == "SUBAGENT_ERROR":
        members |= {"code": ending.details["reason"], "message": "Stopped by guardmw"}
    return {key: value for key, value in members.items() if value}


class _RunWriter(FrontEndWriter):
    """Knows what is open, since a client refuses a run that finishes with anything open."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._ids = request.echoed_members
        self._has_started = self._has_ended = False
        self._sent = Kept[str, CallDelta](self)  # the calls that have no result yet, by id

    def forward(self, frame: FrontEndFrame, events: Sequence[Event]) -> bytes:
        if isinstance(frame.notes, Activity) and isinstance(frame.notes.about, _Snapshot):
            return self._write_snapshot(frame, frame.notes.about)
        return super().forward(frame, events)

    def _write_snapshot(self, frame: FrontEndFrame, snapshot: _Snapshot) -> bytes:
        """A call that a front end might run stays only as the guard has passed it."""
        is_changed = False
        for entry in snapshot.pending:
            delta, function = self._sent.get(as_text(entry.get("id"))), as_object(entry.get("function"))
            if delta is None:
                entry.clear()
            elif _fingerprint_of(function) == fingerprint(delta.call.tool, delta.arguments):
                continue
            else:
                entry["function"] = function | {"name": delta.call.tool, "arguments": delta.arguments}
            is_changed = True
        for call in snapshot.opened:
            call.stage = _Stage.WHOLE  # one that is still held goes out later, as events
        if not is_changed:
            return frame.raw
        for message in as_objects(frame.value["messages"]):
            if entries := as_objects(message.get("toolCalls")):
                message["toolCalls"] = [entry for entry in entries if entry]
        return encode(frame.value)

    def note(self, event: JSON) -> None:
        # Either of these two closes a subagent.
        kind = "SUBAGENT_ERROR" if event["type"] == "SUBAGENT_FINISHED" else event["type"]
        if kind in _CLOSERS:
            closer, key = _CLOSERS[kind]
            self.note_open(closer, as_text(event.get(key)), _owner_of(event))
        elif kind in _KEY_OF_CLOSER:
            self.note_closed(kind, as_text(event.get(_KEY_OF_CLOSER[kind])), _owner_of(event))
        elif kind == _RESULT:
            self._sent.take(as_text(event.get("toolCallId")))
        elif kind.startswith("RUN_"):
            self._has_started, self._has_ended = True, kind != "RUN_STARTED"
            self._ids = self._ids | {key: event[key] for key in _IDS if key in event}

    def write_call(self, delta: CallDelta) -> bytes:
        call = delta.call
        assert isinstance(call, _AgUiCall)
        id = {"toolCallId": call.id or ""}
        self._sent.put(call.id or "", delta, len(delta.arguments))
        if call.stage is _Stage.IN_SNAPSHOT:
            return b""
        start = call.start | {"toolCallName": delta.call.tool}
        arguments = {"type": _ARGS, **id, "delta": delta.arguments, **call.delta_members.take()}
        return encode(start) + encode(arguments) + encode(call.end or {"type": _END, **id})

    def with_details(self, event: JSON, details: JSON) -> JSON:
        return event | {"metadata": as_object(event.get("metadata")) | details}

    def end(self, ending: Ending) -> bytes:
        if self._has_ended:
            return b""
        note = {"metadata": {DETAILS_KEY: ending.details}}
        if ending.error:
            return encode(
                {"type": "RUN_ERROR", "message": ending.error, "code": ending.details["reason"], **note}
            )
        events: list[JSON] = [] if self._has_started else [{"type": "RUN_STARTED", **self._ids}]
        events += (_closing_event(*opened, ending) for opened in reversed(self.open))
        return b"".join(map(encode, [*events, {"type": "RUN_FINISHED", **self._ids, **note}]))


def _pending_calls(body: RequestBody) -> tuple[tuple[str, bytes], ...]:
    return tuple(
        (as_text(entry.get("id")), _fingerprint_of(as_object(entry.get("function"))))
        for _, entry in _calls_without_result(as_objects(body.option("messages")))
    )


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
        ids = {key: body.text(key) or "" for key in _IDS}
        request = Request(
            lists_all_tools=False, is_for_agent=True, echoed_members=ids, pending_calls=_pending_calls(body)
        )
        ToolReader(request, max_tools).read_list(body, "tools")
        return request

    def reader(self, request: Request, streamed: bool) -> Reader:
        return _RunReader(request)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return _RunWriter(request)
