"""A call in pieces: each has a JSON path and a value, or part of a string. They are rewritten as JSON."""

import re
from json.encoder import encode_basestring

from guardmw.dialects.jsonio import JSON, as_text, dumps

_STEP = re.compile(r"""\.([^.\[]+)|\[([0-9]{1,9})\]|\[(?:'([^']*)'|"([^"]*)")\]""")
# No JSON can go on with this, so the guard refuses the call.
_INVALID = "\0\\?"

_Step = str | int


def _steps_of(path: str) -> list[_Step]:
    """Empty unless all of the path can be read."""
    steps: list[_Step] = []
    at = 1
    while path.startswith("$") and (found := _STEP.match(path, at)):
        steps.append(int(found[2]) if found[2] else found[found.lastindex or 1])
        at = found.end()
    return steps if at == len(path) else []


class PartialArguments:
    """The pieces come in the order in which the model wrote the JSON, so only the latest path is open."""

    def __init__(self) -> None:
        self._path: list[_Step] = []
        self._earlier: list[set[_Step]] = []  # the keys or places so far, of each open object or array
        self._in_string = False

    def add(self, piece: JSON) -> str:
        path, text = _steps_of(as_text(piece.get("jsonPath"))), piece.get("stringValue")
        if self._in_string and path == self._path and isinstance(text, str):
            return encode_basestring(text)[1:-1]
        json = self._move_to(path)
        self._in_string = isinstance(text, str)
        if isinstance(text, str):
            return json + encode_basestring(text)[:-1]
        return json + dumps(piece.get("numberValue", piece.get("boolValue"))).decode()

    def close(self) -> str:
        return self._close_down_to(0) or "{}"

    def _move_to(self, path: list[_Step]) -> str:
        pairs = enumerate(zip(path, self._path, strict=False))
        parting = next((depth for depth, (new, old) in pairs if new != old), None)
        if self._path and (parting is None or type(path[parting]) is not type(self._path[parting])):
            return _INVALID
        json = self._close_down_to(parting + 1) + "," if parting is not None else ""
        for depth, step in list(enumerate(path))[parting:]:
            if depth == len(self._earlier):
                self._earlier.append(set())
                json += "{" if isinstance(step, str) else "["
            earlier = self._earlier[depth]
            if step in earlier or (isinstance(step, int) and step != len(earlier)):
                return _INVALID
            earlier.add(step)
            json += f"{encode_basestring(step)}:" if isinstance(step, str) else ""
        self._path = path
        return json or _INVALID

    def _close_down_to(self, depth: int) -> str:
        closers = ("}" if isinstance(step, str) else "]" for step in reversed(self._path[depth:]))
        del self._earlier[depth:]
        return '"' * self._in_string + "".join(closers)
