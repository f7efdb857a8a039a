"""What Chat and legacy Completions share: a list of choices in an envelope."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from guardmw import sse
from guardmw.dialects.body import Body
from guardmw.dialects.codec import NOTE_KEY, Codec, Dialect, DocumentCodec, Note, new_id
from guardmw.dialects.jsonio import as_object, as_objects, as_text, dumps, load_event
from guardmw.parts import Content, Failure, Finish, Output, Part, Release, Request, Terminator, Thought, Usage
from guardmw.sse import Frame
from guardmw.trips import Breach, Reason

JSON = dict[str, Any]

_DONE = b"[DONE]"
_MOST_CHOICES = 128  # OpenAI's own limit; `n` comes from the client
# Each choice in a reply takes memory, and in a stream it adds to the cost of every later event.
_CHOICE_BYTES = 4096
_MOST_STREAMED_CHOICES, _MOST_WHOLE_CHOICES = 2048, 32768
_IDENTITY = ("id", "object", "created", "model", "system_fingerprint")

# Anything else, known (`length`, `content_filter`, `abort`) or not, may have cut a call.
_NORMAL_STOPS = frozenset(
    {"stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn", "tool_use"}
)


def read_options(body: Body) -> Request:
    choices = body.option("n")
    return Request(
        model=body.text("model"),
        stream=bool(body.option("stream")),
        choices=min(choices, _MOST_CHOICES) if isinstance(choices, int) and choices > 0 else 1,
        wants_usage=bool(as_object(body.option("stream_options")).get("include_usage")),
    )


def index_of(choice: JSON, position: int) -> int:
    index = choice.get("index")
    return index if isinstance(index, int) else position


def read_finish(index: int, choice: JSON) -> list[Part]:
    reason = as_text(choice.get("finish_reason"))
    return [Finish(index, cut=reason.lower() not in _NORMAL_STOPS)] if reason else []


def _check_choices(count: int, limit: int) -> None:
    if count > limit:
        raise Breach(Reason.HELD_BYTES, detail=f"the reply has more than {limit} choices")


def _by_choice(outputs: Sequence[Output]) -> dict[int, list[Output]]:
    groups: dict[int, list[Output]] = {}
    for output in outputs:
        if isinstance(output, Release):
            groups.setdefault(output.call.choice, []).append(output)
        elif isinstance(output, Content | Thought | Finish):
            groups.setdefault(output.choice, []).append(output)
    return groups


def _note_in(outputs: Sequence[Output]) -> JSON:
    for output in outputs:
        if isinstance(output, Finish) and output.breach:
            return {NOTE_KEY: output.breach.note()}
    return {}


class ChoiceStream(Codec):
    """The envelope, usage and endings. A subclass reads and writes what is inside a choice."""

    chunk_type: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._frame = Frame(b"")
        self._chunk: JSON = {}
        self._identity: JSON = {}
        self._unsent: JSON = {}  # top-level members of chunks that were held back whole
        self._unsent_bytes = 0
        self._known: set[int] = set()  # choices that the app has begun
        self._usage: JSON | None = None
        self._usage_sent = False
        self._ended = False
        self.opened: set[int] = set()  # choices that the client has heard of
        self._finished: set[int] = set()

    @abstractmethod
    def read_choice(self, index: int, choice: JSON) -> list[Part]: ...

    @abstractmethod
    def write_choice(self, index: int, choice: JSON, outputs: Sequence[Output]) -> list[JSON]:
        """The choices, one a chunk, that replace the app's `choice`. That is empty for an insertion."""

    def must_rewrite(self, outputs: Sequence[Output]) -> bool:
        """Whether a chunk needs changing although the guard passed all of it."""
        return False

    def read(self, frame: Frame) -> list[Part] | None:
        assert frame.data is not None
        self.token_key = None
        chunk = load_event(frame.data)
        if not isinstance(chunk, dict):
            if not frame.data.startswith(_DONE):
                return None
            self._frame, self._chunk = frame, {}
            return [Terminator()]
        choices = chunk.get("choices")
        failed = chunk.get("error") or chunk.get("object") == "error"
        if not (isinstance(choices, list) or failed or (self._identity and "usage" in chunk)):
            return None
        self._frame, self._chunk = frame, chunk
        if not self._identity.get("id"):  # Azure's first chunk has empty ones
            self._identity |= {key: chunk[key] for key in _IDENTITY if chunk.get(key) and not failed}
        parts: list[Part] = []
        choices = as_objects(choices)
        for position, choice in enumerate(choices):
            if (index := index_of(choice, position)) not in self._known:
                self.held += _CHOICE_BYTES if self._known else 0
                self._known.add(index)
                _check_choices(len(self._known), _MOST_STREAMED_CHOICES)
            parts += self.read_choice(index, choice)
        if usage := chunk.get("usage"):
            self._usage = as_object(usage)
        if usage or len(choices) != 1:
            self.token_key = None
        if failed:
            parts.insert(0, Failure(raises=bool(chunk.get("error"))))
        return parts

    def write(self, outputs: Sequence[Output], unchanged: bool) -> bytes:
        chunk, frame = self._chunk, self._frame
        self._chunk, self._frame = {}, Frame(b"")
        choices = {index_of(choice, at): choice for at, choice in enumerate(as_objects(chunk.get("choices")))}
        if unchanged and not self.must_rewrite(outputs):
            self.opened.update(choices)
            self._record(outputs, chunk)
            return frame.raw
        if not choices:  # the terminator or an error, with what the guard had held before it
            passed = bool(outputs) and isinstance(outputs[-1], Terminator | Failure)
            return self.insert(outputs) + (frame.raw if passed else b"")
        envelope = {key: value for key, value in chunk.items() if key != "choices"}
        return self._encode(envelope, choices, outputs, frame)

    def insert(self, outputs: Sequence[Output]) -> bytes:
        return self._encode({}, {}, outputs, Frame(b""))

    def _encode(
        self, envelope: JSON, choices: dict[int, JSON], outputs: Sequence[Output], frame: Frame
    ) -> bytes:
        groups = _by_choice(outputs)
        written: list[list[JSON]] = []
        for index in {**choices, **groups}:
            replacements = self.write_choice(index, choices.get(index, {}), groups.get(index, ()))
            written += ([choice] for choice in replacements)
            self.opened.add(index)
        last_only = {key: envelope.pop(key) for key in ("usage", "error") if envelope.get(key)}
        unsent = len(self._unsent)
        self._unsent |= envelope
        if not written and not last_only:
            if 0 < unsent < len(self._unsent):
                self._unsent_bytes += len(frame.raw)
                self.held += len(frame.raw)
            self._record(outputs, {})
            return b""
        self.held, self._unsent_bytes = self.held - self._unsent_bytes, 0
        envelope, self._unsent = self._envelope() | self._unsent, {}
        chunks = [{**envelope, "choices": choices} for choices in written or [[]]]
        chunks[-1] |= last_only | _note_in(outputs)
        self._record(outputs, chunks[-1])
        return frame.other_lines + b"".join(sse.encode(dumps(chunk), frame.event) for chunk in chunks)

    def _record(self, outputs: Sequence[Output], chunk: JSON) -> None:
        for output in outputs:
            if isinstance(output, Finish):
                self._finished.add(output.choice)
            elif isinstance(output, Terminator | Failure):
                self._ended = True
        if chunk.get("usage"):
            self._usage_sent = bool(self._finished) and self._finished >= self.opened

    def _envelope(self) -> JSON:
        if not self._identity.get("id"):
            made_up = {"id": new_id(self.id_prefix), "created": int(time.time())}
            self._identity = {**made_up, "model": self.request.model or "", **self._identity}
        return {"object": self.chunk_type, **self._identity}

    def soft_ending(self, note: Note, usage: Usage | None) -> bytes:
        if self._ended:
            return b""
        envelope = self._envelope()
        chunks = [
            {**envelope, "choices": self.write_choice(index, {}, [Finish(index, cut=True)]), NOTE_KEY: note}
            for index in sorted({*range(self.request.choices), *self.opened} - self._finished)
        ]
        return b"".join(sse.encode(dumps(chunk)) for chunk in chunks) + self._bill(usage) + sse.encode(_DONE)

    def error_ending(self, message: str, note: Note, usage: Usage | None) -> bytes:
        error = {"message": message, "type": "server_error", "code": note["reason"], "param": None}
        return b"" if self._ended else self._bill(usage) + sse.encode(dumps({"error": error, NOTE_KEY: note}))

    def _bill(self, ours: Usage | None) -> bytes:
        """The usage chunk: the app's latest figures, unless our count shows that they are out of date."""
        counts = self._usage or {}
        prompt, completion = counts.get("prompt_tokens"), counts.get("completion_tokens")
        if ours and not (isinstance(completion, int) and completion >= ours.completion):
            counts = _usage_member(
                Usage(prompt if prompt and isinstance(prompt, int) else ours.prompt, ours.completion)
            )
        if not (counts and self.request.wants_usage) or self._usage_sent:
            return b""
        return sse.encode(dumps({**self._envelope(), "choices": [], "usage": counts}))


