"""Ollama's own API. A stream is one JSON object on each line, and a whole reply is one such object."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import ClassVar

from guardmw.dialects.base import DETAILS_KEY, Dialect, DocumentWriter, Reader, Writer
from guardmw.dialects.body import RequestBody
from guardmw.dialects.history import Entry, PastCall, PastResult, Role, speaker_of
from guardmw.dialects.tools import ToolReader
from guardmw.dialects.transcript import Message, Piece, Result, Transcript, role_of
from guardmw.dialects.whole_calls import Placeholders, WholeCall, as_member, entry_of, is_unchanged
from guardmw.events import (
    AppError,
    ArgumentsDelta,
    Call,
    CallDelta,
    Ending,
    Event,
    Finish,
    ReasoningDelta,
    StreamEnd,
    TextDelta,
    finish_in,
    refuses,
    text_in,
)
from guardmw.request import Request
from guardmw.wire.framing import Frame, JsonLines
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_objects, as_text, dumps, load_event, without

_NORMAL_STOPS = ("", "stop", "load", "unload")
_COUNTS = ("prompt_eval_count", "eval_count")
_USAGE = (*_COUNTS, "total_duration", "load_duration", "prompt_eval_duration", "eval_duration")
_LINE_KEYS = frozenset({"model", "created_at", "message", "done", "response", "thinking", "tool_calls"})
_MESSAGE_KEYS = frozenset({"role", "content", "thinking", "tool_calls"})


class _LineReader(Reader):
    """Reads `message`, or in a reply to `/api/generate` the line itself."""

    def __init__(self, request: Request, streamed: bool) -> None:
        self._streamed = streamed
        self._placeholders = Placeholders(request)
        self._by_index: dict[int, Call] = {}  # of earlier lines

    def read(self, frame: Frame) -> list[Event] | None:
        frame.value = line = load_event(frame.data)
        if type(line) is not dict:
            return None
        message = line.get("message")
        events: list[Event] = []
        if type(message) is dict:
            text = message.get("content")
        elif type(text := line.get("response")) is str and "done" in line:
            message = line
        elif line.get("error"):
            return [AppError()]
        elif line.get("done") is True and "model" in line:
            message = {}
        else:
            return None
        if (thinking := message.get("thinking")) and type(thinking) is str:
            events.append(ReasoningDelta(0, thinking))
        if text and type(text) is str:
            events.append(TextDelta(0, text))
        if "tool_calls" in message or line.get("done") or "tool_calls" in line:
            entries = as_objects(line.get("tool_calls"))
            entries += as_objects(as_object(line.get("message")).get("tool_calls"))
            events += self._read_calls(entries)
            events += _read_finish(line)
            if entries and not line.get("done"):
                events += self._placeholders.end_of_calls(0)
            self.held_bytes += len(frame.raw) if entries else 0  # each call keeps its entry
        else:
            frame.is_routine = self._streamed  # a document's writer needs its one frame
        return events

    def _read_calls(self, entries: list[JSON]) -> Iterator[Event]:
        by_index: dict[int, Call] = {}
        for entry in entries:
            function = as_object(entry.get("function"))
            call = WholeCall(0, as_text(function.get("name")), as_text(entry.get("id")) or None, entry=entry)
            # Some servers put every call at index 0, so only equal arguments show a repeat.
            if type(index := function.get("index")) is int:
                call.copy_of, by_index[index] = None if call.id else self._by_index.get(index), call
            self._placeholders.add(call, is_empty=not function.get("arguments"))
            yield ArgumentsDelta(call, as_arguments(function.get("arguments") or {}))
        self._by_index |= by_index


def _read_finish(line: JSON) -> Iterator[Event]:
    if line.get("done"):
        reason = as_text(line.get("done_reason"))
        cut = reason not in _NORMAL_STOPS
        yield Finish(0, cut, is_refusal=cut and refuses(reason))
        yield StreamEnd()


class _Lines:
    """Makes the client's lines, from the app's and from what the guard has passed."""

    def __init__(self, request: Request, has_messages: bool) -> None:
        self._model = request.model or ""
        self._has_messages = has_messages
        self._calls = 0

    def render(self, line: JSON, events: Sequence[Event], details: JSON | None = None) -> JSON:
        line = line or {"model": self._model, "created_at": datetime.now(UTC).isoformat()}
        text, thinking = text_in(events), text_in(events, ReasoningDelta)
        calls = [self._entry(event) for event in events if type(event) is CallDelta]
        if type(line.get("message")) is dict or (self._has_messages and "response" not in line):
            message = {"role": "assistant", **as_object(line.get("message")), "content": text}
            line = _with(line, message=_with(message, thinking=thinking, tool_calls=calls), tool_calls=[])
        else:
            line = _with({**line, "response": text}, thinking=thinking, tool_calls=calls)
        finish = finish_in(events)
        details = finish.violation.wire_details() if finish and finish.violation else details
        if details:
            reason = "stop" if finish and not finish.cut else "length"
            return {**line, "done": True, "done_reason": reason, DETAILS_KEY: details}
        return {**line, "done": True} if finish else _with({**line, "done": False}, done_reason="")

    def render_document(self, frame: Frame, events: Sequence[Event], details: JSON | None) -> JSON:
        return frame.value if frame.value.get("error") else self.render(frame.value, events, details)

    def _entry(self, delta: CallDelta) -> JSON:
        entry, index = entry_of(delta.call), self._calls
        self._calls += 1
        function = as_object(entry.get("function")) or {"index": index}
        if entry and is_unchanged(delta, function.get("arguments")):
            return entry
        identity = {"id": delta.call.id} if delta.call.id else {}
        checked = {"name": delta.call.tool, "arguments": as_member(delta)}
        return identity | entry | {"function": function | checked}


def _with(members: JSON, **changes: object) -> JSON:
    """Ollama leaves out a member that is empty."""
    kept = {key: value for key, value in members.items() if not (key in changes and value)}
    return kept | {key: value for key, value in changes.items() if value}


def _has_news(line: JSON) -> bool:
    message = as_object(line.get("message"))
    others = chain(map(line.get, line.keys() - _LINE_KEYS), map(message.get, message.keys() - _MESSAGE_KEYS))
    return any(others)


class _StreamWriter(Writer):
    """Writes at most one line for each of the app's."""

    def __init__(self, lines: _Lines) -> None:
        self._lines = lines
        self._ended = False
        self._earlier_usage: JSON = {}  # of the attempts that failed

    def write(self, frame: Frame | None, events: Sequence[Event]) -> bytes:
        line, last = frame.value if frame else {}, events[-1] if events else None
        if frame and type(last) is AppError:
            before, self._ended = self.write(None, events[:-1]), True
            return before + frame.raw
        if line.get("error") or (line.get("done") and type(last) is not StreamEnd):  # the guard tripped on it
            line = {}
        has_output = any(type(event) in (TextDelta, ReasoningDelta, CallDelta, Finish) for event in events)
        if not (has_output or _has_news(line)):
            return b""
        rendered = self._lines.render(line, events)
        self._ended |= rendered["done"]
        return frame.raw if frame and rendered == frame.value else dumps(rendered) + b"\n"

    def forward(self, frame: Frame, events: Sequence[Event]) -> bytes:
        self._ended |= type(events[-1]) in (StreamEnd, AppError) if events else False
        return frame.raw

    def keep_alive(self) -> bytes:
        return b"" if self._ended else dumps(self._lines.render({}, ())) + b"\n"

    def start_over(self, usage: JSON) -> bytes:
        self._earlier_usage = usage
        return b""

    def end(self, ending: Ending) -> bytes:
        if self._ended:
            return b""
        if ending.error:
            return dumps({"error": ending.error, DETAILS_KEY: ending.details}) + b"\n"
        counts = ending.usage.named(*_COUNTS) if ending.usage else self._earlier_usage
        return dumps(self._lines.render({}, (), ending.details) | counts) + b"\n"


