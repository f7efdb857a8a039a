"""Reads and writes Gemini's candidates. An event and a whole reply have the same shape."""

from collections.abc import Sequence
from typing import NamedTuple

from guardmw.dialects.base import (
    DETAILS_KEY,
    Binding,
    Reader,
    Writer,
    details_member,
    only_signatures,
)
from guardmw.dialects.choices import Choices
from guardmw.dialects.gemini.partial_args import BadPiece, PartialArguments
from guardmw.dialects.gemini.spelling import both_cases, enum_name, get, key_in, without
from guardmw.dialects.whole_calls import Placeholders, WholeCall, as_member, entry_of, is_unchanged
from guardmw.events import (
    Activity,
    AppError,
    ArgumentsDelta,
    CallDelta,
    Ending,
    Event,
    Finish,
    InvalidArguments,
    ReasoningDelta,
    StreamEnd,
    TextDelta,
    by_choice,
    finish_in,
)
from guardmw.request import Request
from guardmw.violations import Reason, Violation
from guardmw.wire.framing import Frame, encode_event
from guardmw.wire.jsonio import JSON, as_arguments, as_object, as_text, dumps, load_event

USAGE_KEYS = ("promptTokenCount", "candidatesTokenCount", "totalTokenCount")

_MAX_CANDIDATES = 128
_STOP, _TOKEN_LIMIT = "STOP", "MAX_TOKENS"
_MALFORMED = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL")
_UNSPECIFIED = "FINISH_REASON_UNSPECIFIED"
_REASONS = (_UNSPECIFIED, _STOP, _TOKEN_LIMIT)  # by number; Vertex AI numbers the later ones in its own way
_TEXT_KEYS = frozenset({"text", "thought"})
_CANDIDATE_KEYS = frozenset({"index", "content", *both_cases("finishReason"), *both_cases("finishMessage")})
_KEYS_WITHOUT_CANDIDATES = (*both_cases("usageMetadata"), *both_cases("promptFeedback"))
_PIECE_KEYS = ("partialArgs", "willContinue")
_SERVER_TOOL_KEYS = ("executableCode", "codeExecutionResult", "toolCall", "toolResponse")
_SIGNATURE = "thoughtSignature"
_NO_SIGNATURE = "skip_thought_signature_validator"  # what Gemini accepts on a call that it did not write
_IDENTITY = ("modelVersion", "responseId")
_STATUSES = {400: "INVALID_ARGUMENT", 413: "INVALID_ARGUMENT", 503: "UNAVAILABLE", 504: "DEADLINE_EXCEEDED"}


def error_object(status: int, message: str, details: JSON | None) -> JSON:
    """Clients raise only if `error` is the first key."""
    error = {"code": status, "message": message, "status": _STATUSES.get(status, "INTERNAL")}
    return {"error": error} | ({DETAILS_KEY: details} if details else {})


def _is_cut(reason: object) -> bool:
    return bool(reason) and reason not in (_STOP, *_MALFORMED, _UNSPECIFIED)


def _is_piece(function: JSON) -> bool:
    return any(get(function, name) for name in _PIECE_KEYS)


def _only_opens(function: JSON) -> bool:
    return bool(function.get("name") and get(function, "willContinue") and not get(function, "partialArgs"))


def _take_signature(call: WholeCall, part: JSON) -> None:
    if (signature := get(part, _SIGNATURE)) and not get(call.entry, _SIGNATURE):
        call.entry[key_in(part, _SIGNATURE)] = signature


class _CallInPieces(NamedTuple):
    """A call whose last piece has not come."""

    call: WholeCall
    arguments: PartialArguments

    def goes_on_in(self, function: JSON) -> bool:
        """Some servers repeat the name and the id in every piece."""
        name, id = function.get("name"), function.get("id")
        is_same = name == self.call.name and (not id or id == self.call.id)
        is_whole_call = bool(function.get("args")) and not _is_piece(function)
        starts_over = _only_opens(function) and self.arguments.is_empty
        return not name or (is_same and not is_whole_call and not starts_over)

    def add(self, function: JSON) -> str:
        """Raises BadPiece."""
        if _only_opens(function) and not self.arguments.is_empty:  # what follows may be of either call
            raise BadPiece("the call opens again before it has closed")
        return self.arguments.add(function)


