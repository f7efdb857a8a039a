"""One request to the inner transport, async or sync, and its response with any compression undone."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import copy_context
from typing import Any, ClassVar

import anyio
from anyio.abc import TaskGroup

from guardmw.transport._connection import Connection
from guardmw.transport._library import Library, Request, Response, can_decode, new_decoder, with_extension
from guardmw.transport._loop import Bell, ThreadBell, task_endings
from guardmw.wire import http
from guardmw.wire.http import End, Head

Item = Head | bytes | End | BaseException  # either of the last two ends a response

_END = End(b"")
_READ_AHEAD = 8  # chunks that may wait in the inbox
# A cancellation lands only where the body waits, and a mock's may never wait. This many chunks end it.
_MOST_DISCARDS = 4096


class Upstream:
    """What has come of a response waits in an inbox for the reader to `take` it."""

    bell: ClassVar[type[Any]]  # how this kind of client waits: in a task or in a thread

    def __init__(self, transport: Any, library: Library, on_news: Callable[[], None]) -> None:
        self.status: int | None = None
        self.extensions: dict[str, Any] = {}  # of the response, such as its HTTP version
        self.is_done = False  # it has been stopped, or its last item has been taken
        self._transport = transport
        self._library = library
        self._on_news = on_news
        self._connection = Connection()
        self._inbox: deque[Item] = deque()
        self._room = self.bell()  # rings when a full inbox has room again
        self._decode: Callable[[bytes], Any] | None = None
        self._decoded: Iterator[bytes] | None = None

    def start(self, request: Request, tasks: TaskGroup) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    def read_here(self, patience: float) -> bool:
        """Read the socket in this thread, for `patience` seconds at most. False if that cannot be done."""
        return False

    def take(self) -> Item | None:
        """The next item, with any compression undone. None if nothing has come."""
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
        self.status, self.extensions, library = response.status_code, dict(response.extensions), self._library
        head = Head(response.status_code, response.headers.raw)
        codings = response.headers.get_list("content-encoding", split_commas=True)
        left = [coding for coding in codings if not can_decode(library, coding)]
        if left != codings:
            headers = http.without_compression(head).headers
            head = Head(head.status, headers + [(b"content-encoding", coding.encode()) for coding in left])
            self._decode = None if response.is_stream_consumed else new_decoder(library, response)
        if response.is_stream_consumed:  # an inner transport has read it, perhaps to log it
            response.stream = library.ByteStream(response.content)
        self._inbox.append(head)

    def _put_last(self, item: End | BaseException) -> None:
        if not self.is_done:  # empty bytes flush the decoder
            self._inbox += [b"", item] if self._decode and item is _END else [item]


class AsyncUpstream(Upstream):
    """A task reads the response. Cancelling its wait closes the connection."""

    bell = Bell

    def start(self, request: Request, tasks: TaskGroup) -> None:
        self._scope = anyio.CancelScope()
        tasks.start_soon(self._run, with_extension(request, "trace", self._connection.async_trace(request)))

    def stop(self) -> None:
        self.is_done = True
        self._scope.cancel()
        self._room.ring()

    async def _run(self, request: Request) -> None:
        endings, response = task_endings(), None
        try:
            try:
                with self._scope:
                    self._put_head(response := await self._transport.handle_async_request(request))
                    self._on_news()
                    await self._read_body(response)
            finally:
                if response is not None:
                    with anyio.CancelScope(shield=True):
                        await response.aclose()
            self._put_last(_END)
        except endings:
            raise
        except KeyboardInterrupt:  # which must not wait for a reader that is away
            raise
        except BaseException as error:
            self._put_last(error)
        self._on_news()

    async def _read_body(self, response: Response) -> None:
        """After `stop`, read on until the cancellation lands in a read and closes the library's generators.

        Breaking out of the loop would leave them to the garbage collector.
        """
        inbox, discards = self._inbox, 0
        async for chunk in response.stream:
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
    """A thread sends the request, so that a deadline can end the reader's wait for the head.

    The reader then reads a plain HTTP/1 body itself, in `read_here`. Any other read cannot be given up at a
    deadline, so the thread goes on to do those.
    """

    bell = ThreadBell

    def start(self, request: Request, tasks: TaskGroup) -> None:
        self._response: Response = None
        self._chunks: Iterator[bytes] | None = None
        self._is_read_here = False
        self._in_use = threading.Lock()  # held by the thread that is reading or closing the body
        request = with_extension(request, "trace", self._connection.trace(request))
        threading.Thread(
            target=copy_context().run, args=[self._run, request], name="guardmw upstream", daemon=True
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

    def _run(self, request: Request) -> None:
        try:
            self._put_head(response := self._transport.handle_request(request))
            self._response, self._chunks = response, iter(response.stream)
            # A body that another transport has wrapped might take an empty chunk for the end.
            is_plain = type(response.stream).__module__.endswith("._transports.default")
            self._is_read_here = is_plain and self._connection.make_reads_yield()
            self._on_news()
            self._read_ahead()
        except BaseException as error:  # or the reader would wait for a thread that has died
            self._close()
            self._put_last(error)
            self._on_news()
        self._close_if_stopped()

    def _read_ahead(self) -> None:
        while self._chunks and not (self._is_read_here or self.is_done):
            if len(self._inbox) >= _READ_AHEAD:
                self._room.wait()
            else:
                self._read()
                self._on_news()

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
        """A body cannot be closed during a read, so a thread that is in one calls this again afterwards."""
        if self.is_done and self._in_use.acquire(blocking=False):
            self._close()
            self._in_use.release()

    def _close(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            with suppress(Exception):  # the reply has all that it will get
                response.close()
        self._chunks = None
