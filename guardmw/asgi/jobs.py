"""The job that a reply is waiting for."""

from time import monotonic

import anyio

from guardmw.core.reply import Reply
from guardmw.core.steps import Job
from guardmw.runtime.workers.runner import JobRunner
from guardmw.violations import Reason, Violation


class Jobs:
    """Does a reply's jobs one at a time, and resumes it after each. Any task may wait for one."""

    def __init__(self, reply: Reply, runner: JobRunner) -> None:
        self.cancellation: Violation | None = None  # the trip, should the app go on after cancelling a job
        self._reply = reply
        self._runner = runner
        self._scope: anyio.CancelScope | None = None
        self._done: anyio.Event | None = None  # only while a task is waiting

    @property
    def is_running(self) -> bool:
        return self._scope is not None

    async def run(self, job: Job) -> None:
        error: Exception | None = None
        try:
            # Shielded: if the app cancelled its `send` halfway, a thread would be left in the reply.
            with anyio.CancelScope(shield=True) as self._scope:
                error = await self._runner.run(job)
        except BaseException:  # asyncio's own cancelling passes the shield, and the job's text is lost
            error = self.cancellation = Violation(
                Reason.INTERNAL_ERROR, hint="the app's send was cancelled during a job"
            )
            raise
        finally:
            self._scope = None
            self._reply.resume(monotonic(), error)
            if self._done:
                self._done.set()
                self._done = None

    async def wait(self) -> None:
        """For a job that `is_running`."""
        self._done = self._done or anyio.Event()
        await self._done.wait()

    def cancel(self) -> None:
        if self._scope:
            self._scope.cancel()

    def close_if_over(self) -> None:
        """Give back a parser's process once the reply has no more use for it."""
        if not (self._reply.is_open or self._reply.job):
            self._runner.close()
