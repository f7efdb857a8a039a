"""One guarded request, from the app's first message to its last."""

from enum import Enum, auto
from time import monotonic

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import cancel_shielded_checkpoint
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guardmw.asgi.client import Client, Compose
from guardmw.asgi.driver import Driver
from guardmw.asgi.ending import Ending
from guardmw.asgi.gate import Gate
from guardmw.asgi.messages import (
    Kind,
    body_message,
    broken_off,
    for_another_body,
    kind_of,
    output_of,
    refusal,
)
from guardmw.asgi.reporter import Reporter
from guardmw.asgi.shared import Shared
from guardmw.asgi.stopper import Stopper
from guardmw.asgi.timers import Timers
from guardmw.dialects.codec import Dialect
from guardmw.guard.jobs import Steps
from guardmw.parts import Request
from guardmw.reply import StreamedReply, WholeReply
from guardmw.reply.lane import Lane
from guardmw.settings import only_watches
from guardmw.trips import Breach, Reason

# After this many of the app's bytes, the ledger is brought up to date and other streams get a turn.
_TURN_BYTES = 32 * 1024
_FILES = ("http.response.pathsend", "http.response.zerocopysend")


class State(Enum):
    WAITING = auto()  # for the response to start
    GUARDING = auto()
    PASSING = auto()  # the response is not ours, or is complete
    STOPPED = auto()  # whatever the app sends is discarded


