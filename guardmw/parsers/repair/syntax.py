"""REPAIR=syntax for what a server's parser hands over: sloppy arguments, or a whole call in the name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from guardmw.parsers.bodies.json_values import read_arguments
from guardmw.parsers.bodies.literal import LiteralCall
from guardmw.parsers.cursor import Cursor, Markers, Mismatch
from guardmw.parsers.emitter import Emitter
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import Arguments, CallEnd, CallStart, RepairKind
from guardmw.parsers.fingerprint import fingerprint
from guardmw.parsers.parameters import Tools
from guardmw.parsers.rows import Form, Format
from guardmw.parsers.table import TOOL_CALL_FORMS

# No single step over this much keeps the GIL for long.
_SLICE_CHARACTERS = 4096

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_FORMATS = [Format("name", form) for form in (*TOOL_CALL_FORMS, Form(LiteralCall(), _OPENER, _CLOSER))]
# Each body ends with a mark of its own, so the closer that we add cannot finish a cut one.
_BODY_ENDS = ("}", "</function>", "</arg_value>", ")")


def repair_json(text: str) -> str | None:
    """The JSON object that finished arguments stand for, or None if they have no one reading."""
    try:
        return _read(text)
    except Mismatch:
        return None


def could_repair_json(start: str) -> bool:
    """Whether arguments that begin like this may turn out to have a repair."""
    try:
        _read(start)
    except Mismatch:
        return False
    return True


def _read(text: str) -> str | None:
    """None if the text stops short."""
    first, rest = _read_object(text)
    if first and rest.startswith("{"):  # a server has joined its placeholder, or a replay, to the arguments
        second, rest = _read_object(rest)
        if second and first != "{}" and fingerprint("", first) != fingerprint("", second):
            raise Mismatch("another object follows the object")
        first = second
    if rest not in ("", "}"):
        raise Mismatch("text follows the object")
    return first


def _read_object(text: str) -> tuple[str | None, str]:
    """The JSON for the object that `text` begins with, and the text after it."""
    cursor = Cursor(Markers)
    tools = Tools({}, repairs_names=False)
    emitter = Emitter(cursor, tools, split=False, measured=False, repair=frozenset({RepairKind.SYNTAX}))
    call = emitter.begin_call()
    reader = read_arguments(cursor, call)
    for start in range(0, len(text), _SLICE_CHARACTERS):
        cursor.extend(text[start : start + _SLICE_CHARACTERS])
        try:
            next(reader)
        except StopIteration:
            rest = cursor.unread + text[start + _SLICE_CHARACTERS :]
            return call.held_arguments.read().strip(), rest.strip()
        cursor.record()
    return None, ""


class InnerCall(NamedTuple):
    """What a name turned out to hold."""

    name: str
    arguments: str


def read_call_in_name(name: str, schemas: Mapping[str, Any]) -> InnerCall | None:
    """None unless all of the name is one call with arguments, and without any slip."""
    for format in _FORMATS if name.rstrip().endswith(_BODY_ENDS) else ():
        parser = FormatParser(format, schemas)
        match [*parser.feed(_OPENER + name + _CLOSER), *parser.close()]:
            case [CallStart() as start, *events, CallEnd()]:
                pieces = [event.json_fragment for event in events if isinstance(event, Arguments)]
                if len(pieces) == len(events):
                    return InnerCall(start.name, "".join(pieces)) if "".join(pieces) != "{}" else None
    return None
