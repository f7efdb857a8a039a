"""One guarded request: a server on the client's side of the guard, and an app on the upstream's."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from starlette.types import Message, Receive, Scope, Send

from guardmw.asgi.exchange import INFLATES_KEY, serve
from guardmw.runtime.engine import Engine
from guardmw.telemetry import logs
from guardmw.transport._library import Library, Request, Response, can_decode, library_of
from guardmw.transport._loop import start_task
from guardmw.transport._upstream import Upstream
from guardmw.wire import http

# Closing waits this long for the upstream to close and for `on_trip`, since the program may be about to exit.
_CLOSING_SECONDS = 1.0


async def start_exchange(
    engine: Engine, request: Request, new_upstream: Callable[[], Upstream]
) -> "Exchange":
    """Return once the reply has a head."""
    exchange = Exchange(engine, request, new_upstream)
    try:
        exchange.head = await exchange.next_message()
    except BaseException:
        await exchange.close()
        raise
    return exchange


class Exchange:
    """Runs the guard in a task, and hands its output to the reader, a message at a time."""

    def __init__(self, engine: Engine, request: Request, new_upstream: Callable[[], Upstream]) -> None:
        self._engine = engine
        self._request = request
        self._app = _UpstreamApp(request, new_upstream)
        self._unread: list[Message] = [{"type": "http.request", "body": request.content}]
        self._writer, self._reader = anyio.create_memory_object_stream[Message]()
        self.head: Message = {}
        self._is_complete = False
        self._guard_error: Exception | None = None  # that the guard has raised
        self._reader_has_left = anyio.Event()
        # No method: the body's finalizer holds this, and an error's traceback leads from `self` to the body.
        self._leave = partial(_leave, self._reader_has_left, self._reader)
        self._has_ended = anyio.Event()
        self._call_soon = start_task(self._run)

    # The reader's side

    def response(self, body: object) -> Response:
        weakref.finalize(body, self._call_soon, self._leave).atexit = False  # if nobody closes the body
        status, upstream = self.head["status"], self._app.response
        extensions = dict(upstream.extensions) if upstream and upstream.status_code == status else {}
        return library_of(self._request).Response(
            status, headers=self.head["headers"], stream=body, extensions=extensions
        )

    async def read(self) -> bytes:
        """Empty at the end."""
        while not self._is_complete:
            message = await self.next_message()
            self._is_complete = not message.get("more_body")
            if body := message.get("body"):
                return bytes(body)
        return b""

    async def next_message(self) -> Message:
        with suppress(anyio.EndOfStream, anyio.ClosedResourceError):
            return await self._reader.receive()
        error = self._app.upstream_error or self._guard_error
        raise error or library_of(self._request).ReadError("guardmw stopped reading this reply")

    async def close(self) -> None:
        self._leave()
        with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
            await self._has_ended.wait()

    # The guard's side

    async def _run(self) -> None:
        try:
            await serve(self._engine, self._app, _scope_of(self._request), self._receive, self._send)
        except Exception as error:
            self._guard_error = error
        finally:
            self._writer.close()
            self._has_ended.set()

    async def _receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self._reader_has_left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        # The SDK knows what to make of its own library's errors, so it gets those and not our ending.
        if message.get("more_body") or not self._app.upstream_error:
            with suppress(anyio.BrokenResourceError):
                await self._writer.send(message)


def _leave(has_left: anyio.Event, reader: MemoryObjectReceiveStream[Message]) -> None:
    has_left.set()
    reader.close()


def _scope_of(request: Request) -> Scope:
    url = request.url
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": url.scheme,
        "server": (url.host, url.port),
        "path": url.path,
        "raw_path": url.raw_path.partition(b"?")[0],
        "query_string": url.query,
        "headers": _in_lower_case(request.headers.raw),
        INFLATES_KEY: True,
    }


def _in_lower_case(headers: http.Headers) -> http.Headers:
    return [(name.lower(), value) for name, value in headers]


class _Failure(NamedTuple):
    """What broke an attempt, and whether any JSON of its body had come."""

    error: Exception
    has_begun: bool


class _UpstreamApp:
    """An ASGI app that sends the request on, once for each attempt, and stops at a disconnect."""

    def __init__(self, request: Request, new_upstream: Callable[[], Upstream]) -> None:
        self.response: Response = None  # the latest
        self.upstream_error: Exception | None = None  # that broke the reply which the client is reading
        self._request = request
        self._new_upstream = new_upstream
        self._attempts = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._attempts, self.upstream_error = self._attempts + 1, None
        attempt, upstream, body = self._attempts, self._new_upstream(), await receive()
        if body["type"] != "http.request":
            return
        failure = None

        async def stop_at_disconnect() -> None:
            await receive()
            tasks.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(stop_at_disconnect)
                failure = await self._relay(upstream, scope, body["body"], send)
                tasks.cancel_scope.cancel()
        finally:
            with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
                await upstream.close()
        if failure is None or attempt < self._attempts:  # a later attempt has taken over
            return
        if attempt > 1 and not failure.has_begun:  # the reply ends as the attempt before would have
            logs.error("guardmw.upstream_unreachable", path=scope["path"], cause=type(failure.error).__name__)
            raise failure.error
        # With the body left open and nothing raised, the guard sends its whole calls and no ending.
        self.upstream_error = failure.error

    async def _relay(self, upstream: Upstream, scope: Scope, body: bytes, send: Send) -> _Failure | None:
        """A failure is returned, since the task group would wrap an exception."""
        has_begun = False
        try:
            self.response = await upstream.send(self._request_for(scope, body))
            await send(_start_of(library_of(self._request), self.response))
            while (chunk := await upstream.read()) is not None:
                has_begun = has_begun or b"{" in chunk
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        except Exception as error:
            return _Failure(error, has_begun)
        return None

    def _request_for(self, scope: Scope, body: bytes) -> Request:
        first, library = self._request, library_of(self._request)
        is_unchanged = scope["headers"] == _in_lower_case(first.headers.raw)
        request = library.Request(
            first.method,
            first.url,
            headers=first.headers if is_unchanged else scope["headers"],
            stream=library.ByteStream(body),
            extensions=first.extensions,
        )
        request.read()
        return request


def _start_of(library: Library, response: Response) -> Message:
    head = http.Head(response.status_code, response.headers.raw)
    codings = response.headers.get_list("content-encoding", split_commas=True)
    left = [coding for coding in codings if not can_decode(library, coding)]
    if left != codings:
        headers = http.without_compression(head).headers
        head = http.Head(head.status, headers + [(b"content-encoding", coding.encode()) for coding in left])
    return {"type": "http.response.start", "status": head.status, "headers": head.headers}
