"""Reads a request ahead of the app, and plays it back."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import anyio
from starlette.types import Message, Receive, Scope

from guardmw.asgi import vllm
from guardmw.core.admission import INLINE_BYTES, Admission
from guardmw.core.budget import MemoryBudget
from guardmw.request import Request
from guardmw.runtime.workers.threads import Threads, Work
from guardmw.settings import Settings
from guardmw.violations import Violation
from guardmw.wire import http

T = TypeVar("T")

INFLATES_KEY = "guardmw.inflates"  # in the scope, if the app undoes any compression itself


class RequestReader:
    """Does the I/O for an `Admission`. Raises its violations, and HELD_BYTES if the request is evicted."""

    def __init__(self, scope: Scope, receive: Receive, budget: MemoryBudget, threads: Threads) -> None:
        self.scope = scope
        self._receive = receive
        self._budget = budget
        self._threads = threads
        self._unread: deque[Message] = deque()  # by the app
        self._waiting: anyio.CancelScope | None = None  # for more of a body
        self._eviction: Violation | None = None
        self.body_for_retries: bytes | None = None

    async def receive(self) -> Message:
        """The app's `receive`: first what was read ahead, then the server's own."""
        return self.take_unread() or await self._receive()

    def take_unread(self) -> Message | None:
        if not self._unread:
            return None
        message = self._unread.popleft()
        return {**message, "body": bytes(message["body"])} if "body" in message else message

    async def collect(self, admission: Admission) -> bool:
        """Read to the body's end, or until it proves not to be JSON. False if the client left first."""
        admission.check_headers()
        more = True
        try:
            while more:
                message = await (self._receive_more() if admission.data else self._receive())
                if message["type"] != "http.request":
                    self._unread.append(message)
                    return False
                more = message.get("more_body", False)
                if not admission.feed(message.get("body", b"")):
                    break
                self._budget.charge(self._evict, admission.size)
                self._check_eviction()
        finally:
            if admission.data or not more:
                self._unread.appendleft({"type": "http.request", "body": admission.data, "more_body": more})
        return True

    async def _receive_more(self) -> Message:
        """A request that holds part of its body may be evicted while it waits for the rest."""
        with anyio.CancelScope() as self._waiting:
            message = await self._receive()
        if self._waiting.cancelled_caught:
            self._check_eviction()
        return message

    async def read(self, admission: Admission) -> Request | None:
        request = await self._run(admission.read, admission.is_heavy)
        if admission.size != len(admission.data):  # it has been inflated
            self._budget.charge(self._evict, admission.size)
        return request

    async def admit(self, admission: Admission, request: Request, settings: Settings) -> None:
        def rewrite() -> bytes | None:
            assert admission.body
            return (
                None
                if vllm.keeps_parsing(self.scope, admission.body)
                else admission.rewrite_for_backend(request)
            )

        admit = partial(admission.admit, request, settings)
        if settings.tokenizer:
            await self._threads.run(Work.COUNT, admit)
        else:
            await self._run(admit, bool(settings.max_repeated_turns) and admission.is_heavy)
        self.body_for_retries = admission.body_for_retries(request)
        if settings.backend and (body := await self._run(rewrite, admission.is_heavy)):
            self.body_for_retries = self.body_for_retries and body
            self.replace_body(body)
            self.scope = {**self.scope, "headers": http.for_another_request(self.scope["headers"], len(body))}
        self._check_eviction()

    def ask_for_no_compression(self) -> None:
        """Otherwise a middleware between us and the app could make the reply unreadable."""
        headers = self.scope["headers"]
        if http.header(headers, b"accept-encoding") and not self.scope.get(INFLATES_KEY):
            others = [pair for pair in headers if pair[0].lower() != b"accept-encoding"]
            self.scope = {**self.scope, "headers": [*others, (b"accept-encoding", b"identity")]}

    async def body_for_capture(self, admission: Admission) -> bytes:
        return await self._run(admission.body_for_capture, admission.is_heavy)

    async def build(self, build_body: Callable[[], bytes], size: int) -> bytes:
        return await self._run(build_body, size > INLINE_BYTES)

    def replace_body(self, body: bytes | None) -> None:
        """What the app is to read next. With None, that is whatever the server has to say."""
        self._unread.clear()
        if body is not None:
            self._unread.append({"type": "http.request", "body": body, "more_body": False})

    async def _run(self, function: Callable[[], T], is_heavy: bool) -> T:
        return await self._threads.run(Work.REQUEST, function) if is_heavy else function()

    def _evict(self, violation: Violation) -> None:
        self._eviction = violation
        if self._waiting:
            self._waiting.cancel()

    def _check_eviction(self) -> None:
        if self._eviction:
            raise self._eviction

    def free(self) -> None:
        """From here on the request is the app's to hold."""
        self._budget.charge(self._evict, 0)
