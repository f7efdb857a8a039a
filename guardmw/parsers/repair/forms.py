"""The forms that a format gains with REPAIR: other spellings of its own, and calls without any marker."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from guardmw.parsers.bodies.json import JsonEnvelope
from guardmw.parsers.bodies.json_values import FENCE
from guardmw.parsers.bodies.literal import LiteralCall
from guardmw.parsers.cursor import Cursor, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.names import NAME_RUN
from guardmw.parsers.rows import Form, Format, spellings
from guardmw.parsers.table import TOOL_CALL_FORMS, XLAM_LIST_KEY

# How DeepSeek's full-width bar comes out when the model spells a special token instead of using it.
_BAR, _MISSPELT_BARS = "｜", ("|", "｜｜", "||", "‖")
# Qwen2.5-Coder answers in the tag that its prompt has around the list of tools. With `parameters`, the
# model is only quoting that list.
_TOOLS_TAG = Form(JsonEnvelope(arguments_key="arguments"), "<tools>", "</tools>", needs_declared=True)
# The commonest format, into which any model may fall if its prompt or its history shows that.
_HERMES_TAGS = replace(TOOL_CALL_FORMS[0], needs_declared=True)
_FENCES = tuple(FENCE + label for label in ("", "json", "python", "xml", "tool_call", "tool_code"))


def misspelt_forms(format: Format) -> list[Form]:
    """For `syntax`. Where one shares an opener with a form of the format, the format's own comes first."""
    forms: list[Form] = []
    for form in format.forms:
        if any(_BAR in trigger for trigger in form.triggers):
            forms += (_respelt(form, bar) for bar in _MISSPELT_BARS)
        if form.opener and form.closer and not (form.needs_declared or form.needs_list):
            forms += (
                replace(sibling, opener=form.opener, closer=form.closer, needs_opener=True, ids=form.ids)
                for sibling in TOOL_CALL_FORMS
                if sibling.body is not form.body
                and (sibling.body.leads or sibling.call_opener or _is_xml(form))
            )
    return [*forms, _TOOLS_TAG] if any(map(_is_xml, format.forms)) else forms


def borrowed_forms(format: Format) -> list[Form]:
    """For `syntax`, where the result is valid: Hermes's tags in any format, and Python in any tags."""
    has_hermes_tags = any("<tool_call>" in form.openers for form in format.forms)
    hermes = [_HERMES_TAGS] if format.forms and not has_hermes_tags else []
    pythonic = {form.opener for form in format.forms if form.body.chains and not form.body.leads}
    tags = {
        form.opener: form
        for form in (*format.forms, *hermes)
        if form.opener and form.closer and form.opener not in pythonic and "`" not in "".join(form.openers)
    }
    return hermes + [
        Form(DECLARED_CALL, form.opener, form.closer, needs_declared=True, ids=form.ids)
        for form in tags.values()
    ]


def _is_xml(form: Form) -> bool:
    return "<tool_call>" in spellings(form.opener)


def _respelt(row: Any, bar: str) -> Any:
    if isinstance(row, str):
        return row.replace(_BAR, bar)
    if isinstance(row, tuple):
        return tuple(_respelt(item, bar) for item in row)
    if is_dataclass(row) and not isinstance(row, type):
        return replace(row, **{field.name: _respelt(getattr(row, field.name), bar) for field in fields(row)})
    return row


class _DeclaredCall(LiteralCall):
    """Any word may begin a Python call, so prose is held only while it spells a declared name."""

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        while (word := NAME_RUN(cursor.text, cursor.at)).end() == len(cursor.text):
            if not call.tools.any_name_starts_with(word[0]):
                break
            yield None
        if word[0] not in call.tools or not cursor.text.startswith("(", word.end()):
            raise Mismatch("the name is not a tool's")
        yield from super().read(cursor, call, closers)


DECLARED_CALL = _DeclaredCall()


def unmarked_forms(format: Format, fenced: bool) -> list[Form]:
    """For `unmarked`: JSON as the format's own envelope has it, and Python."""
    envelopes = (form.body for form in format.forms if isinstance(form.body, JsonEnvelope))
    bodies = JsonEnvelope() if format.name == "auto" else next(envelopes, JsonEnvelope()), DECLARED_CALL
    opener, closer = (_FENCES, FENCE) if fenced else ((), ())
    ids = format.forms[0].ids
    return [
        Form(body, opener, closer, needs_declared=True, unmarked="{[", ids=ids, list_key=XLAM_LIST_KEY)
        for body in bodies
    ]
