"""The body in which tags surround each key and each raw value."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from json.encoder import encode_basestring

from guardmw.parsers.bodies.json_values import write_no_arguments
from guardmw.parsers.bodies.members import Members
from guardmw.parsers.bodies.python_text import escaped
from guardmw.parsers.bodies.raw_values import RawValue
from guardmw.parsers.bodies.tag_slips import (
    TAG_BYTES,
    TagSlips,
    another_call_follows,
    glued_key,
    trailing_closers,
)
from guardmw.parsers.bodies.tags import (
    ATTRIBUTE_RUN,
    KEY_IN_TAG_RUN,
    QUOTED_RUNS,
    read_attributes,
    read_label,
    without_entities,
)
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading, Shortcut
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.events import Arguments, MeasuredEvent
from guardmw.parsers.lookahead import SPACE, Lookahead
from guardmw.parsers.parameters import NOT_STRING, STRING, Types, types_named
from guardmw.parsers.repair.kinds import RepairKind
from guardmw.parsers.rows import CallSyntax, Spellings, check_markers, spellings
from guardmw.parsers.scanner import run_of

_KEY_BETWEEN_TAGS_RUN = run_of(r"[^<]*+")
_GAP_RUN = run_of(r"\s{0,256}+")
_UNCLOSED_LINE = Lookahead((r"\n", SPACE, "[^>]"))
_SELF_CLOSING = "/>"
_CDATA_OPENER, _CDATA_CLOSER = "<![CDATA[", "]]>"


@dataclass(frozen=True)
class TaggedValues(CallSyntax):
    """`NAME name_closer (key_opener KEY key_closer value_opener VALUE value_closer)*`, up to a closer.

    A name or a key inside a tag may be quoted. Values are typed by the tool's schema.
    """

    key_opener: str
    value_closer: str
    _: KW_ONLY
    name_closer: str = ">"
    key_closer: str = ">"
    value_opener: str = ""
    # Whether one newline at each end of a value is framing.
    trims_newlines: bool = False
    # Markers that, like `key_opener`, end a value whose closer is missing if they begin a line.
    ends_value: Spellings = ()
    # Whether the template writes `True`, `False` and `None`.
    python_words: bool = False
    # Whether this is DSML, where a `string` attribute gives the type.
    dsml: bool = False
    # Whether attributes follow a name or a key, as in XML, and `type` gives the type.
    attributes: bool = False
    # The opener and the closer of a type that may stand between a key and its value.
    type_tags: tuple[str, ...] = ()
    # Whether a value may be wrapped in CDATA.
    cdata: bool = False
    # With `trims_newlines`: whether a value that starts on its tag's line keeps its last newline.
    inline_values: bool = False
    refuses_repeats: bool = False

    def __post_init__(self) -> None:
        check_markers(
            key_opener=self.key_opener,
            value_closer=self.value_closer,
            name_closer=self.name_closer,
            key_closer=self.key_closer,
            value_opener=self.value_opener,
            ends_value=self.ends_value,
            type_tags=self.type_tags,
        )
        if not isinstance(self.type_tags, tuple) or len(self.type_tags) not in (0, 2):
            raise ValueError("type_tags must be an opener and a closer")
        if not (self.key_opener and self.value_closer and self.key_closer.startswith(("<", ">"))):
            raise ValueError("key_opener and value_closer are needed, and key_closer must begin with < or >")

    @cached_property
    def _implicit_closers(self) -> tuple[str, ...]:
        return spellings(self.ends_value, self.key_opener) if self.ends_value else ()

    @cached_property
    def _value_ends(self) -> Markers:
        framed = [self.value_closer] if self.trims_newlines else []
        on_new_lines = ("\n" + marker for marker in (*framed, *self._implicit_closers))
        return Markers(self.value_closer, self.key_opener, *on_new_lines)

    def _ends(self, cursor: Cursor, closers: Markers) -> Markers:
        """All that may end a value."""
        return cursor.markers(*self._value_ends.texts, *closers.texts)

    @property
    def _has_attributes(self) -> bool:
        return self.dsml or self.attributes

    @cached_property
    def _slips(self) -> TagSlips:
        return TagSlips(self.key_opener, self.key_closer, self.value_opener, self.value_closer)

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
            name = yield from call.read_name()
            if call.mends_syntax and self.value_opener and (key := glued_key(name, call)):
                cursor.rewind(key)
                name = name.removesuffix(key)
        if self.attributes:
            name = without_entities(name)
            yield from read_attributes(cursor)
        yield from cursor.skip_space()
        ending = yield from cursor.take(cursor.markers(self.name_closer, _SELF_CLOSING if self.dsml else ""))
        if not ending and (
            self.name_closer == ">"
            or not (
                (yield from cursor.peek(cursor.markers(self.key_opener))) or (yield from cursor.peek(closers))
            )
        ):
            is_next = cursor.text[cursor.at] in "<{" or (yield from self._slips.unopened_key(cursor))[0]
            if not (is_next and call.is_declared(name)):
                raise Mismatch("no arguments follow the name")
            call.mend("no arguments follow the name")
        call.start(name)
        return ending != _SELF_CLOSING

    def _finds_key(self, cursor: Cursor, closers: Markers, members: Members) -> Reading[bool]:
        """Consume the opener of the next key, or return False if the call is whole."""
        call, cause = members.call, f"expected {self.key_opener} or the end of the call"
        while True:
            try:
                first = yield from cursor.skip_space()
            except Ended:
                if not cursor.cut:
                    members.close()
                    call.end()
                raise
            if (yield from cursor.take(cursor.markers(self.key_opener))):
                return True
            if first == "{" and not members.keys:
                if not self.dsml:
                    call.mend(cause)
                yield from members.read_json_instead(closers)
                return False
            if (yield from cursor.peek(closers)):
                return False
            if not (yield from cursor.peek(cursor.markers(self.value_closer))):
                break
            call.mend(cause)
            cursor.at += len(self.value_closer)
        key, wrong_opener = yield from self._slips.unopened_key(cursor)
        if not members.parameters.declares(key):
            raise Mismatch(cause)
        call.mend(cause)
        cursor.at += wrong_opener
        return True

    def _read_parameter(self, cursor: Cursor, closers: Markers, members: Members) -> Reading[None]:
        call = members.call
        key, types = yield from self._read_key(cursor, call)
        if self.refuses_repeats and key in members.keys:
            raise Mismatch("a key comes twice")
        in_cdata = self.cdata and bool((yield from cursor.take(cursor.markers(_CDATA_OPENER))))
        ends = cursor.markers(_CDATA_CLOSER + self.value_closer) if in_cdata else self._ends(cursor, closers)
        search, write, may_wrap = ends.search, call.write, self.dsml and members.may_be_wrapper(key)

        def read_value(write: Callable[[str], None], shortcut: Shortcut) -> Reading[str]:
            if in_cdata:
                return _read_cdata(cursor, ends, write, shortcut)
            return self._read_value(cursor, call, closers, key, write, shortcut)

        if (types.kinds == STRING.kinds or (in_cdata and "string" in types.kinds)) and not may_wrap:

            def stream(token: str) -> list[MeasuredEvent] | None:
                return None if search(token) else [Arguments(encode_basestring(token)[1:-1])]

            members.add(key, '"')
            call.take_back(escaped((yield from read_value(lambda text: write(escaped(text)), stream))))
            write('"')
            return
        value = RawValue()

        def hold(token: str) -> list[MeasuredEvent] | None:
            if search(token):
                return None
            value.write(token)
            return []

        if tags := (yield from read_value(value.write, hold)):
            value.take_back(tags)
        typed = value.as_json(types, python_words=self.python_words)
        if may_wrap and (contents := value.as_json(NOT_STRING, python_words=False))[0].startswith("{"):
            members.add_wrapper(key, typed, contents)
        else:
            members.add(key, *typed)

    def _read_key(self, cursor: Cursor, call: CallCandidate) -> Reading[tuple[str, Types]]:
        parameters, marked = call.parameters, None
        if self.value_opener:
            key = (yield from cursor.take_run(_KEY_BETWEEN_TAGS_RUN)).strip()
        else:
            key = yield from read_label(cursor, ATTRIBUTE_RUN if self._has_attributes else KEY_IN_TAG_RUN)
        if self._has_attributes:
            key = without_entities(key) if self.attributes else key
            marked = _types_by_attributes((yield from read_attributes(cursor)))
        if self.trims_newlines and (yield from _UNCLOSED_LINE.peek(cursor)) and parameters.declares(key):
            call.mend(f"expected {self.key_closer}")
        else:
            yield from cursor.expect(self.key_closer)
        types = marked or parameters.types(key)
        if self.type_tags:
            types = yield from self._read_type_tag(cursor, types)
        if self.value_opener:
            yield from self._open_value(cursor, call)
        return key, types or (NOT_STRING if self.dsml else STRING)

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
            call.mend(cause)
            cursor.at += len(self.key_closer)
            yield from cursor.skip_space()
        if not (yield from cursor.take(cursor.markers(self.value_opener))):
            if cursor.text[cursor.at] == "<":  # a misspelt opener, or the value's own
                raise Mismatch(cause)
            call.mend(cause)

    def _read_value(
        self,
        cursor: Cursor,
        call: CallCandidate,
        closers: Markers,
        key: str,
        write: Callable[[str], None],
        shortcut: Shortcut,
    ) -> Reading[str]:
        """Write a value. Return the end of what was written, if that turned out to be tags."""
        has_own_lines = (
            self.trims_newlines
            and not (yield from cursor.peek(self._value_ends))
            and (yield from cursor.take(cursor.markers("\n")))
        )
        start, cause = cursor.recorded.size, f"expected {self.value_closer}"
        ends, after_name = self._ends(cursor, closers), (self.name_closer, self.key_opener)

        def written(at_most: float = math.inf) -> str:
            return cursor.recorded.tail(int(min(cursor.recorded.size - start, at_most)))

        while True:
            ending = cursor.copy_until(ends, write)
            if not ending:
                try:
                    yield shortcut
                except Ended:
                    if cursor.cut or not self._stops_at_closers(written() + cursor.unread, call, closers):
                        raise
                    write(cursor.unread)
                    cursor.at = len(cursor.text)
                    return self._tags_at_end(written(), key, trailing_closers(written(), closers))
            elif ending.endswith(self.value_closer):
                is_data = (
                    has_own_lines
                    and ending == self.value_closer
                    and not (yield from self._tag_follows(cursor, closers))
                )
                cursor.at += len(ending)
                if not is_data:
                    write("\n" if self.inline_values and not has_own_lines and ending[0] == "\n" else "")
                    return ""
                write(ending)
            elif ending in closers.texts:
                if (yield from another_call_follows(cursor, call, closers, after_name)):
                    raise Mismatch(cause)
                write(ending)
                cursor.at += len(ending)
            elif ending != self.key_opener:
                # The closer is missing, as in `Vik\n</function>`, or misspelt.
                if tags := self._tags_at_end(written(), key):
                    call.mend(cause)
                cursor.at += 1
                return tags
            elif (next_key := (yield from self._slips.next_key(cursor))) and (
                self._has_attributes
                or self._slips.misspelt_closer(written(TAG_BYTES), key)
                or (not self.ends_value and next_key != key and call.parameters.declares(next_key))
            ):
                value = written()
                # Where tags have attributes they are special tokens, which no value holds.
                if not self._has_attributes or self._tags_at_end(value, key):
                    call.mend(cause)
                if closers.search(value.removesuffix("<")):
                    raise Mismatch(cause)  # the key belongs to the next call
                return self._tags_at_end(value, key) or value[len(value.removesuffix("\n")) :]
            else:
                write(ending)
                cursor.at += len(ending)

    def _stops_at_closers(self, value: str, call: CallCandidate, closers: Markers) -> bool:
        """Whether a value that was open at a normal stop ends with its call's closers, and may be mended."""
        if self.key_opener in value or not trailing_closers(value, closers):
            return False
        call.note_slip(RepairKind.SYNTAX)
        return call.mends_syntax

    def _tags_at_end(self, value: str, key: str, closers: str = "") -> str:
        """The call's `closers` and a misspelt closer of the value, with the newline before them."""
        rest = value.removesuffix(closers)
        tags = self._slips.misspelt_closer(rest, key) + closers
        is_framing = self.trims_newlines or tags == closers
        return "\n" + tags if tags and is_framing and value.endswith("\n" + tags) else tags

    def _tag_follows(self, cursor: Cursor, closers: Markers) -> Reading[bool]:
        """Whether the value's closer, which is at the cursor, is followed by a tag or a normal stop."""
        for tags in (cursor.markers(self.key_opener), closers):
            while True:
                after = _GAP_RUN(cursor.text, cursor.at + len(self.value_closer)).end()
                if (tag := cursor.marker_at(after, tags)) is not None:
                    break
                try:
                    yield None
                except Ended:
                    if cursor.cut or after < len(cursor.text):
                        raise
                    return True
            if tag:
                return True
        return False


def _types_by_attributes(attributes: dict[str, str]) -> Types | None:
    if "type" in attributes:
        return STRING if attributes["type"] == "string" else NOT_STRING
    return {"true": STRING, "false": NOT_STRING}.get(attributes.get("string", ""))


def _read_cdata(
    cursor: Cursor, ends: Markers, write: Callable[[str], None], shortcut: Shortcut
) -> Reading[str]:
    while not (ending := cursor.copy_until(ends, write)):
        yield shortcut
    cursor.at += len(ending)
    return ""