def _usage_member(usage: Usage) -> JSON:
    total = usage.prompt + usage.completion
    return {"prompt_tokens": usage.prompt, "completion_tokens": usage.completion, "total_tokens": total}


class ChoiceDocument(DocumentCodec):
    def __init__(self, request: Request, dialect: Dialect) -> None:
        super().__init__(request, dialect)
        self._raw = b""
        self._document: JSON = {}

    @abstractmethod
    def read_choice(self, index: int, choice: JSON) -> list[Part]: ...

    @abstractmethod
    def render_choice(self, choice: JSON, outputs: Sequence[Output]) -> JSON: ...

    def read(self, frame: Frame) -> list[Part] | None:
        self._raw, self._document = frame.raw, as_object(load_event(frame.raw))
        choices = as_objects(self._document.get("choices"))
        if not choices:
            return None
        _check_choices(len(choices), _MOST_WHOLE_CHOICES)
        groups = [self.read_choice(at, choice) + read_finish(at, choice) for at, choice in enumerate(choices)]
        # A trip ends every choice after it, so the ones that stopped by themselves go first.
        groups.sort(key=lambda parts: any(isinstance(part, Finish) and part.cut for part in parts))
        return [*(part for parts in groups for part in parts), Terminator()]

    def render(self, outputs: Sequence[Output], note: Note | None) -> bytes:
        groups = _by_choice(outputs)
        choices = []
        for at, choice in enumerate(as_objects(self._document["choices"])):
            passed = groups.get(at, [])
            finish = next((output for output in passed if isinstance(output, Finish)), None)
            choices.append(self.render_choice(choice, passed))
            if finish is None and note:
                choices[-1]["finish_reason"] = "length"
            elif finish and finish.breach:
                choices[-1]["finish_reason"] = cut_reason(choice)
        document = {**self._document, "choices": choices, **({NOTE_KEY: note} if note else _note_in(outputs))}
        return self._raw if document == self._document else dumps(document)


def cut_reason(choice: JSON) -> str:
    """The app's own word for a cut, such as `content_filter`, if it gave one."""
    reason = as_text(choice.get("finish_reason"))
    return reason if reason and reason.lower() not in _NORMAL_STOPS else "length"
