"""A reply that is a run of messages, each with a header that says what it holds. The headers are dropped."""

from typing import NoReturn

from guardmw.parsers.compiled import CompiledFormat
from guardmw.parsers.cursor import Cursor, Reading
from guardmw.parsers.emitter import Emitter
from guardmw.parsers.events import Reasoning, Text
from guardmw.parsers.rows import MessageFormat, MessageKind
from guardmw.parsers.sections import Sections

THINKING, PROSE, CALLS = MessageKind


def read_messages(
    format: MessageFormat,
    compiled: CompiledFormat,
    sections: Sections,
    cursor: Cursor,
    emitter: Emitter,
    starts_in_reasoning: bool,
) -> Reading[NoReturn]:
    """Text with no header may hold calls, since a server may have stripped the header's markers."""
    triggers = compiled.forms_by_trigger
    kind = yield from _read_header(format, cursor)
    if kind is None and format.prompt_opens_call and triggers:
        yield from sections.read_calls(list(format.forms), "")
    kind = kind or (THINKING if starts_in_reasoning else CALLS)
    while True:
        emitter.prose_kind = Reasoning if kind is THINKING else Text
        markers = cursor.markers(*format.starts, *format.ends, *(triggers if kind is CALLS else ()))
        marker = yield from emitter.read_prose(markers)
        if marker in format.ends:
            cursor.at, kind = cursor.at + len(marker), CALLS
            emitter.drop_gap()
        elif marker in format.starts and (next_kind := (yield from _read_header(format, cursor))):
            kind = next_kind
            emitter.drop_gap()
        elif marker in triggers:
            yield from sections.read_calls(triggers[marker], marker)
        else:
            emitter.prose(marker)
            cursor.at += len(marker)


def _read_header(format: MessageFormat, cursor: Cursor) -> Reading[MessageKind | None]:
    for header, kind in format.headers:
        if found := (yield from header.peek(cursor)):
            cursor.at = found.start(found.lastindex) if found.lastindex else found.end()
            return kind
    return None
