"""Reads the JSON in a call. It is forwarded as it stands, up to its first slip."""

import json
from collections.abc import Callable

from guardmw.buffer import TextBuffer
from guardmw.parsers.bodies.python import PythonTranscoder
from guardmw.parsers.bodies.python_text import QUOTES
from guardmw.parsers.bodies.transcoder import SloppyTranscoder, read_literal
from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Cursor, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.events import Arguments, CallStats, MeasuredEvent
from guardmw.parsers.lookahead import SPACE, Lookahead
from guardmw.parsers.scanner import CONTROL_ESCAPES, InvalidJSON, ObjectScanner, ValueScanner, run_of

_Write = Callable[[str], None]

NOT_AN_OBJECT = "the arguments are not an object"
FENCE = "```"
# The longest spelling of a name: quotes, and a pair of \u escapes for each character.
_MAX_QUOTED_NAME = 2 + 12 * MAX_NAME_CHARACTERS
# String content up to an escape, or a surrogate pair of them, that is not yet whole.
_WHOLE_ESCAPES = run_of(
    r'(?>(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])....'
    r"|\\u....\\u[dD][c-fC-F]..|\\u....(?=[^\\]|\\[^u]|\\u(?![dD][c-fC-F])..))*)"
)
_FENCES = Markers(*(FENCE + label for label in ("", "json", "JSON", "python")))
_NULLS = Markers("null", "None")
_DOUBLED_BRACE = Lookahead((r"\{", SPACE, r"\{"))
# Both match reversed JSON. In it, only a string's opening quote has no backslash after it.
_BACK_OVER_STRING = run_of(r'(?s:.*?)"(?!\\)|')
_BACK_OVER_WORD = run_of(r"[\w.+-]*+")
_BACK_OVER_GAP = run_of(r"[ \t\r\n]*+,?+")


