"""A call in pieces: each has a JSON path and a value, or part of a string. They are rewritten as JSON."""

import re
from enum import Enum, auto
from json.encoder import encode_basestring

from guardmw.dialects.gemini.spelling import both_cases, get
from guardmw.violations import Reason
from guardmw.wire.decoding import check_name
from guardmw.wire.jsonio import JSON, as_arguments, as_objects, as_text, dumps, load_event

_STEP = re.compile(r"""\.([^.\[]+)|\[([0-9]{1,9})\]|\[(?:'([^']*)'|"([^"]*)")\]""")

_Step = str | int


class BadPiece(Exception):
    """A piece has no place in the object so far. The message says why."""


class _String(Enum):
    """The string at the latest path."""

    NONE = auto()
    UNFINISHED = auto()  # its last piece said that more will come
    FINISHED = auto()  # but its quote is not closed, since not every server says so


def _steps_of(path: str) -> list[_Step]:
    """Empty unless all of the path can be read."""
    check_name(path, "a jsonPath", Reason.EVENT_BYTES)
    steps: list[_Step] = []
    at = 1
    while path.startswith("$") and (found := _STEP.match(path, at)):
        steps.append(int(found[2]) if found[2] else found[found.lastindex or 1])
        at = found.end()
    return steps if at == len(path) else []


def _scalar_in(piece: JSON) -> str:
    """A piece's number, boolean or null, as JSON. Empty if it has none."""
    for name in ("numberValue", "boolValue"):
        if (value := get(piece, name)) is not None:
            return dumps(value).decode()
    # On the wire `nullValue` is itself null. An SDK that writes every member gives it a word.
    has_null, has_string = (piece.keys() & both_cases(name) for name in ("nullValue", "stringValue"))
    return "null" if get(piece, "nullValue") or (has_null and not has_string) else ""


class PartialArguments:
    """The pieces come in the order in which the model wrote the JSON, so only the latest path is open."""

    def __init__(self) -> None:
        self._path: list[_Step] = []
        self._earlier: list[set[_Step]] = []  # the keys or places so far, of each open object or array
        self._string = _String.NONE

    @property
    def is_empty(self) -> bool:
        return not self._path

    @property
    def is_in_mid_string(self) -> bool:
        return self._string is _String.UNFINISHED

    def add(self, function: JSON) -> str:
        """The JSON that a `functionCall` adds. Raises BadPiece."""
        members = load_event(as_arguments(function.get("args") or {}).encode(errors="backslashreplace"))
        if not isinstance(members, dict):
            raise BadPiece("args is not an object")
        whole = [self._move_to([key]) + dumps(value).decode() for key, value in members.items()]
        return "".join([*whole, *map(self._add_piece, as_objects(get(function, "partialArgs")))])

    def close(self) -> str:
        return self._close_down_to(0) or "{}"

    def _add_piece(self, piece: JSON) -> str:
        path, text = _steps_of(as_text(get(piece, "jsonPath"))), get(piece, "stringValue")
        if not isinstance(text, str) and (scalar := _scalar_in(piece)):
            return self._move_to(path) + scalar
        if self._string is not _String.NONE and path == self._path:
            opening = ""
        elif isinstance(text, str) or get(piece, "willContinue"):
            opening = self._move_to(path) + '"'
        else:
            raise BadPiece("a piece has no value")
        self._string = _String.UNFINISHED if get(piece, "willContinue") else _String.FINISHED
        return opening + encode_basestring(as_text(text))[1:-1]

    def _move_to(self, path: list[_Step]) -> str:
        if not path:
            raise BadPiece("a piece's path cannot be read")
        pairs = enumerate(zip(path, self._path, strict=False))
        parting = next((depth for depth, (new, old) in pairs if new != old), None)
        if self._path and (parting is None or type(path[parting]) is not type(self._path[parting])):
            raise BadPiece("two pieces give different values to one path")
        json = self._close_down_to(parting + 1) + "," if parting is not None else ""
        for depth, step in list(enumerate(path))[parting:]:
            if depth == len(self._earlier):
                self._earlier.append(set())
                json += "{" if isinstance(step, str) else "["
            earlier = self._earlier[depth]
            if step in earlier or (isinstance(step, int) and step != len(earlier)):
                raise BadPiece("the pieces are out of order")
            earlier.add(step)
            json += f"{encode_basestring(step)}:" if isinstance(step, str) else ""
        self._path = path
        return json

    def _close_down_to(self, depth: int) -> str:
        quote = "" if self._string is _String.NONE else '"'
        closers = ("}" if isinstance(step, str) else "]" for step in reversed(self._path[depth:]))
        del self._earlier[depth:]
        self._string = _String.NONE
        return quote + "".join(closers)
