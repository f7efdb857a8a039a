"""The body in which each argument is an element named after its key, and elements nest."""

import re
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import TypeAlias

from guardmw.parsers.bodies.raw_values import RawValue
from guardmw.parsers.bodies.tag_slips import refuse_more_arguments
from guardmw.parsers.bodies.tags import ATTRIBUTE_RUN, KEY_IN_TAG_RUN, read_label
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.lookahead import SPACE, WORD
from guardmw.parsers.parameters import STRING, Parameters
from guardmw.parsers.quotations import RawSyntax
from guardmw.parsers.rows import CallSyntax

# JSON in nested pieces, which are joined once at the end so that depth adds nothing to the cost.
_Pieces: TypeAlias = "str | list[_Pieces]"

_ITEM = "item"
_EMPTY = {"array": ("[]", 1), "object": ("{}", 1), "null": ("null", 0)}


@dataclass(frozen=True)
class NestedElements(CallSyntax):
    """`"tide_at"><ports><item>Vik</item></ports>`, with `prefix` before every tag.

    The schema types each leaf, and tells arrays from objects. The arguments go out in one piece at the end,
    since a name that comes again makes a list.
    """

    prefix: str

    @property
    def raw_syntax(self) -> RawSyntax:
        last_closer = f"{re.escape(self.prefix)}</(?!invoke>|tool_call>){WORD}>"
        return RawSyntax(self.prefix[:1] or "<", f"[\"']?+>{SPACE}", last_closer)

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        name = yield from read_label(cursor, ATTRIBUTE_RUN)
        yield from cursor.expect(">")
        call.start(name)
        cursor.raw.stats.depth = 1
        arguments = _Element("", call.parameters, is_array=False)
        while True:
            try:
                yield from cursor.skip_space()
            except Ended:  # after a normal stop, only the call's closer may be missing
                if not (cursor.cut or call.parameters.requires_more_than(arguments.children)):
                    call.write(_joined(arguments.json()))
                    call.end()
                raise
            if (yield from cursor.peek(closers)):
                break
            call.has_raw_text = True
            yield from self._read_argument(cursor, arguments)
        other_tags = (self.prefix + "</", *call.openers)
        yield from refuse_more_arguments(cursor, closers, self.prefix + "<", *other_tags)
        call.write(_joined(arguments.json()))

    def _read_argument(self, cursor: Cursor, arguments: "_Element") -> Reading[None]:
        open, stats, tags = [arguments], cursor.raw.stats, cursor.markers(self.prefix)
        while True:
            yield from cursor.expect(self.prefix + "<")
            tag = yield from cursor.take_run(KEY_IN_TAG_RUN)
            yield from cursor.expect(">")
            if not tag.startswith("/"):
                stats.depth = max(stats.depth, len(open))
                open.append(open[-1].begin_child(tag))
                while not cursor.copy_until(tags, open[-1].text.write):
                    yield open[-1].text.shortcut(tags)
                continue
            element = open.pop()
            if tag[1:] != element.tag or not open:
                raise Mismatch("a closing tag does not match")
            json, depth = element.value()
            stats.depth = max(stats.depth, len(open) + depth)
            open[-1].add(element.tag, json)
            if open[-1] is arguments:
                return


class _Element:
    """An open element. Its first child decides whether it is an array."""

    def __init__(self, tag: str, schema: Parameters | None, is_array: bool | None = None) -> None:
        self.tag = tag
        self.text = RawValue()
        self._schema = schema
        self._types = schema.own_types if schema else None
        self._is_array = is_array
        self.children: dict[str, list[_Pieces]] = {}  # an array has all under one key

    def begin_child(self, tag: str) -> "_Element":
        if self._is_array is None:
            if not self.text.is_blank:
                raise Mismatch("an element has both text and children")
            kinds = self._types.kinds if self._types else {"array", "object"}
            self._is_array = "array" in kinds and (tag == _ITEM or "object" not in kinds)
        if self._schema is None:
            return _Element(tag, None)
        place = len(self.children.get(_ITEM, ()))
        return _Element(tag, self._schema.item(place) if self._is_array else self._schema.member(tag))

    def add(self, tag: str, json: _Pieces) -> None:
        self.children.setdefault(_ITEM if self._is_array else tag, []).append(json)

    def value(self) -> tuple[_Pieces, int]:
        """Its JSON, and the depth of that if it is a leaf."""
        if self._is_array is not None:
            return self.json(), 0
        types = self._types or STRING
        empty = next((value for kind, value in _EMPTY.items() if kind in types.kinds), None)
        if empty and "string" not in types.kinds and self.text.is_blank:
            return empty
        return self.text.as_json(types, python_words=False)

    def json(self) -> _Pieces:
        if self._is_array:
            return _listed("[", self.children[_ITEM], "]")
        members: list[_Pieces] = [
            [f"{encode_basestring(key)}:", values[0] if len(values) == 1 else _listed("[", values, "]")]
            for key, values in self.children.items()
        ]
        return _listed("{", members, "}")


def _listed(opener: str, items: list[_Pieces], closer: str) -> _Pieces:
    return [opener, *[piece for item in items for piece in (",", item)][1:], closer]


def _joined(pieces: _Pieces) -> str:
    texts, waiting = [], [pieces]
    while waiting:
        if isinstance(piece := waiting.pop(), str):
            texts.append(piece)
        else:
            waiting += reversed(piece)
    return "".join(texts)
