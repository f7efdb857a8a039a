"""One guarded request: it passes the app's messages to a `Reply`, and does what that asks."""

from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import cancel_shielded_checkpoint
from starlette.types import ASGIApp, Message, Scope, Send

from guardmw.asgi.app_runner import RUNNING, AppRunner
from guardmw.asgi.client import BROKEN, COMPLETE, OPEN, Client
from guardmw.asgi.jobs import Jobs
from guardmw.asgi.request import RequestReader
from guardmw.asgi.rerun import Reruns
from guardmw.asgi.timer import Timer
from guardmw.core.actions import AskAgain, EndEarly, Report, Signal, StopApp
from guardmw.core.limits.deadlines import Times
from guardmw.core.opening import AppExit
from guardmw.core.reply import DONE, DRAINING, FAILED, RESEND_REQUESTED, RETRY_REQUESTED, RETRYING
from guardmw.core.steps import Job
from guardmw.runtime.captures.capture import Capture
from guardmw.runtime.exchange import Exchange
from guardmw.settings import or_infinity
from guardmw.violations import Violation
from guardmw.wire.http import Head

_FILES = ("http.response.pathsend", "http.response.zerocopysend")
_NO_TRAILERS = {"type": "http.response.trailers", "headers": [], "more_trailers": False}
# An app that listens for a disconnect needs no longer than this to leave a blocked `send`.
_UNBLOCK_SECONDS = 0.1


def _recording(capture: Capture, send: Send) -> Send:
    """A `send` for the next run of the app."""
    recording, is_a_reply = capture.next_recording(), False

    async def record_and_send(message: Message) -> None:
        nonlocal is_a_reply
        if message["type"] == "http.response.start":
            is_a_reply = 200 <= message["status"] < 300
        elif is_a_reply and (body := message.get("body")):
            recording.add(body)
        await send(message)

    return record_and_send


