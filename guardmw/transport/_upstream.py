"""One request to the inner transport, async or sync, and its response with any compression undone."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import copy_context
from copy import copy
from typing import Any, ClassVar

import anyio
from anyio.abc import TaskGroup

from guardmw.transport._connection import Connection
from guardmw.transport._library import Request, Response, can_decode, library_of, new_decoder
from guardmw.transport._loop import Bell, ThreadBell
from guardmw.wire import http
from guardmw.wire.http import End, Head

Item = Head | bytes | End | Exception  # either of the last two ends a response

_END = End(b"")
_READ_AHEAD = 8  # chunks
_MOST_DISCARDS = 4096  # of chunks that come without a wait, after `stop`. A mock may never wait


class Upstream:
    """What has come of a response waits in an inbox for the reader to `take` it."""

    bell: ClassVar[type[Any]]  # the kind with which this one's client waits

    def __init__(self, transport: Any, request: Request, on_news: Callable[[], None]) -> None:
        self.response: Response = None
        self.is_done = False  # it has been stopped, or its last item has been taken
        self._transport = transport
        self._request = copy(request)
        self._request.stream, self._request.extensions = request.stream, dict(request.extensions)
        self._on_news = on_news
        self._connection = Connection()
        self._inbox: deque[Item] = deque()
        self._room = self.bell()
        self._decode: Callable[[bytes], Any] | None = None
        self._decoded: Iterator[bytes] | None = None

    def start(self, tasks: TaskGroup) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    def read_here(self, patience: float) -> bool:
        """Wait for the next item in this thread, for `patience` at most. False if that cannot be done."""
        return False

    def take(self) -> Item | None:
        """None if nothing has come."""
        inbox = self._inbox
        while not self.is_done:
            try:
                if self._decoded and (piece := next(filter(None, self._decoded), None)):
                    return piece
                if not inbox:
                    break
                if len(inbox) >= _READ_AHEAD:
                    self._room.ring()
                if type(item := inbox.popleft()) is not bytes:
                    self.is_done = not isinstance(item, Head)
                elif self._decode:
                    self._decoded = iter(self._decode(item))
                    continue
                return item
            except Exception as error:  # the library's DecodingError
                self.stop()
                return error
        return None

    def _put_head(self, response: Response) -> None:
        self.response, library = response, library_of(self._request)
        head = Head(response.status_code, response.headers.raw)
        codings = response.headers.get_list("content-encoding", split_commas=True)
        left = [coding for coding in codings if not can_decode(library, coding)]
        if left != codings:
            headers = http.without_compression(head).headers
            head = Head(head.status, headers + [(b"content-encoding", coding.encode()) for coding in left])
            self._decode = None if response.is_stream_consumed else new_decoder(library, response)
        if response.is_stream_consumed:  # as by a transport that logs bodies
            response.stream = library.ByteStream(response.content)
        self._inbox.append(head)

    def _put_last(self, item: End | Exception) -> None:
        if not self.is_done:
            self._inbox += [b"", item] if self._decode and item is _END else [item]


class AsyncUpstream(Upstream):
    """A task reads the response. Cancelling its wait closes the connection."""

    bell = Bell

    def start(self, tasks: TaskGroup) -> None:
        self._scope = anyio.CancelScope()
        tasks.start_soon(self._run)

    def stop(self) -> None:
        self.is_done = True
        self._scope.cancel()
        self._room.ring()

    async def _run(self) -> None:
        callers_trace, note = self._request.extensions.get("trace"), self._connection.note

        async def trace(event: str, facts: dict[str, Any]) -> None:
            if writing := note(event, facts):
                with suppress(Exception):  # the connection may have failed
                    await writing
            if callers_trace:
                await callers_trace(event, facts)

        self._request.extensions["trace"] = trace
        try:
            try:
                with self._scope:
                    self._put_head(await self._transport.handle_async_request(self._request))
                    self._on_news()
                    await self._read_body()
            finally:
                if self.response is not None:
                    with anyio.CancelScope(shield=True):
                        await self.response.aclose()
            self._put_last(_END)
        except Exception as error:
            self._put_last(error)
        self._on_news()

    async def _read_body(self) -> None:
        """It is cancelled only in a read. Leaving the loop would leave the library's generators open."""
        inbox, discards = self._inbox, 0
        async for chunk in self.response.stream:
            if self.is_done:
                if (discards := discards + 1) > _MOST_DISCARDS:
                    return
            elif chunk:
                inbox.append(bytes(chunk))
                self._on_news()
                if len(inbox) >= _READ_AHEAD:
                    with anyio.CancelScope(shield=True):
                        await self._room.wait()


class SyncUpstream(Upstream):
    """A thread sends the request, and reads any body that the reader could not wait for with a timeout."""

    bell = ThreadBell

    def start(self, tasks: TaskGroup) -> None:
        self._chunks: Iterator[bytes] | None = None
        self._is_read_here = False
        self._in_use = threading.Lock()
        threading.Thread(
            target=copy_context().run, args=[self._run], name="guardmw upstream", daemon=True
        ).start()

    def stop(self) -> None:
        self.is_done = True
        self._connection.interrupt()
        self._room.ring()
        self._close_if_stopped()

    def read_here(self, patience: float) -> bool:
        if not self._is_read_here or self.is_done:
            return False
        if not self._inbox:
            self._connection.patience = patience
            self._read()
        return True

    def _run(self) -> None:
        callers_trace, note = self._request.extensions.get("trace"), self._connection.note

        def trace(event: str, facts: dict[str, Any]) -> None:
            note(event, facts)
            if callers_trace:
                callers_trace(event, facts)

        self._request.extensions["trace"] = trace
        try:
            self._put_head(response := self._transport.handle_request(self._request))
            self._chunks = iter(response.stream)
            # A body that another transport has wrapped might take an empty chunk for the end.
            is_plain = type(response.stream).__module__.endswith("._transports.default")
            self._is_read_here = is_plain and self._connection.make_reads_yield()
        except Exception as error:
            self._put_last(error)
        self._on_news()
        while self._chunks and not (self._is_read_here or self.is_done):
            if len(self._inbox) >= _READ_AHEAD:
                self._room.wait()
            else:
                self._read()
                self._on_news()
        self._close_if_stopped()

    def _read(self) -> None:
        with self._in_use:
            try:
                if chunk := next(self._chunks or iter(())):
                    self._inbox.append(bytes(chunk))
            except Exception as error:
                self._close()
                self._put_last(_END if isinstance(error, StopIteration) else error)
        if self.is_done:
            self._close_if_stopped()

    def _close_if_stopped(self) -> None:
        """If another thread is in a read, it calls this afterwards."""
        if self.is_done and self._in_use.acquire(blocking=False):
            self._close()
            self._in_use.release()

    def _close(self) -> None:
        chunks, self._chunks = self._chunks, None
        if chunks:
            with suppress(Exception):  # the reply has all that it will get
                self.response.close()
