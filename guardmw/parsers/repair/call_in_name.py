"""REPAIR=syntax for a call that a server's parser could not split, and left whole in the name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from guardmw.parsers.bodies.literal import LiteralCall
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import Arguments, CallEnd, CallStart
from guardmw.parsers.rows import Form, Format
from guardmw.parsers.table import TOOL_CALL_FORMS

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_FORMATS = [Format("name", form) for form in (*TOOL_CALL_FORMS, Form(LiteralCall(), _OPENER, _CLOSER))]
# Each body ends with a mark of its own, so the closer that we add cannot finish a cut one.
_BODY_ENDS = ("}", "</function>", "</arg_value>", ")")


class InnerCall(NamedTuple):
    """What a name turned out to hold."""

    name: str
    arguments: str


def read_call_in_name(name: str, schemas: Mapping[str, Any]) -> InnerCall | None:
    """None unless all of the name is one call with arguments, and without any slip."""
    for format in _FORMATS if name.rstrip().endswith(_BODY_ENDS) else ():
        parser = FormatParser(format, schemas)
        match [*parser.feed(_OPENER + name + _CLOSER), *parser.close()]:
            case [CallStart() as start, *pieces, CallEnd()] if all(
                isinstance(piece, Arguments) for piece in pieces
            ):
                arguments = "".join(piece.json_fragment for piece in pieces if isinstance(piece, Arguments))
                return InnerCall(start.name, arguments) if arguments != "{}" else None
    return None
