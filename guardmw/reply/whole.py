"""A reply that is not streamed. It is collected, and then guarded as one frame."""

from guardmw.dialects.codec import Codec
from guardmw.guard.jobs import Steps
from guardmw.reply.base import Reply
from guardmw.settings import Settings
from guardmw.sse import Frame


class WholeReply(Reply):
    streamed = False

    def __init__(self, settings: Settings, codec: Codec, parse: bool) -> None:
        super().__init__(settings, codec, parse)
        self._body = bytearray()

    @property
    def held(self) -> int:
        return super().held + len(self._body)

    def feed(self, data: bytes, tried_lane: bool = False) -> Steps:
        self._check_event(len(self._body) + len(data))
        self._body += data
        yield from ()

    def close(self, orderly: bool) -> Steps:
        yield None
        body, self._body = bytes(self._body), bytearray()
        if (parts := self._read(Frame(body, body))) is not None:
            yield from self.guard.take(parts)
            yield from self.guard.close(None, whole=True)
            self._write()
            self._outbox.append(document := self._codec.flush())
            self.changed = document != body
        else:
            self.changed = False
        self.closed = True

    def release(self) -> None:
        super().release()
        self._body = bytearray()

    def end(self, cause: Exception) -> None:
        self._body = bytearray()
        if not (self.recognised or self.ended):  # there is no document to end softly
            self.guard.needs_error = True
        super().end(cause)
