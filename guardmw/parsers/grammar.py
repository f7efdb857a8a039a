"""The outer loop that every format shares: prose, think blocks, and sections of calls."""

from functools import cache
from typing import NoReturn
from weakref import WeakKeyDictionary

from guardmw.parsers import harmony
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading
from guardmw.parsers.emitter import Emitter
from guardmw.parsers.overrun import Overrun
from guardmw.parsers.rows import ChannelFormat, Form, Format, spellings


class CompiledFormat:
    """The patterns of one format under one set of options. It must not refer to the format, its weak key."""

    def __init__(self, format: Format, calls: bool, split: bool, has_tools: bool) -> None:
        self.calls = calls
        self.markers = markers = cache(Markers)
        self.overrun = cache(Overrun)
        forms = [form for form in format.forms if calls and (has_tools or not form.needs_declared)]
        self.forms_by_trigger = _index([(text, form) for form in forms for text in form.triggers])
        self.unmarked = _index([(text, form) for form in forms if has_tools for text in form.unmarked])
        self.think_openers = [opener for opener, _ in format.reasoning]
        self.think_closers = [closer for _, closer in format.reasoning]
        # A `</think>` with no `<think>` is prose, but an unmarked call may follow it.
        stray_closers = self.think_closers if self.unmarked else []
        answer_tags = format.answer_tags if split else ()
        self.in_answer = markers(*self.forms_by_trigger, *self.think_openers, *stray_closers, *answer_tags)
        self.in_thinking = markers(*self.forms_by_trigger, *self.think_closers)
        self.ends_draft = markers(*self.think_closers)


def _index(pairs: list[tuple[str, Form]]) -> dict[str, list[Form]]:
    index: dict[str, list[Form]] = {}
    for text, form in pairs:
        index.setdefault(text, []).append(form)
    return index


# An app may make a format for each request, so nothing built from a row's strings may outlive the row.
_compiled: WeakKeyDictionary[Format, dict[tuple[bool, ...], CompiledFormat]] = WeakKeyDictionary()


def compile_format(format: Format, calls: bool, split: bool, has_tools: bool) -> CompiledFormat:
    options = (calls, split, has_tools)
    try:
        return _compiled[format][options]
    except KeyError:
        return _compiled.setdefault(format, {}).setdefault(options, CompiledFormat(format, *options))


