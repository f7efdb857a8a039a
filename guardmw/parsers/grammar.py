"""The outer loop of a reply: prose and think blocks, or a run of messages, with sections of calls in them."""

from collections.abc import Callable
from typing import NoReturn

from guardmw.parsers import harmony
from guardmw.parsers.compiled import CompiledFormat
from guardmw.parsers.cursor import Cursor, Ended, Reading
from guardmw.parsers.emitter import Emitter
from guardmw.parsers.messages import read_messages
from guardmw.parsers.rows import AutoFormat, ChannelFormat, Format, MessageFormat
from guardmw.parsers.sections import Sections


def read_reply(
    format: Format,
    compile: Callable[[Format], CompiledFormat],
    cursor: Cursor,
    emitter: Emitter,
    starts_in_reasoning: bool,
) -> Reading[NoReturn]:
    if isinstance(format, AutoFormat) and not starts_in_reasoning:
        format = yield from _choose_by_opening(format, cursor, emitter)
    compiled = compile(format)
    emitter.split |= format.always_splits
    if isinstance(format, ChannelFormat):
        yield from harmony.read_messages(cursor, emitter, calls=compiled.calls, prefix=format.tool_prefix)
    sections = Sections(format, compiled, cursor, emitter)
    if isinstance(format, MessageFormat):
        yield from read_messages(format, compiled, sections, cursor, emitter, starts_in_reasoning)
    if starts_in_reasoning:
        emitter.set_thinking(True)
        emitter.set_thinking(True, (yield from cursor.take(cursor.markers(*compiled.think_openers))))
    else:
        if format.no_reasoning:
            yield from cursor.take(cursor.markers(*format.no_reasoning))
        yield from sections.read_unmarked()
    try:
        while True:
            yield from _read_up_to_marker(compiled, sections, cursor, emitter)
    except Ended:
        if not emitter.in_call and cursor.unread.rstrip() in compiled.framing:  # it might have grown longer
            cursor.at = len(cursor.text)
        raise


def _choose_by_opening(auto: AutoFormat, cursor: Cursor, emitter: Emitter) -> Reading[Format]:
    if not (yield from cursor.peek(cursor.markers(" to="))):  # whose space belongs to a header
        yield from emitter.read_space()
    for opening, format in auto.by_opening:
        if (yield from opening.peek(cursor)):
            return format
    return auto


def _read_up_to_marker(
    compiled: CompiledFormat, sections: Sections, cursor: Cursor, emitter: Emitter
) -> Reading[None]:
    """Read prose, and then whatever the marker after it begins."""
    marker = yield from emitter.read_prose(compiled.in_thinking if emitter.thinking else compiled.in_answer)
    if marker in compiled.forms_by_trigger:
        yield from sections.read_calls(compiled.forms_by_trigger[marker], marker)
        return
    cursor.at += len(marker)
    if emitter.thinking:
        emitter.set_thinking(False, marker)
        yield from sections.read_unmarked()
    elif marker in compiled.think_openers:
        emitter.set_thinking(True, marker)
    elif marker not in compiled.framing:  # a think block's closer, with no opener
        emitter.prose(marker)
        yield from sections.read_unmarked()
