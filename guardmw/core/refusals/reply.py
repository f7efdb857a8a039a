"""A reply whose request may be sent again, in another form, if the server refuses it.

    UNDECIDED -> REFUSED -> RESEND_REQUESTED -> UNDECIDED

The client has had nothing meanwhile. If the new request gets no reply either, it gets the first refusal.
Where the refusal is the server's own parser failing, the new request is a retry. If a later attempt is
refused while the reply is RETRYING, that refusal is read too, for the record of the retry.
"""

from guardmw.core.actions import AskAgain, EndEarly, RetryOutcome, Signal
from guardmw.core.limits.deadlines import Alarm
from guardmw.core.opening import AppExit
from guardmw.core.refusals.refusal import Refusal, RefusalJob, Remedy, bypass_vllms_parser, mend_history
from guardmw.core.reply import FAILED, PASSTHROUGH, REFUSED, RESEND_REQUESTED, RETRYING, UNDECIDED
from guardmw.core.retry.reply import RetryingReply
from guardmw.core.retry.retries import CannotStart
from guardmw.dialects.parser_errors import is_parser_error
from guardmw.states import ReplyState
from guardmw.violations import PARSER_FAILED, Fault, Reason, UnguardedCause, Violation, violation_from
from guardmw.wire.http import NO_RETRY, End, Head

# A refusal that is larger than this, or takes longer, goes to the client unjudged.
_MAX_BYTES = 256 * 1024
_MAX_SECONDS = 1.0

# In the order in which they are asked. Each sends one request at most.
_REMEDIES: tuple[Remedy, ...] = (bypass_vllms_parser, mend_history)


