"""What a file holds, told from its content, and the pieces in which a server would have sent it."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import chain, pairwise

from guardmw.cli.replay.request import is_request
from guardmw.cli.replay.saved import BLOCK, Text, Unreadable
from guardmw.dialects import DIALECTS, find_dialect
from guardmw.dialects.base import Dialect
from guardmw.dialects.framing import EventStream, Frame, JsonLines
from guardmw.dialects.jsonio import as_object, as_text, dumps, loads, read_partial
from guardmw.dialects.routes import identify_reply
from guardmw.events import AppError, ArgumentsDelta, ReasoningDelta, TextDelta
from guardmw.request import Request

RAW = "raw"

_LONGEST_SAMPLE = 16 * 2**20  # of one event or reply, unless MAX_EVENT_BYTES allows more
_SAMPLE_EVENTS = 32
_FIELDS = ("data:", "event:", "id:", "retry:", ":")
_LINE_END = re.compile(r"\r\n?|\n")
_JSON_MEMBER = re.compile(rb'\{\s*"[^"]*"\s*:')
_JSON_OPENINGS = ("{", "[{", "[\n", "[\r", "```", "//", "#", "$ ")
_REPLY_MEMBER = re.compile(
    r'"(?:finish|stop)_reason"\s*:|"object"\s*:\s*"(?:chat\.completion|text_completion|response")'
)
_MODEL = re.compile(rb'"model(?:Version)?"\s*:\s*("(?:[^"\\]|\\.){1,256}")')
_JSON_DIALECTS = [dialect for dialect in DIALECTS.values() if dialect.reads_request]


class FileKind(StrEnum):
    """What a saved file holds."""

    STREAM = "stream"
    DOCUMENT = "document"
    RAW = "raw"


@dataclass
class Recording:
    """A saved reply, in the pieces in which it is played."""

    kind: FileKind
    dialect: Dialect
    pieces: Iterable[str]
    model: str | None = None  # as the reply names it


def identify(text: Text, forced: str | None, event_limit: int | None) -> Recording:
    if forced == RAW:
        return _raw(text)
    dialect = find_dialect(forced) if forced else None
    longest = max(event_limit or 0, _LONGEST_SAMPLE)
    head = text.peek()
    if _looks_like_sse(head):
        return _stream(text, dialect, longest if event_limit else None)
    if recording := _json_lines(text, dialect, longest if event_limit else None):
        return recording
    if head.lstrip().startswith("{") and (recording := _document(text, dialect, longest)):
        return recording
    if head.lstrip().startswith(_JSON_OPENINGS) and _REPLY_MEMBER.search(head) and not _is_object(head):
        raise Unreadable(
            "it looks like a reply, but is not one JSON object; for model text use --dialect raw"
        )
    if dialect:
        raise Unreadable(f"it is not a reply in the {dialect.name} dialect; for model text use --dialect raw")
    return _raw(text)


def _is_object(text: str) -> bool:
    return isinstance(loads(text.encode()), dict)


def _raw(text: Text) -> Recording:
    return Recording(FileKind.RAW, DIALECTS["text"], _restore_line_ends(text))


def _restore_line_ends(text: Text) -> Iterator[str]:
    """The first line end shows how the file was saved. After an LF there, any CR is the model's own."""
    head = text.peek()
    first = _LINE_END.search(head)
    saved_as = first[0] if first and (first[0] != "\r" or "\n" not in head) else "\n"
    for block in text.pieces():
        if block.endswith("\r") and text.peek(1) == "\n":
            block += text.read(1)
        yield block.replace(saved_as, "\n")


def _looks_like_sse(head: str) -> bool:
    lines = [line for line in map(str.strip, _LINE_END.split(head)) if line]
    fields = [line.startswith(_FIELDS) for line in lines]
    # A command line or a title may stand on top, and a long wait leaves nothing but keep-alives.
    mostly = sum(fields) > len(lines) / 2
    has_data = any(line.startswith("data:") for line in lines)
    return (has_data and (mostly or fields[0])) or (mostly and len(head) == BLOCK)


