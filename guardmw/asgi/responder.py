"""One guarded request: it passes the app's messages to a `Reply`, and does what that asks."""

from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic, perf_counter

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import cancel_shielded_checkpoint
from starlette.types import ASGIApp, Message, Scope, Send

from guardmw.asgi.app_runner import RUNNING, AppRunner
from guardmw.asgi.client import COMPLETE, OPEN, Client
from guardmw.asgi.request import RequestReader
from guardmw.asgi.rerun import Reruns
from guardmw.core.actions import AskAgain, EndEarly, Report, Signal, StopApp
from guardmw.core.budget import Account, MemoryBudget
from guardmw.core.deadlines import Times
from guardmw.core.http import Head
from guardmw.core.opening import AppExit
from guardmw.core.reply import DONE, DRAINING, FAILED, RETRYING, Reply
from guardmw.core.steps import Job
from guardmw.dialects.base import Dialect
from guardmw.reporter import Reporter
from guardmw.request import Request
from guardmw.settings import or_infinity
from guardmw.violations import Reason, Violation
from guardmw.workers.runner import JobRunner, Workers

_FILES = ("http.response.pathsend", "http.response.zerocopysend")
_NO_TRAILERS = {"type": "http.response.trailers", "headers": [], "more_trailers": False}
_SHORTEST_SLEEP = 0.005
# An app that listens for a disconnect needs no longer than this to leave a blocked `send`.
_UNBLOCK_SECONDS = 0.1


