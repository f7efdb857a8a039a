"""What Chat and legacy Completions share: a list of choices in an envelope."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from guardmw.dialects.base import (
    DETAILS_KEY,
    DONE,
    Binding,
    Dialect,
    DocumentWriter,
    Reader,
    Writer,
    details_member,
    new_id,
    openai_error,
)
from guardmw.dialects.body import RequestBody
from guardmw.events import (
    AppError,
    Ending,
    Event,
    Finish,
    StreamEnd,
    Usage,
    by_choice,
    finish_in,
    refuses,
)
from guardmw.request import Request
from guardmw.violations import Reason, Violation
from guardmw.wire.framing import Frame, encode_event
from guardmw.wire.jsonio import JSON, as_object, as_objects, as_text, dumps, load_event

Choices = dict[int, JSON]  # a frame's notes: its choices, by index

_MAX_REQUESTED_CHOICES = 128  # OpenAI's own limit; `n` comes from the client
_MAX_STREAMED_CHOICES = 2048
_MAX_WHOLE_CHOICES = 32768
_CHOICE_BYTES = 4096  # about what it takes to follow one more choice
_ENDINGS = frozenset({Finish, StreamEnd, AppError})
_IDENTITY = ("id", "object", "created", "model", "system_fingerprint")

CALL_STOPS = frozenset({"tool_calls", "function_call", "tool_use"})
# Anything else, known (`length`, `content_filter`, `abort`) or not, may have cut a call.
_NORMAL_STOPS = CALL_STOPS | {"stop", "eos", "eos_token", "stop_sequence", "end_turn"}


def read_options(body: RequestBody) -> Request:
    choices = body.option("n")
    return Request(
        model=body.text("model"),
        stream=bool(body.option("stream")),
        choices=min(choices, _MAX_REQUESTED_CHOICES) if isinstance(choices, int) and choices > 0 else 1,
        wants_usage=bool(as_object(body.option("stream_options")).get("include_usage")),
    )


def _read_finish(index: int, choice: JSON) -> list[Event]:
    reason = as_text(choice.get("finish_reason")).lower()
    cut = reason not in _NORMAL_STOPS
    return [Finish(index, cut, reason in CALL_STOPS, is_refusal=cut and refuses(reason))] if reason else []


def finish_reason(choice: JSON, finish: Finish, with_calls: str = "tool_calls") -> str:
    """The app's own word, such as `content_filter`, unless `finish` shows it to be false."""
    reason = as_text(choice.get("finish_reason"))
    if finish.cut:
        return reason if reason and reason.lower() not in _NORMAL_STOPS else "length"
    if finish.has_calls:
        return with_calls
    return reason if reason and reason.lower() not in CALL_STOPS else "stop"


def _check_choices(count: int, limit: int) -> None:
    if count > limit:
        raise Violation(Reason.HELD_BYTES, detail=f"the reply has more than {limit} choices")


class ChunkReader(Reader[Choices]):
    """Reads the envelope of each chunk. A subclass reads what is inside a choice."""

    def __init__(self) -> None:
        self._indexes: set[int] = set()  # of the choices that the app has begun

    @abstractmethod
    def read_choice(self, index: int, choice: JSON, events: list[Event], frame: Frame[Choices]) -> None:
        """Add what is in a choice to `events`."""

    def read(self, frame: Frame[Choices]) -> list[Event] | None:
        frame.value = chunk = load_event(frame.data)
        choices = chunk.get("choices") if type(chunk) is dict else None
        if type(choices) is not list:
            return self._read_without_choices(frame)
        events: list[Event] = []
        frame.notes = {}
        if chunk.get("error"):
            events.append(AppError())
        elif choices and not chunk.get("usage"):
            frame.is_routine = True
        for choice in choices:
            if type(choice) is dict:
                index = choice.get("index")
                if type(index) is not int or index not in self._indexes:
                    index = self._begin_choice(index if isinstance(index, int) else len(frame.notes))
                    frame.is_routine = False
                frame.notes[index] = choice
                self.read_choice(index, choice, events, frame)
                if choice.get("finish_reason"):
                    events += _read_finish(index, choice)
                    frame.is_routine = False
        return events

    def _read_without_choices(self, frame: Frame[Choices]) -> list[Event] | None:
        chunk, frame.notes = as_object(frame.value), {}
        if chunk.get("error") or chunk.get("object") == "error":
            return [AppError(raises=bool(chunk.get("error")))]
        if self._indexes and frame.data and frame.data.startswith(DONE):
            frame.value = {}
            return [StreamEnd()]
        return [] if self._indexes and "usage" in chunk else None

    def _begin_choice(self, index: int) -> int:
        self.held_bytes += _CHOICE_BYTES if self._indexes and index not in self._indexes else 0
        self._indexes.add(index)
        _check_choices(len(self._indexes), _MAX_STREAMED_CHOICES)
        return index


