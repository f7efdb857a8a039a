"""The body in which tags surround each key and each raw value."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from json.encoder import encode_basestring

from guardmw.parsers.bodies.json import read_json_arguments, write_no_arguments
from guardmw.parsers.bodies.python_text import escaped
from guardmw.parsers.bodies.raw_values import RawValue
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading, Shortcut
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.events import Arguments, MeasuredEvent
from guardmw.parsers.parameters import NOT_STRING, STRING, Parameters, Types
from guardmw.parsers.rows import CallSyntax, Spellings, check_markers, spellings
from guardmw.parsers.scanner import Run, run_of

_QUOTED_RUNS = {quote: run_of(rf"[^{quote}\n]*+") for quote in "'\""}
_ATTRIBUTE_RUN = run_of(r"[^<>\s]*+")
_KEY_IN_TAG_RUN = run_of(r"[^<>\n]*+")
_KEY_BETWEEN_TAGS_RUN = run_of(r"[^<]*+")
_GAP_RUN = run_of(r"\s{0,256}+")
_TYPE_ATTRIBUTES = {'string="true"': STRING, 'string="false"': NOT_STRING}
_SELF_CLOSING = "/>"
# Keys in which DeepSeek sometimes nests all the arguments.
_WRAPPER_KEYS = ("arguments", "input")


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

    def __post_init__(self) -> None:
        check_markers(
            key_opener=self.key_opener,
            value_closer=self.value_closer,
            name_closer=self.name_closer,
            key_closer=self.key_closer,
            value_opener=self.value_opener,
            ends_value=self.ends_value,
        )
        if not (self.key_opener and self.value_closer and self.key_closer.startswith(("<", ">"))):
            raise ValueError("key_opener and value_closer are needed, and key_closer must begin with < or >")

    @cached_property
    def _implicit_closers(self) -> tuple[str, ...]:
        return spellings(self.ends_value, self.key_opener) if self.ends_value else ()

    @cached_property
    def _value_ends(self) -> Markers:
        framed = [self.value_closer] if self.trims_newlines else []
        return Markers(self.value_closer, *("\n" + marker for marker in (*framed, *self._implicit_closers)))

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        has_body = yield from self._read_name(cursor, call, closers)
        cursor.raw.stats.depth = 1
        if not has_body:
            write_no_arguments(cursor, call)
            return
        members = _Members(cursor, call)
        while (yield from self._finds_key(cursor, closers, members)):
            yield from self._read_parameter(cursor, closers, members)
        members.close()

    def _read_name(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[bool]:
        """Start the call, and return False if its tag closes itself, as `<invoke name="a"/>` does."""
        if (yield from cursor.skip_space()) in _QUOTED_RUNS and self.name_closer == ">":
            name = yield from _read_label(cursor, _ATTRIBUTE_RUN)
        else:
            name = yield from call.read_name()
        yield from cursor.skip_space()
        ending = yield from cursor.take(cursor.markers(self.name_closer, _SELF_CLOSING if self.dsml else ""))
        if not ending and (
            self.name_closer == ">"
            or not (
                (yield from cursor.peek(cursor.markers(self.key_opener))) or (yield from cursor.peek(closers))
            )
        ):
            raise Mismatch("no arguments follow the name")
        call.start(name)
        return ending != _SELF_CLOSING

    def _finds_key(self, cursor: Cursor, closers: Markers, members: "_Members") -> Reading[bool]:
        """Consume the opener of the next key, or return False if the call is whole."""
        try:
            first = yield from cursor.skip_space()
        except Ended:
            if not cursor.cut:
                members.close()
                members.call.end()
            raise
        if (yield from cursor.take(cursor.markers(self.key_opener))):
            return True
        if self.dsml and first == "{" and members.is_empty:
            yield from members.read_json_instead(closers)
        elif not (yield from cursor.peek(closers)):
            raise Mismatch(f"expected {self.key_opener} or the end of the call")
        return False

    def _read_parameter(self, cursor: Cursor, closers: Markers, members: "_Members") -> Reading[None]:
        key, types = yield from self._read_key(cursor, members.parameters)
        search, write = self._value_ends.search, members.call.write
        if types.kinds == STRING.kinds:

            def stream(token: str) -> list[MeasuredEvent] | None:
                return None if search(token) else [Arguments(encode_basestring(token)[1:-1])]

            members.add(key, '"')
            yield from self._read_value(cursor, closers, lambda text: write(escaped(text)), stream)
            write('"')
            return
        value = RawValue()

        def hold(token: str) -> list[MeasuredEvent] | None:
            if search(token):
                return None
            value.write(token)
            return []

        yield from self._read_value(cursor, closers, value.write, hold)
        json, depth = value.as_json(types, python_words=self.python_words)
        members.add(key, json, depth, may_wrap=self.dsml and json.startswith("{"))

    def _read_key(self, cursor: Cursor, parameters: Parameters) -> Reading[tuple[str, Types]]:
        if self.value_opener:
            key = (yield from cursor.take_run(_KEY_BETWEEN_TAGS_RUN)).strip()
        else:
            key = yield from _read_label(cursor, _ATTRIBUTE_RUN if self.dsml else _KEY_IN_TAG_RUN)
        marked = None
        if self.dsml:
            yield from cursor.skip_space()
            marked = _TYPE_ATTRIBUTES.get((yield from cursor.take(cursor.markers(*_TYPE_ATTRIBUTES))))
        yield from cursor.expect(self.key_closer)
        if self.value_opener:
            yield from cursor.expect(self.value_opener)
        return key, marked or parameters.types(key) or (NOT_STRING if self.dsml else STRING)

    def _read_value(
        self, cursor: Cursor, closers: Markers, write: Callable[[str], None], shortcut: Shortcut
    ) -> Reading[None]:
        has_own_lines = (
            self.trims_newlines
            and not (yield from cursor.peek(self._value_ends))
            and (yield from cursor.take(cursor.markers("\n")))
        )
        while True:
            ending = cursor.copy_until(self._value_ends, write)
            if not ending:
                yield shortcut
            elif (
                has_own_lines
                and ending == self.value_closer
                and not (yield from self._tag_follows(cursor, closers))
            ):
                write(ending)
                cursor.at += len(ending)
            else:
                # If the closer is missing, as in `Vik\n</function>`, consume only the newline.
                cursor.at += len(ending) if ending.endswith(self.value_closer) else 1
                return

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


def _read_label(cursor: Cursor, bare: Run) -> Reading[str]:
    quote = yield from cursor.skip_space()
    if quote not in _QUOTED_RUNS:
        return (yield from cursor.take_run(bare)).rstrip()
    cursor.at += 1
    label = yield from cursor.take_run(_QUOTED_RUNS[quote])
    if not (yield from cursor.take(cursor.markers(quote))):
        raise Mismatch("a quote is not closed")
    return label


class _Members:
    """Writes the arguments object, a member at a time."""

    def __init__(self, cursor: Cursor, call: CallCandidate) -> None:
        self._cursor = cursor
        self.call = call
        self.parameters = call.parameters
        self.is_empty = True
        self._is_whole = False
        self._wrapper: tuple[str, str, int] | None = None

    def add(self, key: str, json: str, depth: int = 0, *, may_wrap: bool = False) -> None:
        if self._wrapper is not None:
            wrapper, self._wrapper = self._wrapper, None
            self._write("{", *wrapper)
        elif self.is_empty and may_wrap and self._is_wrapper(key):
            self._wrapper, self.is_empty = (key, json, depth), False
            return
        self._write("{" if self.is_empty else ",", key, json, depth)
        self.is_empty = False

    def _is_wrapper(self, key: str) -> bool:
        return key in _WRAPPER_KEYS and self.parameters.declares_any and not self.parameters.declares(key)

    def _write(self, before: str, key: str, json: str, depth: int) -> None:
        self._deepen(depth + 1)
        self.call.write(f"{before}{encode_basestring(key)}:{json}")

    def _deepen(self, depth: int) -> None:
        stats = self._cursor.raw.stats
        stats.depth = max(stats.depth, depth)

    def read_json_instead(self, closers: Markers) -> Reading[None]:
        yield from read_json_arguments(self._cursor, self.call, closers)
        self._is_whole = True

    def close(self) -> None:
        if self._wrapper is not None:
            _, json, depth = self._wrapper
            self._deepen(depth)
            self.call.write(json)
        elif not self._is_whole:
            self.call.write("{}" if self.is_empty else "}")
