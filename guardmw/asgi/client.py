"""The way to the client: the outbox, one write at a time."""

from collections import deque
from time import monotonic

import anyio
from starlette.types import Message, Send

from guardmw.core.limits.deadlines import Times
from guardmw.states import ClientState
from guardmw.wire.http import End, Gap, Head, Output

OPEN, COMPLETE, BROKEN, GONE = ClientState


def as_message(output: Output, start: Message) -> Message:
    """Anything but plain bytes. `start` is the app's own, whose other keys a head keeps."""
    if isinstance(output, End):
        return {"type": "http.response.body", "body": output.data, "more_body": False}
    if isinstance(output, Head):
        return {**start, "type": "http.response.start", "status": output.status, "headers": output.headers}
    assert isinstance(output, dict)
    return output


class Client:
    """Any task may flush the outbox. One does the writing, and the others wait for it."""

    __slots__ = ("_outbox", "_send", "_write_ended", "start", "state", "times")

    def __init__(self, send: Send, outbox: deque[Output], times: Times) -> None:
        self.state = OPEN
        self.times = times
        self.start: Message = {}
        self._send = send
        self._outbox = outbox
        self._write_ended: anyio.Event | None = None  # only while a task is waiting

    async def flush(self, apps: Message | None = None) -> None:
        """Write the outbox. `apps` is the app's own message, which is reused if its body is all there is."""
        outbox, times = self._outbox, self.times
        while outbox:
            if times.write_began:
                await self.wait_for_write()
                continue
            output = outbox.popleft()
            if apps and output is apps["body"] and not outbox:
                message = apps
            elif type(output) is bytes:
                body = self._with_following_bytes(output) if outbox else output
                message = {"type": "http.response.body", "body": body, "more_body": True}
            elif type(output) is Gap:
                await anyio.sleep(output.seconds)
                continue
            else:
                message = as_message(output, self.start)
                if type(output) is End:
                    self._move(COMPLETE)
            times.write_began = began = times.now
            try:
                await self._send(message)
            except BaseException:
                self._move(BROKEN)
                raise
            finally:
                times.write_began = 0.0
                times.write_ended = times.now = ended = monotonic()
                times.idle_since += ended - began
                if self._write_ended:
                    self._write_ended.set()
                    self._write_ended = None

    def _with_following_bytes(self, first: bytes) -> bytes:
        pieces = [first]
        while self._outbox and type(piece := self._outbox[0]) is bytes:
            pieces.append(piece)
            self._outbox.popleft()
        return b"".join(pieces)

    async def wait_for_write(self) -> None:
        while self.times.write_began:
            self._write_ended = self._write_ended or anyio.Event()
            await self._write_ended.wait()

    def _move(self, state: ClientState) -> None:
        if self.state is OPEN:  # the first thing to end the connection counts
            self.state = OPEN.to(state)

    def mark_gone(self) -> None:
        self._move(GONE)
