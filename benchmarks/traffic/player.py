"""Plays an exchange through a middleware, with no server and no network."""

import asyncio
import logging
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import process_time


@dataclass
class Outcome:
    """What the client got, and what the guard logged or raised."""

    status: int | None = None
    body: bytes = b""
    records: list = field(default_factory=list)
    error: Exception | None = None


class Player:
    """`middleware` takes an ASGI app and returns one. Exchanges are played one at a time."""

    def __init__(self, middleware):
        self._stack = middleware(self._app)
        self._exchange = self._chunks = None
        self._sending = 0.0

    async def outcome(self, exchange, chunks):
        outcome, messages = Outcome(), []
        with _logging_to(outcome.records):
            try:
                await self._play(exchange, chunks, messages)
            except Exception as error:
                outcome.error = error
        outcome.status = messages[0].get("status") if messages else None
        outcome.body = b"".join(message.get("body", b"") for message in messages)
        return outcome

    async def seconds(self, exchange, chunks):
        """The CPU time while the app sent its chunks, and that of the rest of the request."""
        with _logging_to([]):
            began = process_time()
            await self._play(exchange, chunks, [])
            total = process_time() - began
        return self._sending, total - self._sending

    async def _play(self, exchange, chunks, messages):
        self._exchange, self._chunks, self._sending = exchange, chunks, 0.0
        unread = [{"type": "http.request", "body": exchange.request, "more_body": False}]
        finished = asyncio.Event()

        async def receive():
            if unread:
                return unread.pop()
            await finished.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            messages.append(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                finished.set()

        await self._stack(_scope(exchange), receive, send)

    async def _app(self, scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        content_type = self._exchange.content_type
        headers = [(b"content-type", content_type.encode(errors="replace"))] if content_type else []
        await send({"type": "http.response.start", "status": self._exchange.status, "headers": headers})
        began = process_time()
        try:
            for chunk in self._chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        finally:  # a trip stops the app here
            self._sending += process_time() - began
        await send({"type": "http.response.body", "body": b"", "more_body": False})


def _scope(exchange):
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "path": exchange.path,
        "root_path": "",
        "query_string": b"",
        "headers": [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(exchange.request)),
        ],
    }


class _Collector(logging.Handler):
    def __init__(self, records):
        super().__init__()
        self._records = records

    def emit(self, record):
        self._records.append(record)


@contextmanager
def _logging_to(records):
    logger = logging.getLogger("guardmw")
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [_Collector(records)], False
    logger.setLevel(logging.WARNING)  # below that is only the record that every reply gets
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
