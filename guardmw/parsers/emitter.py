"""Turns what the readers find into events, and decides what a call is: a call, a draft or text."""

import weakref
from collections.abc import Callable, Iterable
from typing import NoReturn

from guardmw.buffer import TextBuffer, utf8_size
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading
from guardmw.parsers.drafts import MAX_DRAFTS, PROSE_AFTER_DRAFT, Drafts, with_drafts
from guardmw.parsers.events import (
    Arguments,
    CallEnd,
    CallStart,
    CallStats,
    IncompleteCall,
    MalformedCall,
    MeasuredEvent,
    Reasoning,
    RepairKind,
    Slip,
    TakeBack,
    Text,
)
from guardmw.parsers.markdown import BATCH_CHARACTERS, Code, Markdown
from guardmw.parsers.names import NAME_RUN, IdRule, Ids, is_plausible, split_kimi_header
from guardmw.parsers.parameters import Parameters, Tools
from guardmw.parsers.quotations import Markup
from guardmw.parsers.repair.arguments import can_be_valid
from guardmw.parsers.scanner import SPACE_RUN


class CallCandidate:
    """Text after an opener, which may be a call. It is a draft if what follows may yet make it text.

    It is committed once it is surely meant as a call, as at `<tool_call>{"name": "tide_at"`. If it fails
    after that it is a `MalformedCall`. Before that, as in `use <tool_call> tags`, it is plain text.
    """

    def __init__(self, emitter: "Emitter", cursor: Cursor, code: Code | None) -> None:
        # Weak, so that a dropped parser frees its text at once and not when the collector runs.
        self._emitter: Emitter = weakref.proxy(emitter)
        self._cursor = cursor
        self.needs_declared = False
        self.id_rule: IdRule = None
        self.doubles_names = False
        self.opens_list = False
        self.openers: tuple[str, ...] = ()  # of its form, with which another call would begin
        self.closers: tuple[str, ...] = ()
        self.trailers: tuple[str, ...] = ()  # markers that may follow its closers, such as the end of a turn
        self.followers: tuple[str, ...] = ()  # those that begin the next call or message
        self.markup: Markup | None = None
        self.no_call = ""
        self.code = code  # the Markdown code in which it stands
        self.follows_failure = emitter.has_failed_call
        self.is_committed = False
        self.is_draft = emitter.makes_drafts
        self.is_announced = False  # its `CallStart` has gone out
        self.must_be_valid = False  # only a repair reads a call here, so its events wait for its end
        self.has_raw_text = False  # a value without escapes, which may quote markup
        self.head_bytes = 0  # of its text, up to the end of the name
        self.searched_bytes = 0  # of its text, for the opener of another call
        self.prose_after = ""  # that was held with it when the reply was cut
        self.tools = emitter.tools
        self.repairs_syntax = RepairKind.SYNTAX in emitter.repair
        self.slips: tuple[RepairKind, ...] = ()
        self.opening: CallStart | None = None
        self.held_arguments = TextBuffer()  # until it is announced

    @property
    def parameters(self) -> Parameters:
        assert self.opening is not None
        return self.tools.parameters(self.opening.name)

    def is_declared(self, name: str) -> bool:
        return self.tools.declared_name(name) is not None

    @property
    def declines(self) -> bool:
        """Whether it is the model's way of calling nothing."""
        name = self.opening and self.opening.name
        return name == self.no_call and self.no_call not in self.tools

    @property
    def may_be_an_example(self) -> bool:
        """Whether no marker says that this is a call, and only a repair reads it as one."""
        return self.needs_declared and bool(self.slips)

    def note_slip(self, kind: RepairKind) -> None:
        if kind not in self.slips:
            self.slips += (kind,)

    def repair(self, cause: str) -> None:
        """The reader is about to go on past a slip. Without REPAIR=syntax, this raises `Mismatch`."""
        self.note_slip(RepairKind.SYNTAX)
        if not self.repairs_syntax:
            raise Mismatch(cause)

    def repair_if_valid(self, cause: str) -> None:
        """The same, before the call is announced, for a slip that only a valid result can vouch for."""
        self.repair(cause)
        self.must_be_valid = True

    def refuse_invalid(self, arguments: str) -> None:
        assert self.opening is not None
        schema, kinds = self.parameters.root, self._emitter.repair
        if not (self.is_declared(self.opening.name) and can_be_valid(arguments, schema, kinds)):
            raise Mismatch("the call is in the wrong form, and does not fit a tool's schema")

    def retract(self) -> NoReturn:
        """The text has turned out to be prose. That is a malformed call only if a call was announced."""
        self.is_committed = self.is_announced
        raise Mismatch("the text is no call")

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

    def start(self, header: str, announces: bool = True) -> None:
        """Give the call its name."""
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
        self.is_draft |= self.declines
        self.head_bytes = self.searched_bytes = self._cursor.recorded.size
        if announces:
            self.announce()

    def announce(self) -> None:
        if self.opening and not (self.is_announced or self.is_draft or self.must_be_valid):
            self.is_announced = True
            self._emitter.add(self.opening)
            if self.held_arguments.size:
                self.write(self.held_arguments.read())
                self.held_arguments = TextBuffer()

    def write(self, json_fragment: str) -> None:
        if not self.is_announced:
            self.held_arguments.write(json_fragment)
        else:
            self._emitter.write(Arguments, json_fragment)

    def take_back(self, json_fragment: str) -> None:
        """Undo the end of what was written."""
        if not self.is_announced:
            self.held_arguments.take_back(utf8_size(json_fragment))
        elif json_fragment:
            self._emitter.add(TakeBack(utf8_size(json_fragment)))

    def end(self) -> None:
        if self.must_be_valid:
            self.refuse_invalid(self.held_arguments.read())
            self.must_be_valid = False
        self.announce()
        self._emitter.end_call()

    def _commit(self) -> None:
        self.is_committed = True
        self._cursor.lookahead_left = None
        self._emitter.commit_call()


