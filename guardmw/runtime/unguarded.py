"""Notices a model's reply to a request that is not guarded."""

from collections.abc import Iterable

from guardmw.dialects.routes import BEDROCK_STREAM, SIGNATURE_BYTES, identify_other_api, identify_reply
from guardmw.runtime.reporter import UnguardedLog
from guardmw.violations import Unguarded, UnguardedCause
from guardmw.wire import http
from guardmw.wire.framing import JsonLines


class Sniffer:
    """Logs a response whose first bytes look like a model's."""

    def __init__(self, log: UnguardedLog, path: str, cause: UnguardedCause) -> None:
        self.is_looking = False
        self._log, self._path, self._cause = log, path, cause
        self._first_bytes = b""

    def begin(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        if 200 <= status < 300 and isinstance(headers, list | tuple):  # reading an iterator empties it
            media_type = http.media_type(list(headers))
            self.is_looking = http.may_be_a_reply(media_type, JsonLines)
            if media_type == BEDROCK_STREAM:
                self._report_other_api("Bedrock's binary stream")

    def feed(self, data: bytes) -> None:
        self._first_bytes += data[: SIGNATURE_BYTES - len(self._first_bytes)]
        if dialect := identify_reply(self._first_bytes):
            self._log.report(self._path, Unguarded(self._cause, dialect))
        elif api := identify_other_api(self._first_bytes):
            self._report_other_api(api)
        elif len(self._first_bytes) < SIGNATURE_BYTES:
            return
        self.is_looking, self._first_bytes = False, b""

    def _report_other_api(self, api: str) -> None:
        hint = f"{api} cannot be guarded; set {{route}}=off to silence this"
        self._log.report(self._path, Unguarded(self._cause, hint=hint))
