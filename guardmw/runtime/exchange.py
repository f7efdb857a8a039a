"""What every shell does with one request: admit it, build its `Reply`, and report on it."""

from collections.abc import Callable, MutableMapping
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from guardmw.core.actions import AskAgain
from guardmw.core.calls.tally import LOST
from guardmw.core.limits.budget import Account, Holder
from guardmw.core.limits.deadlines import Times
from guardmw.core.refusals.reply import ResendingReply
from guardmw.core.requests.admission import INLINE_BYTES, Admission
from guardmw.core.requests.rewriting import INLINE_PROMPT_BYTES, rewrite
from guardmw.dialects.base import Dialect
from guardmw.dialects.body import RequestBody
from guardmw.events import Finish, StreamEnd
from guardmw.request import Request
from guardmw.runtime.captures.capture import Capture
from guardmw.runtime.engine import Engine
from guardmw.runtime.reporter import Reporter, StartSoon
from guardmw.runtime.unguarded import Sniffer
from guardmw.runtime.workers.runner import JobRunner
from guardmw.runtime.workers.threads import Work
from guardmw.states import ReplyState
from guardmw.violations import APP_ERROR, UPSTREAM_LOST, UnguardedCause, Violation
from guardmw.wire import http
from guardmw.wire.http import End, Head, Headers

T = TypeVar("T")
# Whether the server's own tool parser must get this request as the client sent it. None: unknown.
KeepsParsing = Callable[[RequestBody], bool | None]


