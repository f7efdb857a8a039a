"""The built-in parser: model text in, events out, at a cost that does not depend on what came before."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from guardmw.buffer import utf8_size
from guardmw.parsers.compiled import compile_format
from guardmw.parsers.cursor import LOOKAHEAD_CHARACTERS, Cursor, Ended, Mismatch, Shortcut, ThinkingEnded
from guardmw.parsers.emitter import Emitter
from guardmw.parsers.events import CallStats, MeasuredEvent, RepairKind, Text
from guardmw.parsers.grammar import read_reply
from guardmw.parsers.parameters import Tools
from guardmw.parsers.rows import Format

# Long text is read in slices, so short that a lookahead cannot both begin and run out within one.
_SLICE_CHARACTERS = LOOKAHEAD_CHARACTERS // 2
# Tokens that take a shortcut join the call's raw text in batches, which is several times cheaper.
_BATCH_TOKENS = 64

_ONLY_REASONING = Format("none")
_ONLY_PROSE = Format("none", reasoning=())


def _no_shortcut(token: str) -> None:
    return None


class FormatParser:
    """Parses the text of one choice. Any chunking gives the same events, once adjacent pieces are joined.

    `tools` maps each declared name to the JSON Schema of its arguments. Without `calls` or a `format`,
    only reasoning is handled. `stats` describes the open call, so it misses one that begins and ends
    within a feed. With `measured`, a `CallStats` is also among the events: before a call's last event,
    before a `CallStart` whose name came after the call was committed, and before drafts go out as text.
    """

    __slots__ = ("_closed", "_cursor", "_emitter", "_reader", "_shortcut", "_unrecorded", "stats")

    def __init__(
        self,
        format: Format | None,
        tools: Mapping[str, Any] | Tools,
        *,
        split_reasoning: bool = False,
        starts_in_reasoning: bool = False,
        calls: bool = True,
        measured: bool = False,
        repair: frozenset[RepairKind] = frozenset(),
    ) -> None:
        if format is None:
            format = _ONLY_REASONING if split_reasoning else _ONLY_PROSE
        if not isinstance(tools, Tools):  # which several parsers may share, to read each schema once
            tools = Tools(tools, repairs_names=RepairKind.NAMES in repair)
        compile = partial(
            compile_format, calls=calls, split=split_reasoning, has_tools=bool(tools), repair=repair
        )
        self._cursor = cursor = Cursor(compile(format).markers)
        self._emitter = emitter = Emitter(cursor, tools, split_reasoning, measured, repair)
        self._reader = read_reply(format, compile, cursor, emitter, starts_in_reasoning)
        self._shortcut: Shortcut = next(self._reader) or _no_shortcut
        self._unrecorded: list[str] | None = None  # the batch for `cursor.raw`; None outside a call
        self._closed = False
        self.stats = CallStats()  # of the current call; zero if there is none

    def feed(self, text: str, /) -> list[MeasuredEvent]:
        size = len(text)
        if not 0 < size <= _SLICE_CHARACTERS or (events := self._shortcut(text)) is None:
            return self._read(text) if text else []
        unrecorded = self._unrecorded
        if unrecorded is not None:
            self.stats.size += size if text.isascii() else utf8_size(text)
            unrecorded.append(text)
            if len(unrecorded) == _BATCH_TOKENS:
                self._record_tokens()
        return events

    def _record_tokens(self) -> None:
        if self._unrecorded:
            self._cursor.raw.write("".join(self._unrecorded))
            self._unrecorded.clear()

    def _read(self, text: str) -> list[MeasuredEvent]:
        if self._closed:
            return [Text(text)]
        self._record_tokens()
        cursor, emitter = self._cursor, self._emitter
        shortcut = self._read_slices(text)
        is_clear = cursor.at == len(cursor.text) and emitter.holds_nothing
        self._shortcut = shortcut if shortcut and is_clear else _no_shortcut
        self._unrecorded = [] if emitter.in_call else None
        self.stats = emitter.stats
        return emitter.take_events()

    def _read_slices(self, text: str) -> Shortcut | None:
        cursor, start, shortcut = self._cursor, 0, None
        while start < len(text):
            end = start + min(_SLICE_CHARACTERS, cursor.lookahead_left or _SLICE_CHARACTERS)
            cursor.extend(text[start:end])
            shortcut = next(self._reader)
            while cursor.is_at_stop:
                shortcut = self._reader.throw(ThinkingEnded("the think block closed"))
            while cursor.lookahead_left == 0:
                shortcut = self._reader.throw(Mismatch("no name came"))
            cursor.record()
            start = end
        return shortcut

    def close(self, cut: bool = False) -> list[MeasuredEvent]:
        """End the reply. `cut` says that it did not stop normally, so a missing closer is not assumed."""
        if self._closed:
            return []
        self._closed, self._shortcut, self._cursor.cut = True, _no_shortcut, cut
        self._record_tokens()
        cursor = self._cursor
        try:
            while True:
                while cursor.clear_stop():
                    next(self._reader)
                self._reader.throw(Ended())
                backlog, cursor.backlog = cursor.backlog, ""
                self._read_slices(backlog)
        except Ended:
            self._emitter.finish()
        self.stats = self._emitter.stats
        return self._emitter.take_events()
