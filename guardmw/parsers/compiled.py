"""The markers and patterns of a format, built once for each set of options."""

from functools import cache
from weakref import WeakKeyDictionary

from guardmw.parsers.cursor import Markers
from guardmw.parsers.events import RepairKind
from guardmw.parsers.overrun import Overrun
from guardmw.parsers.repair.forms import borrowed_forms, misspelt_forms, unmarked_forms
from guardmw.parsers.rows import AutoFormat, Form, Format, MessageFormat, spellings


class CompiledFormat:
    """The patterns of one format under one set of options. It must not refer to the format, its weak key."""

    def __init__(
        self, format: Format, calls: bool, split: bool, has_tools: bool, repair: frozenset[RepairKind]
    ) -> None:
        self.calls = calls
        self.markers = markers = cache(Markers)
        self.overrun = cache(Overrun)
        misspelt = misspelt_forms(format) if RepairKind.SYNTAX in repair else []
        self.borrowed = borrowed_forms(format) if RepairKind.SYNTAX in repair else []
        forms = [
            form
            for form in (*format.forms, *misspelt, *self.borrowed)
            if calls and (has_tools or not form.needs_declared)
        ]
        reads_unmarked = RepairKind.UNMARKED in repair and has_tools and bool(forms)
        self.bare = unmarked_forms(format, fenced=False) if reads_unmarked else []
        self.fenced = unmarked_forms(format, fenced=True) if reads_unmarked else []
        # These may follow a call that has lost its opener.
        self.closers = spellings(*(form.closer for form in format.forms if not form.needs_declared))
        # The forms that only a repair reads.
        self.slips = dict.fromkeys(misspelt, RepairKind.SYNTAX)
        self.slips |= dict.fromkeys((*self.bare, *self.fenced), RepairKind.UNMARKED)
        self.forms_by_trigger = _index([(text, form) for form in forms for text in form.triggers])
        self.unmarked = _index([(text, form) for form in forms if has_tools for text in form.unmarked])
        self.think_openers = [opener for opener, _ in format.reasoning]
        self.think_closers = [closer for _, closer in format.reasoning]
        # A `</think>` with no `<think>` is prose, but an unmarked call or the sign of framing may follow it.
        minds_closers = self.unmarked or reads_unmarked or isinstance(format, AutoFormat)
        stray_closers = self.think_closers if minds_closers else []
        self.framing = (*format.framing, *(format.answer_tags if split else ()))  # dropped from the answer
        self.in_answer = markers(*self.forms_by_trigger, *self.think_openers, *stray_closers, *self.framing)
        self.in_thinking = markers(*self.forms_by_trigger, *self.think_closers)
        starts, ends = (format.starts, format.ends) if isinstance(format, MessageFormat) else ((), ())
        # What may follow a call without being prose: first `trailers`, and then one of `followers`.
        self.trailers = (*format.end_of_turn, *format.framing, *ends)
        self.followers = (*self.forms_by_trigger, *starts)
        self.ends_draft = markers(*self.think_closers)


def _index(pairs: list[tuple[str, Form]]) -> dict[str, list[Form]]:
    index: dict[str, list[Form]] = {}
    for text, form in pairs:
        index.setdefault(text, []).append(form)
    return index


# An app may make a format for each request, so nothing built from a row's strings may outlive the row.
_compiled: WeakKeyDictionary[Format, dict[tuple[object, ...], CompiledFormat]] = WeakKeyDictionary()


def compile_format(
    format: Format, calls: bool, split: bool, has_tools: bool, repair: frozenset[RepairKind]
) -> CompiledFormat:
    options = (calls, split, has_tools, repair)
    try:
        return _compiled[format][options]
    except KeyError:
        return _compiled.setdefault(format, {}).setdefault(options, CompiledFormat(format, *options))
