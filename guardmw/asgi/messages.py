"""Reading and making the ASGI messages of a response."""

from enum import Enum, auto

from starlette.datastructures import Headers
from starlette.types import Message

from guardmw.dialects.codec import Dialect
from guardmw.reply import Reply
from guardmw.trips import APP_ERROR, APP_ERROR_MESSAGE, Breach, Reason

_STATUS = {Reason.FIRST_TOKEN_TIMEOUT: 504, Reason.IDLE_TIMEOUT: 504, Reason.TOTAL_TIMEOUT: 504}
_ABOUT_THE_BODY = frozenset({b"content-length", b"content-md5", b"content-digest", b"repr-digest", b"etag"})


class Kind(Enum):
    STREAM = auto()
    DOCUMENT = auto()
    ENCODED = auto()  # one of those two, compressed
    OTHER = auto()


def kind_of(start: Message) -> Kind:
    headers = Headers(raw=[(name.lower(), value) for name, value in start["headers"]])
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    streamed = media_type == "text/event-stream"
    if not 200 <= start["status"] < 300 or not (streamed or media_type.endswith(("/json", "+json"))):
        return Kind.OTHER
    if headers.get("content-encoding", "").strip().lower() not in ("identity", ""):
        return Kind.ENCODED
    return Kind.STREAM if streamed else Kind.DOCUMENT


def body_message(body: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more}


def for_another_body(start: Message, length: int | None = None) -> Message:
    """The app's start message, without the headers that a changed body would make wrong."""
    headers = [header for header in start["headers"] if header[0].lower() not in _ABOUT_THE_BODY]
    if length is not None:
        headers = [header for header in headers if header[0].lower() != b"transfer-encoding"]
        headers.append((b"content-length", b"%d" % length))
    return {**start, "headers": headers}


def refusal(dialect: Dialect, breach: Breach, status: int | None = None) -> list[Message]:
    """The HTTP error for a trip that comes before the headers."""
    status = status or _STATUS.get(breach.reason, 502)
    body = dialect.error_body(status, breach.reason.value, str(breach), breach.note())
    # The SDKs would retry a 5xx, and run into the same limit twice more.
    return _json_response(status, body, (b"x-should-retry", b"false"))


def broken_off(dialect: Dialect) -> list[Message]:
    """The HTTP error for an app that failed in the middle of a reply that is not streamed."""
    return _json_response(502, dialect.error_body(502, APP_ERROR, APP_ERROR_MESSAGE))


def _json_response(status: int, body: bytes, *more_headers: tuple[bytes, bytes]) -> list[Message]:
    headers = [(b"content-type", b"application/json"), *more_headers]
    start = {"type": "http.response.start", "status": status, "headers": headers}
    return [for_another_body(start, len(body)), body_message(body, more=False)]


def output_of(reply: Reply, dialect: Dialect, start: Message, last: bool) -> list[Message]:
    """Take what the reply has for the client. A stream's `start` has gone out; a document's has not."""
    body = reply.take()
    if reply.streamed:
        messages = [body_message(body, more=not last)] if body or last else []
    elif reply.failed and reply.breach:
        return refusal(dialect, reply.breach)
    else:
        messages = [for_another_body(start, len(body)) if reply.changed else start, body_message(body, False)]
    if last and reply.ended and start.get("trailers"):  # the app promised them, and will not be heard
        messages.append({"type": "http.response.trailers", "headers": [], "more_trailers": False})
    return messages
