"""The two bodies whose arguments are JSON, which is forwarded as it stands."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from guardmw.buffer import TextBuffer
from guardmw.parsers.bodies.literal import read_literal
from guardmw.parsers.bodies.scalars import PythonTranscoder
from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Cursor, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.events import Arguments, MeasuredEvent
from guardmw.parsers.names import NAME_RUN
from guardmw.parsers.rows import CallSyntax, Spellings, check_markers, spellings
from guardmw.parsers.scanner import InvalidJSON, ObjectScanner, ValueScanner, run_of

_Write = Callable[[str], None]

# The longest spelling of a name: quotes, and a pair of \u escapes for each character.
_MAX_QUOTED_NAME = 2 + 12 * MAX_NAME_CHARACTERS
# What may come before the name when no marker says that this is a call.
_HARMLESS_KEYS = ("type", "id", "tool_call_id")
# `"type": "function"` belongs to the envelope, even if the tool has a parameter named `type`.
_OWN_VALUES = {"type": re.compile('"function"'), "id": re.compile('"(?:call|chatcmpl-tool)[-_].*')}
_MISTRAL_OWN_VALUES = _OWN_VALUES | {"id": re.compile('".*')}
# Members other than the name and arguments, whose keys are kept to the end. Real envelopes have a few.
_MAX_EXTRA_MEMBERS = 64
# String content up to an escape, or a surrogate pair of them, that is not yet whole.
_WHOLE_ESCAPES = run_of(
    r'(?>(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])....'
    r"|\\u....\\u[dD][c-fC-F]..|\\u....(?=[^\\]|\\[^u]|\\u(?![dD][c-fC-F])..))*)"
)


def _read_json(cursor: Cursor, write: _Write, *, is_arguments: bool = False) -> Reading[None]:
    """Consume one JSON value. Only the arguments themselves count toward depth and have a shortcut."""
    scanner = ValueScanner(cursor.raw.stats, measures_depth=is_arguments)
    scanned: int | None = None  # how far the shortcut got in a token that it then declined

    def shortcut(token: str) -> list[MeasuredEvent] | None:
        nonlocal scanned
        if scanner.in_string and '"' not in token and "\\" not in token and token.isprintable():
            return [Arguments(token)]
        stop = scanner.scan(token)
        if stop < len(token) or scanner.done:
            scanned = stop
            return None
        return [Arguments(token)]

    while True:
        stop = scanner.scan(cursor.text, cursor.at) if scanned is None else scanned
        scanned = None
        piece, cursor.at = scanner.mend(cursor.text, cursor.at, stop)
        write(piece)
        if scanner.done:
            return
        if cursor.at < len(cursor.text):
            raise Mismatch(scanner.fault(cursor.text[cursor.at]))
        yield shortcut if is_arguments else None


def read_json_arguments(cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
    """Consume a JSON object. A closer in its place shows that there are no arguments."""
    if (yield from cursor.skip_space()) == "{":
        yield from _read_json(cursor, call.write, is_arguments=True)
    elif (yield from cursor.peek(closers)):
        write_no_arguments(cursor, call)
    else:
        raise Mismatch("the arguments are not an object")


def write_no_arguments(cursor: Cursor, call: CallCandidate) -> None:
    cursor.raw.stats.depth = 1
    call.write("{}")


def _read_quoted_arguments(cursor: Cursor, call: CallCandidate) -> Reading[None]:
    r"""Consume a JSON string that holds the object, as in `"arguments": "{\"days\": 2}"`."""
    scanner = ObjectScanner(cursor.raw.stats)
    pending, fault = "", ""
    opened = False
    # Sent at the end, because how much comes before a fault depends on the chunking.
    arguments = TextBuffer()

    def unquote(piece: str) -> None:
        nonlocal pending, opened, fault
        pending, opened = pending + (piece if opened else piece[1:]), True
        whole = _WHOLE_ESCAPES(pending, 0).end()
        decoded, pending = json.loads(f'"{pending[:whole]}"'), pending[whole:]
        try:
            if not fault:
                arguments.write(scanner.feed(decoded))
        except InvalidJSON as error:
            fault = str(error)

    yield from _read_json(cursor, unquote)
    if fault or (scanner.started and not scanner.done):
        raise Mismatch(fault or "the quoted arguments stop short")
    if scanner.started:
        call.write(arguments.read())
    else:
        write_no_arguments(cursor, call)


@dataclass(frozen=True)
class JsonEnvelope(CallSyntax):
    """`{"name": "tide_at", "arguments": {"port": "Vik"}}`, with the members in any order."""

    name_key: Spellings = "name"
    arguments_key: Spellings = ("arguments", "parameters")
    # Whether the envelope is `{"tide_at": {"port": "Vik"}}` instead.
    name_is_key: bool = False
    # Whether it may be a Python dict, which a single-quoted first key shows.
    python: bool = False

    leads = ("{",)
    chains = True

    def __post_init__(self) -> None:
        check_markers(name_key=self.name_key, arguments_key=self.arguments_key)
        if not (spellings(self.name_key) and spellings(self.arguments_key)):
            raise ValueError("name_key and arguments_key must not be empty")

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        yield from cursor.expect("{")
        python = (yield from cursor.skip_space()) == "'" and self.python
        has_arguments = has_strays = False
        extra_keys: set[str] = set()
        while True:
            key = yield from _read_short_string(cursor, python)
            is_arguments = self.name_is_key or key in spellings(self.arguments_key)
            if is_arguments and has_arguments:
                raise Mismatch("the arguments come twice")
            if self.name_is_key:
                call.start(key)
            elif is_arguments:
                call.commit_if_marked()
            yield from cursor.expect(":")
            if is_arguments:
                has_arguments = True
                yield from _read_arguments(cursor, call, python)
            elif key in spellings(self.name_key):
                if call.opening is not None:
                    raise Mismatch("the name comes twice")
                call.start((yield from _read_short_string(cursor, python)))
            else:
                has_strays = has_strays or key not in _HARMLESS_KEYS
                if has_strays and call.needs_declared and not call.is_committed:
                    raise Mismatch("this is some other object")
                if not _is_the_envelopes(call, key, (yield from _read_short_value(cursor, python))):
                    extra_keys.add(key)
                if len(extra_keys) > _MAX_EXTRA_MEMBERS:
                    raise Mismatch("the envelope has too many members")
            if (yield from cursor.skip_space()) != ",":
                break
            cursor.at += 1
        yield from cursor.expect("}")
        if call.opening is None:
            raise Mismatch("the name is missing")
        if extra_keys and any(map(call.parameters.declares, extra_keys)):
            raise Mismatch("a parameter stands outside the arguments")
        if not has_arguments:
            if has_strays:
                # In `{"name": "tide_at", "days": 2}` the stray members may be the arguments.
                raise Mismatch("the arguments are missing")
            write_no_arguments(cursor, call)


def _is_the_envelopes(call: CallCandidate, key: str, value: str) -> bool:
    own = (_MISTRAL_OWN_VALUES if call.id_rule == "mistral" else _OWN_VALUES).get(key)
    return bool(own and own.fullmatch(value))


def _read_value(cursor: Cursor, write: _Write, python: bool, *, is_arguments: bool = False) -> Reading[None]:
    yield from cursor.skip_space()
    if python:
        transcoder = PythonTranscoder(
            cursor.raw.stats, is_arguments=is_arguments, measures_depth=is_arguments
        )
        yield from read_literal(cursor, transcoder, write, is_arguments=is_arguments)
    else:
        yield from _read_json(cursor, write, is_arguments=is_arguments)


def _read_arguments(cursor: Cursor, call: CallCandidate, python: bool) -> Reading[None]:
    first = yield from cursor.skip_space()
    if first == "{":
        yield from _read_value(cursor, call.write, python, is_arguments=True)
    elif first == '"':
        yield from _read_quoted_arguments(cursor, call)
    else:
        raise Mismatch("the arguments are not an object")


def _read_short_string(cursor: Cursor, python: bool) -> Reading[str]:
    """Consume a string and return it, or the empty string if it is too long to be a name or a known key."""
    if (yield from cursor.skip_space()) not in ("'\"" if python else '"'):
        raise Mismatch("expected a string")
    quoted = yield from _read_short_value(cursor, python)
    return quoted and str(json.loads(quoted))


def _read_short_value(cursor: Cursor, python: bool) -> Reading[str]:
    """Consume a value and return its JSON, or the empty string if that is longer than any name's."""
    kept = ""

    def keep(piece: str) -> None:
        nonlocal kept
        if len(kept) <= _MAX_QUOTED_NAME:
            kept += piece

    yield from _read_value(cursor, keep, python)
    return "" if len(kept) > _MAX_QUOTED_NAME else kept


@dataclass(frozen=True)
class NameThenJson(CallSyntax):
    """`tide_at[ARGS]{"port": "Vik"}`: a name in plain text, and then a JSON object."""

    # Markers that may stand between the two, each once.
    separator: Spellings = ()
    # A marker that is followed by an id of the model's, which is skipped.
    id_marker: str = ""

    def __post_init__(self) -> None:
        check_markers(separator=self.separator, id_marker=self.id_marker)

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        header = yield from call.read_name()
        allowed = list(spellings(self.separator, self.id_marker))
        separators = cursor.markers(*allowed)
        first = yield from cursor.skip_space()
        # Without one of these, the "name" is just the word after a mention of the opener.
        if not (first == "{" or (yield from cursor.peek(separators)) or (yield from cursor.peek(closers))):
            raise Mismatch("no arguments follow the name")
        call.start(header)
        while (marker := (yield from cursor.peek(separators))) in allowed:
            allowed.remove(marker)
            cursor.at += len(marker)
            if marker == self.id_marker:
                yield from cursor.take_run(NAME_RUN)
            yield from cursor.skip_space()
        yield from read_json_arguments(cursor, call, closers)
