"""Tells whether two calls are the same, without keeping either."""

from collections.abc import Collection
from hashlib import blake2b

import msgspec

_MAX_NORMALISED = 256 * 1024  # decoding more would keep the GIL from the loop for too long
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def fingerprint(name: str, arguments: str) -> bytes:
    """Equal for two calls that differ at most in spacing, escapes or the order of keys."""
    data = arguments.encode(errors="surrogatepass")
    if len(data) <= _MAX_NORMALISED:
        try:  # noqa: SIM105
            data = _encode_sorted(msgspec.json.decode(data))
        except (ValueError, msgspec.DecodeError, RecursionError):
            pass
    return blake2b(name.encode(errors="surrogatepass") + b"\0" + data, digest_size=16).digest()


class Respellings:
    """A model may write a call again, more sloppily or to correct itself. Repaired, it must not run twice."""

    def __init__(self) -> None:
        self._first_repairs: dict[bytes, frozenset[str]] = {}

    def add(self, fingerprint: bytes, repairs: Collection[str]) -> str | None:
        """Why the call is to be left out, if it is."""
        needed = frozenset(repairs)
        if self._first_repairs.setdefault(fingerprint, needed) != needed:
            return "it repeats an earlier call in another spelling"
        return None
