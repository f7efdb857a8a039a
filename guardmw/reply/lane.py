"""The fast lane: frames that differ from the one before only in their token.

Nearly all of a stream is like that. Comparing the bytes around the token proves as much as framing and
decoding them would, for a tenth of the cost. Whatever does not match takes the ordinary path.
"""

import re
from collections.abc import Callable
from functools import cache

import msgspec

from guardmw.dialects.codec import Codec
from guardmw.dialects.jsonio import dumps
from guardmw.guard.choice import ShortPath

_decode_string = msgspec.json.Decoder(str).decode
_EVENT_ID = re.compile(rb"^id:[ -~]*", re.MULTILINE)
_BATCH_TOKENS, _BATCH_BYTES = 128, 4096

Mask = tuple[re.Pattern[bytes], bytes]


@cache
def _member(key: bytes) -> re.Pattern[bytes]:
    return re.compile(re.escape(key) + rb': ?("(?:[^"\\]++|\\.)*+")')


@cache
def _noise(key: bytes) -> re.Pattern[bytes]:
    # A number, or a string of printable ASCII without escapes.
    return re.compile(rb'"%b": ?(?:[1-9]\d*+|0|"[ !#-\[\]-~]*+")' % key)


def _masks_for(raw: bytes, noise_keys: tuple[bytes, ...]) -> list[Mask]:
    """What changes in every frame and means nothing to us, with the constant to put in its place."""
    masks = [(_EVENT_ID, b"id:"), *((_noise(key), b'"":0') for key in noise_keys)]
    return [(pattern, constant) for pattern, constant in masks if pattern.search(raw)]


class Lane:
    """All of a lane's frames are forwarded, or all are dropped."""

    __slots__ = (
        "_after",
        "_batch",
        "_before",
        "_find_marker",
        "_key",
        "_last",
        "_masks",
        "_most",
        "_retell",
        "_take",
        "_token",
        "_untold",
        "forwards",
        "used",
    )

    def __init__(
        self,
        raw: bytes,
        codec: Codec,
        most: float,
        path: ShortPath,
        retell: Callable[[bytes, bool], None],
    ) -> None:
        """For frames like `raw`, of up to `most` bytes. Raises LookupError if its token is unclear."""
        self._masks = _masks_for(raw, codec.noise_keys)
        self._key = key = codec.token_key or b""
        self._last = raw
        shape = self._masked(raw)
        found = _member(key).search(shape) if len(raw) <= most and raw.count(key) == 1 else None
        if found is None:
            raise LookupError
        # The quotes are on both sides of the cuts: matched, and then decoded with the token.
        start, end = found.span(1)
        self._before, self._after = shape[: start + 1], shape[end - 1 :]
        self._token = slice(start, end - len(shape))
        self._batch = min(_BATCH_TOKENS, _BATCH_BYTES // (end - start) + 1)
        self._most = most
        self._take, self.forwards, self._find_marker = path
        self._retell = retell if codec.keeps_tokens else None
        self._untold: list[str] | None = [] if self._retell or self._find_marker else None
        self.used = False

    def _masked(self, data: bytes) -> bytes:
        for pattern, constant in self._masks:
            data = pattern.sub(constant, data)
        return data

    def feed(self, data: bytes) -> bool:
        """Whether the guard has taken the token in `data`. If not, `data` must take the ordinary path."""
        if len(data) > self._most:
            return False
        shape = self._masked(data) if self._masks else data
        if not (shape.startswith(self._before) and shape.endswith(self._after)):
            return False
        try:
            text = _decode_string(shape[self._token])  # fails unless that is exactly one string
        except (ValueError, msgspec.DecodeError):
            return False
        if not text or (self._find_marker(text) if self._find_marker else not self._take(text)):
            return False
        self.used = True
        if (untold := self._untold) is not None:
            self._last = data
            untold.append(text)
            if len(untold) == self._batch:
                self.catch_up()
        return True

    def catch_up(self) -> None:
        """Pass on the tokens that could wait. A codec gets them as if the last frame had carried them all."""
        if not self._untold:
            return
        text, last = "".join(self._untold), self._last
        self._untold.clear()
        if self._find_marker:
            self._take(text)
        if self._retell and (found := _member(self._key).search(last)):
            self._retell(last[: found.start(1)] + dumps(text) + last[found.end(1) :], self.forwards)