class Responder:
    """Timers and keep-alives are `chores`, which end with the app. The reporter's `errands` outlive it."""

    _driver: Driver  # from GUARDING on
    _chores: TaskGroup

    def __init__(
        self,
        shared: Shared,
        dialect: Dialect,
        request: Request,
        reporter: Reporter,
        receive: Receive,
        send: Send,
    ) -> None:
        self._shared = shared
        self._dialect = dialect
        self._request = request
        self._reporter = reporter
        self._settings = reporter.settings
        self._watching = only_watches(self._settings)
        self._client = Client(send)
        self._stopper = Stopper(receive, self._on_client_gone)
        self._feeding = Gate()  # held while one message is handled, since apps send from several tasks
        self._timers = Timers(
            self._settings, reporter.began, request.stream, self._client, self._feeding, self
        )
        self._state = State.WAITING
        self._start: Message = {}
        self._reply: StreamedReply | WholeReply | None = None
        self._lane: Lane | None = None
        self._credit = _TURN_BYTES
        self._app_done = False  # it has nothing more to send
        self._ending: Ending | None = None

    async def run(self, app: ASGIApp, scope: Scope) -> Exception | None:
        """Run the app, and return its exception."""
        stopper, metrics, error = self._stopper, self._shared.metrics, None
        metrics.reply_began(self._dialect.name)
        try:
            async with anyio.create_task_group() as self._chores:
                self._chores.start_soon(self._keep_time)
                try:
                    with stopper.scope:
                        await app(scope, stopper.receive, self.send)  # inline, for its context variables
                except Exception as raised:
                    error = stopper.own_faults(raised)
                await self._on_app_exit(crashed=error is not None)
                self._chores.cancel_scope.cancel()
        finally:
            self._leave(State.STOPPED)
            seconds, sizes = (self._driver.spent, self._reply.guard.call_sizes) if self._reply else (0, [])
            metrics.reply_ended(self._dialect.name, seconds, sizes)
        return error

    @property
    def _guarding(self) -> bool:
        return self._state is State.GUARDING

    # The app's messages

    async def send(self, message: Message) -> None:
        lane, client, body = self._lane, self._client, message.get("body")
        gate = client.gate
        if lane is None or gate.since or type(body) is not bytes or not message.get("more_body"):
            return await self._send_in_turn(message)
        # All but a few of a stream's messages end here, so this is written for speed.
        began = monotonic()
        try:
            taken = lane.feed(body)
        except Exception as error:
            self._trip(error)
            return await self._end_response(in_apps_send=True)
        if not taken:
            return await self._send_in_turn(message, tried_lane=True)
        if lane.forwards:
            gate.since = began
            try:
                await client.send(message)
            except BaseException as error:
                if not self._stopper.absorbs(error):
                    raise
            finally:
                gate.since = 0.0
                if gate.waiters:
                    gate.open()
            self._timers.token_at = client.sent_at = monotonic()
        else:
            self._timers.token_at = now = monotonic()
            self._driver.spent += now - began
        self._credit -= len(body)
        if self._credit < 0:
            await self._take_stock()

    async def _send_in_turn(self, message: Message, tried_lane: bool = False) -> None:
        if self._state is State.STOPPED:
            return await self._stopper.discard()
        if self._state is State.PASSING:
            return await self._client.send(message)
        try:
            async with self._feeding:
                self._lane = None
                await self._dispatch(message, tried_lane)
        except BaseException as error:
            if not self._stopper.absorbs(error):
                raise
        if self._ending:
            await self._end_response(in_apps_send=True)
        elif self._credit < 0:
            await self._take_stock()

    async def _dispatch(self, message: Message, tried_lane: bool) -> None:
        if self._guarding and message["type"] == "http.response.body":
            await self._on_body(message, tried_lane)
        elif self._state is State.WAITING and message["type"] == "http.response.start":
            await self._on_start({**message, "headers": list(message.get("headers", ()))})
        elif self._guarding and message["type"] in _FILES:
            self._leave(State.PASSING)  # a file is not a model's reply
            started = self._watching or isinstance(self._reply, StreamedReply)
            await self._client.write(lambda: [message] if started else [self._start, message])
        elif self._state is not State.STOPPED:
            await self._client.write(lambda: [message])

    async def _on_start(self, start: Message) -> None:
        dialect, kind = self._dialect, kind_of(start)
        if kind is Kind.STREAM:
            self._reply = StreamedReply(
                self._settings, dialect.stream_codec(self._request), dialect.structured
            )
        elif kind is Kind.DOCUMENT and (codec := dialect.document_codec(self._request)):
            self._reply = WholeReply(self._settings, codec, dialect.structured)
        else:
            if kind is Kind.ENCODED:
                self._shared.warn_of_encoding("response")
            self._leave(State.PASSING)
            return await self._client.write(lambda: [start])
        self._start, self._state = start, State.GUARDING
        self._driver = Driver(self._reply, self._settings, self._shared)
        self._timers.response_started(streaming=kind is Kind.STREAM)
        if self._client.gone:
            self._on_client_gone()
        if self._watching or kind is Kind.STREAM:
            await self._client.write(lambda: [start if self._watching else for_another_body(start)])

    async def _on_body(self, message: Message, tried_lane: bool) -> None:
        reply, body = self._driver.reply, bytes(message.get("body", b""))
        self._app_done = last = not message.get("more_body")
        self._credit -= len(body) or 64
        await self._drive(reply.feed(body, tried_lane))
        if last and self._guarding:
            await self._drive(reply.close(orderly=True))
        if self._watching:
            reply.take()
            await self._client.write(lambda: [message])
        elif self._guarding and (last or reply.has_output):
            await self._client.write(self._output(last))
        if self._guarding and last:
            self._leave(State.PASSING)
        elif self._guarding:
            self._prepare_for_next()

    async def _on_app_exit(self, crashed: bool) -> None:
        self._app_done = True
        async with self._feeding:
            if self._guarding and isinstance(reply := self._reply, StreamedReply):
                await self._drive(reply.crash() if crashed else reply.close(orderly=False))
        if not self._guarding or self._watching:
            return
        with anyio.move_on_after(self._settings.send_timeout):
            if self._driver.reply.streamed:
                # With no trip, the client gets what was waiting, and then the abort that it would have got.
                await self._write_aside(self._output(last=False))
            else:
                await self._write_aside(lambda: broken_off(self._dialect))

    # The reply

    async def _drive(self, steps: Steps) -> None:
        await self._driver.run(steps)
        self._review()

    def _review(self) -> None:
        """Act on whatever the core has decided."""
        if self._driver.at_work:
            return
        reply = self._driver.reply
        while notices := reply.guard.limits.notices:
            self._reporter.report(notices.pop(0))
        if not self._guarding:
            self._driver.release()
        elif reply.ended:
            self._stop(self._output(last=True))
        else:
            self._shared.ledger.charge(self._trip, reply.held)
            self._credit = int(min(self._credit, self._shared.ledger.allowance))

    def _prepare_for_next(self) -> None:
        reply, timers = self._driver.reply, self._timers
        if reply.progressed:
            reply.progressed = False
            timers.token_came()
        else:
            timers.excuse(self._feeding.since)
        timers.set_active(not (reply.foreign or self._client.gone))
        timers.set_lingering(reply.lane is None and reply.guard.lingering)
        if self._driver.inline and not self._watching:
            self._lane = reply.lane

    async def _take_stock(self) -> None:
        self._credit = _TURN_BYTES
        if self._guarding and not self._feeding.since:
            try:
                self._driver.check_budget()
            except Breach as breach:
                self._driver.interrupt(breach)
            self._review()
        # An app that never awaits would keep the loop to itself, and the timers from ringing.
        await cancel_shielded_checkpoint()

    def _output(self, last: bool) -> Compose:
        reply = self._driver.reply
        # Should a trip come while this waits for its turn, the ending is not this write's to send.
        return lambda: [] if reply.ended and not last else output_of(reply, self._dialect, self._start, last)

    async def _write_aside(self, compose: Compose) -> None:
        with self._stopper.noting_a_lost_client():
            await self._client.write(compose)

    # Timers

    async def _keep_time(self) -> None:
        try:
            await self._timers.run()
        finally:
            # The request is cancelled from outside, which a shielded wait for a worker would not notice.
            if self._reply and self._driver.at_work:
                self._leave(State.STOPPED)

    def on_timeout(self, breach: Breach) -> None:
        if not self._reporter.enforces(breach.reason):
            self._reporter.report(breach)
        elif breach.reason is Reason.SEND_TIMEOUT and self._driver.reply.closed:
            self._reporter.report(breach)
            self._stop(list)
        else:
            self._trip(breach)

    def on_linger(self) -> None:
        self._chores.start_soon(self._release_lingering)

    def on_silence(self) -> None:
        if not self._watching:
            self._chores.start_soon(self._keep_alive)

    async def _release_lingering(self) -> None:
        async with self._feeding:
            if self._guarding and isinstance(self._reply, StreamedReply):
                self._lane = None
                await self._drive(self._reply.settle())
                if self._guarding and not self._watching:
                    await self._write_aside(self._output(last=False))
                self._timers.excuse(self._feeding.since)

    async def _keep_alive(self) -> None:
        if self._guarding and isinstance(reply := self._reply, StreamedReply):
            began = monotonic()
            await self._write_aside(lambda: [body_message(reply.keep_alive(), more=True)])
            self._timers.excuse(began)

    # Ending early

    def _trip(self, cause: Exception) -> None:
        if self._guarding:
            self._lane = None
            self._driver.interrupt(cause)
            self._review()
        elif self._state is State.WAITING and isinstance(breach := cause, Breach):
            self._reporter.report(breach)
            self._stop(lambda: refusal(self._dialect, breach))

    def _stop(self, ending: Compose) -> None:
        if self._watching:
            return self._leave(State.PASSING)
        self._leave(State.STOPPED)
        grace = None if self._app_done else self._settings.stop_grace
        self._ending = Ending(ending, self._client, self._stopper, self._settings.send_timeout, grace)
        self._reporter.errands.start_soon(self._end_response, False)

    def _leave(self, state: State) -> None:
        self._state, self._lane = state, None
        self._timers.set_active(False)
        self._shared.ledger.charge(self._trip, 0)
        if self._reply:
            self._driver.release()

    def _on_client_gone(self) -> None:
        if not self._client.complete:
            self._client.gone = self._stopper.stopping = True
            self._timers.set_active(False)
            if self._guarding and isinstance(self._reply, StreamedReply):
                self._leave(State.PASSING if self._watching else State.STOPPED)

    async def _end_response(self, in_apps_send: bool) -> None:
        if self._ending:
            await self._ending.deliver(self._chores.cancel_scope, in_apps_send)
