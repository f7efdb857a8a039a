"""A JSON request, decoded only as far as it is asked about."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw

from guardmw.decoding import MAX_VALUES, count_values
from guardmw.dialects.jsonio import (
    Data,
    TooManyItems,
    decode_mending,
    dumps,
    loads,
    split_array,
    split_object,
)

_OPTION_BYTES = 4096  # of a member such as `stream` or `tool_choice`
_NULL = Raw(b"null")
_OBJECT, _ARRAY, _STRING = b'{["'  # the first byte of each


@cache
def _decoder(members: tuple[str, ...]) -> Callable[[Data], Any]:
    fields = [(name, Raw, _NULL) for name in members]
    return msgspec.json.Decoder(msgspec.defstruct("Members", fields)).decode


class RequestBody:
    """A JSON object, of which only the named `members` can be asked for."""

    __slots__ = ("_data", "_members")

    def __init__(self, data: Data, members: tuple[str, ...]) -> None:
        """Raise ValueError unless `data` is a JSON object, and RecursionError if it is too deep to tell."""
        self._data = data
        try:
            self._members = decode_mending(_decoder(members), data)
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None

    @property
    def data(self) -> bytes:
        return bytes(self._data)

    def _member(self, name: str, opening: int) -> Raw | None:
        raw: Raw = getattr(self._members, name)
        return raw if raw is not _NULL and memoryview(raw)[0] == opening else None

    def has(self, name: str) -> bool:
        return bool(getattr(self._members, name) != _NULL)

    def is_array(self, name: str) -> bool:
        return self._member(name, _ARRAY) is not None

    def option(self, name: str) -> Any:
        """A member that should be small. None if it is missing or is not."""
        raw = getattr(self._members, name)
        return loads(raw) if raw is not _NULL and len(raw) <= _OPTION_BYTES else None

    def text(self, name: str) -> str | None:
        return loads(raw) if (raw := self._member(name, _STRING)) else None

    def json(self, name: str) -> bytes:
        """A member's own JSON, copied so that it does not keep the request alive. Empty if missing."""
        return bytes(getattr(self._members, name)) if self.has(name) else b""

    def only(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of these members that it has, undecoded."""
        return {name: Raw(self.json(name)) for name in names if self.has(name)}

    def mentions(self, *words: bytes) -> bool:
        """Whether any of these stands anywhere in the body: a quick test before a slow search."""
        data = bytes(self._data) if isinstance(self._data, Raw) else self._data
        return any(word in data for word in words) or b"\0" in data[:4]  # UTF-16 hides them

    def child(self, name: str, members: tuple[str, ...]) -> "RequestBody | None":
        return RequestBody(raw, members) if (raw := self._member(name, _OBJECT)) else None

    def items(self, name: str, limit: float) -> list[Raw]:
        """An array's items, undecoded. Raises TooManyItems if there are over `limit`."""
        return split_array(raw, limit) if (raw := self._member(name, _ARRAY)) else []

    def children(self, name: str, members: tuple[str, ...], limit: float) -> Iterator["RequestBody"]:
        """The objects in an array. Raises TooManyItems if it has over `limit` items."""
        for item in self.items(name, limit):
            if memoryview(item)[0] == _OBJECT:
                yield RequestBody(item, members)

    def values(self, name: str) -> Iterator[Any]:
        """An array's items, decoded one at a time; or any other member, as the only item."""
        if self.is_array(name):
            yield from map(loads, self.items(name, math.inf))
        elif self.has(name):
            yield loads(getattr(self._members, name))

    def check_other_members(self) -> None:
        """Raise TooManyItems if it may have so many that `replace` would stall the event loop."""
        known = msgspec.structs.astuple(self._members)
        if (
            len(self._data) - sum(map(len, known)) > MAX_VALUES
            and count_values(self._data) - sum(map(count_values, known)) > MAX_VALUES
        ):
            raise TooManyItems

    def replace(self, **changes: Any) -> bytes:
        """The whole body, with some members set."""
        try:
            return msgspec.json.encode({**split_object(self._data), **changes})
        except (ValueError, msgspec.DecodeError):
            return dumps({**json.loads(bytes(self._data)), **changes})
