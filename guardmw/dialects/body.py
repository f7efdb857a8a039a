"""A JSON request, decoded only as far as it is asked about.

A full decode holds the GIL, even in a worker, 20 times longer than skipping over the messages does.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw

from guardmw.dialects.jsonio import dumps, loads

_OPTION_BYTES = 4096  # of a member such as `model` or `tool_choice`
_NULL = Raw(b"null")
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"?|NaN|-?Infinity', re.DOTALL)
_decode_items = msgspec.json.Decoder(list[Raw]).decode
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


@cache
def _decoder(members: tuple[str, ...]) -> Callable[[bytes | bytearray | Raw], Any]:
    fields = [(name, Raw, _NULL) for name in members]
    return msgspec.json.Decoder(msgspec.defstruct("Members", fields)).decode


def _mend(found: re.Match[str]) -> str:
    token = found[0]
    if not token.startswith('"'):
        return "null"
    if "\\ud" not in token and "\\uD" not in token:
        return token
    return json.dumps(json.loads(token).encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _standardise(data: bytes) -> bytes:
    """Rewrite what Python servers accept and msgspec does not: a BOM, UTF-16, NaN, lone surrogates."""
    return _STRING_OR_CONSTANT.sub(_mend, data.decode(json.detect_encoding(data), "replace")).encode()


class Body:
    def __init__(self, data: bytes | bytearray | Raw, members: tuple[str, ...]) -> None:
        """Raise ValueError unless `data` is a JSON object, and RecursionError if it is too deep to tell."""
        self._data = data
        try:
            try:
                self._members = _decoder(members)(data)
            except msgspec.ValidationError:
                raise
            except (ValueError, msgspec.DecodeError):
                self._members = _decoder(members)(_standardise(bytes(data)))
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None

    def _raw(self, name: str) -> Raw:
        raw: Raw = getattr(self._members, name)
        return raw

    def _opens_with(self, name: str, bracket: bytes) -> bool:
        return memoryview(self._raw(name))[:1] == bracket

    def has(self, name: str) -> bool:
        return self._raw(name) != _NULL

    def is_array(self, name: str) -> bool:
        return self._opens_with(name, b"[")

    def option(self, name: str) -> Any:
        """A member that should be small. None if it is missing or is not."""
        raw = self._raw(name)
        return loads(raw) if len(raw) <= _OPTION_BYTES else None

    def text(self, name: str) -> str | None:
        return loads(self._raw(name)) if self._opens_with(name, b'"') else None

    def json(self, name: str) -> bytes:
        """A member's own JSON, copied so that it does not keep the request alive. Empty if missing."""
        return bytes(self._raw(name)) if self.has(name) else b""

    def child(self, name: str, members: tuple[str, ...]) -> "Body | None":
        return Body(self._raw(name), members) if self._opens_with(name, b"{") else None

    def children(self, name: str, members: tuple[str, ...]) -> Iterator["Body"]:
        """The objects in an array."""
        if self.is_array(name):
            for item in _decode_items(self._raw(name)):
                if memoryview(item)[0] == ord("{"):
                    yield Body(item, members)

    def values(self, name: str) -> Iterator[Any]:
        """An array's items, decoded one at a time; or any other member, as the only item."""
        if self.is_array(name):
            yield from map(loads, _decode_items(self._raw(name)))
        elif self.has(name):
            yield loads(self._raw(name))

    def replace(self, **changes: Any) -> bytes:
        """The whole body, with some members set."""
        try:
            return msgspec.json.encode({**_decode_members(self._data), **changes})
        except (ValueError, msgspec.DecodeError):
            return dumps({**json.loads(bytes(self._data)), **changes})
