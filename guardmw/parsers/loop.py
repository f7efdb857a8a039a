"""The outer loop that every format shares: prose, think blocks, and sections of calls."""

from functools import cache
from typing import NoReturn

from guardmw.parsers import harmony
from guardmw.parsers.cursor import Cursor, Ended, Mismatch, Reading, markers
from guardmw.parsers.output import Call, Output
from guardmw.parsers.rows import ChannelFormat, Form, Format, spellings
from guardmw.parsers.scanner import SPACE_RUN


class _Grammar:
    """The markers that matter in one format, under one set of options."""

    def __init__(self, format: Format, calls: bool, split: bool, has_tools: bool) -> None:
        forms = [form for form in format.forms if calls and (has_tools or not form.needs_declared)]
        self.forms_by_trigger = _index([(text, form) for form in forms for text in form.triggers])
        self.unmarked = _index([(text, form) for form in forms if has_tools for text in form.unmarked])
        self.think_openers = [opener for opener, _ in format.reasoning]
        self.think_closers = [closer for _, closer in format.reasoning]
        # A closer without an opener is prose, but what follows it is the start of the answer.
        stray_closers = self.think_closers if self.unmarked else []
        answer_tags = format.answer_tags if split else ()
        self.in_answer = markers(*self.forms_by_trigger, *self.think_openers, *stray_closers, *answer_tags)
        self.in_thinking = markers(*self.forms_by_trigger, *self.think_closers)


def _index(pairs: list[tuple[str, Form]]) -> dict[str, list[Form]]:
    index: dict[str, list[Form]] = {}
    for text, form in pairs:
        index.setdefault(text, []).append(form)
    return index


_grammar = cache(_Grammar)


class Reply:
    def __init__(self, format: Format, cursor: Cursor, output: Output, *, calls: bool) -> None:
        self._format = format
        self._cursor = cursor
        self._output = output
        self._calls = calls
        self._grammar = _grammar(format, calls, output.split, bool(output.tools))

    def read(self, *, starts_in_reasoning: bool) -> Reading[NoReturn]:
        cursor, output, grammar = self._cursor, self._output, self._grammar
        if isinstance(self._format, ChannelFormat) and (
            self._format.always_splits or (yield from self._opens_with_channels(starts_in_reasoning))
        ):
            yield from harmony.read_messages(cursor, output, calls=self._calls)
        if starts_in_reasoning:
            output.set_thinking(True)
            output.set_thinking(True, (yield from cursor.take(markers(*grammar.think_openers))))
        else:
            yield from self._read_unmarked()
        while True:
            marker = yield from output.read_prose(
                grammar.in_thinking if output.thinking else grammar.in_answer
            )
            if marker in grammar.forms_by_trigger:
                yield from self._read_section(grammar.forms_by_trigger[marker], marker)
                continue
            cursor.at += len(marker)
            if output.thinking:
                output.set_thinking(False, marker)
                yield from self._read_unmarked()
            elif marker in grammar.think_openers:
                output.set_thinking(True, marker)
            elif marker in grammar.think_closers:
                output.prose(marker)
                yield from self._read_unmarked()

    def _pass_space(self) -> Reading[str]:
        """Send whitespace on as prose, and show the character after it."""
        cursor = self._cursor
        while True:
            start, cursor.at = cursor.at, SPACE_RUN(cursor.text, cursor.at).end()
            self._output.prose(cursor.text[start : cursor.at])
            if cursor.at < len(cursor.text):
                return cursor.text[cursor.at]
            yield None

    def _opens_with_channels(self, thinking: bool) -> Reading[bool]:
        if thinking:
            return False
        yield from self._pass_space()
        return bool((yield from self._cursor.peek(harmony.SURE_STARTS)))

    def _read_unmarked(self) -> Reading[None]:
        if self._grammar.unmarked:
            forms = self._grammar.unmarked.get((yield from self._pass_space()))
            if forms and not (yield from self._cursor.peek(self._grammar.in_answer)):
                yield from self._read_section(forms, "")

    def _read_section(self, forms: list[Form], trigger: str) -> Reading[None]:
        """Read the calls that begin at `trigger`. If they do not, at least the trigger goes out as prose."""
        output = self._output
        call = output.begin_call()
        try:
            form, in_list = yield from self._choose_form(forms, trigger)
            needs_declared = form.needs_declared or not trigger
            while True:
                call.needs_declared, call.id_rule = needs_declared, form.ids
                yield from self._read_call(form, call)
                if form.body.is_json and spellings(form.call_closer, form.closer):
                    yield from self._refuse_more_json(call, "}" if in_list else '}],"')
                call.end()
                if not (yield from self._read_gap(form, in_list)):
                    return
                call = output.begin_call()
        except Mismatch as mismatch:
            output.fail_call(str(mismatch))

    def _choose_form(self, forms: list[Form], trigger: str) -> Reading[tuple[Form, bool]]:
        """Pass the opener and the `[` of a list. What comes next tells forms with one opener apart."""
        cursor = self._cursor
        if trigger in forms[0].call_openers:
            return forms[0], False
        cursor.at += len(trigger)
        in_list = (
            (yield from cursor.skip_space()) == "["
            and any(form.lists for form in forms)
            and not (yield from cursor.peek(self._grammar.in_answer))
        )
        if in_list:
            cursor.at += 1
            yield from cursor.skip_space()
        forms = [form for form in forms if (form.lists if in_list else not form.needs_list)]
        by_lead = {
            lead: form for form in forms[::-1] for lead in form.call_openers or form.body.leads or ("",)
        }
        chosen = by_lead.get((yield from cursor.peek(markers(*by_lead))))
        if chosen is None:
            raise Mismatch("no call follows the opener")
        return chosen, in_list

    def _read_call(self, form: Form, call: Call) -> Reading[None]:
        if form.call_openers:
            yield from self._cursor.take(markers(*form.call_openers))
            yield from self._cursor.skip_space()
        yield from form.body.read(self._cursor, call, form.closers)

    def _refuse_more_json(self, call: Call, marks: str) -> Reading[None]:
        """JSON that goes on where the closer is due was closed too early, so arguments may be missing."""
        cursor = self._cursor
        try:
            while cursor.at == len(cursor.text):
                yield None
        except Ended:
            call.end()
            raise
        if cursor.text[cursor.at] in marks:
            raise Mismatch("the JSON goes on after its end")

    def _read_gap(self, form: Form, in_list: bool) -> Reading[bool]:
        """Pass what follows a call, and say whether the next call of the section may be at the cursor."""
        cursor, output = self._cursor, self._output
        section_ends = spellings(form.closer, self._format.end_of_turn, "]" if in_list else "")
        separator = "" if not form.lists else "," if in_list else ";"
        # Each may come once, or a model that repeats one would never be heard again.
        allowed = {*spellings(form.call_closer, separator), *section_ends}
        among = markers(*sorted(allowed), *form.call_openers)
        section_open = True
        cursor.start_trial()
        try:
            while True:
                yield from cursor.skip_space()
                marker = yield from cursor.peek(among)
                if marker not in allowed or (marker == separator and not section_open):
                    return section_open and (form.lists or marker in form.call_openers)
                allowed.remove(marker)
                cursor.at += len(marker)
                if marker != separator:
                    output.framing(cursor.stop_recording().read())
                    cursor.start_trial()
                    section_open = section_open and marker not in section_ends
        except Ended:
            if cursor.unread in allowed:
                cursor.at = len(cursor.text)
            raise
        except Mismatch:
            output.prose(cursor.stop_recording().read())
            return False
        finally:
            output.gap += cursor.stop_recording().read()
