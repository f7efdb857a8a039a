"""What a proxy does to headers, by RFC 9110."""

from collections.abc import Iterable

from starlette.types import Scope

from guardmw.wire import http
from guardmw.wire.http import Headers

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection "
    b"te trailer transfer-encoding upgrade".split()
)
_NOT_FORWARDED = _HOP_BY_HOP | {b"accept-encoding", b"expect", b"host", b"x-forwarded-for"}


def _end_to_end(headers: Iterable[tuple[bytes, bytes]], dropped: frozenset[bytes]) -> Headers:
    headers = [(name.lower(), value) for name, value in headers]
    for name, value in headers:
        if name == b"connection":
            dropped |= {token.strip().lower() for token in value.split(b",")}
        elif name == b"transfer-encoding":
            dropped |= {b"content-length"}  # beside chunking it does not give the body's length
    return [(name, value) for name, value in headers if name not in dropped]


def _via(http_version: str) -> tuple[bytes, bytes]:
    return b"via", f"{http_version} guardmw".encode()


def for_upstream(scope: Scope, request_id: str | None) -> list[tuple[str, str]]:
    headers = _end_to_end(scope["headers"], _NOT_FORWARDED)
    headers.append((b"accept-encoding", b"identity"))  # a compressor would hold tokens back
    if client := scope.get("client"):
        hops = [value for name, value in scope["headers"] if name == b"x-forwarded-for"]
        headers.append((b"x-forwarded-for", b", ".join([*hops, client[0].encode()])))
    headers.append(_via(scope["http_version"]))
    if request_id and not http.header(headers, b"x-request-id"):
        headers = http.with_header(headers, b"x-request-id", request_id)
    return [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in headers]


def for_client(
    headers: Iterable[tuple[bytes, bytes]], http_version: str, origin: str, prefix: str
) -> Headers:
    """`origin` and `prefix` make up the upstream's URL."""
    return [
        (name, _relocate(value, origin, prefix) if name == b"location" else value)
        for name, value in (*_end_to_end(headers, _HOP_BY_HOP), _via(http_version))
    ]


def _relocate(location: bytes, origin: str, prefix: str) -> bytes:
    """A redirect to the upstream's own address would lead the client around the guard."""
    if location == f"{origin}{prefix}".encode():
        return b"/"
    for base in (f"{origin}{prefix}/".encode(), f"{prefix}/".encode()):
        if location.startswith(base) and not location.startswith(base + b"/"):
            return location[len(base) - 1 :]
    return location
