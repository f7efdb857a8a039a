"""A client's guarded request: it gives the upstream's response to a `Reply`, and does what that asks."""

import math
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from functools import partial
from time import monotonic
from typing import Any, NoReturn

import anyio

from guardmw.core.actions import AskAgain, EndEarly, Signal, StopApp
from guardmw.core.limits.deadlines import Times
from guardmw.core.opening import AppExit
from guardmw.core.reply import DONE, DRAINING, PASSTHROUGH
from guardmw.core.steps import Job
from guardmw.dialects.base import Dialect
from guardmw.runtime.captures.capture import Recording
from guardmw.runtime.engine import Engine
from guardmw.runtime.exchange import Exchange
from guardmw.telemetry import logs
from guardmw.transport._library import Request, Response, library_of
from guardmw.transport._loop import Bell, CallSoon, call_soon_here, task_endings
from guardmw.transport._upload import Upload
from guardmw.transport._upstream import Item, Upstream
from guardmw.violations import Violation
from guardmw.wire.http import NO_RETRY, End, Head, Headers, Output

_SHORTEST_WAIT = 0.002  # seconds. A timer that wakes slightly early must not spin
_LONGEST_WAIT = 3600.0  # a socket cannot take infinity as its timeout


class Stage(IntEnum):
    """How far a `Relay` has come. It never goes back."""

    ADMITTING = auto()
    REPLYING = auto()
    REPORTING = auto()  # the outbox has all that the reader will get
    ENDED = auto()  # the task has returned


ADMITTING, REPLYING, REPORTING, ENDED = Stage


