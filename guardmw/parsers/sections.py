"""Reads a section: the calls that follow one opener, with the closers and separators between them."""

from contextlib import suppress

from guardmw.parsers.bodies.json_values import FENCE
from guardmw.parsers.compiled import CompiledFormat
from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Cursor, Ended, Mismatch, Reading, ThinkingEnded
from guardmw.parsers.emitter import CallCandidate, Emitter
from guardmw.parsers.events import CallStats, RepairKind
from guardmw.parsers.lookahead import WORD, Lookahead, Scout
from guardmw.parsers.repair.forms import DECLARED_CALL
from guardmw.parsers.rows import Form, Format, MessageFormat, spellings
from guardmw.parsers.scanner import WHITESPACE, ValueScanner
from guardmw.parsers.value_ends import refuse_quoted_end

# A model that writes more surplus closers or echoes than this has run away, which should show.
_MAX_SURPLUS = 8
# A longer section is not remembered, so its echo is prose.
_MAX_ECHO_BYTES = 64 * 1024
_CLOSING_TAG = Lookahead(("<", "/", r"[^<>\s]{1,100}+", ">"))
_PYTHON_CALL = Lookahead((WORD, r"\("))
# After an opener in a sentence: a name and then another word, or a name and then a tag.
_MORE_WORDS = Lookahead((" ?+", WORD, ">?+", " ", r"[^\W\d]{1,64}+", "[ ,.]"))
_LONE_WORD = Lookahead((" ?+", f"({WORD})", ">?+", " ?+", "(?=<)"))
_BLANKS = r"[ \t]{0,256}+"
# On the line of a call that has no closer, these show that the call is part of a sentence.
_SENTENCE_GOES_ON = Lookahead((r"\]?+", _BLANKS, r"[\w.:(]"), (r"\]?+", ",", _BLANKS, WORD, "[^(]"))


def _skip_rest_of_object(cursor: Cursor) -> Reading[None]:
    """Consume the members after a list of calls, as in `{"tool_calls": [...], "id": 7}`."""
    scanner = ValueScanner(CallStats())
    scanner.scan('{"": []')
    while True:
        cursor.at = scanner.scan(cursor.text, cursor.at)
        if scanner.done:
            return
        if cursor.at < len(cursor.text):
            raise Mismatch("expected the end of the object")
        yield None


def _take_start_of(cursor: Cursor, text: str) -> Reading[int]:
    """Consume as much of `text` as comes, and return that length."""
    matched = 0
    with suppress(Ended):
        while matched < len(text):
            if cursor.at == len(cursor.text):
                yield None
            elif cursor.text[cursor.at] == text[matched]:
                cursor.at, matched = cursor.at + 1, matched + 1
            else:
                break
    return matched