class ChunkWriter(Writer[Choices]):
    """Writes the envelope, usage and endings. A subclass writes what is inside a choice."""

    chunk_type: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, request: Request) -> None:
        self.request = request
        self.opened: set[int] = set()  # choices that the client has heard of
        self.finished: set[int] = set()
        self._identity: JSON = {}
        self._unsent: JSON = {}  # top-level members of chunks that were held back whole
        self._usage: JSON = {}  # the app's latest
        self._earlier_usage: JSON = {}  # of the attempts that failed
        self._usage_sent = False  # after the last finish, so it is final
        self._early_usage = b""  # a chunk of usage that came before the finish, and waits to follow it
        self._has_held = False
        self._awaits_opening = False  # of a later attempt
        self._ended = False

    @abstractmethod
    def write_choice(self, index: int, choice: JSON, events: Sequence[Event]) -> list[JSON]:
        """The choices, one a chunk, that replace the app's `choice`, if any. It notes them in `opened`."""

    def forward(self, frame: Frame[Choices], events: Sequence[Event]) -> bytes:
        chunk = frame.value
        if self._awaits_opening and frame.notes:  # which has a role that the client has already had
            return self.write(frame, events)
        if "id" not in self._identity:
            self._note_identity(chunk)
        self.opened.update(frame.notes)
        for event in events:
            if type(event) in _ENDINGS:
                self._note_ending(event)
        usage = chunk.get("usage")
        if usage:
            self._note_usage(usage)
        data = self.flush() + frame.raw if self._early_usage else frame.raw
        # The SDK keeps only the last chunk's usage, so a call or a finish of ours must not follow it.
        if usage and self._has_held and not (frame.notes or self._usage_sent or self._ended):
            data, self._early_usage = data[: -len(frame.raw)], frame.raw
        return data

    def write(self, frame: Frame[Choices] | None, events: Sequence[Event]) -> bytes:
        self._has_held = True
        if frame is None:
            return self._encode(Frame(b"", value={}, notes={}), events)
        if "id" not in self._identity:
            self._note_identity(frame.value)
        if frame.notes:
            self._awaits_opening = False
            return self._encode(frame, events)
        # `[DONE]` or an error, after whatever the guard had held. If the guard tripped, it is left out.
        has_passed = bool(events) and isinstance(events[-1], (StreamEnd, AppError))
        return self.write(None, events) + (self.flush() + frame.raw if has_passed else b"")

    def flush(self) -> bytes:
        early, self._early_usage = self._early_usage, b""
        return early

    def start_over(self, usage: JSON) -> bytes:
        self._usage = self._earlier_usage = usage
        self._unsent, self._early_usage = {}, b""
        self._awaits_opening = True
        return b""

    def _encode(self, frame: Frame[Choices], events: Sequence[Event]) -> bytes:
        chunk, choices = frame.value, frame.notes
        written: list[JSON] = []
        if events:
            groups = by_choice(events)
            for index in {**choices, **groups}:
                written += self.write_choice(index, choices.get(index, {}), groups.get(index, ()))
            for event in events:
                self._note_ending(event)
        else:
            for index in choices:
                written += self.write_choice(index, choices[index], ())
        known, usage = len(self._unsent), chunk.get("usage")
        self._unsent |= chunk
        if not (written or usage or chunk.get("error")):
            if 0 < known < len(self._unsent):  # this chunk has added a member
                self.held_bytes += len(frame.raw)
            return b""
        envelope, self._unsent, self.held_bytes = self.envelope() | self._unsent, {}, 0
        if usage:
            self._note_usage(usage)
        # Each choice gets a chunk. What adds up, or ends the reply, goes in the last alone.
        last = {**envelope, "choices": written[-1:], **details_member(events)}
        for key in ("usage", "error"):
            if envelope.get(key):
                del envelope[key]
        pieces = [frame.other_lines]
        for choice in written[:-1]:
            pieces.append(encode_event(dumps({**envelope, "choices": [choice]}), frame.name))
        return b"".join([*pieces, encode_event(dumps(last), frame.name)])

    def _note_identity(self, chunk: JSON) -> None:
        if not (chunk.get("error") or chunk.get("object") == "error"):
            # Azure's first chunk has empty ones.
            self._identity |= {key: chunk[key] for key in _IDENTITY if chunk.get(key)}

    def _note_ending(self, event: Event) -> None:
        if isinstance(event, Finish):
            self.finished.add(event.choice)
        elif isinstance(event, (StreamEnd, AppError)):
            self._ended = True

    def _note_usage(self, usage: object) -> None:
        self._usage = as_object(usage)
        self._usage_sent = bool(self.finished) and len(self.finished) >= len(self.opened)

    def envelope(self) -> JSON:
        if "id" not in self._identity:
            made_up = {"id": new_id(self.id_prefix), "created": int(time.time())}
            self._identity = {**made_up, "model": self.request.model or "", **self._identity}
        return {"object": self.chunk_type, **self._identity}

    def end(self, ending: Ending) -> bytes:
        if self._ended:
            return b""
        details = ending.details
        bill = self._bill(ending.usage) or self.flush()
        if ending.error:
            error = openai_error(ending.status, details["reason"], ending.error, details)
            return bill + encode_event(dumps(error))
        chunks = [
            {**self.envelope(), "choices": self.write_choice(index, {}, [Finish(index, cut=True)])}
            for index in sorted({*range(self.request.choices), *self.opened} - self.finished)
        ]
        finishes = b"".join(encode_event(dumps({**chunk, DETAILS_KEY: details})) for chunk in chunks)
        return finishes + bill + encode_event(DONE)

    def _bill(self, ours: Usage | None) -> bytes:
        """The usage chunk: the app's latest figures, unless our count shows that they are out of date."""
        counts = self._usage
        prompt, completion = counts.get("prompt_tokens"), counts.get("completion_tokens")
        if ours and not (isinstance(completion, int) and completion >= ours.completion):
            prompt = prompt if prompt and isinstance(prompt, int) else ours.prompt
            if counts is self._earlier_usage:  # which lacks this attempt's prompt
                prompt = max(prompt, ours.prompt)
            counts = Usage(prompt, ours.completion).named(*Dialect.usage_keys)
        if not (counts and self.request.wants_usage) or self._usage_sent:
            return b""
        return encode_event(dumps({**self.envelope(), "choices": [], "usage": counts}))