class ResendingReply(RetryingReply):
    """For a shell that obeys `AskAgain`. Until `keep_request` it is a plain `Reply`."""

    _request = b""  # as the app got it, until the app has answered
    _may_resend = False
    _remedies = _REMEDIES  # those that are left
    _refusal: Refusal | None = None  # while REFUSED
    _first_refusal: Refusal | None = None  # from then until the app gives a reply

    def keep_request(self, body: bytes, may_resend: bool) -> None:
        """Without `may_resend`, `body` serves only to name defects. The app shares it, so it is free."""
        self._request, self._may_resend = body, may_resend
        if self.context.settings.retries and self.context.request.may_be_retried:
            self._allow_retries(body)

    @property
    def held_bytes(self) -> int:
        size = super().held_bytes
        if self._request:
            size += len(self._request) if self._may_resend and not self._retries.body else 0
            size += sum(len(refusal.body) for refusal in (self._refusal, self._first_refusal) if refusal)
        return size

    # UNDECIDED -> REFUSED

    def receive_head(self, head: Head, now: float) -> None:
        if self.state is RETRYING and head.status >= 400:
            self._keep_refusal(head, now)
        elif self.state is not UNDECIDED or not self._request:
            super().receive_head(head, now)
        elif head.status in Refusal.STATUSES:
            self.state = UNDECIDED.to(REFUSED)
            self._keep_refusal(head, now)
        else:
            if 200 <= head.status < 300:
                self._request, self._first_refusal = b"", None
                if self._may_resend:
                    self._account.charge(self.held_bytes)
            super().receive_head(head, now)

    def receive_exception(self, error: Exception, now: float) -> None:
        """The app has raised before its head, as a chat template does. The server makes a 500 of that."""
        if self.state is UNDECIDED and self._request:
            self.state, self._refusal = UNDECIDED.to(REFUSED), Refusal.of_exception(error)
            self._times.now, self._app_has_finished = now, True
            self._try_remedies(self._refusal)

    def _keep_refusal(self, head: Head, now: float) -> None:
        self._refusal, self._times.now, self._deadlines.drains_until = Refusal(head), now, now + _MAX_SECONDS
        self.actions.append(Signal.DEADLINE_MOVED)

    def _receive_without_attempt(self, data: bytes, app_exit: AppExit | None) -> None:
        if self._refusal:
            self._refusal.body += data
            self._refusal.is_whole = app_exit is AppExit.ENDED
            if len(self._refusal.body) > _MAX_BYTES or (app_exit and not self._refusal.is_whole):
                self._pass_through()
            elif app_exit:
                self._judge(self._refusal)
        elif self.state is not RESEND_REQUESTED:
            super()._receive_without_attempt(data, app_exit)

    def _take_alarm(self, alarm: Alarm) -> None:
        if self._refusal and alarm is Alarm.STOP_DRAINING:
            self._pass_through()
        else:
            super()._take_alarm(alarm)

    # REFUSED -> RESEND_REQUESTED

    def _judge(self, refusal: Refusal) -> None:
        self._deadlines.drains_until = None
        if self.state is RETRYING:
            self._pass_through()
        elif fault := self._fault_in(refusal):
            self._retry(refusal, fault)
        else:
            self._try_remedies(refusal)

    def _fault_in(self, refusal: Refusal) -> Fault | None:
        is_wanted = self.context.attempts.wants_faults and self.context.request.expects_calls
        return Fault(PARSER_FAILED) if is_wanted and is_parser_error(refusal.text()) else None

    def _retry(self, refusal: Refusal, fault: Fault) -> None:
        if self._retries.takes(fault):
            self.state, self._refusal = REFUSED.to(RESEND_REQUESTED), None
            self._first_refusal = self._first_refusal or refusal
            self.actions.append(self._retries.ask(fault, app_has_finished=True))
            self._retries.count_attempt()
            return
        if first := self._first_refusal:  # an SDK would otherwise send the request twice more
            first.head = Head(first.head.status, [*first.head.headers, NO_RETRY])
        self._pass_through()

    def _try_remedies(self, refusal: Refusal) -> None:
        self.job = job = RefusalJob(self._remedies, refusal, self._request, self._dialect, self.context)
        self._times.job_began = self._times.now
        self.actions.append(job)

    def resume(self, now: float, error: Exception | None = None) -> None:
        job = self.job
        super().resume(now, error)
        if not (isinstance(job, RefusalJob) and self.state is REFUSED):
            return
        if cause := self._interruption or error:
            self._interruption = None
            self._handle(cause)
            return
        self.actions += job.verdict.reports
        if job.verdict.request:
            self._resend(job, job.verdict.request)
        else:
            self._pass_through()

    def _resend(self, job: RefusalJob, body: bytes) -> None:
        self._request, self._retries.body = body, self._retries.body and body
        self._account.charge(self.held_bytes)  # which may end this very reply
        if self.state is REFUSED:
            self.state, self._refusal = REFUSED.to(RESEND_REQUESTED), None
            self._remedies = tuple(remedy for remedy in self._remedies if remedy is not job.remedy)
            if job.verdict.keeps_refusal and not job.refusal.was_raised:
                self._first_refusal = self._first_refusal or job.refusal
            # The model has not been asked yet, so this is the same attempt.
            self.actions.append(AskAgain(self.attempt_number, lambda: body, size=0, app_has_finished=True))

    # RESEND_REQUESTED -> UNDECIDED

    def begin_retry(self, now: float) -> bool:
        if self.state is not RESEND_REQUESTED:
            return super().begin_retry(now)
        self.state, self._app_has_finished = RESEND_REQUESTED.to(UNDECIDED), False
        self._times.now = self._times.idle_since = now
        return True

    # The client gets a refusal.

    def _handle(self, cause: Exception) -> None:
        cannot_resend = self.state is RESEND_REQUESTED and isinstance(cause, CannotStart)
        if self.state is not REFUSED and not cannot_resend:
            super()._handle(cause)
            return
        if not isinstance(cause, Violation | CannotStart):
            self.context.report_trip(violation_from(Reason.INTERNAL_ERROR, cause))
        self._pass_through()  # the server's own error says more than one of ours

    def _pass_through(self, cause: UnguardedCause | None = None) -> None:
        latest = self._refusal or (self._opening and Refusal(self._opening.head))
        why = latest.describe(self.context.settings.log_arguments) if latest else None
        if self._refusal and why and self.state is RETRYING:
            self._could_not_start(why, self._fault_in(self._refusal))
        elif (first := self._first_refusal) and self.state is not RETRYING:
            self._retries.report_outcome(RetryOutcome.NOT_STARTED, why)
            self.actions.append(EndEarly([first.head, End(bytes(first.body))], self._app_has_finished))
            self._leave(FAILED)
        elif self._refusal and self._refusal.was_raised:
            self._leave(PASSTHROUGH)
        elif refusal := self._refusal:
            self._outbox.add(refusal.head)
            self._outbox.add(End(bytes(refusal.body)) if refusal.is_whole else bytes(refusal.body))
            self._leave(PASSTHROUGH)
        else:
            super()._pass_through(cause)

    def _could_not_start(self, why: str, fault: Fault | None = None) -> None:
        self._refusal = self._deadlines.drains_until = None
        super()._could_not_start(why, fault)

    def _leave(self, state: ReplyState) -> None:
        self._request, self._refusal, self._first_refusal = b"", None, None
        super()._leave(state)