class Emitter:
    """Collects the events of one feed, and holds back drafts and the gap after a call."""

    def __init__(
        self,
        cursor: Cursor,
        tools: Tools,
        split: bool,
        measured: bool,
        repair: frozenset[RepairKind],
    ) -> None:
        self._cursor = cursor
        self.tools = tools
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
        self._markdown = Markdown()
        self._has_answer = False  # prose before the last think block
        self._has_called = False
        # Nothing shows where the values of a failed call end, so later calls may be examples in them.
        self.has_failed_call = False
        self._drafts: Drafts | None = None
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
    def makes_drafts(self) -> bool:
        """Whether what follows a call that begins here may yet make it text."""
        if self.thinking or self.in_unmarked_answer or self.has_failed_call or self._markdown.code:
            return True
        return self._drafts is not None and not self._drafts.ends_thinking

    def is_in_code(self) -> bool:
        """For a marker that has just come."""
        self._markdown.end_run()
        self._judge_drafts()
        return self._markdown.code is not None

    @property
    def is_in_sentence(self) -> bool:
        """For a call that has just begun."""
        return self._markdown.is_in_sentence

    @property
    def holds_nothing(self) -> bool:
        """Whether no output is held back, so that a shortcut's events cannot overtake any."""
        call = self._call
        if call is not None:
            return call.is_announced
        return self._drafts is None and not self.gap

    @property
    def stats(self) -> CallStats:
        current = self._cursor.raw.stats if self._call and self._call.is_committed else self._no_stats
        return with_drafts(self._drafts, current)

    # Prose

    def read_prose(self, until: Markers) -> Reading[str]:
        """Emit text up to a marker, and return the marker without consuming it."""
        kind, initial, search = self.prose_kind, until.initial, until.search
        markdown = Markdown() if self._is_other_message else self._markdown

        def shortcut(token: str) -> list[MeasuredEvent] | None:
            if (not initial or initial in token) and search(token):
                return None
            markdown.unread = unread = markdown.unread + token
            if len(unread) > BATCH_CHARACTERS:
                markdown.read()
            return [kind(token)]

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

    @property
    def _is_other_message(self) -> bool:
        """Whether the prose is reasoning in a message of its own, and so no part of the answer."""
        return self.prose_kind is Reasoning and not self.thinking

    def prose(self, text: str) -> None:
        if not text:
            return
        text, self.gap = self.gap + text, ""
        if self._is_other_message:
            self.write(Reasoning, text)
            return
        # A character at a time, so that the drafts' reported size does not depend on the chunking.
        at = 0
        while (drafts := self._drafts) and at < len(text) and not drafts.is_shown:
            if drafts.prose_since == PROSE_AFTER_DRAFT:
                self._stop_holding_prose(drafts)
                break
            drafts.hold_prose(text[at])
            self._markdown.read(text[at])
            self._judge_drafts(text[at])
            at += 1
        if text := text[at:]:
            self.write(self.prose_kind, text)
            self._markdown.read(text)
            self._judge_drafts(text)

    def _stop_holding_prose(self, drafts: Drafts) -> None:
        """A model that thinks on for so long did not mean its drafts. In the answer they may yet be calls."""
        if self.thinking:
            self._release_drafts()
        else:
            self._show_drafts(drafts)

    def _judge_drafts(self, prose: str = "") -> None:
        """Make the drafts text or calls, if the prose after them has decided that."""
        drafts, markdown = self._drafts, self._markdown
        if drafts is None:
            return
        code = drafts.code
        if drafts.is_cancelled_by(prose) or (code and code.is_closed and markdown.has_prose):
            self._release_drafts()
        elif code and not (code.is_closed or code is markdown.code):  # its backtick was a stray one
            if drafts.is_shown or self.thinking or self.has_failed_call:
                return
            self._confirm_drafts()

    def framing(self, text: str) -> None:
        """Drop markup around calls, such as `</tool_call>`, unless the calls may go out as text."""
        if self._drafts is not None and not self._drafts.is_shown:
            self._drafts.as_text.write(text)
        elif self._too_many_drafts:
            self.prose(text)

    def drop_gap(self) -> None:
        gap, self.gap = self.gap, ""
        self.framing(gap)

    def set_thinking(self, thinking: bool, marker: str = "") -> None:
        drafts, has_answered = self._drafts, self._has_answer or self._has_called
        if drafts and not (self.thinking or drafts.ends_thinking):
            self._confirm_drafts()
        elif drafts and self.thinking and not has_answered and drafts.keep_last_calls():
            self._show_drafts(drafts)
            drafts.ends_thinking = True
        else:
            self._release_drafts()
        gap, self.gap = self.gap, ""
        self.write(self.prose_kind, gap if self.split else gap + marker)
        if not self.thinking:
            self._markdown.end_run()
            self._has_answer |= self._markdown.has_prose
        self._markdown = Markdown(has_prose=thinking or self._has_answer)
        self.thinking, self._too_many_drafts = thinking, False
        self.prose_kind = Reasoning if thinking and self.split else Text

    def end_unmarked_answer(self, closers: tuple[str, ...] = ()) -> None:
        """The answer has more than these calls, so they are text unless one of `closers` ends them."""
        if self._call is not None:
            self.fail_call("")
        self.drop_gap()
        if closers and self._drafts and self._drafts.as_text.read().rstrip().endswith(closers):
            self._confirm_drafts()
        self._release_drafts()
        self.in_unmarked_answer = self._too_many_drafts = False

    def _show_drafts(self, drafts: Drafts) -> None:
        if not drafts.is_shown:
            self.report(with_drafts(drafts, self._no_stats))
            self.write(self.prose_kind if self.thinking else Text, drafts.show())

    def _release_drafts(self) -> None:
        """They are text."""
        if self._drafts is not None:
            self._show_drafts(self._drafts)
            self._drafts = None

    def _confirm_drafts(self) -> None:
        """They are calls."""
        if self._drafts is not None:
            self._add_all(self._drafts.as_calls)
            self._drafts = None

    def _add_all(self, events: Iterable[MeasuredEvent | str]) -> None:
        for event in events:
            if isinstance(event, CallStats):
                self.report(event)
            elif isinstance(event, str):
                self.write(self.prose_kind if self.thinking else Text, event)
            else:
                self.add(event)

    # Calls

    def begin_call(self) -> CallCandidate:
        self.is_in_code()
        self._cursor.start_lookahead()
        self._call = CallCandidate(self, self._cursor, self._markdown.code)
        return self._call

    def commit_call(self) -> None:
        if self._drafts and self._drafts.ends_thinking:
            self._release_drafts()
        self.drop_gap()

    def _stop_call(self) -> tuple[CallCandidate | None, TextBuffer, CallStats]:
        call, self._call = self._call, None
        stats = self._cursor.raw.stats
        return call, self._cursor.stop_recording(), stats

    def end_call(self) -> None:
        call, text, stats = self._stop_call()
        assert call is not None and call.opening is not None
        self._markdown.pass_call()
        if call.declines and not self.makes_drafts:
            return
        if not call.is_draft:
            self.report_slips(call.slips)
            self.report(stats)
            self.add(CallEnd())
            self._has_called = True
            return
        if self._too_many_drafts or (self._drafts is not None and self._drafts.count == MAX_DRAFTS):
            self.report(with_drafts(self._drafts, stats))
            self._release_drafts()
            self._too_many_drafts = True
            self.prose(text.read())
            return
        drafts = self._drafts = self._drafts or Drafts()
        slips = map(Slip, call.slips if self._measured else ())
        arguments = Arguments(call.held_arguments.read())
        events: list[MeasuredEvent] = [call.opening, arguments, *slips, stats, CallEnd()]
        drafts.add(text.read(), [] if call.declines else events, stats, call.code)
        drafts.follows_failure = call.follows_failure and not self.thinking
        if call.has_raw_text or drafts.follows_failure:
            drafts.closers = call.closers

    def fail_call(self, cause: str) -> None:
        call, text, stats = self._stop_call()
        if call is None or not call.is_committed:
            self.prose(text.read())
        elif self.thinking or self.in_unmarked_answer:
            self.report(with_drafts(self._drafts, stats))
            self.prose(text.read())
        else:
            self._add_malformed(call, MalformedCall(text.read(), cause), stats)

    def _add_malformed(self, call: CallCandidate, malformed: MalformedCall, stats: CallStats) -> None:
        """In code it is a draft, since an example may be broken too."""
        if self._drafts:
            self.report(with_drafts(self._drafts, stats))
            self._release_drafts()
        opening = [call.opening] if call.opening and not (call.is_announced or call.declines) else []
        slips = map(Slip, set(call.slips) - self.repair if self._measured else ())
        events: list[MeasuredEvent] = [*opening, *slips, stats, malformed]
        cursor, code = self._cursor, call.code
        # A mention such as `<function=NAME>` has no values in which later calls could stand.
        self.has_failed_call |= not (code and cursor.text.startswith("`", cursor.at))
        if code and (self._markdown.has_prose or not code.is_fence):
            self._drafts = Drafts()
            self._drafts.add(malformed.text, events, stats, code)
            self._markdown.read(malformed.text)
            self._judge_drafts()
        else:
            self._markdown.pass_call()
            self._add_all(events)

    def drop_call(self, markup: str | None = None) -> None:
        """Discard what was read since `begin_call`, such as the header of a harmony message."""
        text = self._stop_call()[1]
        if self._drafts is not None:
            self.framing(text.read() if markup is None else markup)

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
        elif not self._call.is_committed or self._is_unfinished_text(self._call):
            self.fail_call("")
        self.drop_gap()
        self.is_in_code()
        if cursor.cut or (self._drafts and self._drafts.are_in_a_failed_call):
            self._release_drafts()
        self._confirm_drafts()
        if (call := self._call) is not None:
            _, text, stats = self._stop_call()
            if call.opening and not call.is_announced:
                self.add(call.opening)
            self.report_slips(set(call.slips) - self.repair)
            self.report(stats)
            self._add_incomplete(text.read(), call.prose_after)

    def _is_unfinished_text(self, call: CallCandidate) -> bool:
        """Whether a call that is open at the end was only a thought, or an example."""
        if self.thinking or self.in_unmarked_answer:
            return self._cursor.cut or self._too_many_drafts
        code = call.code
        return bool(code and self._markdown.has_prose and code.opener in self._cursor.recorded.read())

    def _add_incomplete(self, text: str, prose: str) -> None:
        """`prose` is in `text`, between the call and any that was begun after it."""
        call, prose, rest = text.rpartition(prose) if prose.strip() else (text, "", "")
        self.add(IncompleteCall(call))
        self.write(Text, prose)
        if rest:
            self.add(IncompleteCall(rest))