class ReplyGrammar:
    """Reads a whole reply: finds think blocks and openers, and gives each call to its form's body reader."""

    def __init__(self, format: Format, compiled: CompiledFormat, cursor: Cursor, emitter: Emitter) -> None:
        self._format = format
        self._cursor = cursor
        self._emitter = emitter
        self._compiled = compiled

    def read(self, starts_in_reasoning: bool) -> Reading[NoReturn]:
        cursor, emitter, compiled = self._cursor, self._emitter, self._compiled
        if isinstance(self._format, ChannelFormat) and (
            self._format.always_splits or (yield from self._opens_with_channels(starts_in_reasoning))
        ):
            yield from harmony.read_messages(cursor, emitter, calls=compiled.calls)
        if starts_in_reasoning:
            emitter.set_thinking(True)
            emitter.set_thinking(True, (yield from cursor.take(cursor.markers(*compiled.think_openers))))
        else:
            yield from self._read_unmarked()
        while True:
            marker = yield from emitter.read_prose(
                compiled.in_thinking if emitter.thinking else compiled.in_answer
            )
            if marker in compiled.forms_by_trigger:
                yield from self._read_calls(compiled.forms_by_trigger[marker], marker)
                continue
            cursor.at += len(marker)
            if emitter.thinking:
                emitter.set_thinking(False, marker)
                yield from self._read_unmarked()
            elif marker in compiled.think_openers:
                emitter.set_thinking(True, marker)
            elif marker in compiled.think_closers:
                emitter.prose(marker)
                yield from self._read_unmarked()

    def _opens_with_channels(self, thinking: bool) -> Reading[bool]:
        if thinking:
            return False
        yield from self._emitter.read_space()
        return bool((yield from self._cursor.peek(harmony.SURE_STARTS)))

    def _read_unmarked(self) -> Reading[None]:
        """At the start of the answer, read calls that have no opener, such as `[tide_at(days=2)]`."""
        if self._compiled.unmarked:
            forms = self._compiled.unmarked.get((yield from self._emitter.read_space()))
            if forms and not (yield from self._cursor.peek(self._compiled.in_answer)):
                yield from self._read_calls(forms, "")

    def _read_calls(self, forms: list[Form], trigger: str) -> Reading[None]:
        """Read the calls that begin at `trigger`. If none does, the text that was read is prose."""
        cursor = self._cursor
        while True:
            if self._emitter.thinking:
                # Drafts are often unfinished, so `</think>` ends one even in a string: `{"port": "V</think>`.
                cursor.stop_at(self._compiled.ends_draft, cursor.at + len(trigger))
            failed = yield from self._read_section(forms, trigger)
            cursor.clear_stop()
            if failed is None or not (trigger := (yield from self._read_failed_call(failed))):
                return
            forms = [failed]

    def _read_section(self, forms: list[Form], trigger: str) -> Reading[Form | None]:
        """Read calls until they end or one fails. If that one was committed, return its form."""
        cursor, emitter = self._cursor, self._emitter
        call = emitter.begin_call()
        try:
            form, in_list = yield from self._choose_form(forms, trigger)
            needs_declared = form.needs_declared or not trigger
            is_open = trigger in form.call_openers
            while True:
                call.needs_declared, call.id_rule = needs_declared, form.ids
                if form.call_openers:
                    if not is_open:
                        yield from cursor.take(cursor.markers(*form.call_openers))
                    yield from cursor.skip_space()
                yield from form.body.read(cursor, call, form.closers)
                overrun = self._compiled.overrun(form.body.punctuation, in_list, bool(form.sure_closers))
                yield from overrun.refuse(cursor, form.closers)
                call.end()
                if not (yield from self._read_gap(form, in_list)):
                    return None
                call, is_open = emitter.begin_call(), False
        except Mismatch as mismatch:
            emitter.fail_call(str(mismatch))
            return form if call.is_committed else None

    def _read_failed_call(self, form: Form) -> Reading[str]:
        """Emit the rest of a failed call as prose, since an opener in one of its values is only data.

        Return the next call's opener if the form has `needs_opener`, since the outer loop would miss it.
        """
        cursor, emitter = self._cursor, self._emitter
        if not form.sure_closers:
            return ""
        ends = (*form.sure_closers, *(self._compiled.think_closers if emitter.thinking else ()))
        yield from emitter.read_space()
        restarts = (*self._compiled.forms_by_trigger, *form.call_openers)
        here = yield from cursor.peek(cursor.markers(*restarts, *ends))
        if not here or here in ends:
            end = yield from emitter.read_prose(cursor.markers(*ends))
            if end not in form.sure_closers:
                return ""
            emitter.prose(end)
            cursor.at += len(end)
            if end in spellings(form.closer):
                return ""
        if not form.needs_opener:
            return ""
        yield from emitter.read_space()
        return (yield from cursor.peek(cursor.markers(*form.call_openers)))

    def _choose_form(self, forms: list[Form], trigger: str) -> Reading[tuple[Form, bool]]:
        """Consume the opener and any `[`. If forms share the opener, the text after it picks one."""
        cursor = self._cursor
        cursor.at += len(trigger)
        if trigger in forms[0].call_openers:
            return forms[0], False
        in_list = (
            (yield from cursor.skip_space()) == "["
            and any(form.lists for form in forms)
            and not (yield from cursor.peek(self._compiled.in_answer))
        )
        if in_list:
            cursor.at += 1
            yield from cursor.skip_space()
        forms = [form for form in forms if (form.lists if in_list else not form.needs_list)]
        by_lead = {
            lead: form for form in forms[::-1] for lead in form.call_openers or form.body.leads or ("",)
        }
        chosen = by_lead.get((yield from cursor.peek(cursor.markers(*by_lead))))
        if chosen is None:
            raise Mismatch("no call follows the opener")
        return chosen, in_list

    def _read_gap(self, form: Form, in_list: bool) -> Reading[bool]:
        """Consume the closers and separator after a call. Return whether the section may have another."""
        cursor, emitter = self._cursor, self._emitter
        section_ends = spellings(form.closer, self._format.end_of_turn, "]" if in_list else "")
        separator = "" if not form.lists else "," if in_list else ";"
        # Each is dropped only once, so that an endless `</tool_call></tool_call>...` shows as prose.
        allowed = {*spellings(form.call_closer, separator), *section_ends}
        among = cursor.markers(*sorted(allowed), *form.call_openers)
        section_open = True
        cursor.start_lookahead()
        try:
            while True:
                yield from cursor.skip_space()
                marker = yield from cursor.peek(among)
                if marker not in allowed or (marker == separator and not section_open):
                    return section_open and (form.lists or marker in form.call_openers)
                allowed.remove(marker)
                cursor.at += len(marker)
                if marker != separator:
                    emitter.framing(cursor.stop_recording().read())
                    cursor.start_lookahead()
                    section_open = section_open and marker not in section_ends
        except Ended:
            if cursor.unread in allowed:
                cursor.at = len(cursor.text)
            raise
        except Mismatch:
            emitter.prose(cursor.stop_recording().read())
            return False
        finally:
            emitter.gap += cursor.stop_recording().read()