class ChoiceDocumentReader(Reader[Choices]):
    """Reads a whole reply's choices with the stream's reader. A choice is known by its position."""

    def __init__(self, chunks: ChunkReader) -> None:
        self._chunks = chunks

    def binding(self) -> Binding | None:
        return self._chunks.binding()

    def _read_choice(self, index: int, choice: JSON, frame: Frame[Choices]) -> list[Event]:
        events: list[Event] = []
        as_in_chunk = {"text": choice.get("text"), "delta": choice.get("message") or choice.get("delta")}
        self._chunks.read_choice(index, as_in_chunk, events, frame)
        return events + _read_finish(index, choice)

    def read(self, frame: Frame[Choices]) -> list[Event] | None:
        frame.value = as_object(load_event(frame.raw))
        frame.notes = choices = dict(enumerate(as_objects(frame.value.get("choices"))))
        if not choices:
            return None
        _check_choices(len(choices), _MAX_WHOLE_CHOICES)
        groups = [self._read_choice(at, choice, frame) for at, choice in choices.items()]
        # A trip ends every choice after it, so the ones that stopped by themselves go first.
        groups.sort(key=lambda events: any(isinstance(event, Finish) and event.cut for event in events))
        return [*(event for events in groups for event in events), StreamEnd()]


def document_writer(render_choice: Callable[[JSON, Sequence[Event]], JSON]) -> Writer:
    """Rebuilds a whole reply, from each of the app's choices and the events that have passed of it."""

    def render(frame: Frame[Choices], events: Sequence[Event], details: JSON | None) -> JSON:
        groups, choices = by_choice(events), []
        for at, choice in frame.notes.items():
            rendered = render_choice(choice, passed := groups.get(at, []))
            is_cut = details and not finish_in(passed)
            choices.append({**rendered, "finish_reason": "length"} if is_cut else rendered)
        return {**frame.value, "choices": choices, **details_member(events, details)}

    return DocumentWriter(render)
