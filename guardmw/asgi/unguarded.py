"""Notices a model's reply to a request that is not guarded."""

from collections.abc import Iterable

from starlette.types import Message, Send

from guardmw.core import http
from guardmw.dialects.framing import JsonLines
from guardmw.dialects.routes import SIGNATURE_BYTES, identify_reply
from guardmw.reporter import UnguardedLog
from guardmw.violations import Unguarded, UnguardedCause


class Sniffer:
    """Logs a response whose first bytes look like one of the dialects."""

    def __init__(self, log: UnguardedLog, path: str, cause: UnguardedCause) -> None:
        self.is_looking = False
        self._log, self._path, self._cause = log, path, cause
        self._first_bytes = b""

    def begin(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        may_look = 200 <= status < 300 and isinstance(headers, list | tuple)  # reading an iterator empties it
        self.is_looking = may_look and http.may_be_a_reply(http.media_type(list(headers)), JsonLines)

    def feed(self, data: bytes) -> None:
        self._first_bytes += data[: SIGNATURE_BYTES - len(self._first_bytes)]
        if dialect := identify_reply(self._first_bytes):
            self._log.report(self._path, Unguarded(self._cause, dialect))
        if dialect or len(self._first_bytes) == SIGNATURE_BYTES:
            self.is_looking, self._first_bytes = False, b""

    def watching(self, send: Send) -> Send:
        """A `send` that changes nothing."""

        async def sniff_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.begin(message["status"], message.get("headers", ()))
            elif self.is_looking and (body := message.get("body")):
                self.feed(body)
            await send(message)

        return sniff_and_send
