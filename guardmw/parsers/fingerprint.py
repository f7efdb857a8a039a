"""Tells whether two calls are the same, without keeping either."""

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
