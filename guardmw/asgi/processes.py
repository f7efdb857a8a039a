"""OFFLOAD=process: custom parsers in processes, which a timeout can kill even while they hold the GIL."""

import pickle
import subprocess
import sys
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from guardmw.asgi.workers import Work, Workers
from guardmw.guard.jobs import ParseJob
from guardmw.trips import Breach

_START_SECONDS = 120.0  # for Python and the parser's imports, which may be those of a model server
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from guardmw.asgi.parser_process import main; main()"


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # leaving closes the pipes and reaps it
        pass


class _Child:
    def __init__(self) -> None:
        command = [sys.executable, "-c", _BOOT, *map(str, sys.path)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.kill = weakref.finalize(self, _kill, self.process)

    def ask(self, *question: object) -> Any:
        """Block until it answers. Killing it ends the wait."""
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(pickle.dumps(question))
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)


class Processes:
    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.idle: list[_Child] = []


class Lease:
    """One reply's process, from its first text to its end, so that a kill harms no other reply."""

    def __init__(self, pool: Processes) -> None:
        self._pool = pool
        self._workers = pool.workers
        self._has_slot = False
        self._child: _Child | None = None

    async def run(self, job: ParseJob, timeout: float) -> float:
        """Do the job and return its time, or raise a Breach."""
        try:
            child = self._child or await self._start(job)
            job.events, seconds = await self._ask(child, timeout, "run", job.choice, job.text, timeout)
        except BaseException:
            if self._child:  # it may be stuck, or owe an answer that the next reply must not get
                killed, self._child = self._child, None
                with anyio.CancelScope(shield=True):
                    await self._workers.run(Work.SCAN, killed.kill)
            raise
        return float(seconds)

    async def _start(self, job: ParseJob) -> _Child:
        await self._workers.limiter(Work.PROCESS).acquire_on_behalf_of(self)
        self._has_slot = True
        idle = self._pool.idle
        idle[:] = [child for child in idle if child.process.poll() is None]
        self._child = child = idle.pop() if idle else await self._workers.run(Work.REQUEST, _Child)
        await self._ask(child, _START_SECONDS, "begin", pickle.dumps(job.parsers))
        return child

    async def _ask(self, child: _Child, timeout: float, *question: object) -> Any:
        answer, _ = await self._workers.run_parser(Lease, partial(child.ask, *question), timeout)
        if isinstance(answer, Breach):
            raise answer
        return answer

    def release(self) -> None:
        if self._child:
            self._pool.idle.append(self._child)
        if self._has_slot:
            self._workers.limiter(Work.PROCESS).release_on_behalf_of(self)
        self._child, self._has_slot = None, False
