"""Does a reply's jobs in threads and processes."""

import pickle
from collections.abc import Callable
from functools import partial
from threading import Lock
from time import thread_time
from typing import Any

import anyio

from guardmw.core.jobs import ContinueJob, CustomParsers, HookJob, ParseJob, SchemaJob
from guardmw.core.refusals.refusal import RefusalJob
from guardmw.core.steps import Job
from guardmw.hook import ToolCall
from guardmw.runtime.workers.callbacks import run_hook
from guardmw.runtime.workers.processes import Child, ChildDied, Pool
from guardmw.runtime.workers.schemas import check_arguments
from guardmw.runtime.workers.threads import Threads, Work
from guardmw.settings import Settings, or_infinity
from guardmw.telemetry.metrics import Metrics
from guardmw.violations import Reason, Violation

# While a thread runs Python, the loop waits up to 5 ms for the GIL after each write to a socket.
# So a worker stops this soon, and the loop serves every other stream before it starts the next hop.
_HOP_SECONDS = 0.0005
_IMPORT_SECONDS = 120.0  # for a parser's imports, which may be those of a model server


class Workers:
    """The threads and parser processes that the replies of one middleware share."""

    def __init__(self, size: int, metrics: Metrics) -> None:
        self.threads = Threads(size, metrics)
        self.parser_pool = Pool("parser_child.py", max_idle=size)


def _hop(job: ContinueJob, turn: Lock) -> None:
    if turn.acquire(blocking=False):
        try:
            # CPU time, so that other threads' turns at the GIL do not cut the hop short.
            began = thread_time()
            while job.step() and thread_time() - began < _HOP_SECONDS:
                pass
        finally:
            turn.release()


class JobRunner:
    """Does one reply's jobs. Under OFFLOAD=process it has a child to itself, which it may kill."""

    def __init__(
        self, workers: Workers, settings: Settings, make_call: Callable[..., ToolCall] = ToolCall
    ) -> None:
        self._make_call = make_call
        self._threads = workers.threads
        self._pool = workers.parser_pool
        self._settings = settings
        self._has_slot = False
        self._child: Child | None = None
        self._parsers_in_child: CustomParsers | None = None

    async def run(self, job: Job) -> Exception | None:
        """Do a job, and return its failure. Even if cancelled, this leaves no thread in the reply."""
        timeout = or_infinity(self._settings.parse_timeout)
        try:
            if isinstance(job, ContinueJob):
                await self._continue(job)
            elif isinstance(job, SchemaJob):
                check = partial(check_arguments, job.schema, job.arguments, job.timeout)
                job.error = await self._threads.run(Work.SCHEMA, check, abandon_on_cancel=True)
            elif isinstance(job, RefusalJob):
                await self._threads.run(Work.REQUEST, job.run)
            elif isinstance(job, HookJob):
                await run_hook(job, self._settings, self._threads, self._make_call)
            elif isinstance(job, ParseJob) and self._settings.offload == "process":
                job.events, job.seconds = await self._parse_in_child(job, timeout)
            elif isinstance(job, ParseJob):
                parse = partial(job.parsers.run, job.choice, job.text)
                job.events, job.seconds = await self._threads.run_parser(
                    job.parsers.parser_class, parse, timeout
                )
        except Exception as error:
            return error
        return None

    async def _continue(self, job: ContinueJob) -> None:
        turn = Lock()
        try:
            await self._threads.run(Work.SCAN, partial(_hop, job, turn))
        finally:
            turn.acquire()  # asyncio's own cancelling does not wait for the thread, or keep it from starting

    async def _parse_in_child(self, job: ParseJob, timeout: float) -> tuple[Any, float]:
        try:
            if self._child is None:
                await self._threads.limiter(Work.PROCESS).acquire_on_behalf_of(self)
                self._has_slot, self._parsers_in_child = True, None
                self._child = await self._threads.run(Work.CUSTOM_PARSER, self._pool.take)
            if job.parsers is not self._parsers_in_child:  # each attempt has its own
                await self._ask(self._child, (None, pickle.dumps(job.parsers)), _IMPORT_SECONDS)
                self._parsers_in_child = job.parsers
            return await self._ask(self._child, (job.choice, job.text), timeout)
        except BaseException:
            if self._child:  # it may be stuck, or owe an answer that the next reply must not get
                killed, self._child = self._child, None
                with anyio.CancelScope(shield=True):
                    await self._threads.run(Work.SCAN, killed.kill)
            raise

    async def _ask(self, child: Child, question: tuple[object, ...], timeout: float) -> tuple[Any, float]:
        try:
            ask = partial(child.ask, question, timeout)
            answer, seconds = await self._threads.run(Work.CUSTOM_PARSER, ask, abandon_on_cancel=True)
        except ChildDied as death:
            if death.seconds >= timeout:
                raise Violation(Reason.PARSE_TIMEOUT, timeout, round(death.seconds, 6)) from None
            raise Violation(Reason.PARSER_ERROR, detail="the parser's process died") from None
        if isinstance(answer, Violation):
            raise answer
        return answer, seconds

    def close(self) -> None:
        if self._child:
            self._pool.give_back(self._child)
        if self._has_slot:
            self._threads.limiter(Work.PROCESS).release_on_behalf_of(self)
        self._child, self._has_slot = None, False