class Responder:
    """The app drives the reply from its `send`. A timer task does so while the app is silent."""

    def __init__(
        self,
        dialect: Dialect,
        request: Request,
        reader: RequestReader,
        send: Send,
        *,
        reporter: Reporter,
        budget: MemoryBudget,
        workers: Workers,
        tasks: TaskGroup,
    ) -> None:
        settings, times = reporter.settings, Times(monotonic())
        self.reply = Reply(
            dialect,
            request,
            settings,
            account=Account(budget, self._evict),
            times=times,
            began=reporter.began,
            stopwatch=perf_counter,
            request_id=lambda: reporter.request_id,
            body=reader.body_for_retries,
        )
        self._may_rerun, reader.body_for_retries = bool(reader.body_for_retries), None
        self._reruns: Reruns | None = None
        self._reader = reader
        self._settings = settings
        self._reporter = reporter
        self._tasks = tasks
        self._client = Client(send, self.reply.outbox, times)
        self._app = AppRunner(reader, self._on_client_gone)  # the latest run
        self._error: Exception | None = None
        self._run_ended = anyio.Event()  # the timer task waits for this, since a cancellation costs more
        self._jobs = JobRunner(workers, settings, reporter.tool_call)
        self._job_scope: anyio.CancelScope | None = None
        self._job_done: anyio.Event | None = None  # only while a task is waiting
        self._timer_sleep: anyio.CancelScope | None = None  # its deadline is that of the next timer
        self._helper_tasks: set[anyio.CancelScope] = set()  # these end with the app; reports outlive it

    async def run(self, app: ASGIApp, scope: Scope) -> Exception | None:
        """Run the app, as often as the reply asks, and return its first exception."""
        self._asgi_app = app
        self._reruns = reruns = Reruns(scope, self._reader, self._tasks) if self._may_rerun else None
        self._tasks.start_soon(self._run_timers)
        try:
            await self._run_app(self._app, scope)
            if reruns:
                await reruns.wait()
            return self._error
        finally:
            self._error = None
            self._run_ended.set()
            self._clean_up()
            self._cancel_helper_tasks()

    async def _run_app(self, app: AppRunner, scope: Scope) -> None:
        send, capture = partial(self.send, app), self._reporter.capture
        error = await app.run(self._asgi_app, scope, capture.recording(send) if capture else send)
        self._error = self._error or error
        if app is self._app:
            await self._wait_for_job()
        if app is self._app:
            if self.reply.is_open:
                self.reply.receive_end(b"", AppExit.RAISED if error else AppExit.RETURNED, monotonic())
            await self._finish_writing()

    async def _finish_writing(self) -> None:
        if self.reply.actions or self.reply.outbox or self._client.times.write_began:
            with anyio.move_on_after(self._settings.send_timeout):
                await self._catch_up()
                await self._client.wait_for_write()  # of a helper task, which is about to be cancelled

    async def send(self, app: AppRunner, message: Message) -> None:
        reply = self.reply
        try:
            if reply.job and app.state is RUNNING:  # apps send from several tasks
                await self._wait_for_job()
            if app.state is RUNNING:
                if message.get("more_body") and type(body := message.get("body")) is bytes:
                    reply.receive(body, monotonic())
                else:
                    self._receive_other(app, message, monotonic())
                if reply.actions:
                    await self._act(in_apps_send=True)
                if app.state is RUNNING:
                    if reply.outbox:
                        await self._client.flush()
                    return
        except BaseException as error:
            if not app.absorbs(error):
                raise
        await app.discard()

    def _receive_other(self, app: AppRunner, message: Message, now: float) -> None:
        reply, kind = self.reply, message["type"]
        if kind == "http.response.start" and not app.has_responded:
            app.has_responded, self._client.start = True, message
            head = Head(message["status"], list(message.get("headers", ())))
            self._reporter.adopt_id(head.headers)
            reply.receive_head(head, now)
        elif kind == "http.response.body" and message.get("more_body"):
            reply.receive(bytes(message.get("body", b"")), now)
        elif kind == "http.response.body" and reply.state is not DONE:
            reply.receive_end(bytes(message.get("body", b"")), AppExit.ENDED, now)
        else:
            self._client.times.now = now
            if kind in _FILES:
                reply.receive_file()
            if reply.state not in (FAILED, DRAINING, RETRYING):
                reply.outbox.append(dict(message))

    # The reply's actions

    async def _act(self, in_apps_send: bool) -> None:
        reply, needs_flush = self.reply, False
        while reply.actions:
            action = reply.actions.popleft()
            if isinstance(action, Job):
                await self._do(action)
            elif isinstance(action, EndEarly):
                self._app.discard_output()
                if in_apps_send:
                    await self._stop(action, shield=True)
                else:
                    self._tasks.start_soon(self._stop, action, False)
            elif isinstance(action, (AskAgain, StopApp)):
                self._stop_or_rerun_app(action)
                needs_flush = True
            elif action is Signal.YIELD:
                await cancel_shielded_checkpoint()
            elif action is Signal.DEADLINE_MOVED:
                self._set_timer()
            elif action is Signal.CANCEL_JOB:
                self._cancel_job()
            else:
                self._reporter.report(action, reply.attempt_number)
        if needs_flush:
            self._start_helper_task(self._flush_outside_send)
        if not (reply.is_open or reply.job):
            self._jobs.close()

    def _stop_or_rerun_app(self, action: AskAgain | StopApp) -> None:
        grace = None if action.app_has_finished else self._settings.stop_grace
        if self._reruns and isinstance(action, AskAgain):
            self._app.discard_output()
            self._reruns.start(partial(self._ask_again, self._reruns, action, grace))
        else:
            self._app.disconnect(grace)

    async def _ask_again(self, reruns: Reruns, ask: AskAgain, grace: float | None) -> None:
        await self._client.wait_for_write()  # which may be the app's, and which a disconnect could tear
        self._app.disconnect(grace)
        try:
            scope = await reruns.prepare(ask, self._app, self._on_client_gone)
        except Exception as error:
            self.reply.fail_retry(monotonic(), error)
        else:
            if self.reply.begin_retry(monotonic()):
                self._app = AppRunner(self._reader, self._on_client_gone)
                await self._run_app(self._app, scope)
                return
        await self._finish_writing()

    async def _do(self, job: Job) -> None:
        error: Exception | None = None
        try:
            # Shielded: if the app cancelled its `send` halfway, a thread would be left in the reply.
            with anyio.CancelScope(shield=True) as self._job_scope:
                error = await self._jobs.run(job)
        except BaseException:  # asyncio's own cancelling passes the shield, and the job's text is lost
            error = RuntimeError("the app cancelled its send during a job")
            raise
        finally:
            self._job_scope = None
            self.reply.resume(monotonic(), error)
            if self._job_done:
                self._job_done.set()
                self._job_done = None

    def _cancel_job(self) -> None:
        if self._job_scope:
            self._job_scope.cancel()

    async def _wait_for_job(self) -> None:
        while self.reply.job:
            if self._job_scope is None:  # nobody has taken it yet
                await self._act(in_apps_send=False)
            else:
                self._job_done = self._job_done or anyio.Event()
                await self._job_done.wait()

    async def _stop(self, stop: EndEarly, shield: bool) -> None:
        """Deliver the ending of a tripped reply, and have the app stopped."""
        client, grace = self._client, None if stop.app_has_finished else self._settings.stop_grace
        blocked = monotonic() - client.times.write_began if client.times.write_began else 0
        if (time_left := or_infinity(self._settings.send_timeout) - blocked) > 0:
            with anyio.move_on_after(time_left, shield=shield):
                await client.wait_for_write()
                self._app.disconnect(grace)  # not sooner, or it could tear the write that was in flight
                # After a lost write, an ending would make what the client has look whole.
                if client.state is OPEN:
                    promised = [_NO_TRAILERS] if client.start.get("trailers") else []
                    self.reply.outbox += [*stop.ending, *promised]
                    await self._flush_outside_send()
        self._app.disconnect(grace)
        if client.times.write_began:
            await self._give_up_write(shield)

    async def _give_up_write(self, shield: bool) -> None:
        """The client does not read. Free whichever task is stuck in writing to it."""
        with anyio.CancelScope(shield=shield):
            await anyio.sleep(_UNBLOCK_SECONDS)
        if self._client.times.write_began:
            self._app.cancel()
            self._cancel_helper_tasks()
            self._clean_up()

    async def _flush_outside_send(self) -> None:
        """Write on our own behalf, where no app is there to be told of a lost client."""
        self._client.times.now = monotonic()
        try:
            await self._client.flush()
        except OSError as error:
            self._app.absorbs(error)

    async def _catch_up(self) -> None:
        await self._act(in_apps_send=False)
        await self._flush_outside_send()

    # What happens without the app

    async def _run_timers(self) -> None:
        reply = self.reply
        try:
            while not self._run_ended.is_set():
                reply.expire(monotonic())
                if reply.actions or reply.outbox:
                    self._start_helper_task(self._catch_up)  # which may block, while the timers must go on
                with anyio.CancelScope() as self._timer_sleep:
                    self._set_timer()
                    await self._run_ended.wait()
        finally:
            if not self._run_ended.is_set():  # cancelled from outside, which a shielded job would not notice
                self._clean_up()

    def _set_timer(self) -> None:
        if self._timer_sleep:
            wait = self.reply.next_deadline(now := monotonic()) - now
            deadline = anyio.current_time() + max(wait, _SHORTEST_SLEEP)
            # Never later, or a flood of signals would keep an overdue timer from firing.
            self._timer_sleep.deadline = min(deadline, self._timer_sleep.deadline)

    def _start_helper_task(self, function: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            if not self._run_ended.is_set():
                with anyio.CancelScope() as scope:
                    self._helper_tasks.add(scope)
                    await function()
                self._helper_tasks.discard(scope)

        self._tasks.start_soon(run)

    def _cancel_helper_tasks(self) -> None:
        for scope in self._helper_tasks:
            scope.cancel()

    def shut_down(self) -> None:
        self._evict(Violation(Reason.SHUTDOWN))

    def _evict(self, violation: Violation) -> None:
        self.reply.interrupt(violation)
        if self._timer_sleep:
            self._timer_sleep.cancel()

    def _on_client_gone(self) -> None:
        if self._client.state is not COMPLETE and self.reply.state is not DONE:
            self._client.has_left()
            self._app.discard_output()
            self._clean_up()

    def _clean_up(self) -> None:
        reply = self.reply
        reply.abandon()
        self._cancel_job()
        for action in reply.actions.copy():
            if isinstance(action, Report):
                reply.actions.remove(action)
                self._reporter.report(action, reply.attempt_number)
        if not reply.job:
            self._jobs.close()