class Responder:
    """The app drives the reply from its `send`. A timer task does so while the app is silent."""

    def __init__(
        self,
        app: ASGIApp,
        scope: Scope,
        exchange: Exchange,
        reader: RequestReader,
        send: Send,
        tasks: TaskGroup,
    ) -> None:
        times = Times(monotonic())
        self._reruns = Reruns(scope, exchange, reader, tasks) if exchange.may_ask_again else None
        if exchange.kept_body:
            reader.share_body(exchange.kept_body)
        self.reply, job_runner = exchange.begin_reply(times, self.interrupt)
        self._app = app
        self.scope = scope
        self._exchange = exchange
        self._reader = reader
        self._settings = exchange.reporter.settings
        self._reporter = exchange.reporter
        self._tasks = tasks
        self._client = Client(send, self.reply.outbox, times)
        self._runner = self._new_runner()  # of the latest run
        self._errors: list[tuple[int, AppRunner, Exception]] = []  # the app's, with the attempt and the run
        self._jobs = Jobs(self.reply, job_runner)
        # A shielded job would not notice that the request is cancelled from outside, so the timer tells it.
        self._timer = Timer(self.reply, on_wake=self._catch_up_soon, on_cancel=self._clean_up)
        self._helper_tasks: set[anyio.CancelScope] = set()  # these end with the app; reports outlive it

    async def run(self) -> Exception | None:
        """Run the app, as often as the reply asks, and return the first exception that no retry made good."""
        self._tasks.start_soon(self._timer.run)
        try:
            await self._run_app(self._runner, self.scope, attempt=1)
            if self._reruns:
                await self._reruns.wait()
            return self._error_to_raise()
        finally:
            self._errors.clear()
            self._timer.stop()
            self._clean_up()
            self._cancel_helper_tasks()

    def _error_to_raise(self) -> Exception | None:
        """An exception from a replaced attempt is only logged, since raising would break a good reply."""
        first = None
        for attempt, runner, error in self._errors:
            if attempt < self.reply.attempt_number or runner.was_refused:
                self._reporter.report_replaced_error(attempt, error)
            else:
                first = first or error
        return first

    def _new_runner(self) -> AppRunner:
        return AppRunner(self._reader, self._on_client_gone, self._settings.stop_grace)

    async def _run_app(self, runner: AppRunner, scope: Scope, attempt: int) -> None:
        send, capture = partial(self.send, runner), self._reporter.capture
        error = await runner.run(self._app, scope, _recording(capture, send) if capture else send)
        if error:
            self._errors.append((attempt, runner, error))
            if not runner.has_responded and runner is self._runner:
                self.reply.receive_exception(error, monotonic())
        if runner is self._runner:
            await self._wait_for_job()
        if runner is self._runner:
            if self.reply.is_open:
                self.reply.receive_end(b"", AppExit.RAISED if error else AppExit.RETURNED, monotonic())
            await self._finish_writing()

    async def _finish_writing(self) -> None:
        while self.reply.actions or self.reply.job:  # jobs have time limits of their own
            await self._act(in_apps_send=False)
            await self._wait_for_job()
        if self._client.state is BROKEN:  # after a lost write, more would make what the client has look whole
            self.reply.outbox.clear()
        if self.reply.outbox or self._client.times.write_began:
            with anyio.move_on_after(self._settings.send_timeout):
                await self._flush_outside_send()
                await self._client.wait_for_write()  # of a helper task, which is about to be cancelled

    async def send(self, runner: AppRunner, message: Message) -> None:
        reply = self.reply
        try:
            if reply.job and runner.state is RUNNING:  # apps send from several tasks
                await self._wait_for_job()
            if runner.state is RUNNING:
                if message.get("more_body") and type(body := message.get("body")) is bytes:
                    reply.receive(body, monotonic())
                else:
                    self._receive_other(runner, message, monotonic())
                    message = {}
                if reply.actions:
                    await self._act(in_apps_send=True)
                if runner.state is RUNNING:
                    try:
                        if reply.outbox:
                            await self._client.flush(message)
                        return
                    except OSError as error:
                        runner.take_send_error(error)
        except BaseException as error:
            if not runner.should_swallow(error):
                raise
        await runner.discard()

    def _receive_other(self, runner: AppRunner, message: Message, now: float) -> None:
        reply, kind = self.reply, message["type"]
        if kind == "http.response.start" and not runner.has_responded:
            runner.has_responded, self._client.start = True, message
            head = Head(message["status"], list(message.get("headers", ())))
            self._exchange.receive_head(head, now)
        elif kind == "http.response.body" and message.get("more_body"):
            reply.receive(bytes(message.get("body", b"")), now)
        elif kind == "http.response.body" and reply.state is not DONE:
            reply.receive_end(bytes(message.get("body", b"")), AppExit.ENDED, now)
        else:
            self._client.times.now = now
            if kind in _FILES:
                reply.receive_file()
            if reply.state not in (FAILED, DRAINING, RETRY_REQUESTED, RETRYING):
                reply.outbox.append(dict(message))

    # The reply's actions

    async def _act(self, in_apps_send: bool) -> None:
        reply, needs_flush = self.reply, False
        while reply.actions:
            action = reply.actions.popleft()
            if isinstance(action, Job):
                await self._jobs.run(action)
            elif isinstance(action, EndEarly):
                self._runner.discard_output()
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
                self._timer.reschedule()
            elif action is Signal.CANCEL_JOB:
                self._jobs.cancel()
            else:
                self._reporter.report(action, reply.attempt_number)
        if needs_flush:
            self._start_helper_task(self._flush_outside_send)
        self._jobs.close_if_over()

    def _stop_or_rerun_app(self, action: AskAgain | StopApp) -> None:
        grace = None if action.app_has_finished else self._settings.stop_grace
        if self._reruns and isinstance(action, AskAgain):
            self._runner.discard_output()
            self._runner.was_refused = self.reply.state is RESEND_REQUESTED
            self._reruns.start(partial(self._ask_again, self._reruns, action, grace))
        else:
            self._runner.disconnect(grace)

    async def _ask_again(self, reruns: Reruns, ask: AskAgain, grace: float | None) -> None:
        await self._client.wait_for_write()  # which may be the app's, and which a disconnect could tear
        self._runner.disconnect(grace)
        try:
            scope = await reruns.prepare(ask, self._runner, self._on_client_gone)
        except Exception as error:
            self.reply.interrupt(error)
        if self.reply.begin_retry(monotonic()):
            self._runner = self._new_runner()
            await self._run_app(self._runner, scope, ask.attempt)
        else:
            await self._finish_writing()

    async def _wait_for_job(self) -> None:
        while self.reply.job:
            if self._jobs.is_running:
                await self._jobs.wait()
            else:  # nobody has taken it yet
                await self._act(in_apps_send=False)

    async def _stop(self, stop: EndEarly, shield: bool) -> None:
        """Deliver the ending of a tripped reply, and have the app stopped."""
        client, grace = self._client, None if stop.app_has_finished else self._settings.stop_grace
        blocked = monotonic() - client.times.write_began if client.times.write_began else 0
        if (time_left := or_infinity(self._settings.send_timeout) - blocked) > 0:
            with anyio.move_on_after(time_left, shield=shield):
                await client.wait_for_write()
                self._runner.disconnect(grace)  # not sooner, or it could tear the write that was in flight
                # After a lost write, an ending would make what the client has look whole.
                if client.state is OPEN:
                    promised = [_NO_TRAILERS] if client.start.get("trailers") else []
                    self.reply.outbox += [*stop.outputs, *promised]
                    await self._flush_outside_send()
        self._runner.disconnect(grace)
        if client.times.write_began:
            await self._give_up_write(shield)

    async def _give_up_write(self, shield: bool) -> None:
        """The client does not read. Free whichever task is stuck in writing to it."""
        with anyio.CancelScope(shield=shield):
            await anyio.sleep(_UNBLOCK_SECONDS)
        if self._client.times.write_began:
            self._runner.cancel()
            self._cancel_helper_tasks()
            self._clean_up()

    async def _flush_outside_send(self) -> None:
        """Write on our own behalf, where no app is there to be told of a lost client."""
        self._client.times.now = monotonic()
        try:
            await self._client.flush()
        except OSError as error:
            self._runner.take_send_error(error)

    async def _catch_up(self) -> None:
        await self._act(in_apps_send=False)
        await self._flush_outside_send()

    # What happens without the app

    def _catch_up_soon(self) -> None:
        if self.reply.actions or self.reply.outbox:
            self._start_helper_task(self._catch_up)  # which may block, while the timer must go on

    def _start_helper_task(self, function: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            if not self._timer.is_stopped:
                with anyio.CancelScope() as scope:
                    self._helper_tasks.add(scope)
                    await function()
                self._helper_tasks.discard(scope)

        self._tasks.start_soon(run)

    def _cancel_helper_tasks(self) -> None:
        for scope in self._helper_tasks:
            scope.cancel()

    def interrupt(self, violation: Violation) -> None:
        self.reply.interrupt(violation)
        self._timer.wake()

    def _on_client_gone(self) -> None:
        if self._client.state is not COMPLETE and self.reply.state is not DONE:
            self._client.mark_gone()
            self._runner.discard_output()
            self._clean_up()

    def _clean_up(self) -> None:
        reply = self.reply
        reply.abandon()
        self._jobs.cancel()
        for action in reply.actions.copy():
            if isinstance(action, Report):
                reply.actions.remove(action)
                # That the whole request was cancelled is no fault.
                if action is not self._jobs.cancellation:
                    self._reporter.report(action, reply.attempt_number)
        self._jobs.close_if_over()
