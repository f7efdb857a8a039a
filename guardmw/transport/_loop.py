"""Where a guarded reply runs while its reader is away. The guard's timers need a task of their own."""

import asyncio
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import anyio

T = TypeVar("T")
CallSoon = Callable[[Callable[[], None]], None]

_THREAD = "guardmw transport"

_tasks: set[asyncio.Task[None]] = set()  # asyncio itself keeps only weak references
_starting = threading.RLock()


def start_task(function: Callable[[], Coroutine[Any, Any, None]]) -> CallSoon:
    """Start a task that outlives its caller. Return a way for any thread to call into its event loop."""
    schedule: Callable[[Callable[[], None]], object]
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        task = asyncio.create_task(function())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        schedule = task.get_loop().call_soon_threadsafe
    else:
        trio = import_module("trio.lowlevel")
        trio.spawn_system_task(function, context=contextvars.copy_context())
        schedule = trio.current_trio_token().run_sync_soon

    def call_soon(callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has ended, and the task with it
            schedule(callback)

    return call_soon


@cache
def _shared_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since its thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return loop


def _submit(function: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
    """`function` sees the caller's context variables, except for the one that names an event loop."""

    async def run() -> T:
        if sniffio := sys.modules.get("sniffio"):
            sniffio.current_async_library_cvar.set("asyncio")
        return await function()

    with _starting:
        return asyncio.run_coroutine_threadsafe(run(), _shared_loop(os.getpid()))


def run_in_shared_loop(function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """For sync clients."""
    if threading.current_thread().name == _THREAD:
        raise RuntimeError(
            "an async callback of GuardTransport cannot use a sync client; make it a plain def"
        )
    future = _submit(function)
    try:
        return future.result()
    finally:
        future.cancel()


def close_in_shared_loop(close: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """The garbage collector closes things too: in the loop's own thread, or once that has stopped."""
    if threading.current_thread().name == _THREAD:
        _submit(close)
    elif not sys.is_finalizing():
        run_in_shared_loop(close)