class SectionReader:
    """Gives each call to its form's body reader. A subclass reads the rest of the reply."""

    def __init__(self, format: Format, compiled: CompiledFormat, cursor: Cursor, emitter: Emitter) -> None:
        self._format = format
        self._cursor = cursor
        self._emitter = emitter
        self._compiled = compiled

    def _read_unmarked(self) -> Reading[None]:
        """At the start of the answer, read calls that have no opener, such as `[tide_at(days=2)]`."""
        cursor, compiled = self._cursor, self._compiled
        if not (compiled.unmarked or compiled.bare):
            return
        forms = compiled.unmarked.get((yield from self._emitter.read_space()))
        if marker := (yield from cursor.peek(compiled.in_answer)):
            if not (compiled.fenced and marker in compiled.fenced[0].triggers):
                return
            forms = compiled.forms_by_trigger.get(marker)
        if forms:
            yield from self._read_calls(forms, marker, may_be_unmarked=bool(compiled.bare))
        elif compiled.bare:
            yield from self._read_unmarked_answer()

    def _read_unmarked_answer(self) -> Reading[None]:
        """For REPAIR=unmarked. The calls are drafts, which a normal stop right after them makes real."""
        cursor, emitter, compiled = self._cursor, self._emitter, self._compiled
        fence = yield from cursor.peek(cursor.markers(*compiled.fenced[0].triggers))
        emitter.in_unmarked_answer = True
        try:
            yield from self._read_section(compiled.fenced if fence else compiled.bare, fence)
            has_next_call = (yield from cursor.peek(compiled.in_answer)) in compiled.forms_by_trigger
        except Ended:
            if cursor.unread or (emitter.in_call and cursor.recorded.size):
                emitter.end_unmarked_answer()
            raise
        emitter.end_unmarked_answer(compiled.closers if has_next_call else ())

    def _read_calls(
        self,
        forms: list[Form],
        trigger: str,
        may_be_unmarked: bool = False,
        announced: CallCandidate | None = None,
    ) -> Reading[None]:
        """Read the calls that begin at `trigger`. If none does, the text that was read is prose.

        `announced` is a call that a header has begun. Such text makes it malformed instead.
        """
        cursor = self._cursor
        while True:
            if self._emitter.thinking:
                # Drafts are often unfinished, so `</think>` ends one even in a string: `{"port": "V</think>`.
                cursor.stop_at(self._compiled.ends_draft, cursor.at + len(trigger))
            failed = yield from self._read_section(forms, trigger, may_be_unmarked, announced)
            cursor.clear_stop()
            if failed is None or not (trigger := (yield from self._read_failed_call(failed))):
                return
            forms, may_be_unmarked, announced = [failed], False, None

    def _read_section(
        self,
        forms: list[Form],
        trigger: str,
        may_be_unmarked: bool = False,
        announced: CallCandidate | None = None,
    ) -> Reading[Form | None]:
        """Read calls until they end or one fails. If that one was committed, return its form.

        With `may_be_unmarked`, text that shows no call of these forms is read again for REPAIR=unmarked.
        """
        cursor, emitter, compiled = self._cursor, self._emitter, self._compiled
        gap, call, form = "", announced or emitter.begin_call(), forms[0]
        try:
            form, brackets = yield from self._choose_form(forms, trigger)
            needs_declared = form.needs_declared or not trigger
            is_open = trigger in form.call_openers
            written = "" if form.echoes else None  # the section's text, while it is to be remembered
            is_borrowed = form in compiled.borrowed
            call.opens_list = bool(brackets)
            while True:
                call.needs_declared, call.id_rule = needs_declared, form.ids
                call.openers, call.doubles_names = form.openers, form.doubles_names
                call.closers, call.no_call = form.sure_closers, form.no_call
                call.followers = (*compiled.followers, *form.call_openers)
                call.trailers, call.markup = compiled.trailers, form.markup
                if form in compiled.slips:
                    call.note_slip(compiled.slips[form])
                if is_borrowed:
                    call.repair_if_valid("the call is in another format")
                if form.call_openers:
                    if not is_open:
                        yield from cursor.take(cursor.markers(*form.call_openers))
                    yield from cursor.skip_space()
                yield from form.body.read(cursor, call, form.closers)
                overrun = compiled.overrun(form.body.punctuation, bool(brackets), bool(form.sure_closers))
                yield from overrun.refuse(cursor, call, form.closers)
                yield from refuse_quoted_end(cursor, call, form.closers)
                with suppress(Ended, ThinkingEnded):
                    if is_borrowed and (yield from _SENTENCE_GOES_ON.peek(cursor)):
                        call.retract()
                if written is not None:
                    fits = len(written) + cursor.recorded.size <= _MAX_ECHO_BYTES
                    written = written + gap + cursor.recorded.read() if fits else None
                call.end()
                if (bracket := (yield from self._read_gap(form, brackets))) is None:
                    if written:
                        yield from self._drop_echoes(form, written[len(trigger) :].lstrip() + brackets)
                    return None
                gap, call, is_open, may_be_unmarked = emitter.gap, emitter.begin_call(), False, False
                if bracket:
                    cursor.at = cursor.text.index(bracket, cursor.at) + 1
                    yield from cursor.skip_space()
                    is_borrowed = needs_declared = True
        except Mismatch as mismatch:
            if call.is_committed or call.opening or not may_be_unmarked:
                emitter.fail_call(str(mismatch))
                # In code, the text after a mention such as `<function=NAME>` must still be read.
                return form if call.is_committed and not call.code else None
        emitter.rewind_call()
        yield from self._read_unmarked_answer()
        return None

    def _drop_echoes(self, form: Form, calls: str) -> Reading[None]:
        """A model may write its calls and their closer again, with no opener. Such an echo is dropped."""
        cursor, emitter, echo = self._cursor, self._emitter, calls + spellings(form.closer)[0]
        for _ in range(_MAX_SURPLUS):
            matched = yield from _take_start_of(cursor, echo)
            # A server may leave out the last closer.
            if matched < len(echo) and (matched < len(calls) or cursor.unread):
                settled = max(matched - MAX_NAME_CHARACTERS, 0)  # the rest may hold the start of a marker
                emitter.prose(echo[:settled])
                cursor.put_back(echo[settled:matched])
                return
            emitter.drop_gap()
            emitter.framing(echo[:matched])
            yield from self._read_gap(form, "")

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
        if isinstance(self._format, MessageFormat):
            restarts, ends = restarts + self._format.starts, ends + self._format.ends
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

    def _choose_form(self, forms: list[Form], trigger: str) -> Reading[tuple[Form, str]]:
        """Consume the opener and any brackets around the calls. Return the form, and the closing brackets.

        If forms share the opener, the text after it picks one.
        """
        cursor = self._cursor
        cursor.at += len(trigger)
        if cursor.is_in_quotation():
            raise Mismatch("the opener is part of a failed call's value")
        if trigger and self._emitter.is_in_sentence and (yield from self._is_a_mention(forms)):
            raise Mismatch("no call follows the opener")
        if trigger and forms[0].touches_opener and (yield from cursor.peek(cursor.markers(*WHITESPACE))):
            raise Mismatch("no call follows the opener")
        if trigger in forms[0].call_openers:
            return forms[0], ""
        opens_list = (yield from cursor.skip_space()) == "[" and any(form.lists for form in forms)
        brackets = ""
        if forms[0].wrapper and (wrapper := (yield from forms[0].wrapper.peek(cursor))):
            cursor.at, brackets = wrapper.end(), "]}"
        elif opens_list and not (yield from cursor.peek(self._compiled.in_answer)):
            cursor.at, brackets = cursor.at + 1, "]"
        yield from cursor.skip_space()
        forms = [form for form in forms if (form.lists if brackets else not form.needs_list)]
        # Python has no lead of its own, and GLM's body also begins with a name.
        if python := [form for form in forms if self._is_borrowed_python(form)]:
            with suppress(Ended):
                if (yield from _PYTHON_CALL.peek(cursor)):
                    return python[0], brackets
        forms.reverse()  # so that the first wins
        by_lead = {lead: form for form in forms for lead in form.call_openers or form.body.leads or ("",)}
        chosen = by_lead.get((yield from cursor.peek(cursor.markers(*by_lead))))
        if chosen is None:
            raise Mismatch("no call follows the opener")
        return chosen, brackets

    def _is_borrowed_python(self, form: Form) -> bool:
        return form.body is DECLARED_CALL and form in self._compiled.borrowed

    def _is_a_mention(self, forms: list[Form]) -> Reading[bool]:
        """Whether the sentence goes on, as in `put it in <tool_call> and </tool_call>`."""
        cursor, tools = self._cursor, self._emitter.tools
        if all(form.body.leads for form in forms):  # no word could be taken for a name
            return False
        with suppress(Ended):
            if (yield from _MORE_WORDS.peek(cursor)):
                return True
            found = yield from _LONE_WORD.peek(cursor)
            if found and tools and not tools.declared_name(found[1]):
                return bool((yield from Scout(cursor, len(found[0])).take(forms[0].closers)))
        return False

    def _read_gap(self, form: Form, brackets: str) -> Reading[str | None]:
        """Consume the closers and separator after a call. Return None if the section can have no other.

        Otherwise return "", or `[` if the next call is in a list of its own.
        """
        cursor, emitter = self._cursor, self._emitter
        section_ends = spellings(form.closer, self._format.end_of_turn, *brackets)
        # Where a closer is due, a comma is more likely to begin arguments that go on.
        has_commas = not form.sure_closers or self._is_borrowed_python(form)
        separators = "" if not form.lists else "," if brackets else ";," if has_commas else ";"
        # Each is dropped only once, so that an endless `</tool_call></tool_call>...` shows as prose.
        allowed = {*spellings(form.call_closer), *separators, *section_ends}
        if form in self._compiled.bare:
            allowed.update(self._compiled.closers)
        among = cursor.markers(*sorted(allowed), *form.call_openers)
        section_open, surplus = True, 0
        cursor.start_lookahead()
        try:
            while True:
                yield from cursor.skip_space()
                marker = yield from cursor.peek(among)
                is_separator = marker in tuple(separators)
                if marker == "," and brackets == "]}" and "]" not in allowed and "}" in allowed:
                    yield from _skip_rest_of_object(cursor)
                    emitter.framing(cursor.stop_recording().read())
                    cursor.start_lookahead()
                    allowed.remove("}")
                    continue
                if marker in allowed and (
                    section_open or not (is_separator or (marker[0] == "`" and emitter.is_in_code()))
                ):
                    allowed -= {*separators} if is_separator else {marker}
                    if marker.endswith(FENCE):  # another fence would open the answer's own code
                        allowed.discard(FENCE)
                elif surplus < _MAX_SURPLUS and (tag := (yield from self._surplus_closer(form, allowed))):
                    emitter.report_slips(() if surplus else [RepairKind.SYNTAX])
                    marker, is_separator, surplus = tag, False, surplus + 1
                elif section_open:
                    return "" if form.lists or marker in form.call_openers else None
                else:
                    has_only_list_ended = {*section_ends} - allowed == {brackets}
                    return "[" if has_only_list_ended and (yield from self._finds_next_list()) else None
                cursor.at += len(marker)
                if not is_separator:
                    emitter.framing(cursor.stop_recording().read())
                    cursor.start_lookahead()
                    section_open = section_open and marker not in section_ends
        except Ended:
            rest = cursor.unread
            if rest in allowed or (len(rest) > 1 and any(closer.startswith(rest) for closer in allowed)):
                cursor.at = len(cursor.text)
            raise
        except Mismatch:
            emitter.prose(cursor.stop_recording().read())
            return None
        finally:
            emitter.gap += cursor.stop_recording().read()

    def _finds_next_list(self) -> Reading[bool]:
        """For REPAIR=syntax: each call may have a list of its own, as in `[a()], [b()]`."""
        if RepairKind.SYNTAX not in self._emitter.repair:
            return False
        scout, markers = Scout(self._cursor), self._cursor.markers
        yield from scout.take(markers(","))
        return (yield from scout.take(markers("[", *self._compiled.in_answer.texts))) == "["

    def _surplus_closer(self, form: Form, allowed: set[str]) -> Reading[str]:
        """For REPAIR=syntax: one of the form's closers again, or any closing tag while a closer is due."""
        emitter = self._emitter
        if RepairKind.SYNTAX not in emitter.repair or emitter.makes_drafts:
            return ""
        tag = yield from _CLOSING_TAG.peek(self._cursor)
        is_due = not allowed.isdisjoint(spellings(form.closer))
        other_markup = (*self._compiled.think_closers, *self._format.answer_tags, *self._format.framing)
        if tag is None or tag[0] in other_markup:
            return ""
        return tag[0] if is_due or tag[0] in form.sure_closers else ""
