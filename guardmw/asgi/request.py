"""Reads a request ahead of the app, and plays it back."""

from collections import deque

import anyio
from starlette.types import Message, Receive

from guardmw.runtime.exchange import Exchange


class RequestReader:
    """Feeds an `Exchange` the request's body, and keeps that for the app."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._unread: deque[Message] = deque()  # by the app

    async def receive(self) -> Message:
        """The app's `receive`: first what was read ahead, then the server's own."""
        return self.take_unread() or await self._receive()

    def take_unread(self) -> Message | None:
        if not self._unread:
            return None
        message = self._unread.popleft()
        return {**message, "body": bytes(message["body"])} if "body" in message else message

    async def collect(self, exchange: Exchange) -> bool:
        """Read as much of the body as is wanted. False if the client left first."""
        body, more = exchange.body_so_far, True
        try:
            while more and exchange.wants_body:
                message = await (self._receive_more(exchange) if body else self._receive())
                if message is None:
                    break
                if message["type"] != "http.request":
                    self._unread.append(message)
                    exchange.free_request()
                    return False
                more = message.get("more_body", False)
                exchange.feed(message.get("body", b""))
        except BaseException:
            exchange.free_request()
            raise
        finally:
            if body or not more:
                self._unread.appendleft({"type": "http.request", "body": body, "more_body": more})
        return True

    async def _receive_more(self, exchange: Exchange) -> Message | None:
        """None if the memory budget evicts the request while it waits for the rest of its body."""
        with anyio.CancelScope() as waiting:
            exchange.on_eviction = waiting.cancel
            return await self._receive()
        return None

    def share_body(self, body: bytes) -> None:
        """If the app is to read these very bytes, give it them and not a copy."""
        if self._unread and self._unread[0].get("body") == body:
            self._unread[0]["body"] = body

    def replace_body(self, body: bytes | None) -> None:
        """What the app is to read next. With None, that is whatever the server has to say."""
        self._unread.clear()
        if body is not None:
            self._unread.append({"type": "http.request", "body": body, "more_body": False})
