"""The outer loop of a reply: prose and think blocks, or a run of messages, with sections of calls in them."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from guardmw.parsers import harmony
from guardmw.parsers.compiled import CompiledFormat
from guardmw.parsers.cursor import Cursor, Ended, Reading
from guardmw.parsers.emitter import Emitter
from guardmw.parsers.lookahead import Scout
from guardmw.parsers.messages import MessageReader
from guardmw.parsers.names import NAME_RUN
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
        yield from MessageReader(format, compiled, sections, cursor, emitter).read(starts_in_reasoning)
    yield from _PlainReply(format, compiled, sections, cursor, emitter).read(starts_in_reasoning)
    raise AssertionError("only Ended stops a reply")


def _choose_by_opening(auto: AutoFormat, cursor: Cursor, emitter: Emitter) -> Reading[Format]:
    if not (yield from cursor.peek(cursor.markers(" to="))):  # whose space belongs to a header
        yield from emitter.read_space()
    for opening, format in auto.by_opening:
        if (yield from opening.peek(cursor)):
            return format
    while (
        name := NAME_RUN(cursor.text, cursor.at)[0]
    ) == cursor.unread and emitter.tools.any_name_starts_with(name):
        yield None
    if name not in emitter.tools:
        return auto
    marker = yield from Scout(cursor, len(name)).take(cursor.markers(*auto.by_marker_after_name))
    return auto.by_marker_after_name.get(marker, auto)


class _PlainReply:
    """A reply without headers: prose, think blocks and sections of calls."""

    def __init__(
        self, format: Format, compiled: CompiledFormat, sections: Sections, cursor: Cursor, emitter: Emitter
    ) -> None:
        self._compiled = compiled
        self._sections = sections
        self._cursor = cursor
        self._emitter = emitter
        is_auto = isinstance(format, AutoFormat)
        self._no_reasoning = format.no_reasoning if emitter.split or not is_auto else ()
        self._has_thought = False
        # Framing is prose until this has matched.
        self._awaited_sign = format.framing_sign if isinstance(format, AutoFormat) else None

    def read(self, starts_in_reasoning: bool) -> Reading[NoReturn]:
        cursor, emitter = self._cursor, self._emitter
        if starts_in_reasoning:
            emitter.set_thinking(True)
            emitter.set_thinking(
                True, (yield from cursor.take(cursor.markers(*self._compiled.think_openers)))
            )
        else:
            scout = Scout(cursor)
            if self._no_reasoning and (yield from scout.take(cursor.markers(*self._no_reasoning))):
                scout.bring_cursor()
            yield from self._sections.read_unmarked()
        try:
            while True:
                yield from self._read_up_to_marker()
        except Ended:
            if not emitter.in_call and self._is_framing(cursor.unread.rstrip()):  # it might have grown longer
                cursor.at = len(cursor.text)
            raise

    def _is_framing(self, marker: str) -> bool:
        return self._awaited_sign is None and marker in self._compiled.framing

    def _read_up_to_marker(self) -> Reading[None]:
        """Read prose, and then whatever the marker after it begins."""
        compiled, sections, cursor, emitter = self._compiled, self._sections, self._cursor, self._emitter
        marker = yield from emitter.read_prose(
            compiled.in_thinking if emitter.thinking else compiled.in_answer
        )
        if marker in compiled.forms_by_trigger:
            yield from sections.read_calls(compiled.forms_by_trigger[marker], marker)
            return
        with suppress(Ended):
            if self._awaited_sign and (yield from self._awaited_sign.peek(cursor)):
                self._awaited_sign = None
        cursor.at += len(marker)
        if emitter.thinking:
            emitter.set_thinking(False, marker)
            self._has_thought = True
            yield from sections.read_unmarked()
        elif (marker in compiled.think_openers or not self._is_framing(marker)) and emitter.is_in_code():
            emitter.prose(marker)
        elif marker in compiled.think_openers:
            emitter.set_thinking(True, marker)
        elif not self._is_framing(marker):
            emitter.prose(marker)
            if marker in compiled.think_closers and not self._has_thought:  # the prompt had the opener
                self._has_thought = True
                yield from sections.read_unmarked()
