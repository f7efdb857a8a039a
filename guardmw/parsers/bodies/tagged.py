"""The body in which tags surround each key and each raw value."""

import re
from dataclasses import dataclass
from functools import cached_property
from json.encoder import encode_basestring

from guardmw.parsers.bodies.json_values import write_no_arguments
from guardmw.parsers.bodies.members import Members
from guardmw.parsers.bodies.python_text import escaped
from guardmw.parsers.bodies.raw_values import RawValue
from guardmw.parsers.bodies.tag_slips import TagSlips, glued_key, refuse_more_arguments
from guardmw.parsers.bodies.tagged_value import CDATA_OPENER, CData, TaggedValue
from guardmw.parsers.bodies.tags import (
    ATTRIBUTE_RUN,
    KEY_IN_TAG_RUN,
    QUOTED_RUNS,
    Tags,
    read_attributes,
    read_label,
    without_entities,
)
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.events import Arguments, MeasuredEvent
from guardmw.parsers.lookahead import SPACE, Lookahead, Scout, take_after_space
from guardmw.parsers.parameters import NOT_STRING, STRING, Types, types_named
from guardmw.parsers.quotations import RawSyntax, any_of
from guardmw.parsers.rows import CallSyntax
from guardmw.parsers.scanner import run_of

_KEY_BETWEEN_TAGS_RUN = run_of(r"[^<]*+")
_UNCLOSED_LINE = Lookahead((r"\n", SPACE, "[^>]"))
_SELF_CLOSING = "/>"


