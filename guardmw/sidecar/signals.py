"""What a worker does on SIGHUP, on SIGTERM, and when its supervisor has gone."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from types import FrameType

from guardmw.sidecar import stalls
from guardmw.sidecar.app import Sidecar

ENDING_SECONDS = 0.5  # after the drain timeout, for clients to be sent their endings
_POLL_SECONDS = 0.5


def release_hangups() -> None:
    """`guardmw serve` blocks SIGHUP until there is a handler for it."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])


def _also_on(number: int, callback: Callable[[], object]) -> None:
    """Have the event loop call back, besides whatever uvicorn does about the signal."""
    loop, previous = asyncio.get_running_loop(), signal.getsignal(number)

    def handle(number: int, frame: FrameType | None) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(callback)
        if callable(previous):
            previous(number, frame)

    signal.signal(number, handle)


@asynccontextmanager
async def handling_signals(
    sidecar: Sidecar, *, drain_timeout: float | None, supervisor: int | None
) -> AsyncIterator[None]:
    """`supervisor` is the id of the parent process, if there are several workers."""

    async def drain() -> None:
        sidecar.is_draining = True
        if drain_timeout is not None:
            await asyncio.sleep(drain_timeout)
            sidecar.engine.end_replies()
            await asyncio.sleep(ENDING_SECONDS)
            stalls.drop_all_connections()

    async def follow_supervisor() -> None:
        while os.getppid() == supervisor:
            await asyncio.sleep(_POLL_SECONDS)
        signal.raise_signal(signal.SIGTERM)

    tasks = {asyncio.create_task(follow_supervisor())} if supervisor else set()
    if hasattr(signal, "SIGHUP"):
        _also_on(signal.SIGHUP, lambda: tasks.add(asyncio.create_task(sidecar.reload())))
        release_hangups()
    for number in (signal.SIGTERM, signal.SIGINT):
        _also_on(number, lambda: tasks.add(asyncio.create_task(drain())))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
