"""REPAIR=syntax for arguments that stand alone, as a server hands them over."""

from guardmw.parsers.bodies.json_values import read_arguments
from guardmw.parsers.cursor import Cursor, Markers, Mismatch
from guardmw.parsers.emitter import Emitter
from guardmw.parsers.fingerprint import fingerprint
from guardmw.parsers.repair.kinds import RepairKind
from guardmw.parsers.tools import Tools

# No single step over this much keeps the GIL for long.
_SLICE_CHARACTERS = 4096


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
    emitter = Emitter(
        cursor,
        Tools({}, mends_names=False),
        split=False,
        measured=False,
        repair=frozenset({RepairKind.SYNTAX}),
    )
    call = emitter.begin_call()
    reader = read_arguments(cursor, call)
    for start in range(0, len(text), _SLICE_CHARACTERS):
        cursor.extend(text[start : start + _SLICE_CHARACTERS])
        try:
            next(reader)
        except StopIteration:
            return call.held_arguments.read().strip(), (
                cursor.unread + text[start + _SLICE_CHARACTERS :]
            ).strip()
        cursor.record()
    return None, ""