@dataclass(frozen=True)
class TaggedValues(Tags, CallSyntax):
    """`NAME name_closer (key_opener KEY key_closer value_opener VALUE value_closer)*`, up to a closer.

    A name or a key inside a tag may be quoted. Values are typed by the tool's schema.
    """

    @property
    def raw_syntax(self) -> RawSyntax:
        closer, opener = re.escape(self.value_closer), f"{re.escape(self.key_opener)}(?P<key>)"
        if self.value_opener:
            value_opener, key_closer = re.escape(self.value_opener), re.escape(self.key_closer)
            type_tag = "[^<]{0,64}+".join(map(re.escape, self.type_tags))
            opener += f"(?:[^<]{{0,256}}+{key_closer}{SPACE}(?:{type_tag}{SPACE})?{value_opener})?+"
            opener += f"|{value_opener}"
        elif self.value_closer.startswith("</"):  # an XML file may have elements of the same name
            opener += rf"|<{re.escape(self.value_closer[2:-1])}(?=[\s>])(?![^<>]{{0,256}}/>)"
        attributes = r"""(?:["'][^<>\n]{0,64}+)?+"""
        after_name = f"{attributes}{SPACE}{any_of([self.name_closer])}?+{SPACE}"
        initials = "<" + self.key_opener[0] + self.value_opener[:1] + self.value_closer[0]
        return RawSyntax(initials, after_name, closer, f"(?:{opener})", closer)

    @cached_property
    def slips(self) -> TagSlips:
        return TagSlips(self)

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        if (yield from self._read_name(cursor, call, closers)):
            yield from self.read_values(cursor, call, closers)
        else:
            write_no_arguments(cursor, call)

    def read_values(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        cursor.raw.stats.depth = 1
        members = Members(cursor, call)
        while (yield from self._finds_key(cursor, closers, members)):
            yield from self._read_parameter(cursor, closers, members)
        members.close()

    def _read_name(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[bool]:
        """Start the call, and return False if its tag closes itself, as `<invoke name="a"/>` does."""
        if (yield from cursor.skip_space()) in QUOTED_RUNS and (self.name_closer == ">" or self.attributes):
            name = yield from read_label(cursor, ATTRIBUTE_RUN)
        else:
            scout = Scout(cursor)
            yield from scout.take(cursor.markers(self.name_closer))
            if (yield from scout.take(cursor.markers(self.key_opener))):
                call.commit_if_marked()  # the name is missing, which is to be reported
            name = yield from call.read_name()
            if call.repairs_syntax and self.value_opener and (key := glued_key(name, call)):
                cursor.rewind(key)
                name = name.removesuffix(key)
        if self.attributes:
            name = without_entities(name)
            yield from read_attributes(cursor)
        yield from cursor.skip_space()
        ending = yield from cursor.take(cursor.markers(self.name_closer, _SELF_CLOSING if self.dsml else ""))
        after_name = cursor.markers(self.key_opener, *closers.texts)
        if not ending and (self.name_closer == ">" or not (yield from cursor.peek(after_name))):
            is_next = cursor.text[cursor.at] in "<{" or (yield from self.slips.unopened_key(cursor))[0]
            if not (is_next and call.is_declared(name)):
                raise Mismatch("no arguments follow the name")
            call.repair("no arguments follow the name")
        if call.slips and not call.is_declared(name) and (yield from cursor.peek(closers)):
            raise Mismatch("a word in tags is no call")
        call.start(name)
        return ending != _SELF_CLOSING

    def _finds_key(self, cursor: Cursor, closers: Markers, members: Members) -> Reading[bool]:
        """Consume the opener of the next key, or return False if the call is whole."""
        call, cause = members.call, f"expected {self.key_opener} or the end of the call"
        while True:
            try:
                first = yield from cursor.skip_space()
            except Ended:
                if not cursor.cut and members.may_be_all:
                    members.close()
                    call.end()
                raise
            if (yield from cursor.take(cursor.markers(self.key_opener))):
                return True
            if first == "{" and not members.keys:
                if not self.dsml:
                    call.repair(cause)
                yield from members.read_json_instead(closers)
                return False
            if (yield from cursor.peek(closers)):
                yield from refuse_more_arguments(cursor, closers, self.key_opener)
                return False
            if not (yield from cursor.peek(cursor.markers(self.value_closer))):
                break
            call.repair(cause)
            cursor.at += len(self.value_closer)
        key, wrong_opener = yield from self.slips.unopened_key(cursor)
        if not members.parameters.declares(key):
            raise Mismatch(cause)
        call.repair(cause)
        cursor.at += wrong_opener
        return True

    def _read_parameter(self, cursor: Cursor, closers: Markers, members: Members) -> Reading[None]:
        call = members.call
        key, types = yield from self._read_key(cursor, call)
        # Only where a value begins on a new line can the same tag again not be its text.
        may_be_doubled = key and self.trims_newlines and self.ends_value
        if may_be_doubled and (yield from self.slips.next_key(cursor)) == key:
            call.repair("a key's tag is doubled")
            cursor.at += len(self.key_opener)
            key, types = yield from self._read_key(cursor, call)
        if key in members.keys and (self.refuses_repeats or call.slips):
            raise Mismatch("a key comes twice")
        in_cdata = self.cdata and (yield from take_after_space(cursor, CDATA_OPENER))
        reader = (CData if in_cdata else TaggedValue)(self.slips, cursor, call, closers, key, types)
        search, write, may_wrap = reader.ends.search, call.write, self.dsml and members.may_be_wrapper(key)
        if (types.kinds == STRING.kinds or (in_cdata and "string" in types.kinds)) and not may_wrap:

            def stream(token: str) -> list[MeasuredEvent] | None:
                return None if search(token) else [Arguments(encode_basestring(token)[1:-1])]

            members.add(key, '"')
            call.take_back(escaped((yield from reader.read(lambda text: write(escaped(text)), stream))))
            write('"')
            return
        value = RawValue()
        if tags := (yield from reader.read(value.write, value.shortcut(reader.ends))):
            value.take_back(tags)
        typed = value.as_json(types, python_words=self.python_words)
        if may_wrap and (contents := value.as_json(NOT_STRING, python_words=False))[0].startswith("{"):
            members.add_wrapper(key, typed, contents)
        else:
            members.add(key, *typed)

    def _read_key(self, cursor: Cursor, call: CallCandidate) -> Reading[tuple[str, Types]]:
        parameters, marked = call.parameters, None
        if self.value_opener:
            if self.key_opener[0] == "<" and (yield from cursor.take(cursor.markers(self.key_opener))):
                call.repair("a key's opener is doubled")
            key = (yield from cursor.take_run(_KEY_BETWEEN_TAGS_RUN)).strip()
        else:
            key = yield from read_label(cursor, ATTRIBUTE_RUN if self.has_attributes else KEY_IN_TAG_RUN)
        if self.has_attributes:
            key = without_entities(key) if self.attributes else key
            marked = _types_by_attributes((yield from read_attributes(cursor)))
        if not (yield from cursor.take(cursor.markers(self.key_closer))):
            yield from self._close_key(cursor, call, key)
        types = marked or parameters.types(key)
        if self.type_tags:
            types = yield from self._read_type_tag(cursor, types)
        if self.value_opener:
            yield from self._open_value(cursor, call)
        return key, types or (NOT_STRING if self.dsml else STRING)

    def _close_key(self, cursor: Cursor, call: CallCandidate, key: str) -> Reading[None]:
        """The key's closer is not at the cursor. That of a declared key may be lost or wrong."""
        cause, is_declared = f"expected {self.key_closer}", call.parameters.declares(key)
        if is_declared and self.trims_newlines and (yield from _UNCLOSED_LINE.peek(cursor)):
            call.repair(cause)
            return
        found = is_declared and self.value_opener and (yield from self.slips.unclosed_key.peek(cursor))
        if found:
            call.repair(cause)
            cursor.at = found.end() - len(self.value_opener)
        else:
            yield from cursor.expect(self.key_closer)

    def _read_type_tag(self, cursor: Cursor, by_schema: Types | None) -> Reading[Types | None]:
        """The tag decides only where the schema is silent, or permits its type among others."""
        opener, closer = self.type_tags
        yield from cursor.skip_space()
        if not (yield from cursor.take(cursor.markers(opener))):
            return by_schema
        name = yield from cursor.take_run(_KEY_BETWEEN_TAGS_RUN)
        yield from cursor.expect(closer)
        tagged = types_named(name.partition("[")[0].strip())
        return tagged if tagged and (by_schema is None or tagged.kinds <= by_schema.kinds) else by_schema

    def _open_value(self, cursor: Cursor, call: CallCandidate) -> Reading[None]:
        cause = f"expected {self.value_opener}"
        yield from cursor.skip_space()
        if (yield from cursor.peek(cursor.markers(self.key_closer))):
            call.repair(cause)
            cursor.at += len(self.key_closer)
            yield from cursor.skip_space()
        if not (yield from cursor.take(cursor.markers(self.value_opener))):
            # A `<` begins a misspelt opener, or a tag of the value's own.
            if cursor.text[cursor.at] == "<" or (yield from self.slips.damaged_opener.peek(cursor)):
                raise Mismatch(cause)
            call.repair(cause)


def _types_by_attributes(attributes: dict[str, str]) -> Types | None:
    if "type" in attributes:
        return STRING if attributes["type"] == "string" else NOT_STRING
    return {"true": STRING, "false": NOT_STRING}.get(attributes.get("string", ""))
