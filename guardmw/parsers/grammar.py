"""The outer loop of a reply: prose and think blocks, or a run of messages, with sections of calls in them."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from guardmw.parsers import harmony
from guardmw.parsers.compiled import CompiledFormat
from guardmw.parsers.cursor import Cursor, Ended, Reading
from guardmw.parsers.emitter import Emitter
from guardmw.parsers.lookahead import Lookahead, Scout, take_after_space
from guardmw.parsers.messages import MessageReader
from guardmw.parsers.names import NAME_RUN
from guardmw.parsers.rows import AutoFormat, ChannelFormat, Format, MessageFormat
from guardmw.parsers.sections import SectionReader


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
    reader = MessageReader if isinstance(format, MessageFormat) else _PlainReader
    yield from reader(format, compiled, cursor, emitter).read(starts_in_reasoning)
    raise AssertionError("only Ended stops a reply")


def _choose_by_opening(auto: AutoFormat, cursor: Cursor, emitter: Emitter) -> Reading[Format]:
    if not (yield from cursor.peek(cursor.markers(" to="))):  # whose space belongs to a header
        yield from emitter.read_space()
    for opening, format in auto.by_opening.items():
        if (yield from opening.peek(cursor)):
            return format
    begins_a_name = emitter.tools.any_name_starts_with
    while (name := NAME_RUN(cursor.text, cursor.at)[0]) == cursor.unread and begins_a_name(name):
        yield None
    if name not in emitter.tools:
        return auto
    marker = yield from Scout(cursor, len(name)).take(cursor.markers(*auto.by_marker_after_name))
    return auto.by_marker_after_name.get(marker, auto)


class _PlainReader(SectionReader):
    """A reply without headers: prose, think blocks and sections of calls."""

    _has_thought = False
    _awaited_sign: Lookahead | None = None  # framing is prose until this has matched

    def read(self, starts_in_reasoning: bool) -> Reading[NoReturn]:
        format, cursor, emitter = self._format, self._cursor, self._emitter
        if isinstance(format, AutoFormat):
            self._awaited_sign = format.framing_sign
        if starts_in_reasoning:
            emitter.set_thinking(True)
            opener = yield from cursor.take(cursor.markers(*self._compiled.think_openers))
            emitter.set_thinking(True, opener)
        else:
            if format.no_reasoning and (emitter.split or not isinstance(format, AutoFormat)):
                yield from take_after_space(cursor, *format.no_reasoning)
            yield from self._read_unmarked()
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
        compiled, cursor, emitter = self._compiled, self._cursor, self._emitter
        markers = compiled.in_thinking if emitter.thinking else compiled.in_answer
        marker = yield from emitter.read_prose(markers)
        if marker in compiled.forms_by_trigger:
            yield from self._read_calls(compiled.forms_by_trigger[marker], marker)
            return
        with suppress(Ended):
            if self._awaited_sign and (yield from self._awaited_sign.peek(cursor)):
                self._awaited_sign = None
        cursor.at += len(marker)
        if emitter.thinking:
            emitter.set_thinking(False, marker)
            self._has_thought = True
            yield from self._read_unmarked()
        elif (marker in compiled.think_openers or not self._is_framing(marker)) and emitter.is_in_code():
            emitter.prose(marker)
        elif marker in compiled.think_openers:
            emitter.set_thinking(True, marker)
        elif not self._is_framing(marker):
            emitter.prose(marker)
            if marker in compiled.think_closers and not self._has_thought:  # the prompt had the opener
                self._has_thought = True
                yield from self._read_unmarked()
