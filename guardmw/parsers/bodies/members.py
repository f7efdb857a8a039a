"""Writes the arguments object of a call in tags, a member at a time."""

from json.encoder import encode_basestring
from typing import NamedTuple

from guardmw.parsers.bodies.json_values import read_json_arguments
from guardmw.parsers.cursor import Cursor, Markers, Reading
from guardmw.parsers.emitter import CallCandidate

# Keys in which DeepSeek sometimes nests all the arguments.
_WRAPPER_KEYS = ("arguments", "input")

Value = tuple[str, int]  # JSON, and its depth


class _Wrapper(NamedTuple):
    """A first member that holds all the arguments, unless another member follows."""

    key: str
    value: Value
    contents: Value


class Members:
    """The members so far."""

    def __init__(self, cursor: Cursor, call: CallCandidate) -> None:
        self._cursor = cursor
        self.call = call
        self.parameters = call.parameters
        self.keys: set[str] = set()
        self._is_whole = False
        self._wrapper: _Wrapper | None = None

    def may_be_wrapper(self, key: str) -> bool:
        is_undeclared = self.parameters.declares_any and not self.parameters.declares(key)
        return not self.keys and key in _WRAPPER_KEYS and is_undeclared

    def add_wrapper(self, key: str, value: Value, contents: Value) -> None:
        self._wrapper = _Wrapper(key, value, contents)
        self.keys.add(key)

    def add(self, key: str, json: str, depth: int = 0) -> None:
        if self._wrapper is not None:
            wrapper, self._wrapper = self._wrapper, None
            self._write("{", wrapper.key, *wrapper.value)
        self._write("," if self.keys else "{", key, json, depth)
        self.keys.add(key)

    def _write(self, before: str, key: str, json: str, depth: int) -> None:
        self._deepen(depth + 1)
        self.call.write(f"{before}{encode_basestring(key)}:{json}")

    def _deepen(self, depth: int) -> None:
        stats = self._cursor.raw.stats
        stats.depth = max(stats.depth, depth)

    def read_json_instead(self, closers: Markers) -> Reading[None]:
        yield from read_json_arguments(self._cursor, self.call, closers)
        self._is_whole = True

    @property
    def may_be_all(self) -> bool:
        """For a call that stops without its closer, where only the schema can show that more was to come."""
        return self._is_whole or bool(self._wrapper) or not self.parameters.requires_more_than(self.keys)

    def close(self) -> None:
        if self._wrapper is not None:
            json, depth = self._wrapper.contents
            self._deepen(depth)
            self.call.write(json)
        elif not self._is_whole:
            self.call.write("}" if self.keys else "{}")