class CandidatesReader(Reader[Choices]):
    """Reads each candidate's parts, and its finish."""

    def __init__(self, request: Request, streamed: bool) -> None:
        self._streamed = streamed
        self._indexes: set[int] = set()
        self._in_pieces: dict[int, _CallInPieces] = {}
        self._placeholders = Placeholders(request)
        self._has_run_tool = False
        self._has_sent_signature = False

    def binding(self) -> Binding | None:
        if self._has_run_tool:
            return Binding.SERVER_TOOL
        return Binding.SIGNED_REASONING if self._has_sent_signature else None

    def read(self, frame: Frame[Choices]) -> list[Event] | None:
        frame.value = reply = load_event(frame.data)
        if type(reply) is not dict:
            return None
        frame.notes = {}
        candidates = reply.get("candidates")
        events: list[Event] = []
        if type(candidates) is not list:
            if reply.get("error"):
                return [AppError()] if self._streamed else None
            if get(get(reply, "promptFeedback"), "blockReason"):
                return [Activity(is_answer=True)]
            return [] if any(key in reply for key in _KEYS_WITHOUT_CANDIDATES) else None
        for candidate in candidates:
            if type(candidate) is dict:
                index = candidate.get("index", len(frame.notes))
                if type(index) is not int or index not in self._indexes:
                    index = self._begin_candidate(index if type(index) is int else len(frame.notes))
                frame.notes[index] = candidate
                self._read_candidate(index, candidate, events)
        return events if self._streamed else [*events, StreamEnd()]

    def _begin_candidate(self, index: int) -> int:
        self._indexes.add(index)
        if len(self._indexes) > _MAX_CANDIDATES:
            raise Violation(Reason.HELD_BYTES, detail=f"the reply has more than {_MAX_CANDIDATES} candidates")
        return index

    def _read_candidate(self, index: int, candidate: JSON, events: list[Event]) -> None:
        content = candidate.get("content")
        reason = candidate.get("finishReason") or candidate.get("finish_reason")
        reason = reason and enum_name(reason, _REASONS)
        parts = content.get("parts") if type(content) is dict else None
        for part in parts if type(parts) is list else ():
            if type(part) is not dict:
                continue
            if (text := part.get("text")) and type(text) is str:
                events.append(ReasoningDelta(index, text) if part.get("thought") else TextDelta(index, text))
                if len(part) == 1 or _TEXT_KEYS.issuperset(part):
                    continue
                part = {**part, "text": ""}
            if isinstance(get(part, "functionCall"), dict):
                events += self._read_call(index, part, reason)
            else:  # the guard has no rule for this part, which the event keeps among the text and calls
                events.append(Activity(index, is_answer="text" not in part, about=part))
                self._has_run_tool |= any(get(part, name) for name in _SERVER_TOOL_KEYS)
                # An event with the finish does not go out if its attempt is retried.
                self._has_sent_signature |= self._streamed and not reason and bool(get(part, _SIGNATURE))
        if reason and reason != _UNSPECIFIED:
            self._in_pieces.pop(index, None)
            cut, lost_call = _is_cut(reason), reason in _MALFORMED
            events.append(Finish(index, cut, lost_call=lost_call, is_refusal=cut and reason != _TOKEN_LIMIT))

    def _read_call(self, index: int, part: JSON, reason: object) -> list[Event]:
        """`reason` is that of a finish in the same event."""
        key = key_in(part, "functionCall")
        function, pieces = part[key], self._in_pieces.get(index)
        if pieces is None or not pieces.goes_on_in(function):
            entry = without(part, "functionCall") | {key: function}  # a second spelling would go unchecked
            name, id = as_text(function.get("name")), as_text(function.get("id"))
            call = WholeCall(index, name, id or None, entry=entry)
            self.held_bytes += len(dumps(part))
            if earlier := self._placeholders.add(call, not (function.get("args") or _is_piece(function))):
                _take_signature(call, earlier.entry)
            if not _is_piece(function):
                events: list[Event] = [ArgumentsDelta(call, as_arguments(function.get("args") or {}))]
                return events if _is_cut(reason) else events + self._placeholders.end_of_calls(index)
            call.awaits_arguments = True
            pieces = self._in_pieces[index] = _CallInPieces(call, PartialArguments())
        _take_signature(pieces.call, part)
        return self._read_piece(pieces, function, has_failed=_is_cut(reason) or reason in _MALFORMED)

    def _read_piece(self, pieces: _CallInPieces, function: JSON, has_failed: bool) -> list[Event]:
        """A call that is not closed here still `awaits_arguments`, and so is withheld."""
        call, arguments = pieces
        try:
            json = pieces.add(function)
        except BadPiece as error:
            return [ArgumentsDelta(call, ""), InvalidArguments(call, cause=str(error))]
        if get(function, "willContinue"):
            return [ArgumentsDelta(call, json)]
        del self._in_pieces[call.choice]
        if has_failed or arguments.is_in_mid_string:
            return [ArgumentsDelta(call, json)]
        call.awaits_arguments = False
        return [ArgumentsDelta(call, json + arguments.close()), *self._placeholders.end_of_calls(call.choice)]


def _call_part(delta: CallDelta) -> JSON:
    part = entry_of(delta.call)
    if withheld := delta.call.stands_in_for:
        part = only_signatures(without(entry_of(withheld), "functionCall")) or {_SIGNATURE: _NO_SIGNATURE}
    key = key_in(part, "functionCall")
    function = as_object(part.get(key))
    if part and is_unchanged(delta, function.get("args")) and not _is_piece(function):
        return part
    identity = {"id": delta.call.id} if delta.call.id else {}
    kept = without(function, *_PIECE_KEYS)
    return {**part, key: {**identity, **kept, "name": delta.call.tool, "args": as_member(delta)}}


