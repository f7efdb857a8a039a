"""Reads a request ahead of the app, to learn whether it is ours and what its reply may hold."""

import zlib
from collections import deque
from functools import partial

import anyio
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope

from guardmw.asgi.shared import Shared
from guardmw.asgi.workers import Work
from guardmw.dialects.body import Body
from guardmw.dialects.codec import Dialect
from guardmw.guard.limits import or_infinity
from guardmw.parts import Request
from guardmw.settings import Settings, parser_for, tokenizer_for
from guardmw.tokens import count_until
from guardmw.trips import Breach, Reason

_INLINE_BYTES = 32 * 1024  # skipping over this much JSON takes less than a hop to a thread
_INFLATABLE = ("gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # whitespace, any BOM, and the zeros of UTF-16

Buffer = bytes | bytearray


class Intake:
    def __init__(self, scope: Scope, receive: Receive, dialect: Dialect, shared: Shared) -> None:
        self.scope = scope
        self.size = 0
        self._receive = receive
        self._dialect = dialect
        self._encoding = (
            Headers(scope=scope).get("content-encoding", "").strip().lower().replace("identity", "")
        )
        self._shared = shared
        self._workers = shared.workers
        self._ledger = shared.ledger
        self._unread: deque[Message] = deque()  # by the app
        self._body: Body | None = None
        self._reading = anyio.CancelScope()
        self._eviction: Breach | None = None

    async def receive(self) -> Message:
        """The app's `receive`: first what was read ahead, then the server's own."""
        if not self._unread:
            return await self._receive()
        message = self._unread.popleft()
        return {**message, "body": bytes(message["body"])} if "body" in message else message

    async def read(self, limit: int | None) -> Request | None:
        """None if the request is not in our dialect. Raises a Breach if it is too large to tell."""
        if not self._dialect.members:
            return self._decode(b"{}")
        data = await self._collect(or_infinity(limit))
        if data is None:
            if self._encoding:
                self._shared.warn_of_encoding("request")
            return None
        if self._encoding in _INFLATABLE:
            data = await self._workers.run(Work.REQUEST, partial(self._inflate, data, limit))
            self._ledger.charge(self._evict, len(data))
        if len(data) <= _INLINE_BYTES:
            return self._decode(data)
        return await self._workers.run(Work.REQUEST, partial(self._decode, data))

    async def _collect(self, limit: float) -> Buffer | None:
        headers = Headers(scope=self.scope)
        declared = headers.get("content-length", "")
        says_json = "json" in headers.get("content-type", "").lower()
        if says_json and declared.isdecimal() and len(declared) < 20 and int(declared) > limit:
            raise Breach(Reason.REQUEST_BYTES, limit, int(declared))
        buffer, is_json, more = bytearray(), self._encoding in _INFLATABLE, True
        try:
            with self._reading:
                while more and not self._eviction:
                    message = await self._receive()
                    if message["type"] != "http.request":
                        self._unread.append(message)
                        return None
                    chunk, more = message.get("body", b""), message.get("more_body", False)
                    buffer += chunk
                    # The body decides, not its label: most apps read JSON under any content type.
                    if not is_json and (start := chunk.lstrip(_BEFORE_JSON)):
                        if not start.startswith(b"{"):
                            return None
                        is_json = True
                    if len(buffer) > limit:
                        raise Breach(Reason.REQUEST_BYTES, limit, len(buffer))
                    self._ledger.charge(self._evict, len(buffer))
        finally:
            self.size = len(buffer)
            if buffer or not more:
                self._unread.appendleft({"type": "http.request", "body": buffer, "more_body": more})
        self.check_eviction()
        return buffer

    def _inflate(self, data: Buffer, limit: int | None) -> Buffer:
        """For us to read. The app gets the request as it came."""
        try:
            data = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(data, limit + 1 if limit else 0)
        except zlib.error:
            return data  # an app that ignores the header may still read it
        if limit and len(data) > limit:
            raise Breach(Reason.REQUEST_BYTES, limit, len(data))
        self.size = len(data)
        return data

    def _evict(self, breach: Breach) -> None:
        self._eviction = breach
        self._reading.cancel()

    def check_eviction(self) -> None:
        if self._eviction:
            raise self._eviction

    def _decode(self, data: Buffer) -> Request | None:
        try:
            self._body = Body(data, self._dialect.members)
            return self._dialect.read_request(self._body)
        except ValueError:
            return None
        except RecursionError:
            # Passing it on would let a client slip past the guard to a server that nests deeper.
            raise Breach(Reason.DEPTH, detail="the request is nested too deeply to read") from None

    async def count_prompt(self, request: Request, settings: Settings) -> None:
        """Fill in `request.prompt_tokens`, if a budget or the usage in an ending may need it."""
        body, limit = self._body, settings.max_prompt_tokens
        if settings.tokenizer and body:
            wanted = limit or (request.stream and request.wants_usage)
            stop_at = None if Reason.PROMPT_TOKENS in settings.shadow else limit

            def count() -> int | None:
                tokenizer = tokenizer_for(settings)  # `settings_for` may name one that is not loaded yet
                if not (tokenizer and wanted):
                    return None
                return self._dialect.prompt_ids(body) + count_until(
                    tokenizer, self._dialect.prompt_texts(body), stop_at
                )

            request.prompt_tokens = await self._workers.run(Work.COUNT, count)

    async def adapt_to_backend(self, request: Request, settings: Settings) -> None:
        if settings.backend and self._body and request.expects_calls and parser_for(settings, request.model):
            rewrite = partial(self._dialect.bypass_vllm_parser, self._body)
            data = rewrite() if self.size <= _INLINE_BYTES else await self._workers.run(Work.REQUEST, rewrite)
            if data:
                self._unread[0] = {"type": "http.request", "body": data, "more_body": False}
                replaced = (b"content-length", b"transfer-encoding", b"content-encoding")
                kept = [header for header in self.scope["headers"] if header[0].lower() not in replaced]
                self.scope = {**self.scope, "headers": [*kept, (b"content-length", b"%d" % len(data))]}

    def release(self) -> None:
        """From here on the request is the app's to hold."""
        self._body = None
        self._ledger.charge(self._evict, 0)
