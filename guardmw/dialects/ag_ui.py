"""AG-UI, the Agent User Interaction protocol, as server-sent events."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from guardmw.buffer import TextBuffer
from guardmw.dialects.base import DETAILS_KEY, Dialect, Reader, Writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.delta_members import DeltaMembers
from guardmw.dialects.front_ends import FrontEndReader, FrontEndWriter, decoded, encode, read_token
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
from guardmw.parsers.fingerprint import fingerprint
from guardmw.request import Request
from guardmw.wire.framing import Frame
from guardmw.wire.jsonio import (
    JSON,
    as_arguments,
    as_object,
    as_objects,
    as_text,
    load_event,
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


@dataclass
class _CallEvents:
    """What has come of one call."""

    start: JSON
    stage: _Stage = _Stage.OPEN
    end: JSON | None = None
    arguments: TextBuffer = field(default_factory=TextBuffer)
    delta_members: DeltaMembers = field(
        default_factory=lambda: DeltaMembers("type", "toolCallId", "toolCallName", "parentMessageId", "delta")
    )


@dataclass
class _Snapshot:
    """A snapshot's calls that a front end might run, and the guard's calls that were opened for them."""

    pending: list[JSON]  # entries of its messages' `toolCalls`
    opened: list[Call]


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


class _RunReader(FrontEndReader):
    """Judges a call's arguments at its end. Broken ones for the server's own tool are its business."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._front_end_tools = request.tools
        self._past_calls = Counter(request.pending_calls)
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
        call = self._chunked if kind == _CHUNK else self.call_with(id)
        if kind == _START or (kind == _CHUNK and call is None):
            start = {key: value for key, value in event.items() if key != "delta"} | {"type": _START}
            call = self.open_call(id, as_text(event.get("toolCallName")), _CallEvents(start))
            self.keep(frame)
            self._chunked = call if kind == _CHUNK else None
            return [ArgumentsDelta(call, ""), *self._add(call, as_text(event.get("delta")))]
        if kind in (_ARGS, _CHUNK):
            if call is None:
                return []
            self.held_bytes += call.origin.delta_members.add(event)
            return self._add(call, as_text(event.get("delta")))
        if kind == _END:
            if call is None or call.origin.stage is not _Stage.OPEN:
                return []  # a client would refuse it
            self.keep(frame)
            return self._end(call, event)
        if kind == _RESULT:
            verdict = self._judge_at_result(call) if call and call.awaits_arguments else []
            return [*verdict, *self.read_result(frame)]
        if kind == _SNAPSHOT:
            return self._read_snapshot(frame)
        if kind == "RUN_FINISHED":
            frame.parts = Finish(0, cut=as_object(event.get("outcome")).get("type") == "cancelled")
            return [frame.parts, StreamEnd()]
        frame.parts = AppError() if kind == "RUN_ERROR" else Activity()
        return [frame.parts]

    def _add(self, call: Call, text: str) -> list[Event]:
        seen: _CallEvents = call.origin
        if seen.stage in (_Stage.OPEN, _Stage.BROKEN) and not call.is_finished:
            self.held_bytes += seen.arguments.write(text)
            return [ArgumentsPreview(call, text)]
        return [ArgumentsDelta(call, text)] if seen.stage is _Stage.UNFINISHED else []

    def _end(self, call: Call, end: JSON) -> list[Event]:
        """Servers end a cut call too, so that alone proves nothing."""
        seen: _CallEvents = call.origin
        seen.end, arguments = end, seen.arguments.read()
        is_servers = call.name not in self._front_end_tools
        if is_servers:
            self.note_running(call.id or "")
        if isinstance(decoded(arguments), dict):
            return [self._hand_over(call, _Stage.WHOLE), end_of_calls(0)]
        if is_servers and arguments.strip():
            seen.stage = _Stage.BROKEN
            return [Activity()]  # the server will tell its model so, and go on
        return [self._hand_over(call, _Stage.UNFINISHED), ArgumentsEnd(call)]

    def _judge_at_result(self, call: Call) -> list[Event]:
        seen: _CallEvents = call.origin
        if seen.stage is _Stage.BROKEN and isinstance(decoded(seen.arguments.read()), dict):
            return [self._hand_over(call, _Stage.WHOLE)]
        self._take_arguments(seen)
        return [Withdrawal(0, call)]

    def _hand_over(self, call: Call, stage: _Stage) -> ArgumentsDelta:
        call.origin.stage, call.awaits_arguments = stage, False
        return ArgumentsDelta(call, self._take_arguments(call.origin))

    def _take_arguments(self, seen: _CallEvents) -> str:
        arguments = seen.arguments.read()
        self.held_bytes -= seen.arguments.size
        seen.arguments.clear()
        return arguments

    def _read_snapshot(self, frame: Frame) -> list[Event]:
        """The guard gets each call that has no result, unless it or the front end has had that call."""
        snapshot, events = _Snapshot([], []), list[Event]()
        copies = Counter[tuple[str, bytes]]()
        for message, entry in _calls_without_result(as_objects(frame.value.get("messages"))):
            id, function = as_text(entry.get("id")), as_object(entry.get("function"))
            copies[key := (id, _fingerprint_of(function))] += 1
            known = None if self.has_result(id) else self.call_with(id)
            if copies[key] <= self._past_calls[key] and not (known and known.name == function.get("name")):
                continue
            if known:
                snapshot.pending.append(entry)
            else:
                start = {"type": _START, "toolCallId": id, "parentMessageId": message.get("id")}
                call = self.open_call(
                    id, as_text(function.get("name")), _CallEvents(start, _Stage.IN_SNAPSHOT)
                )
                call.awaits_arguments = False
                snapshot.pending.append(entry)
                snapshot.opened.append(call)
                events += [
                    ArgumentsDelta(call, as_arguments(function.get("arguments")) or "{}"),
                    end_of_calls(0),
                ]
        frame.parts = Activity(origin=snapshot if snapshot.pending else None)
        return [*events, frame.parts]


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
        self._sent: dict[str, CallDelta] = {}  # the calls that have no result yet, by id

    def forward(self, frame: Frame, events: Sequence[Event]) -> bytes:
        if type(frame.parts) is Activity and isinstance(frame.parts.origin, _Snapshot):
            return self._write_snapshot(frame, frame.parts.origin)
        return super().forward(frame, events)

    def _write_snapshot(self, frame: Frame, snapshot: _Snapshot) -> bytes:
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
            call.origin.stage = _Stage.WHOLE  # one that is still held goes out later, as events
        if not is_changed:
            return frame.raw
        for message in as_objects(frame.value["messages"]):
            if entries := as_objects(message.get("toolCalls")):
                message["toolCalls"] = [entry for entry in entries if entry]
        return encode(frame.value)

    def _note_sent(self, id: str, delta: CallDelta) -> None:
        self._forget_sent(id)
        self._sent[id] = delta
        self.held_bytes += len(delta.arguments)

    def _forget_sent(self, id: str) -> None:
        if delta := self._sent.pop(id, None):
            self.held_bytes -= len(delta.arguments)

    def note(self, event: JSON) -> None:
        kind = (
            "SUBAGENT_ERROR" if event["type"] == "SUBAGENT_FINISHED" else event["type"]
        )  # either closes one
        if kind in _CLOSERS:
            closer, key = _CLOSERS[kind]
            self.note_open(closer, as_text(event.get(key)), _owner_of(event))
        elif kind in _KEY_OF_CLOSER:
            self.note_closed(kind, as_text(event.get(_KEY_OF_CLOSER[kind])), _owner_of(event))
        elif kind == _RESULT:
            self._forget_sent(as_text(event.get("toolCallId")))
        elif kind.startswith("RUN_"):
            self._has_started, self._has_ended = True, kind != "RUN_STARTED"
            self._ids = self._ids | {key: event[key] for key in _IDS if key in event}

    def write_call(self, delta: CallDelta) -> bytes:
        seen: _CallEvents = delta.call.origin
        id = {"toolCallId": as_text(seen.start.get("toolCallId"))}
        self._note_sent(id["toolCallId"], delta)
        if seen.stage is _Stage.IN_SNAPSHOT:
            return b""
        start = seen.start | {"toolCallName": delta.call.tool}
        arguments = {"type": _ARGS, **id, "delta": delta.arguments, **seen.delta_members.take()}
        return encode(start) + encode(arguments) + encode(seen.end or {"type": _END, **id})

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
