"""What a file holds, told from its content, and the pieces in which a server would have sent it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import chain, groupby, islice

from guardmw.cli.replay.request import is_request
from guardmw.cli.replay.saved import SavedText, Unreadable
from guardmw.dialects import DIALECTS, find_dialect
from guardmw.dialects.base import Dialect
from guardmw.dialects.routes import identify_reply
from guardmw.events import AppError, ArgumentsDelta, ReasoningDelta, TextDelta
from guardmw.request import Request
from guardmw.wire.framing import EventStream, Frame, JsonLines
from guardmw.wire.jsonio import JSON, as_object, as_text, loads

RAW = "raw"

_SAMPLE_EVENTS = 32
_FIELDS = ("data:", "event:", "id:", "retry:", ":")
_JSON_MEMBER = re.compile(rb'\{\s*"[^"]*"\s*:')
_JSON_OPENINGS = ("{", "[", "```", "//", "#", "$ ")
_REPLY_MEMBER = re.compile(
    r'"(?:(?:finish|stop)_reason|finishReason|done_reason)"\s*:|"(?:choices|candidates)"\s*:\s*\[\s*\{'
    r'|"object"\s*:\s*"(?:chat\.completion|text_completion|response")|"type"\s*:\s*"message"'
)
_MODEL = re.compile(rb'"model(?:Version)?"\s*:\s*("(?:[^"\\]|\\.){1,256}")')
_JSON_DIALECTS = [dialect for dialect in DIALECTS.values() if dialect.reads_request]


class FileKind(StrEnum):
    """What a saved file holds."""

    STREAM = "stream"
    DOCUMENT = "document"
    RAW = "raw"


@dataclass
class SavedReply:
    """A saved reply, in the pieces in which it is played."""

    kind: FileKind
    dialect: Dialect
    pieces: Iterable[str]
    model: str | None = None  # as the reply names it


def identify(text: SavedText, forced: str | None) -> SavedReply:
    raw = SavedReply(FileKind.RAW, DIALECTS["text"], text.blocks)
    if forced == RAW:
        return raw
    dialect, head = find_dialect(forced) if forced else None, text.head.strip()
    if _looks_like_sse(head):
        return _stream(text, dialect)
    if recording := _json_lines(text, dialect):
        return recording
    if head.startswith("{"):
        raw.pieces = [whole := "".join(text.blocks)]
        if isinstance(value := loads(data := whole.strip().encode()), dict):
            if recording := _document(data, value, dialect):
                return recording
            head = ""  # some models write a call as bare JSON, whose arguments may look like anything
    if head.startswith(_JSON_OPENINGS) and _REPLY_MEMBER.search(head):
        problem = "it looks like a reply, but is cut short or is not one JSON object"
    elif dialect:
        problem = f"it is not a reply in the {dialect.name} dialect"
    elif "\0" in head:
        problem = "it is binary, or UTF-16 without a byte-order mark"
    else:
        return raw
    raise Unreadable(f"{problem}; for model text use --dialect raw")


def _looks_like_sse(head: str) -> bool:
    lines = [line for line in map(str.strip, head.split("\n")) if line]
    fields = [line.startswith(_FIELDS) for line in lines]
    # A command line or a title may stand on top, and a long wait leaves nothing but keep-alives.
    mostly = sum(fields) > len(lines) / 2
    has_data = any(line.startswith("data:") for line in lines)
    return (has_data and (mostly or fields[0])) or (mostly and len(lines) > _SAMPLE_EVENTS)


def _stream(text: SavedText, dialect: Dialect | None) -> SavedReply:
    # An event is a run of lines that are not blank. Keep-alives do not count as events.
    lines = (line.lstrip() for line in _lines(text) if not line.startswith(":"))
    runs = ("\n".join(run) + "\n\n" for is_event, run in groupby(lines, bool) if is_event)
    events = (run for run in runs if run.startswith("data:") or "\ndata:" in run)
    sample = list(islice(events, _SAMPLE_EVENTS))
    frames = [EventStream().parse(event.encode()) for event in sample]
    payloads = [frame.data for frame in frames if frame.data and frame.data.strip() != b"[DONE]"]
    dialect = dialect or _best_dialect(frames, streamed=True)
    if dialect is None and payloads and all(map(_JSON_MEMBER.match, payloads)) and not _has_tokens(frames):
        raise Unreadable(
            "its events are cut short, have no blank lines between them, or are JSON in no known dialect; "
            "see --dialect"
        )
    dialect = dialect or DIALECTS["text"]
    model = _model_in(frames) if dialect.reads_request else None
    return SavedReply(FileKind.STREAM, dialect, chain(sample, events), model)


def _json_lines(text: SavedText, dialect: Dialect | None) -> SavedReply | None:
    """None unless the file has several lines, and the first is one of a dialect that streams them."""
    first, _, rest = text.head.strip().partition("\n")
    frames = [Frame(data := first.encode(), data)]
    if not (dialect or (name := identify_reply(data)) is None):
        dialect = DIALECTS[name]
    if not (dialect and dialect.stream_framing is JsonLines and (value := as_object(loads(data)))):
        return None
    if not rest and value.get("done"):
        return None
    lines = (f"{line}\n" for line in map(str.strip, _lines(text)) if line)
    return SavedReply(FileKind.STREAM, dialect, lines, _model_in(frames))


def _lines(text: SavedText) -> Iterator[str]:
    """Lines without their ends."""
    begun: list[str] = []
    for block in text.blocks:
        *lines, rest = re.split(r"\r\n?|\n", block)
        if lines:
            lines[0], begun = "".join([*begun, lines[0]]), []
            yield from lines
        begun.append(rest)
    yield "".join(begun)


def _document(data: bytes, value: JSON, dialect: Dialect | None) -> SavedReply | None:
    """None for JSON that is no reply."""
    frames = [Frame(data, data)]
    if found := _best_dialect(frames, streamed=False):
        chosen = dialect or found
        recording = SavedReply(FileKind.DOCUMENT, chosen, [data.decode()], _model_in(frames))
        return recording if chosen.reads_request else None
    if is_request(value):
        raise Unreadable("it is a request, not a reply; give it with --request")
    if value.get("error"):
        raise Unreadable("it is an error, and only a 2xx response is guarded")
    return None


def _has_tokens(frames: list[Frame]) -> bool:
    reader = DIALECTS["text"].reader(Request(), streamed=True)
    return any(reader.read(frame) and frame.notes for frame in frames)


def _best_dialect(frames: list[Frame], streamed: bool) -> Dialect | None:
    """The dialect whose own reader finds the most in the frames."""

    def score(dialect: Dialect) -> tuple[int, int]:
        reader, tokens, recognised = dialect.reader(Request(), streamed), 0, 0
        for frame in frames:
            if (events := reader.read(Frame(frame.raw, frame.data, frame.name))) is not None:
                tokens += sum(
                    isinstance(event, TextDelta | ReasoningDelta | ArgumentsDelta) for event in events
                )
                is_only_an_error = not streamed and AppError in map(type, events)
                recognised += not (frame.data == b"[DONE]" or is_only_an_error)
        return tokens, recognised

    if frames and (name := identify_reply(frames[0].data or b"")) == "ollama-generate":
        return DIALECTS[name]
    scores = {
        dialect: score(dialect)
        for dialect in _JSON_DIALECTS
        if (dialect.stream_framing is not JsonLines if streamed else dialect.document_member)
    }
    best = max(scores, key=scores.__getitem__)
    return best if any(scores[best]) else None


def _model_in(frames: list[Frame]) -> str | None:
    names = (_MODEL.search(frame.data or b"") for frame in frames)
    return next((as_text(loads(name[1])) for name in names if name), None)
