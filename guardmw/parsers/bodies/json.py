"""The two bodies whose arguments are JSON, which is forwarded as it stands."""

import re
from dataclasses import dataclass
from json.encoder import encode_basestring

from guardmw.buffer import TextBuffer
from guardmw.parsers.bodies.json_values import (
    read_arguments,
    read_json_arguments,
    read_short_string,
    read_short_value,
    write_no_arguments,
)
from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.events import CallStats
from guardmw.parsers.lookahead import SPACE, Lookahead, Scout, literally
from guardmw.parsers.names import NAME_RUN
from guardmw.parsers.rows import CallSyntax, Spellings, check_markers, spellings
from guardmw.parsers.scanner import ValueScanner, run_of

# What may come before the name when no marker says that this is a call.
_HARMLESS_KEYS = ("type", "id", "tool_call_id")
# `"type": "function"` belongs to the envelope, even if the tool has a parameter named `type`.
_OWN_VALUES = {"type": re.compile('"function"'), "id": re.compile('"(?:call|chatcmpl-tool)[-_].*')}
_MISTRAL_OWN_VALUES = _OWN_VALUES | {"id": re.compile('".*')}
# Members other than the name and arguments, whose keys are kept to the end. Real envelopes have a few.
_MAX_EXTRA_MEMBERS = 64
_SCHEMA = Lookahead(
    (r"\{", SPACE, *literally('"type":'), SPACE, *literally('"object"')),
    (r"\{", SPACE, *literally('"required":'), SPACE, r"\["),
    *(
        (r"\{", SPACE, *literally(f'"{key}":'))
        for key in ("properties", "additionalProperties", "$defs", "$schema")
    ),
    after=SPACE,
)
_SLOPPY_FIRST_KEY = Lookahead(
    *((*literally(key), SPACE, ":") for key in ("'name'", "name", "'arguments'", "arguments"))
)
_BARE_KEY_RUN = run_of(r"[\w$@.-]*+")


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
        check_markers(self, "name_key", "arguments_key")
        if not (spellings(self.name_key) and spellings(self.arguments_key)):
            raise ValueError("name_key and arguments_key must not be empty")

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        yield from cursor.expect("{")
        if (yield from cursor.skip_space()) == "{":  # its twin at the end is then a surplus brace
            call.repair("expected a string")
            cursor.at += 1
        python = (yield from cursor.skip_space()) == "'" and self.python
        if not (python or call.repairs_syntax) and (yield from _SLOPPY_FIRST_KEY.peek(cursor)):
            call.commit_if_marked()  # so that the failure is reported
        has_arguments = has_strays = False
        extras = _ExtraMembers(cursor, call)
        while True:
            key = yield from _read_key(cursor, call, python)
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
                may_be_declaration = call.may_be_an_example or (call.needs_declared and has_strays)
                if may_be_declaration and (yield from _SCHEMA.peek(cursor)):
                    call.retract()
                call.announce()
                yield from read_arguments(cursor, call, python)
            elif key in spellings(self.name_key):
                if call.opening is not None:
                    raise Mismatch("the name comes twice")
                name = yield from read_short_string(cursor, call, python)
                call.start(name, announces=has_arguments or not call.needs_declared)
            else:
                has_strays = has_strays or key not in _HARMLESS_KEYS
                if has_strays and call.needs_declared and not call.is_committed:
                    raise Mismatch("this is some other object")
                yield from extras.read(key, python)
            if not (yield from _finds_next_member(cursor, call, closers)):
                break
        if call.opening is None:
            raise Mismatch("the name is missing")
        if any(map(call.parameters.declares, extras.values)):
            cause = "a parameter stands outside the arguments"
            if has_arguments or call.needs_declared:
                raise Mismatch(cause)
            extras.write_as_arguments(cause)
            return
        is_only_named = call.needs_declared and not (has_arguments or extras.has_object)
        if is_only_named and (has_strays or call.opens_list or call.parameters.declares_any):
            call.retract()  # an answer about tools, or about something that has a tool's name
        if has_strays and call.slips:
            raise Mismatch("a repair would drop a member of the envelope")
        if not has_arguments:
            if has_strays or call.may_be_an_example:
                # In `{"name": "tide_at", "days": 2}` the stray members may be the arguments.
                raise Mismatch("the arguments are missing")
            write_no_arguments(cursor, call)


