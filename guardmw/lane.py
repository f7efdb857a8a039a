"""The fast lane: frames that differ from the one before only in their token.

Nearly all of a stream is like that. Comparing the bytes around the token proves as much as framing and
decoding them would, for a fifth of the cost. Whatever does not match takes the ordinary path.
"""

import re
from functools import cache

import msgspec

from guardmw.guard.choice import TokenTaker

_decode_string = msgspec.json.Decoder(str).decode


@cache
def _member(key: bytes) -> re.Pattern[bytes]:
    return re.compile(re.escape(key) + rb': ?("(?:[^"\\]++|\\.)*+")')


class Lane:
    __slots__ = ("_after", "_before", "_most", "_take", "_token", "used")

    def __init__(self, raw: bytes, start: int, end: int, most: float, take: TokenTaker) -> None:
        # The quotes are on both sides of the cuts: matched, and then decoded with the token.
        self._before, self._after = raw[: start + 1], raw[end - 1 :]
        self._token = slice(start, end - len(raw))
        self._most = most
        self._take = take
        self.used = False

    @classmethod
    def learn(cls, raw: bytes, key: bytes, most: float, take: TokenTaker) -> "Lane | None":
        """A lane for frames of up to `most` bytes that are like `raw`, whose token is under `key`."""
        found = _member(key).search(raw) if len(raw) <= most and raw.count(key) == 1 else None
        return cls(raw, *found.span(1), most, take) if found else None

    def feed(self, data: bytes) -> bool | None:
        """True: forward `data`. False: the guard holds its token. None: it must take the ordinary path."""
        if len(data) <= self._most and data.startswith(self._before) and data.endswith(self._after):
            try:
                # This fails unless the bytes between are exactly one string.
                text = _decode_string(data[self._token])
            except (ValueError, msgspec.DecodeError):
                return None
            if text:
                self.used = True
                return self._take(text)
        return None