def _render_parts(events: Sequence[Event]) -> list[JSON]:
    parts: list[JSON] = []
    for event in events:
        if isinstance(event, CallDelta):
            parts.append(_call_part(event))
        elif isinstance(event, TextDelta | ReasoningDelta):
            thought = {"thought": True} if type(event) is ReasoningDelta else {}
            _add_part(parts, {"text": event.text, **thought})
        elif isinstance(event, Activity) and isinstance(event.about, dict):
            _add_part(parts, event.about)
    return parts


def _add_part(parts: list[JSON], part: JSON) -> None:
    """Text joins plain text of its own kind."""
    last = parts[-1] if parts else {}
    are_texts = as_text(last.get("text")) and isinstance(part.get("text"), str)
    if are_texts and _TEXT_KEYS.issuperset(last) and last.get("thought") == part.get("thought"):
        parts[-1] = {**part, "text": last["text"] + part["text"]}
    else:
        parts.append(part)


def _render_candidate(candidate: JSON, events: Sequence[Event], details: JSON | None) -> JSON:
    """With `details`, a candidate that has no finish gets the soft ending."""
    content, parts = as_object(candidate.get("content")), _render_parts(events)
    rendered = dict(candidate)
    # Without a part, a chat drops the whole turn from its history.
    if parts or content.get("parts") or not candidate.keys() - {"index"}:
        rendered["content"] = {"role": "model"} | content | {"parts": parts or [{"text": ""}]}
        if content and "role" not in content:
            del rendered["content"]["role"]
    finish = finish_in(events)
    key = key_in(candidate, "finishReason")
    if finish and _agrees_with(finish, enum_name(candidate.get(key), _REASONS)):
        return rendered
    rendered = without(rendered, "finishMessage", "finishReason")
    if finish or details:
        rendered[key] = _STOP if finish and not finish.cut else _TOKEN_LIMIT
    return rendered


def _agrees_with(finish: Finish, apps_reason: object) -> bool:
    """Whether the app's own reason may stand. `STOP` may not after a cut, nor a failure after a stand-in."""
    if finish.violation and not finish.cut:
        return apps_reason == _STOP
    return bool(apps_reason) and apps_reason != _UNSPECIFIED and not (finish.cut and apps_reason == _STOP)


def _by_candidate(events: Sequence[Event]) -> dict[int, list[Event]]:
    """Activity without a part leaves nothing to write."""
    return by_choice(event for event in events if type(event) is not Activity or event.about)


def render(frame: Frame[Choices], events: Sequence[Event], details: JSON | None) -> JSON:
    reply, candidates = as_object(frame.value), frame.notes
    groups = _by_candidate(events)
    rendered = [
        _render_candidate(candidates.get(index, {"index": index}), groups.get(index, ()), details)
        for index in {**candidates, **groups}
    ]
    return reply | ({"candidates": rendered} if rendered else {}) | details_member(events, details)


class GeminiStreamWriter(Writer[Choices]):
    """Writes at most one event for each of the app's. A call that came in pieces goes out whole."""

    def __init__(self, request: Request) -> None:
        self._choices = request.choices
        self._latest: JSON = {}  # of the app's events
        self._finished: set[int] = set()
        self._has_failed = False

    def forward(self, frame: Frame[Choices], events: Sequence[Event]) -> bytes:
        self._note(frame, events)
        return frame.raw

    def _note(self, frame: Frame[Choices] | None, events: Sequence[Event]) -> None:
        if frame and frame.notes:
            self._latest = frame.value
        for event in events:
            if type(event) is Finish:
                self._finished.add(event.choice)
            elif type(event) is AppError:
                self._has_failed = True

    def write(self, frame: Frame[Choices] | None, events: Sequence[Event]) -> bytes:
        self._note(frame, events)
        if frame and frame.value.get("error"):
            return self.write(None, events) + (frame.raw if self._has_failed else b"")
        candidates = frame.notes if frame else {}
        has_news = any(
            value for one in candidates.values() for key, value in one.items() if key not in _CANDIDATE_KEYS
        )
        if not (has_news or _by_candidate(events) or (frame and not candidates)):
            return b""
        reply = render(frame or Frame(b"", value=self._envelope(), notes={}), events, None)
        return frame.raw if frame and reply == frame.value else encode_event(dumps(reply))

    def _envelope(self) -> JSON:
        return {key: self._latest[key] for key in (*_IDENTITY, "usageMetadata") if key in self._latest}

    def start_over(self, usage: JSON) -> bytes:
        self._latest = self._envelope() | ({"usageMetadata": usage} if usage else {})
        return b""

    def end(self, ending: Ending) -> bytes:
        unfinished = {
            index: {"index": index} for index in range(self._choices) if index not in self._finished
        }
        if self._has_failed or not unfinished:
            return b""
        if ending.error:
            error = dumps(error_object(ending.status, ending.error, ending.details))
            self.bare_error = error + b"\n"  # Gemini CLI ignores an event, and would exit as if all were well
            return encode_event(error)
        reply = self._envelope()
        if ending.usage and "candidatesTokenCount" not in as_object(reply.get("usageMetadata")):
            reply["usageMetadata"] = ending.usage.named(*USAGE_KEYS)
        return encode_event(dumps(render(Frame(b"", value=reply, notes=unfinished), (), ending.details)))