class Relay:
    """The shell in a client. The *reader*, which is the code that reads the response, calls `next_output`.

    A task, `run`, admits the request and then does the reply's jobs, and wakes for its deadlines. For a sync
    client that task is in another thread, so whoever touches the reply holds the lock.
    """

    upstream: Upstream  # the latest attempt's request and response

    def __init__(
        self, engine: Engine, dialect: Dialect, request: Request, kind: type[Upstream], transport: Any
    ) -> None:
        self.request, self.library = request, library_of(request)
        self._dialect = dialect
        self._headers = [(name.lower(), value) for name, value in request.headers.raw]
        self.exchange = Exchange(engine, dialect, _scope_of(request, self._headers), self._start_soon)
        self.stage = ADMITTING
        self.news = kind.bell()  # wakes the reader when `next_output` may have something
        self.ended = kind.bell()  # wakes the reader when `run` has returned
        # How long a sync reader may block on the socket before a deadline. At zero it waits for `news`.
        self.patience = 0.0
        self._new_upstream = partial(kind, transport, self.library, self.news.ring)
        self._lock = threading.Lock()
        self._alarm = Bell()  # wakes `run`
        self._call_soon: CallSoon | None = None  # on the event loop of `run`, once that has started
        self._chores: deque[Callable[[], object]] = deque()  # what `run` is to do on its event loop
        self._outbox: deque[Output] = deque()
        self._times = Times(monotonic())
        self._due = math.inf  # the reply's next deadline
        self._reader_has_left = False
        self._is_complete = False  # the reader has had the end of the body
        self._retry_is_silent = False  # a retry has been sent, and no JSON has come back yet
        self._eviction: Violation | None = None
        self._failure: BaseException | None = None  # the reader gets this in place of an ending
        self._recording: Recording | None = None

    # The reader's side

    def upload(self, chunks: Any) -> Upload:
        return Upload(self.exchange, self._dialect, self.request, chunks)

    def next_output(self) -> Head | bytes | None:
        """The head, then the chunks of the body, then empty bytes. None if the reader has to wait.

        Empty bytes in place of the head mean that the request is to be sent unguarded.
        """
        with self._lock:
            times, outbox, now = self._times, self._outbox, monotonic()
            if times.write_began:  # the reader was away, like a slow client, so the model was not idle
                times.idle_since += now - times.write_began
                times.write_began, times.write_ended = 0.0, now
            while True:
                if outbox:
                    output = outbox.popleft()
                    if news := output if type(output) is bytes else self._for_reader(output):
                        times.write_began = now
                        return news
                elif self.stage is not REPLYING:
                    if self.stage is ADMITTING:
                        return None
                    return b"" if self._is_complete else self._fail()
                elif not self._reply.job and (item := self.upstream.take()) is not None:
                    self._receive(item, now := monotonic())
                elif now >= self._due:
                    self._expire(now)
                else:
                    self.patience = 0.0 if self._reply.job else self._due - now + _SHORTEST_WAIT
                    return None

    def _for_reader(self, output: Output) -> Head | bytes | None:
        if isinstance(output, Head) and NO_RETRY in output.headers:
            self._failure = None  # an SDK would retry its own library's error
        if self._failure and isinstance(output, Head | End):
            self._fail()  # an SDK knows what to make of its own library's errors
        if isinstance(output, End):
            self._is_complete = True
            return output.data
        return output if isinstance(output, Head) else None

    def _fail(self) -> NoReturn:
        error = self._failure or self.library.ReadError("guardmw stopped reading this reply")
        self._failure = None
        self._outbox.clear()
        try:
            raise error
        finally:
            del error  # the traceback holds this frame, so the name would make a cycle

    def response(self, head: Head, body: object) -> Response:
        is_upstreams = not self.exchange.refusal and self.upstream.status == head.status
        extensions = self.upstream.extensions if is_upstreams else {}
        return self.library.Response(head.status, headers=head.headers, stream=body, extensions=extensions)

    def leave(self) -> None:
        """The reader wants no more. This takes no lock, since the garbage collector may call it."""
        self._reader_has_left = True
        if self.stage < REPORTING:
            self._wake_task()

    # Driving the reply, with the lock held

    def _receive(self, item: Item, now: float) -> None:
        reply = self._reply
        if type(item) is bytes:
            if self._retry_is_silent and b"{" in item:
                self._retry_is_silent, self._failure = False, None
            if self._recording:
                self._recording.add(item)
            reply.receive(item, now)
            if not (reply.actions or self._eviction):
                return
        elif isinstance(item, Head):
            if not 200 <= item.status < 300:
                self._recording = None
            self.exchange.receive_head(item, now)
        elif isinstance(item, End):
            if reply.state is not DONE:
                reply.receive_end(b"", AppExit.ENDED, now)
        elif isinstance(item, BaseException):
            self._lose_upstream(item, now)
        self._act()

    def _lose_upstream(self, error: BaseException, now: float) -> None:
        app_exit = AppExit.RETURNED
        if self._retry_is_silent:  # the reply ends as the attempt before would have
            logs.error("guardmw.upstream_unreachable", path=self.request.url.path, cause=type(error).__name__)
            app_exit = AppExit.RAISED
        elif self._reply.state is not DRAINING:  # the client gets the whole calls, and then the error
            self._failure = error
        if self._reply.is_open:
            self._reply.receive_end(b"", app_exit, now)

    def _expire(self, now: float) -> None:
        self._reply.expire(now)
        self._due = math.inf
        self._act()
        self._due = self._next_deadline()

    def _next_deadline(self) -> float:
        now = monotonic()
        return min(max(self._reply.next_deadline(now), now + _SHORTEST_WAIT), now + _LONGEST_WAIT)

    def _act(self) -> None:
        reply = self._reply
        while reply.actions or self._eviction:
            if eviction := self._eviction:
                self._eviction = None
                reply.interrupt(eviction)
            elif isinstance(action := reply.actions.popleft(), Job):
                self._soon(partial(self._start_job, action))
            elif isinstance(action, EndEarly | StopApp | AskAgain):
                self.upstream.stop()
                if isinstance(action, EndEarly):
                    self._outbox += action.outputs
                elif isinstance(action, AskAgain):
                    self._start_soon(partial(self._ask_again, action))
            elif action is Signal.CANCEL_JOB:
                self._soon(lambda: self._job.cancel())
            elif not isinstance(action, Signal):
                self.exchange.reporter.report(action, reply.attempt_number)
            elif action is Signal.DEADLINE_MOVED and (due := self._next_deadline()) < self._due:
                self._due = due
                self._wake_task()
        if not (reply.is_open or reply.job or (reply.state is PASSTHROUGH and not self.upstream.is_done)):
            self.stage = max(self.stage, REPORTING)
            self._wake_task()

    def _wake_task(self) -> None:
        if self._call_soon:
            self._call_soon(self._alarm.ring)

    def _soon(self, chore: Callable[[], object]) -> None:
        self._chores.append(chore)
        self._wake_task()

    def _start_soon(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._soon(lambda: self._tasks.start_soon(function))

    def _evict(self, violation: Violation) -> None:
        """The memory budget calls this from any thread, with or without the lock."""
        self._eviction = violation
        self._wake_task()

    # The task's side

    async def run(self) -> None:
        self._call_soon, endings = call_soon_here(), task_endings()
        try:
            async with anyio.create_task_group() as self._tasks:
                try:
                    await self._guard()
                except endings:
                    raise
                except BaseException as error:
                    self._failure, self._is_complete = error, False
                finally:
                    self.stage = REPORTING
                    self.news.ring()
                self._do_chores()
        finally:
            self.stage = ENDED
            self.ended.ring()

    async def _guard(self) -> None:
        exchange = self.exchange
        await exchange.admit()
        if exchange.refusal or not exchange.request or self._reader_has_left:
            with self._lock:
                self._outbox += exchange.refusal or ()
                self._is_complete = True
            return
        request = self._request_with(*exchange.rewritten) if exchange.rewritten else self.request
        if isinstance(request.stream, self.library.ByteStream):
            for content in request.stream:  # keep the client's own bytes in place of an equal copy
                exchange.kept_body = content if content == exchange.kept_body else exchange.kept_body
        self._times = Times(monotonic())
        self._reply, self._jobs = exchange.begin_reply(self._times, self._evict)
        try:
            with self._lock:
                self._send(request)
                self._outbox, self._due, self.stage = self._reply.outbox, self._next_deadline(), REPLYING
                if exchange.may_ask_again:  # so that the kept request counts as held from the start
                    self._expire(monotonic())
            await self._attend()
            await exchange.save_capture()
        finally:
            self._jobs.close()
            exchange.end_reply()
            del self.request  # it may be large, and only the garbage collector frees a relay

    async def _attend(self) -> None:
        """Do the chores and watch the time, until the reply is over."""
        try:
            while True:
                with self._driving():
                    if self._reader_has_left:
                        self._abandon()
                    elif (now := monotonic()) >= self._due:
                        self._expire(now)
                self._do_chores()
                if self.stage is not REPLYING:
                    return
                with anyio.move_on_after(self._due - monotonic()):
                    await self._alarm.wait()
        finally:
            with self._driving():
                self._abandon()

    def _abandon(self) -> None:
        self._reply.abandon()
        if not self.upstream.is_done:
            self.upstream.stop()

    @contextmanager
    def _driving(self) -> Iterator[None]:
        """Let the task change the reply. Then do the reply's actions, and wake the reader."""
        with self._lock:
            yield
            self._act()
        self.news.ring()

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    def _send(self, request: Request) -> None:
        capture = self.exchange.reporter.capture
        self._recording = capture.next_recording() if capture else None
        self.upstream = self._new_upstream()
        self.upstream.start(request, self._tasks)

    def _request_with(self, body: bytes, headers: Headers) -> Request:
        first, library = self.request, self.library
        stream = library.ByteStream(body)
        request = library.Request(
            first.method, first.url, headers=headers, stream=stream, extensions=first.extensions
        )
        request.read()
        return request

    async def _ask_again(self, ask: AskAgain) -> None:
        try:
            body, headers = await self.exchange.next_request(ask, self._headers)
        except Exception as error:
            with self._driving():
                self._reply.interrupt(error)
            return
        with self._driving():
            if self._reply.begin_retry(monotonic()):
                self._retry_is_silent = True
                self._send(self._request_with(body, headers))

    def _start_job(self, job: Job) -> None:
        self._job = anyio.CancelScope()
        self._tasks.start_soon(self._do_job, job, self._job)

    async def _do_job(self, job: Job, scope: anyio.CancelScope) -> None:
        error, is_cancelled = None, True
        try:
            with scope:
                error = await self._jobs.run(job)
            is_cancelled = False
        finally:
            with self._driving():
                if is_cancelled:  # the event loop is shutting down, and the job's text is lost
                    self._abandon()
                self._reply.resume(monotonic(), error)


def _scope_of(request: Request, headers: Headers) -> dict[str, Any]:
    """The request in the form in which the middleware gives it to `settings_for`."""
    url = request.url
    return {
        "type": "http",
        "method": request.method,
        "scheme": url.scheme,
        "server": (url.host, url.port),
        "path": url.path,
        "raw_path": url.raw_path.partition(b"?")[0],
        "query_string": url.query,
        "headers": headers,
    }