class _ExtraMembers:
    """The members beside the name and the arguments. In a flat envelope they are the arguments."""

    def __init__(self, cursor: Cursor, call: CallCandidate) -> None:
        self._cursor = cursor
        self._call = call
        self._stats = CallStats()
        self._has_repeat = False
        self.has_object = False
        self.values: dict[str, TextBuffer] = {}

    def read(self, key: str, python: bool) -> Reading[None]:
        value, scanner = TextBuffer(), ValueScanner(self._stats)

        def copy(piece: str) -> None:
            if self._call.repairs_syntax:
                value.write(piece)
                scanner.scan(piece)

        self.has_object |= (yield from self._cursor.skip_space()) == "{"
        short = yield from read_short_value(self._cursor, self._call, python, "expected a value", copy)
        if not _is_the_envelopes(self._call, key, short):
            self._has_repeat |= key in self.values
            self.values[key] = value
        if len(self.values) > _MAX_EXTRA_MEMBERS:
            raise Mismatch("the envelope has too many members")

    def write_as_arguments(self, cause: str) -> None:
        call, stats = self._call, self._cursor.raw.stats
        if self._has_repeat or not all(map(call.parameters.declares, self.values)):
            raise Mismatch(cause)
        call.repair(cause)
        members = ",".join(f"{encode_basestring(key)}:{value.read()}" for key, value in self.values.items())
        call.refuse_invalid(arguments := f"{{{members}}}")
        stats.depth = max(stats.depth, self._stats.depth + 1)
        call.write(arguments)


def _is_the_envelopes(call: CallCandidate, key: str, value: str) -> bool:
    own = (_MISTRAL_OWN_VALUES if call.id_rule == "mistral" else _OWN_VALUES).get(key)
    return bool(own and own.fullmatch(value))


def _read_key(cursor: Cursor, call: CallCandidate, python: bool) -> Reading[str]:
    if not (yield from cursor.skip_space()).isalpha():
        return (yield from read_short_string(cursor, call, python))
    call.repair("expected a string")
    return (yield from cursor.take_run(_BARE_KEY_RUN))


def _finds_next_member(cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[bool]:
    """Consume a comma, or else the end of the envelope."""
    if (yield from cursor.skip_space()) == ",":
        cursor.at += 1
        if (yield from cursor.skip_space()) != "}":
            return True
        call.repair("expected a string")
    if cursor.text[cursor.at] == "}":
        cursor.at += 1
    elif (yield from cursor.peek(closers)) or (yield from _last_list_ends(cursor, closers)):
        call.repair("expected }")
    else:
        raise Mismatch("expected }")
    return False


def _last_list_ends(cursor: Cursor, closers: Markers) -> Reading[bool]:
    """Whether `]` is at the cursor, with a closer or a normal stop after it."""
    try:
        return cursor.text[cursor.at] == "]" and bool((yield from Scout(cursor, 1).take(closers)))
    except Ended:
        return not cursor.cut and cursor.unread.rstrip() == "]"


@dataclass(frozen=True)
class NameThenJson(CallSyntax):
    """`tide_at[ARGS]{"port": "Vik"}`: a name in plain text, and then a JSON object."""

    # Markers that may stand between the two, each once.
    separator: Spellings = ()
    # A marker that is followed by an id of the model's, which is skipped.
    id_marker: str = ""
    # A marker that comes before the name, after an id of the model's, which is skipped.
    name_marker: str = ""
    # Whether a newline must follow the name.
    name_ends_line: bool = False

    def __post_init__(self) -> None:
        check_markers(self, "separator", "id_marker", "name_marker")

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        if self.name_marker:
            yield from cursor.take_run(NAME_RUN)
            yield from cursor.expect(self.name_marker)
            yield from cursor.skip_space()
        allowed = list(spellings(self.separator, self.id_marker))
        separators = cursor.markers(*allowed)
        scout = Scout(cursor)
        if allowed and (yield from scout.take(separators)) and (yield from scout.take(cursor.markers("{"))):
            call.commit_if_marked()  # the name is missing, which is to be reported
        header = yield from call.read_name()
        if not (yield from self._name_ends(cursor, separators, closers)):
            raise Mismatch("no arguments follow the name")
        if allowed and (yield from cursor.peek(separators)):
            call.commit_if_marked()
        call.start(header)
        yield from cursor.skip_space()
        while (marker := (yield from cursor.peek(separators))) in allowed:
            allowed.remove(marker)
            cursor.at += len(marker)
            if marker == self.id_marker:
                yield from cursor.take_run(NAME_RUN)
            yield from cursor.skip_space()
        yield from read_json_arguments(cursor, call, closers)

    def _name_ends(self, cursor: Cursor, separators: Markers, closers: Markers) -> Reading[bool]:
        """If not, the "name" is just the word after a mention of the opener."""
        if self.name_ends_line:
            return bool((yield from cursor.take(cursor.markers("\n", "\r\n"))))
        if (yield from cursor.skip_space()) == "{":
            return True
        return bool((yield from cursor.peek(separators)) or (yield from cursor.peek(closers)))
