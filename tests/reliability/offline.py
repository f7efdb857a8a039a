"""A reply driven without the ASGI shell."""

import json
import math

from guardmw.core.actions import AskAgain, EndEarly
from guardmw.core.jobs import ContinueJob
from guardmw.core.limits.budget import Account, MemoryBudget
from guardmw.core.limits.deadlines import Times
from guardmw.core.opening import AppExit
from guardmw.core.refusals.reply import ResendingReply
from guardmw.dialects import DIALECTS
from guardmw.dialects.body import RequestBody
from guardmw.violations import Violation
from guardmw.wire.http import End, Head
from tests.reliability.streams import path_of


class Offline:
    """Each method passes something to the reply, and returns what the client gets for it."""

    def __init__(self, dialect, request, settings):
        dialect, path = DIALECTS[dialect], path_of(dialect, request)
        body = json.dumps(request).encode()
        request = dialect.read_request(RequestBody(body), math.inf)
        dialect.read_path(path, request)
        self.streamed, self.ended, self.violations, self._now = request.stream, False, [], 1
        budget, self.times = MemoryBudget(None, lambda change: None), Times(1)
        self.reply = ResendingReply(
            dialect,
            request,
            settings,
            account=Account(budget, print),
            times=self.times,
            began=1,
            request_id=lambda: None,
            stopwatch=float,
        )
        media_type = dialect.stream_framing.media_type.encode() if self.streamed else b"application/json"
        self._head, self._ask = Head(200, [(b"content-type", media_type)]), None
        if settings.retries:
            self.reply.keep_request(body, may_resend=True)
        self.reply.receive_head(self._head, 1)

    def ask_again(self):
        """Obey the reply's `AskAgain`, and return the new request."""
        assert self.reply.begin_retry(self._now)
        self.reply.receive_head(self._head, self._now)
        return json.loads(self._ask.build_body())

    def feed(self, data):
        self.reply.receive(data, self._now)
        return self._catch_up()

    def wait(self, seconds):
        self._now += seconds
        self.reply.expire(self._now)
        return self._catch_up()

    def interrupt(self, cause):
        self.reply.interrupt(cause)
        return self._catch_up()

    def close(self, how=AppExit.ENDED):
        self.reply.receive_end(b"", how, self._now)
        return self._catch_up()

    def _catch_up(self):
        reply = self.reply
        while reply.actions:
            action = reply.actions.popleft()
            if isinstance(action, ContinueJob):
                reply.resume(self._now, _failure_of(action))
            elif isinstance(action, EndEarly):
                self.ended = True
                reply.outbox += action.outputs
            elif isinstance(action, AskAgain):
                self._ask = action
            elif isinstance(action, Violation):
                self.violations.append(action)
        written = [output.data if isinstance(output, End) else output for output in reply.outbox]
        reply.outbox.clear()
        return b"".join(output for output in written if isinstance(output, bytes))


def _failure_of(job):
    try:
        while job.step():
            pass
    except Exception as error:
        return error
