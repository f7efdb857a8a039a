"""Notices a model's reply to a request that is not guarded."""

from collections.abc import Callable

from starlette.types import Message, Send

from guardmw.core import http
from guardmw.dialects.routes import SIGNATURE_BYTES, identify_reply


def sniffing_send(send: Send, on_found: Callable[[str], None]) -> Send:
    """A `send` that changes nothing, and tells `on_found` the dialect that the first bytes look like."""
    first_bytes: bytes | None = None  # None while we are not looking

    async def sniff_and_send(message: Message) -> None:
        nonlocal first_bytes
        if message["type"] == "http.response.start":
            headers = message.get("headers", ())
            may_look = 200 <= message["status"] < 300 and isinstance(headers, list | tuple)  # not an iterator
            first_bytes = b"" if may_look and http.may_be_a_reply(http.media_type(list(headers))) else None
        elif first_bytes is not None and (body := message.get("body")):
            first_bytes += body[: SIGNATURE_BYTES - len(first_bytes)]
            if dialect := identify_reply(first_bytes):
                on_found(dialect)
            if dialect or len(first_bytes) == SIGNATURE_BYTES:
                first_bytes = None
        await send(message)

    return sniff_and_send
