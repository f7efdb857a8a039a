"""Turns what the readers find into events, and decides what a call is: a call, a draft or text."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

from guardmw.buffer import TextBuffer
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading, Shortcut
from guardmw.parsers.events import (
    Arguments,
    CallEnd,
    CallStart,
    CallStats,
    Event,
    IncompleteCall,
    MalformedCall,
    Reasoning,
    Text,
)
from guardmw.parsers.names import NAME_RUN, IdRule, Ids, is_plausible, split_kimi_header
from guardmw.parsers.scanner import SPACE_RUN
from guardmw.parsers.schemas import Parameters, Schemas

# A model that goes on thinking for this long after a call did not mean it.
_PROSE_AFTER_DRAFT = 1024
# Each draft costs a few hundred bytes beyond its text. A block with more has run away, and stays text.
_MAX_DRAFTS = 256


class Call:
    """One attempt at a call, as a body reader sees it. Until it counts, failing makes it plain text."""

    __slots__ = ("_cursor", "_output", "counts", "held", "id_rule", "is_draft", "needs_declared", "opening")

    def __init__(self, output: "Output", cursor: Cursor, needs_declared: bool) -> None:
        # Weak, so that a dropped parser frees its text at once and not when the collector runs.
        self._output: Output = weakref.proxy(output)
        self._cursor = cursor
        self.needs_declared = needs_declared
        self.id_rule: IdRule = None
        self.counts = False
        self.is_draft = output.thinking
        self.opening: CallStart | None = None
        self.held = TextBuffer()  # arguments that came before the name, or a draft's

    @property
    def parameters(self) -> Parameters:
        assert self.opening is not None
        return self._output.schemas.of(self.opening.name)

    def is_declared(self, name: str) -> bool:
        return name in self._output.tools

    def claim(self) -> None:
        """The text shows itself to be a call. Without a marker, only a declared name does that."""
        if not self.needs_declared:
            self._count()

    def read_name(self) -> Reading[str]:
        """Read a bare name. A declared one makes the text count, even if the reply ends with it."""
        try:
            name = yield from self._cursor.take_run(NAME_RUN)
        except Ended:
            self._claim_if_declared(self._cursor.unread)
            raise
        if not name:
            raise Mismatch("expected a name")
        self._claim_if_declared(name)
        return name

    def _claim_if_declared(self, header: str) -> None:
        if self.is_declared(split_kimi_header(header)[0] if self.id_rule == "kimi" else header):
            self.claim()

    def start(self, header: str) -> str:
        """Announce the call, and return its name."""
        name, id = self._output.ids.assign(header, self.id_rule)
        if (self.needs_declared or not is_plausible(name)) and not self.is_declared(name):
            raise Mismatch("the name is not a tool's")
        if self.counts and not self.is_draft:
            # It has been growing without a name, and a limit that it broke comes before a verdict on that.
            self._cursor.record()
            self._output.report(self._cursor.tape.measure)
        self._count()
        self.opening = CallStart(name, id)
        if not self.is_draft:
            self._output.add(self.opening)
            if self.held.size:
                self.write(self.held.read())
                self.held = TextBuffer()
        return name

    def write(self, json_fragment: str) -> None:
        if self.opening is None or self.is_draft:
            self.held.write(json_fragment)
        else:
            self._output.write(Arguments, json_fragment)

    def end(self) -> None:
        self._output.end_call()

    def _count(self) -> None:
        self.counts = True
        self._cursor.trial_left = None
        self._output.drop_gap()


class _Drafts:
    """Calls in an open think block, kept both ways until it is known which is meant."""

    __slots__ = ("as_calls", "as_text", "count", "measure", "prose_since")

    def __init__(self) -> None:
        self.as_text = TextBuffer()
        self.as_calls: list[Event | CallStats | str] = []
        self.measure = CallStats()
        self.count = 0
        self.prose_since = 0


class Output:
    def __init__(self, cursor: Cursor, tools: Mapping[str, Any], *, split: bool, measured: bool) -> None:
        self._cursor = cursor
        self.tools = tools
        self.schemas = Schemas(tools)
        self.ids = Ids()
        self.split = split
        self._measured = measured
        self._nothing = CallStats()
        self._events: list[Event] = []
        self._kind: Callable[[str], Event] = Text
        self._pieces: list[str] = []
        self.in_prose: tuple[Shortcut, Markers] | None = None  # the latest reading of plain text
        self.prose_kind: type[Text | Reasoning] = Text
        self.thinking = False
        self.gap = ""  # after a call: framing if another call follows, and prose otherwise
        self._call: Call | None = None
        self._drafts: _Drafts | None = None
        self._flooded = False

    def write(self, kind: Callable[[str], Event], text: str) -> None:
        if text:
            if kind is not self._kind:
                self._join()
                self._kind = kind
            self._pieces.append(text)

    def add(self, event: Event) -> None:
        self._join()
        self._events.append(event)

    def report(self, measure: CallStats) -> None:
        if self._measured:
            self.add(cast(Event, CallStats(measure.size, measure.depth, measure.whitespace)))

    def take_events(self) -> list[Event]:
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
        """Whether a shortcut may make events without coming through here."""
        call = self._call
        if call is not None:
            return call.opening is not None and not call.is_draft
        return self._drafts is None and not self.gap

    @property
    def measure(self) -> CallStats:
        current = self._cursor.tape.measure if self._call and self._call.counts else self._nothing
        return _together(self._drafts, current)

    # Prose

    def read_prose(self, until: Markers) -> Reading[str]:
        """Pass text on up to a marker, and show it."""
        kind, search = self.prose_kind, until.search

        def shortcut(token: str) -> list[Event] | None:
            return None if search(token) else [kind(token)]

        self.in_prose = (shortcut, until) if kind is Text else None
        while not (marker := self._cursor.copy_until(until, self.prose)):
            yield shortcut
        return marker

    def read_space(self) -> Reading[str]:
        """Pass whitespace on, and show the character after it."""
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
        # Only so much is held, so that the drafts' size does not depend on the chunking.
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
        """Text that belongs to the calls around it, and is dropped unless they were drafts."""
        if self._drafts is not None:
            self._drafts.as_text.write(text)
        elif self._flooded:
            self.prose(text)

    def drop_gap(self) -> None:
        gap, self.gap = self.gap, ""
        self.framing(gap)

    def set_thinking(self, thinking: bool, marker: str = "") -> None:
        self._release_drafts()
        gap, self.gap = self.gap, ""
        self.prose(gap if self.split else gap + marker)
        self.thinking, self._flooded = thinking, False
        self.prose_kind = Reasoning if thinking and self.split else Text

    def _release_drafts(self) -> None:
        if self._drafts is not None:
            self.report(_together(self._drafts, self._nothing))
            self.write(self.prose_kind, self._drafts.as_text.read())
            self._drafts = None

    # Calls

    def begin_call(self, *, needs_declared: bool = False) -> Call:
        self._cursor.start_trial()
        self._call = Call(self, self._cursor, needs_declared)
        return self._call

    def _stop_call(self) -> tuple[Call | None, TextBuffer, CallStats]:
        call, self._call = self._call, None
        measure = self._cursor.tape.measure
        return call, self._cursor.stop_recording(), measure

    def end_call(self) -> None:
        call, text, measure = self._stop_call()
        assert call is not None and call.opening is not None
        if not call.is_draft:
            self.report(measure)
            self.add(CallEnd())
            return
        if self._flooded or (self._drafts is not None and self._drafts.count == _MAX_DRAFTS):
            self.report(_together(self._drafts, measure))
            self._release_drafts()
            self._flooded = True
            self.prose(text.read())
            return
        drafts = self._drafts = self._drafts or _Drafts()
        drafts.measure = _together(drafts, measure)
        drafts.as_text.write(text.read())
        drafts.as_calls += [call.opening, Arguments(call.held.read()), measure, CallEnd()]
        drafts.count += 1
        drafts.prose_since = 0

    def fail_call(self, cause: str) -> None:
        call, text, measure = self._stop_call()
        if call is not None and call.counts:
            self.report(_together(self._drafts, measure))
            if not call.is_draft:
                self.add(MalformedCall(text.read(), cause))
                return
        self.prose(text.read())

    def drop_call(self) -> None:
        """What was read since `begin_call` is only framing."""
        self._stop_call()

    def finish(self) -> None:
        """Settle all that is held, at the end of the reply."""
        cursor = self._cursor
        unread, cursor.at = cursor.unread, len(cursor.text)
        if self._call is None:
            self.prose(unread)
        elif not self._call.counts or (self._call.is_draft and (cursor.cut or self._flooded)):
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
        call, text, measure = self._stop_call()
        if call is not None:
            if call.is_draft and call.opening is not None:
                self.add(call.opening)
            self.report(measure)
            self.add(IncompleteCall(text.read()))


def _together(drafts: _Drafts | None, call: CallStats) -> CallStats:
    """Drafts are held together, so it is their sum that a cap has to bound."""
    if drafts is None:
        return call
    earlier = drafts.measure
    return CallStats(
        drafts.as_text.size + call.size,
        max(earlier.depth, call.depth),
        max(earlier.whitespace, call.whitespace),
    )