def _stream(text: Text, dialect: Dialect | None, longest: int | None) -> Recording:
    events = _events(_lines(text, longest), longest)
    sample, frames, size = [], [], 0
    for event in events:
        frame = EventStream().parse(_trimmed(event).encode())
        if frame.data is not None:
            sample.append(event)
            frames.append(frame)
            size += len(event)
            if len(sample) == _SAMPLE_EVENTS or size > _LONGEST_SAMPLE:
                break
    dialect = dialect or _best_dialect(frames, streamed=True)
    if dialect is None:
        payloads = [frame.data for frame in frames if frame.data and frame.data != b"[DONE]"]
        if payloads and all(map(_JSON_MEMBER.match, payloads)) and not _has_tokens(frames):
            raise Unreadable("its events are cut short, or are JSON in no known dialect; see --dialect")
        dialect = DIALECTS["text"]
    pieces: Iterable[str] = chain(sample, events)
    if not dialect.reads_request:  # its tokens stand bare, so every space counts
        return Recording(FileKind.STREAM, dialect, pieces)
    return Recording(FileKind.STREAM, dialect, map(_trimmed, pieces), _model_in(frames))


def _json_lines(text: Text, dialect: Dialect | None, longest: int | None) -> Recording | None:
    """None unless the file has several lines, and the first is one of a dialect that streams them."""
    first, _, rest = _LINE_END.sub("\n", text.peek()).strip().partition("\n")
    frames = [Frame(data := first.encode(), data)]
    if not (dialect or (name := identify_reply(data)) is None):
        dialect = DIALECTS[name]
    if not (dialect and dialect.stream_framing is JsonLines and _is_object(first)):
        return None
    if not rest and as_object(loads(data)).get("done"):
        return None
    lines = (f"{line}\n" for line in map(str.strip, _lines(text, longest)) if line)
    return Recording(FileKind.STREAM, dialect, lines, _model_in(frames))


def _lines(text: Text, longest: int | None) -> Iterator[str]:
    """Lines without their ends. One that is far too long to pass comes in parts."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    begun: list[str] = []
    for block in text.pieces():
        *lines, rest = newlines.decode(block).split("\n")
        if lines:
            lines[0], begun = "".join([*begun, lines[0]]), []
            yield from lines
        begun.append(rest)
        if longest and (len(begun) - 2) * BLOCK > longest:
            yield "".join(begun)
            begun = []
    yield "".join(begun)


def _events(lines: Iterable[str], longest: int | None) -> Iterator[str]:
    """Whole events, even where the blank lines were padded with spaces, filtered out or left off the end."""
    event: list[str] = []
    size = data_lines = 0
    for line in chain(map(str.lstrip, lines), [""]):
        is_data = line.startswith("data:")
        runs_on = data_lines == 1 and (is_data or line.startswith("event:")) and _is_whole(event[-1])
        if event and (not line or runs_on or (longest and size > longest)):
            yield "\n".join(event) + "\n\n"
            event, size, data_lines = [], 0, 0
        if line and not line.startswith(":"):
            event.append(line)
            size += len(line) + 1
            data_lines += is_data


def _is_whole(line: str) -> bool:
    """Whether a line has all of an event of a JSON dialect, which names its type or its choices."""
    payload = as_object(loads(line.removeprefix("data:").encode()))
    return not payload.keys().isdisjoint(("type", "choices", "candidates"))


def _trimmed(event: str) -> str:
    if " \n" not in event and "\t\n" not in event:
        return event
    return "\n".join(line.rstrip(" \t") for line in event.split("\n"))


def _document(text: Text, dialect: Dialect | None, longest: int) -> Recording | None:
    """None for JSON that is no reply, since some models write a call as bare JSON."""
    sample = text.peek(longest + 1)
    whole = loads(sample.encode()) if len(sample) <= longest else None
    value = as_object(whole or read_partial(sample[: BLOCK // 4]))
    frames = [Frame(data := dumps(value), data)]
    found = _best_dialect(frames, streamed=False)
    if found is None:
        if is_request(value):
            raise Unreadable("it is a request, not a reply; give it with --request")
        if whole and value.get("error"):
            raise Unreadable("it is an error, and only a 2xx response is guarded")
        if not (dialect and dialect.reads_request and whole is None and len(sample) > longest):
            return None
    elif whole is None and len(sample) <= longest:
        raise Unreadable(f"it begins as a {found.name} reply, but is cut short or is not one JSON value")
    chosen = dialect or found
    if not (chosen and chosen.reads_request):
        return None
    return Recording(
        FileKind.DOCUMENT, chosen, _without_last_lines(_restore_line_ends(text)), _model_in(frames)
    )


def _without_last_lines(blocks: Iterable[str]) -> Iterator[str]:
    """The blank space that an editor leaves at the end is no part of a reply's size."""
    for block, following in pairwise(chain(blocks, [""])):
        yield block if following else block.rstrip()


def _has_tokens(frames: list[Frame]) -> bool:
    reader = DIALECTS["text"].reader(Request(), streamed=True)
    return any(reader.read(frame) and frame.parts for frame in frames)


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
