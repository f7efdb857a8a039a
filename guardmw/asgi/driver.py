"""Drives a reply's steps: inline while they are light, and in workers once they are not."""

from functools import partial
from time import monotonic, thread_time

import anyio

from guardmw.asgi.processes import Lease
from guardmw.asgi.shared import Shared
from guardmw.asgi.workers import Work
from guardmw.guard.jobs import Job, ParseJob, Steps
from guardmw.guard.limits import or_infinity
from guardmw.reply import Reply
from guardmw.settings import Settings
from guardmw.trips import Reason

# While a thread runs Python, the loop waits up to 5 ms for the GIL after each write to a socket.
# So a worker stops this soon, and the loop serves every other stream before it starts the next hop.
_HOP_SECONDS = 0.0005


class _Done:
    pass


_DONE = _Done()


def _hop(steps: Steps) -> tuple[Job | _Done | None, float]:
    # CPU time, so that other threads' turns at the GIL are not held against this reply.
    began = thread_time()
    while (step := next(steps, _DONE)) is None and thread_time() - began < _HOP_SECONDS:
        pass
    return step, thread_time() - began


class Driver:
    def __init__(self, reply: Reply, settings: Settings, shared: Shared) -> None:
        self.reply = reply
        self.spent = 0.0  # seconds of parsing
        self.inline = settings.offload != "thread"
        self._settings = settings
        self._workers = shared.workers
        self._lease = Lease(shared.processes) if settings.offload == "process" else None
        self._waiting: anyio.CancelScope | None = None
        self._interruption: Exception | None = None

    @property
    def at_work(self) -> bool:
        """While this is so, another thread may be using the reply."""
        return self._waiting is not None

    async def run(self, steps: Steps) -> None:
        """Take the steps to their end, or end the reply."""
        try:
            step: Job | _Done | None = None
            if self.inline:
                began = monotonic()
                step = next(steps, _DONE)
                self.spent += monotonic() - began
            if step is not _DONE:
                # Shielded: if the app cancelled its `send` halfway, the reply would be left torn.
                with anyio.CancelScope(shield=True) as self._waiting:
                    await self._run_in_workers(steps, step)
            self.check_budget()
        except Exception as error:
            self._interruption = self._interruption or error
        finally:
            self._waiting = None
        if self._interruption:
            self.reply.end(self._interruption)

    async def _run_in_workers(self, steps: Steps, step: Job | _Done | None) -> None:
        limits, timeout = self.reply.guard.limits, self._settings.parse_timeout
        while not isinstance(step, _Done):
            if step is None:
                step, seconds = await self._workers.run(Work.SCAN, partial(_hop, steps))
                self.spent += seconds
                limits.check(Reason.PARSE_TIMEOUT, round(seconds, 6), timeout)
                self.check_budget()
            else:
                await self._do(step)
                self.check_budget()
                step = next(steps, _DONE) if self.inline else None

    async def _do(self, job: Job) -> None:
        timeout = or_infinity(self._settings.parse_timeout)
        if not isinstance(job, ParseJob):
            await self._workers.run(Work.SCHEMA, job.run, abandon=True)
        elif self._lease:
            self.spent += await self._lease.run(job, timeout)
        else:
            self.spent += (await self._workers.run_parser(job.parsers.parser_class, job.run, timeout))[1]

    def check_budget(self) -> None:
        budget = self._settings.parse_budget
        if budget is not None and self.spent > budget:
            self.reply.guard.limits.check(Reason.PARSE_BUDGET, round(self.spent, 6), budget)

    def interrupt(self, cause: Exception) -> None:
        """End the reply now, or as soon as a worker lets go of it."""
        if self._waiting:
            self._interruption = self._interruption or cause
            self._waiting.cancel()
        else:
            self.reply.end(cause)

    def release(self) -> None:
        """No more work is wanted. If some is under way, call this again once `run` has returned."""
        if self._waiting:
            self._waiting.cancel()
            return
        self.reply.release()
        if self._lease:
            self._lease.release()