def _read_past_calls(message: JSON) -> Iterator[PastCall]:
    for entry in as_objects(message.get("tool_calls")):
        name = as_text((function := as_object(entry.get("function"))).get("name"))
        yield PastCall(name, name, as_arguments(function.get("arguments")))


class _Transcript(Transcript):
    """A message's images stand beside its text, so here each is made a part."""

    def _read(self, item: JSON) -> Iterator[Message]:
        images = [{"image": image} for image in RequestBody(item).values("images")]
        content: list[Piece] = [as_arguments(item.get("content")), *images]
        if item.get("role") == "tool":
            yield Message(Role.USER, results=[Result(as_text(item.get("tool_name")), content)])
        else:
            kept = without(item, "tool_calls")
            yield Message(role_of(item), content, [*_read_past_calls(item)], members=kept, original=kept)

    def take_answer_format(self) -> JSON:
        return as_object(self._members.pop("format"))

    def _write(self, message: Message) -> JSON:
        images = [piece["image"] for piece in message.content if isinstance(piece, dict)]
        message.content = [*map(as_text, message.content)]
        return _with(super()._write(message), images=images)


class Ollama(Dialect):
    """`POST /api/chat`."""

    name = "ollama"
    prompt_members: tuple[str, ...] = ("messages",)
    tool_members = ("tools",)
    members: tuple[str, ...] = ("model", "stream", "messages", "tools", "format", "think")
    transcript: ClassVar[type[Transcript] | None] = _Transcript
    stream_framing = JsonLines
    releases = ("call", "reply")
    document_member = b'"done"'
    usage_keys = _COUNTS
    signature = re.compile(rb'\A\s*\{"model": ?"[^\n]{0,512}?"message": ?\{[^\n]*?"done": ?(?:true|false)')

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        if not (body.text("model") and body.is_array("messages")):
            return None
        request = _read_options(body)
        tools = ToolReader(request, max_tools)
        tools.read_list(body, "tools")
        request.expects_calls, request.may_be_retried = tools.found_named, True
        request.wants_json = body.json("format") not in (b"", b'""')
        return request

    def reader(self, request: Request, streamed: bool) -> Reader:
        return _LineReader(request, streamed)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        lines = _Lines(request, has_messages=self.has_calls)
        return _StreamWriter(lines) if streamed else DocumentWriter(lines.render_document)

    def read_entries(self, message: JSON) -> Iterator[Entry]:
        if message.get("role") == "tool":
            yield PastResult(as_text(message.get("tool_name")), message.get("content"))
            return
        yield speaker_of(message)
        yield from _read_past_calls(message)

    def usage_in(self, reply: JSON) -> JSON:
        return {key: reply[key] for key in _USAGE if key in reply}

    def usage_members(self, usage: JSON) -> JSON:
        return usage

    def error_body(self, status: int, code: str, message: str, details: JSON | None = None) -> bytes:
        return dumps({"error": message} | ({DETAILS_KEY: details} if details else {}))


class OllamaGenerate(Ollama):
    """`POST /api/generate`: its text is not parsed, but the calls that the server has found are checked."""

    name = "ollama-generate"
    prompt_members = ("prompt", "system", "suffix")
    members = ("model", "stream", "tools", *prompt_members)
    has_calls = False
    history_member = ""
    transcript = None
    signature = re.compile(rb'\A\s*\{"model": ?"[^\n]{0,512}?"response": ?"[^\n]*?"done": ?(?:true|false)')

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        return _read_options(body) if body.text("model") and body.has("prompt") else None


def _read_options(body: RequestBody) -> Request:
    return Request(
        model=body.text("model"),
        stream=body.option("stream") is not False,
        wants_usage=True,
        thinking=bool(body.option("think")) if body.has("think") else None,
    )