def read_json_arguments(cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
    """Consume a JSON object. A closer in its place shows that there are no arguments."""
    first = yield from cursor.skip_space()
    if first != "{" and (yield from cursor.peek(closers)):
        write_no_arguments(cursor, call)
        return
    if first == '"':
        call.repair(NOT_AN_OBJECT)
    yield from read_arguments(cursor, call)


def read_arguments(cursor: Cursor, call: CallCandidate, python: bool = False) -> Reading[None]:
    """Consume the object, or what stands for it: a string that holds it, a fence around it, or a null."""
    first = yield from cursor.skip_space()
    if first == "{" and python:
        yield from _read_python(cursor, call.write, is_arguments=True)
    elif first == "{":
        yield from _read_object(cursor, call)
    elif first == '"':
        yield from _read_quoted_arguments(cursor, call, _read_json)
    elif first not in "'`nN":
        raise Mismatch(NOT_AN_OBJECT)
    else:
        call.repair(NOT_AN_OBJECT)
        if first == "'":
            yield from _read_quoted_arguments(cursor, call, _read_sloppy)
        elif (yield from cursor.take(_NULLS)):
            write_no_arguments(cursor, call)
        elif (yield from cursor.take(_FENCES)) and (yield from cursor.skip_space()) == "{":
            yield from _read_object(cursor, call)
            yield from cursor.expect(FENCE)
        else:
            raise Mismatch(NOT_AN_OBJECT)


def write_no_arguments(cursor: Cursor, call: CallCandidate) -> None:
    cursor.raw.stats.depth = 1
    call.write("{}")


def _read_object(cursor: Cursor, call: CallCandidate) -> Reading[None]:
    is_doubled = call.repairs_syntax and (yield from _DOUBLED_BRACE.peek(cursor))
    if is_doubled:
        call.repair("expected a quoted key")
        cursor.at += 1
        yield from cursor.skip_space()
    scanner = ValueScanner(cursor.raw.stats)
    if fault := (yield from _scan(cursor, scanner, call.write, has_shortcut=True)):
        if not (call.repairs_syntax or scanner.stopped_at_slip(cursor.text[cursor.at])):
            raise Mismatch(fault)
        call.repair(fault)
        yield from _read_rest_sloppily(cursor, call, scanner)
    if is_doubled:
        yield from cursor.expect("}")


def _read_rest_sloppily(cursor: Cursor, call: CallCandidate, scanner: ValueScanner) -> Reading[None]:
    """Go on from where the scanner stopped. Only its last token is read again."""
    backwards = cursor.recorded.read()[::-1]
    end = 0 if scanner.is_within_string else _BACK_OVER_GAP(backwards, 0).end()
    start = end
    if scanner.is_within_string:
        start = _BACK_OVER_STRING(backwards, 0).end()
    elif not backwards[:end].endswith(","):
        back_over, at = (_BACK_OVER_STRING, end + 1) if backwards[end] == '"' else (_BACK_OVER_WORD, end)
        start = back_over(backwards, at).end()
    stop = start if backwards[:start].endswith(",") else _BACK_OVER_GAP(backwards, start).end()
    token = backwards[end:start].translate(CONTROL_ESCAPES)  # as the scanner wrote it
    call.take_back((backwards[:end] + token + backwards[start:stop])[::-1])
    cursor.rewind(backwards[:stop][::-1])

    transcoder = SloppyTranscoder(cursor.raw.stats)
    transcoder.resume(scanner.closers, after=backwards[stop])
    del backwards
    yield from read_literal(cursor, transcoder, call.write, is_arguments=True)


def _scan(cursor: Cursor, scanner: ValueScanner, write: _Write, has_shortcut: bool) -> Reading[str]:
    """Consume one JSON value, or as much as is valid and return why the rest is not."""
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
            return ""
        if cursor.at < len(cursor.text):
            return scanner.fault(cursor.text[cursor.at])
        yield shortcut if has_shortcut else None


def _read_json(cursor: Cursor, write: _Write) -> Reading[None]:
    scanner = ValueScanner(cursor.raw.stats, measures_depth=False)
    if fault := (yield from _scan(cursor, scanner, write, has_shortcut=False)):
        raise Mismatch(fault)


def _read_sloppy(cursor: Cursor, write: _Write) -> Reading[None]:
    transcoder = SloppyTranscoder(cursor.raw.stats, measures_depth=False)
    return read_literal(cursor, transcoder, write, is_arguments=False)


def _read_python(cursor: Cursor, write: _Write, is_arguments: bool = False) -> Reading[None]:
    transcoder = PythonTranscoder(cursor.raw.stats, is_arguments=is_arguments, measures_depth=is_arguments)
    return read_literal(cursor, transcoder, write, is_arguments=is_arguments)


class _QuotedArguments:
    r"""Takes the pieces of a JSON string that holds the object, as in `"arguments": "{\"days\": 2}"`."""

    def __init__(self, stats: CallStats, repairs_syntax: bool) -> None:
        self._scanner = ObjectScanner(stats)
        self._fault = ""
        self._pending: str | None = None  # the start of an escape; None before the opening quote
        # Sent at the end, because how much comes before a fault depends on the chunking.
        self._json = TextBuffer()
        self._transcoder = SloppyTranscoder(stats) if repairs_syntax else None
        self._repaired = TextBuffer()
        self._unrepaired = ""

    def write(self, piece: str) -> None:
        quoted = piece[1:] if self._pending is None else self._pending + piece
        whole = _WHOLE_ESCAPES(quoted, 0).end()
        text, self._pending = json.loads(f'"{quoted[:whole]}"'), quoted[whole:]
        try:
            if not self._fault:
                self._json.write(self._scanner.feed(text))
        except InvalidJSON as error:
            self._fault = str(error)
        if (transcoder := self._transcoder) and not transcoder.fault:
            text = self._unrepaired + text
            rest = text if transcoder.done else text[transcoder.scan(text) :]
            self._unrepaired = rest.strip()[:1] if transcoder.done else rest
            self._repaired.write(transcoder.take())

    def write_to(self, cursor: Cursor, call: CallCandidate) -> None:
        transcoder = self._transcoder
        if not self._scanner.started:
            write_no_arguments(cursor, call)
        elif self._scanner.done and not self._fault:
            call.write(self._json.read())
        elif transcoder and transcoder.done and not self._unrepaired and self._repaired.head(1) == "{":
            call.repair(self._fault)
            transcoder.refuse_ambiguous_escapes(self._repaired.read)
            call.write(self._repaired.read())
        else:
            raise Mismatch(self._fault or "the quoted arguments stop short")


def _read_quoted_arguments(
    cursor: Cursor, call: CallCandidate, read_string: Callable[[Cursor, _Write], Reading[None]]
) -> Reading[None]:
    arguments = _QuotedArguments(cursor.raw.stats, call.repairs_syntax)
    yield from read_string(cursor, lambda piece: arguments.write(piece) if piece else None)
    arguments.write_to(cursor, call)


def read_short_string(cursor: Cursor, call: CallCandidate, python: bool) -> Reading[str]:
    """Consume a string and return it, or the empty string if it is too long to be a name or a known key."""
    if (yield from cursor.skip_space()) not in QUOTES:
        raise Mismatch("expected a string")
    quoted = yield from read_short_value(cursor, call, python, "expected a string")
    return quoted and str(json.loads(quoted))


def read_short_value(
    cursor: Cursor, call: CallCandidate, python: bool, cause: str, copy: _Write = lambda piece: None
) -> Reading[str]:
    """Consume a value and return its JSON, or "" if that is longer than any name's. `copy` gets it all."""
    kept = ""

    def keep(piece: str) -> None:
        nonlocal kept
        copy(piece)
        if len(kept) <= _MAX_QUOTED_NAME:
            kept += piece

    first = yield from cursor.skip_space()
    if python:
        yield from _read_python(cursor, keep)
    elif first in "'TFN":
        call.repair(cause)
        yield from _read_sloppy(cursor, keep)
    else:
        yield from _read_json(cursor, keep)
    return "" if len(kept) > _MAX_QUOTED_NAME else kept