class Exchange:
    """One request on a guarded route. The shell does all the I/O, and calls these methods in their order.

    It feeds in the body while `wants_body`, and calls `admit`. Then it sends the `refusal` if there is one.
    Otherwise the request goes on: untouched if there is no `request`, or else between `begin_reply` and
    `end_reply`, and with the body and headers of `rewritten` if that is set.
    """

    def __init__(
        self, engine: Engine, dialect: Dialect, scope: MutableMapping[str, Any], start_soon: StartSoon
    ) -> None:
        """`scope` has the `path` and `headers`, and is what `settings_for` gets."""
        path, headers = scope["path"], scope["headers"]
        self.reporter = reporter = Reporter(
            path,
            headers,
            dialect.name,
            engine.settings,
            metrics=engine.metrics,
            unguarded=engine.unguarded,
            threads=engine.workers.threads,
            start_soon=start_soon,
        )
        self.wants_body = dialect.reads_request
        self.on_eviction: Callable[[], None] | None = None  # for a shell that is waiting for more body

        # What `admit` finds
        self.refusal: tuple[Head, End] | None = None
        self.request: Request | None = None
        self.rewritten: tuple[bytes, Headers] | None = None
        self.kept_body: bytes | None = None  # the reply keeps this for a while, so the app had best share it
        self.may_ask_again = False
        self.sniffer: Sniffer | None = None  # for the response to a request that is not in the dialect

        self._engine = engine
        self._dialect = dialect
        self._scope = scope
        self._headers: Headers = headers
        self._admission = Admission(dialect, path, headers, engine.settings, lambda: reporter.request_id)
        self._violation: Violation | None = None
        self._status: int | None = None  # of the app's latest response
        try:
            if self.wants_body:
                self._admission.check_headers()
        except Violation as violation:
            self._stop_reading(violation)

    # The request

    @property
    def body_so_far(self) -> bytearray:
        return self._admission.data

    def feed(self, chunk: bytes) -> None:
        try:
            if self._admission.feed(chunk):
                self._engine.budget.charge(self._stop_reading, self._admission.size)
            else:
                self.wants_body = False
        except Violation as violation:
            self._stop_reading(violation)

    def _stop_reading(self, violation: Violation) -> None:
        self._violation, self.wants_body = violation, False
        if self.on_eviction:
            self.on_eviction()

    def free_request(self) -> None:
        """Take the body off the memory budget. `admit` does so too."""
        self._engine.budget.charge(self._stop_reading, 0)
        self.on_eviction = None

    async def admit(self, keeps_parsing: KeepsParsing = lambda body: None) -> None:
        admission = self._admission
        try:
            self.request = await self._admit(admission, keeps_parsing)
        except Violation as violation:
            self.refusal, self.rewritten = admission.refuse(violation), None
        finally:
            self.free_request()
            del self._admission  # and with it our copy of the body
            self._violation = None
        for report in admission.reports:
            self.reporter.report(report)
        if self.refusal:
            self.reporter.report_outcome(admission.context, was_answered=False)
        if not (self.request or admission.reports) and self.reporter.settings.enabled:
            path = self._scope["path"]
            self.sniffer = Sniffer(self._engine.unguarded, path, UnguardedCause.UNKNOWN_REQUEST)

    async def _admit(self, admission: Admission, keeps_parsing: KeepsParsing) -> Request | None:
        """Read the request and settle its settings. None: leave it alone."""
        engine, reporter = self._engine, self.reporter
        self._raise_any_violation()
        request = await self._run(admission.read, admission.is_heavy)
        if admission.size != len(admission.data):  # it has been inflated
            engine.budget.charge(self._stop_reading, admission.size)
        if request is None:
            return None
        reporter.model, reporter.tools = request.model, request.tools
        reporter.metrics = engine.metrics.for_profile(engine.profiles.for_model(request.model).name)
        reporter.settings = settings = await engine.choose_settings(self._scope, request)
        if not settings.enabled:
            return None
        admit = partial(admission.admit, request, settings)
        if settings.tokenizer:
            await engine.workers.threads.run(Work.COUNT, admit)
        else:
            await self._run(admit, bool(settings.max_repeated_turns) and admission.is_heavy)
        await self._choose_body(admission, request, keeps_parsing)
        self._raise_any_violation()
        if folder := engine.captures:
            reporter.capture = Capture(
                folder, await self._run(admission.body_for_capture, admission.is_heavy)
            )
        return request

    async def _choose_body(self, admission: Admission, request: Request, keeps_parsing: KeepsParsing) -> None:
        def build() -> tuple[bytes | None, bool]:
            assert admission.body
            must_stay = keeps_parsing(admission.body) if backend == "vllm" else None
            knows_flags = must_stay is not None
            if must_stay:
                return None, knows_flags
            return rewrite(self._dialect, admission.body, admission.context, knows_flags), knows_flags

        backend = self.reporter.settings.backend
        is_heavy = admission.size > (INLINE_PROMPT_BYTES if backend == "prompt" else INLINE_BYTES)
        body, knows_flags = await self._run(build, is_heavy) if backend else (None, False)
        if body:
            self._engine.budget.charge(self._stop_reading, admission.size + len(body))
            self.rewritten = body, http.for_another_request(self._headers, len(body))
        may_ask_again = admission.may_ask_again(request, knows_flags)
        self.kept_body = admission.body_to_keep(request, body, may_ask_again)
        self.may_ask_again = may_ask_again and bool(self.kept_body)

    def _raise_any_violation(self) -> None:
        if self._violation:
            raise self._violation

    async def _run(self, function: Callable[[], T], is_heavy: bool) -> T:
        return await self._engine.workers.threads.run(Work.REQUEST, function) if is_heavy else function()

    # The reply

    def begin_reply(self, times: Times, interrupt: Holder) -> tuple[ResendingReply, JobRunner]:
        """`interrupt` is called if the memory budget evicts the reply, or the server shuts down."""
        assert self.request
        engine, reporter = self._engine, self.reporter
        self._reply = ResendingReply(
            self._dialect,
            self.request,
            reporter.settings,
            account=Account(engine.budget, interrupt),
            times=times,
            began=reporter.began,
            stopwatch=perf_counter,
            request_id=lambda: reporter.request_id,
        )
        if self.kept_body:
            self._reply.keep_request(self.kept_body, self.may_ask_again)
        self.kept_body = self.rewritten = None  # the reply and the shell hold these now
        self._interrupt = interrupt
        engine.interrupters.add(interrupt)
        reporter.metrics.reply_began()
        return self._reply, JobRunner(engine.workers, reporter.settings, reporter.tool_call)

    def receive_head(self, head: Head, now: float) -> None:
        self.reporter.adopt_id(head.headers)
        self._status = head.status
        self._reply.receive_head(head, now)

    async def next_request(self, ask: AskAgain, headers: Headers) -> tuple[bytes, Headers]:
        """The body and headers of the next attempt, given the headers of the first."""
        body = await self._run(ask.build_body, ask.size > INLINE_BYTES)
        if self.reporter.capture:
            self.reporter.capture.forget(ask.attempt)
        return body, http.for_another_request(headers, len(body), ask.attempt)

    async def save_capture(self) -> None:
        reporter, dialect = self.reporter, self._dialect
        if reporter.capture:
            for row in self._reply.context.tally.rows():
                if row.outcome is LOST:
                    reporter.capture.note_unless_explained({"reason": row.cause})
            context = reporter.context() | {"dialect": dialect.name + dialect.option}
            await reporter.capture.save(self._engine.workers.threads, context)

    def end_reply(self) -> None:
        reporter, reply = self.reporter, self._reply
        self._engine.interrupters.discard(self._interrupt)
        del self._interrupt  # which leads back to the shell
        if reporter.capture:
            reporter.capture.free()
        reporter.metrics.reply_ended(self._dialect.name, reply.parse_seconds, not reply.passed_unguarded)
        if not reply.passed_unguarded:
            self._report_outcome(reply)

    def _report_outcome(self, reply: ResendingReply) -> None:
        tally, has_ended = reply.context.tally, isinstance(reply.final_event, Finish | StreamEnd)
        client_left = reply.was_abandoned and not has_ended
        if not (has_ended or client_left or tally.trips) and (cause := self._apps_failure(reply)):
            tally.fail_in_app(cause)
        self.reporter.report_outcome(reply.context, has_ended, client_left)

    def _apps_failure(self, reply: ResendingReply) -> str | None:
        """Why the app gave no whole reply. None for a response that is no reply, such as a redirect."""
        if self._status is None or reply.final_event:
            return APP_ERROR
        if self._status >= 400:
            return f"http_{self._status}"
        return None if reply.state is ReplyState.PASSTHROUGH else UPSTREAM_LOST
