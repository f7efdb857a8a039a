"""What goes to the client, and what the headers of a response say."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from guardmw.wire.framing import StreamFraming

Headers = list[tuple[bytes, bytes]]

NO_RETRY = (b"x-should-retry", b"false")  # the SDKs of OpenAI and Anthropic obey this header
EVENT_STREAM = "text/event-stream"
BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # whitespace, any BOM, and the zeros of UTF-16
INFLATABLE = ("gzip", "x-gzip", "deflate")

_REQUEST_IDS = (b"x-request-id", b"request-id")  # the second is Anthropic's
_ABOUT_THE_BODY = frozenset({b"content-length", b"content-md5", b"content-digest", b"repr-digest", b"etag"})
_ABOUT_THE_REQUEST_BODY = _ABOUT_THE_BODY | {b"transfer-encoding", b"content-encoding"}
_ATTEMPT = b"x-guardmw-attempt"
# Under the same key, an upstream would give the same reply again, or refuse the changed body.
_ABOUT_THE_ATTEMPT = frozenset({_ATTEMPT, b"idempotency-key"})
# Clients ignore any other value, such as `none` or `utf-8`, and read the body as it is.
_COMPRESSIONS = frozenset({"gzip", "x-gzip", "deflate", "br", "zstd", "compress", "x-compress", "dcb", "dcz"})


class Head(Struct, frozen=True):
    """The status and headers."""

    status: int
    headers: Headers


class End(Struct, frozen=True):
    """The last of the body."""

    data: bytes


class Gap(Struct, frozen=True):
    """A pause between two writes, so that the client reads them apart."""

    seconds: float


Output = Head | bytes | Gap | End | dict[str, Any]  # a dict is any other ASGI message, such as trailers


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> str:
    for key, value in headers:
        if key.lower() == name:
            return value.strip().decode("latin-1")
    return ""


def media_type(headers: Headers) -> str:
    return header(headers, b"content-type").partition(";")[0].strip().lower()


def may_be_a_reply(media: str, framing: type[StreamFraming]) -> bool:
    """Whether a server might put this type on a stream or JSON. SDKs ignore it, so many are careless."""
    careless = ("", EVENT_STREAM, "text/plain", "application/octet-stream")
    return media in (framing.media_type, *careless) or media.endswith(("/json", "+json"))


def compression(headers: Iterable[tuple[bytes, bytes]]) -> str:
    """The compressions that any `Content-Encoding` header names, with commas between them."""
    values = [value for key, value in headers if key.lower() == b"content-encoding"]
    if not values:
        return ""
    codings = map(str.strip, b",".join(values).decode("latin-1").lower().split(","))
    return ",".join(coding for coding in codings if coding in _COMPRESSIONS)


def for_another_body(head: Head, length: int | None = None) -> Head:
    """The app's head, without the headers that a changed body would make wrong."""
    headers = [pair for pair in head.headers if pair[0].lower() not in _ABOUT_THE_BODY]
    if length is not None:
        headers = [pair for pair in headers if pair[0].lower() != b"transfer-encoding"]
        headers.append((b"content-length", b"%d" % length))
    return Head(head.status, headers)


def without_compression(head: Head) -> Head:
    headers = for_another_body(head).headers
    return Head(head.status, [pair for pair in headers if pair[0].lower() != b"content-encoding"])


def for_another_request(headers: Headers, length: int, attempt: int | None = None) -> Headers:
    """The client's headers, for a body of ours. With `attempt`, for a request that asks again."""
    dropped = _ABOUT_THE_REQUEST_BODY | _ABOUT_THE_ATTEMPT if attempt else _ABOUT_THE_REQUEST_BODY
    added = [(b"content-length", b"%d" % length), *([(_ATTEMPT, b"%d" % attempt)] if attempt else [])]
    return [*(pair for pair in headers if pair[0].lower() not in dropped), *added]


def request_id_in(headers: Iterable[tuple[bytes, bytes]]) -> str:
    for key, value in headers:
        if key.lower() in _REQUEST_IDS and value.strip():
            return value.strip().decode("latin-1")
    return ""


def with_request_id(headers: Headers, request_id: str | None) -> Headers:
    """Unless they have one already."""
    if not request_id or request_id_in(headers):
        return headers
    return with_header(headers, _REQUEST_IDS[0], request_id)


def only_request_ids(headers: Headers) -> Headers:
    return [pair for pair in headers if pair[0].lower() in _REQUEST_IDS]


def with_header(headers: Headers, name: bytes, value: str) -> Headers:
    return [*(pair for pair in headers if pair[0].lower() != name), (name, value.encode("latin-1").strip())]


def json_response(status: int, body: bytes, headers: Headers) -> tuple[Head, End]:
    head = Head(status, [(b"content-type", b"application/json"), *headers])
    return for_another_body(head, len(body)), End(body)
