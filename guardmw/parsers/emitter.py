"""Turns what the readers find into events, and decides what a call is: a call, a draft or text."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from guardmw.buffer import TextBuffer, utf8_size
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading
from guardmw.parsers.events import (
    Arguments,
    CallEnd,
    CallStart,
    CallStats,
    IncompleteCall,
    MalformedCall,
    MeasuredEvent,
    Reasoning,
    Slip,
    TakeBack,
    Text,
)
from guardmw.parsers.names import NAME_RUN, IdRule, Ids, is_plausible, split_kimi_header
from guardmw.parsers.parameters import Parameters
from guardmw.parsers.repair.kinds import RepairKind
from guardmw.parsers.scanner import SPACE_RUN
from guardmw.parsers.tools import Tools

# A model that goes on thinking for this long after a call did not mean it.
_PROSE_AFTER_DRAFT = 1024
# Each draft costs a few hundred bytes beyond its text. A block with more has run away, and stays text.
_MAX_DRAFTS = 256


class CallCandidate:
    """Text after an opener, which may be a call. It is a draft if what follows may yet make it text.

    It is committed once it is surely meant as a call, as at `<tool_call>{"name": "tide_at"`. If it fails
    after that it is a `MalformedCall`. Before that, as in `use <tool_call> tags`, it is plain text.
    """

    def __init__(self, emitter: "Emitter", cursor: Cursor) -> None:
        # Weak, so that a dropped parser frees its text at once and not when the collector runs.
        self._emitter: Emitter = weakref.proxy(emitter)
        self._cursor = cursor
        self.needs_declared = False
        self.id_rule: IdRule = None
        self.doubles_names = False
        self.openers: tuple[str, ...] = ()  # of its form, with which another call would begin
        self.is_committed = False
        self.is_draft = emitter.thinking or emitter.in_unmarked_answer
        self.tools = emitter.tools
        self.mends_syntax = RepairKind.SYNTAX in emitter.repair
        self.slips: tuple[RepairKind, ...] = ()
        self.opening: CallStart | None = None
        self.held_arguments = TextBuffer()  # arguments that came before the name, or a draft's

    @property
    def parameters(self) -> Parameters:
        assert self.opening is not None
        return self.tools.parameters(self.opening.name)

    def is_declared(self, name: str) -> bool:
        return self.tools.declared_name(name) is not None

    @property
    def may_be_an_example(self) -> bool:
        """Whether no marker says that this is a call, and only a repair reads it as one."""
        return self.needs_declared and bool(self.slips)

    def note_slip(self, kind: RepairKind) -> None:
        if kind not in self.slips:
            self.slips += (kind,)

    def mend(self, cause: str) -> None:
        """The reader is about to go on past a slip. Without REPAIR=syntax, this raises `Mismatch`."""
        self.note_slip(RepairKind.SYNTAX)
        if not self.mends_syntax:
            raise Mismatch(cause)

    def commit_if_marked(self) -> None:
        """Commit, unless the opener is absent or common in prose: then only a declared name commits."""
        if not self.needs_declared:
            self._commit()

    def read_name(self) -> Reading[str]:
        """Read a bare name. A declared one commits the call, even if the reply ends with it."""
        try:
            name = yield from self._cursor.take_run(NAME_RUN)
        except Ended:
            self._commit_if_declared(self._cursor.unread)
            raise
        if not name:
            raise Mismatch("expected a name")
        self._commit_if_declared(name)
        return name

    def _commit_if_declared(self, header: str) -> None:
        if self.is_declared(split_kimi_header(header)[0] if self.id_rule == "kimi" else header):
            self.commit_if_marked()

    def start(self, header: str) -> str:
        """Announce the call, and return its name."""
        name, id = self._emitter.ids.assign(header, self.id_rule)
        half = name[: len(name) // 2]
        if self.doubles_names and name == f"{half}.{half}" and half in self.tools and name not in self.tools:
            name = half
        if (self.needs_declared or not is_plausible(name)) and not self.is_declared(name):
            raise Mismatch("the name is not a tool's")
        if self.is_committed and not self.is_draft:
            # The arguments may have come first. The guard must check their size before it judges the name.
            self._cursor.record()
            self._emitter.report(self._cursor.raw.stats)
        self._commit()
        self.opening = CallStart(name, id)
        if not self.is_draft:
            self._emitter.add(self.opening)
            if self.held_arguments.size:
                self.write(self.held_arguments.read())
                self.held_arguments = TextBuffer()
        return name

    def write(self, json_fragment: str) -> None:
        if self.opening is None or self.is_draft:
            self.held_arguments.write(json_fragment)
        else:
            self._emitter.write(Arguments, json_fragment)

    def take_back(self, json_fragment: str) -> None:
        """Undo the end of what was written."""
        if self.opening is None or self.is_draft:
            self.held_arguments.take_back(utf8_size(json_fragment))
        elif json_fragment:
            self._emitter.add(TakeBack(utf8_size(json_fragment)))

    def end(self) -> None:
        self._emitter.end_call()

    def _commit(self) -> None:
        self.is_committed = True
        self._cursor.lookahead_left = None
        self._emitter.drop_gap()


class _Drafts:
    """Calls in an open think block or an unmarked answer, kept as text and as calls until that ends."""

    def __init__(self) -> None:
        self.as_text = TextBuffer()
        self.as_calls: list[MeasuredEvent | str] = []
        self.stats = CallStats()
        self.count = 0
        self.prose_since = 0


class Emitter:
    """Collects the events of one feed, and holds back drafts and the gap after a call."""

    def __init__(
        self,
        cursor: Cursor,
        tools: Mapping[str, Any],
        split: bool,
        measured: bool,
        repair: frozenset[RepairKind],
    ) -> None:
        self._cursor = cursor
        self.tools = Tools(tools, mends_names=RepairKind.NAMES in repair)
        self.repair = repair
        self.ids = Ids()
        self.split = split
        self._measured = measured
        self._no_stats = CallStats()
        self._events: list[MeasuredEvent] = []
        self._kind: Callable[[str], MeasuredEvent] = Text
        self._pieces: list[str] = []
        self.prose_kind: type[Text | Reasoning] = Text
        self.thinking = False
        self.in_unmarked_answer = False  # its calls are an example, unless nothing else follows
        self.gap = ""  # whitespace or a separator after a call: dropped unless prose follows
        self._call: CallCandidate | None = None
        self._drafts: _Drafts | None = None
        self._too_many_drafts = False

    def write(self, kind: Callable[[str], MeasuredEvent], text: str) -> None:
        if text:
            if kind is not self._kind:
                self._join()
                self._kind = kind
            self._pieces.append(text)

    def add(self, event: MeasuredEvent) -> None:
        self._join()
        self._events.append(event)

    def report(self, stats: CallStats) -> None:
        if self._measured:
            self.add(CallStats(stats.size, stats.depth, stats.whitespace))

    def report_slips(self, kinds: Iterable[RepairKind]) -> None:
        if self._measured:
            for kind in kinds:
                self.add(Slip(kind))

    def take_events(self) -> list[MeasuredEvent]:
        self._join()
        events, self._events = self._events, []
        return events

    def _join(self) -> None:
        if self._pieces:
            self._events.append(self._kind("".join(self._pieces)))
            self._pieces.clear()

    @property
    def in_call(self) -> bool:
        return self._call is not None

    @property
    def holds_nothing(self) -> bool:
        """Whether no output is held back, so that a shortcut's events cannot overtake any."""
        call = self._call
        if call is not None:
            return call.opening is not None and not call.is_draft
        return self._drafts is None and not self.gap

    @property
    def stats(self) -> CallStats:
        current = self._cursor.raw.stats if self._call and self._call.is_committed else self._no_stats
        return _with_drafts(self._drafts, current)

    # Prose

    def read_prose(self, until: Markers) -> Reading[str]:
        """Emit text up to a marker, and return the marker without consuming it."""
        kind, initial, search = self.prose_kind, until.initial, until.search

        def shortcut(token: str) -> list[MeasuredEvent] | None:
            return None if (not initial or initial in token) and search(token) else [kind(token)]

        while not (marker := self._cursor.copy_until(until, self.prose)):
            yield shortcut
        return marker

    def read_space(self) -> Reading[str]:
        """Emit whitespace, and return the next character without consuming it."""
        cursor = self._cursor
        while True:
            start, cursor.at = cursor.at, SPACE_RUN(cursor.text, cursor.at).end()
            self.prose(cursor.text[start : cursor.at])
            if cursor.at < len(cursor.text):
                return cursor.text[cursor.at]
            yield None

    def prose(self, text: str) -> None:
        if not text:
            return
        text, self.gap = self.gap + text, ""
        drafts = self._drafts
        if drafts is None:
            self.write(self.prose_kind, text)
            return
        # Split exactly at the limit, so that the drafts' reported size does not depend on the chunking.
        room = _PROSE_AFTER_DRAFT - drafts.prose_since
        drafts.as_text.write(text[:room])
        if len(text) > room:
            self._release_drafts()
            self.write(self.prose_kind, text[room:])
            return
        last = drafts.as_calls[-1]
        drafts.as_calls[-1:] = [last + text] if isinstance(last, str) else [last, text]
        drafts.prose_since += len(text)

    def framing(self, text: str) -> None:
        """Drop markup around calls, such as `</tool_call>`, unless the calls may go out as text."""
        if self._drafts is not None:
            self._drafts.as_text.write(text)
        elif self._too_many_drafts:
            self.prose(text)

    def drop_gap(self) -> None:
        gap, self.gap = self.gap, ""
        self.framing(gap)

    def set_thinking(self, thinking: bool, marker: str = "") -> None:
        self._release_drafts()
        gap, self.gap = self.gap, ""
        self.prose(gap if self.split else gap + marker)
        self.thinking, self._too_many_drafts = thinking, False
        self.prose_kind = Reasoning if thinking and self.split else Text

    def end_unmarked_answer(self) -> None:
        """There is more to the answer than calls, so all of it is text."""
        if self._call is not None:
            self.fail_call("")
        self.drop_gap()
        self._release_drafts()
        self.in_unmarked_answer = self._too_many_drafts = False

    def _release_drafts(self) -> None:
        if self._drafts is not None:
            self.report(_with_drafts(self._drafts, self._no_stats))
            self.write(self.prose_kind, self._drafts.as_text.read())
            self._drafts = None

    # Calls

    def begin_call(self) -> CallCandidate:
        self._cursor.start_lookahead()
        self._call = CallCandidate(self, self._cursor)
        return self._call

    def _stop_call(self) -> tuple[CallCandidate | None, TextBuffer, CallStats]:
        call, self._call = self._call, None
        stats = self._cursor.raw.stats
        return call, self._cursor.stop_recording(), stats

    def end_call(self) -> None:
        call, text, stats = self._stop_call()
        assert call is not None and call.opening is not None
        if not call.is_draft:
            self.report_slips(call.slips)
            self.report(stats)
            self.add(CallEnd())
            return
        if self._too_many_drafts or (self._drafts is not None and self._drafts.count == _MAX_DRAFTS):
            self.report(_with_drafts(self._drafts, stats))
            self._release_drafts()
            self._too_many_drafts = True
            self.prose(text.read())
            return
        drafts = self._drafts = self._drafts or _Drafts()
        drafts.stats = _with_drafts(drafts, stats)
        drafts.as_text.write(text.read())
        slips = map(Slip, call.slips if self._measured else ())
        drafts.as_calls += [call.opening, Arguments(call.held_arguments.read()), *slips, stats, CallEnd()]
        drafts.count += 1
        drafts.prose_since = 0

    def fail_call(self, cause: str) -> None:
        call, text, stats = self._stop_call()
        if call is not None and call.is_committed:
            self.report_slips(() if call.is_draft else set(call.slips) - self.repair)
            self.report(_with_drafts(self._drafts, stats))
            if not call.is_draft:
                self.add(MalformedCall(text.read(), cause))
                return
        self.prose(text.read())

    def drop_call(self) -> None:
        """Discard what was read since `begin_call`, such as the header of a harmony message."""
        self._stop_call()

    def rewind_call(self) -> None:
        """Go back to `begin_call`, for another form to read the text."""
        self._cursor.rewind(self._cursor.recorded.read())
        self._stop_call()

    def finish(self) -> None:
        """Emit all that is held, at the end of the reply. Drafts become calls unless it was cut."""
        cursor = self._cursor
        unread, cursor.at = cursor.unread, len(cursor.text)
        if self._call is None:
            self.prose(unread)
        elif not self._call.is_committed or (self._call.is_draft and (cursor.cut or self._too_many_drafts)):
            self.fail_call("")
        self.drop_gap()
        if cursor.cut:
            self._release_drafts()
        elif self._drafts is not None:
            for event in self._drafts.as_calls:
                if isinstance(event, CallStats):
                    self.report(event)
                else:
                    self.add(self.prose_kind(event) if isinstance(event, str) else event)
            self._drafts = None
        if (call := self._call) is not None:
            _, text, stats = self._stop_call()
            if call.is_draft and call.opening is not None:
                self.add(call.opening)
            self.report_slips(set(call.slips) - self.repair)
            self.report(stats)
            self.add(IncompleteCall(text.read()))


def _with_drafts(drafts: _Drafts | None, call: CallStats) -> CallStats:
    """Add the drafts' stats to a call's. They are all in memory at once, so one cap covers them."""
    if drafts is None:
        return call
    earlier = drafts.stats
    return CallStats(
        drafts.as_text.size + call.size,
        max(earlier.depth, call.depth),
        max(earlier.whitespace, call.whitespace),
    )
