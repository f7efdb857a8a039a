"""The way to the client: one write at a time."""

from collections.abc import Callable
from time import monotonic

from starlette.types import Message, Send

from guardmw.asgi.gate import Gate

Compose = Callable[[], list[Message]]


class Client:
    __slots__ = ("complete", "gate", "gone", "send", "sent_at", "torn")

    def __init__(self, send: Send) -> None:
        self.send = send
        self.gate = Gate()
        self.sent_at = monotonic()
        self.complete = False  # the last of the body has been handed to the server
        self.gone = False
        self.torn = False  # a write was cancelled, and may or may not have arrived

    async def write(self, compose: Compose) -> None:
        """Wait for any write in flight, and only then decide what to say, so that nothing overtakes."""
        async with self.gate:
            for message in () if self.complete else compose():
                self.complete |= message["type"] == "http.response.body" and not message.get("more_body")
                torn, self.torn = self.torn, True
                await self.send(message)
                self.torn = torn
                self.sent_at = monotonic()
