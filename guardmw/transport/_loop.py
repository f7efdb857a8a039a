"""Where a reply's timers and jobs run: on an async client's event loop, or on one for all sync clients."""

import asyncio
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from typing import Any

import anyio

CallSoon = Callable[[Callable[[], None]], None]

_THREAD = "guardmw transport"

_tasks: set[asyncio.Task[None]] = set()  # asyncio itself keeps only weak references
_loops: dict[int, asyncio.AbstractEventLoop] = {}


class Bell:
    """Wakes the tasks that wait for it now. For one event loop."""

    _event: anyio.Event | None = None

    def ring(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    def wait(self) -> Coroutine[Any, Any, None]:
        self._event = self._event or anyio.Event()
        return self._event.wait()


class ThreadBell:
    """Wakes one thread, now or when it next waits."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self.ring = self._event.set

    def wait(self, seconds: float | None = None) -> None:
        self._event.wait(seconds)
        self._event.clear()


def start_task(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Start a task that outlives its caller."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        _start_in_asyncio(function)
    else:
        import_module("trio.lowlevel").spawn_system_task(function, context=contextvars.copy_context())


def start_in_shared_loop(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Like `start_task`, for a sync client. `function` sees the caller's context variables."""

    def start() -> None:
        if sniffio := sys.modules.get("sniffio"):  # the caller's context may say that this is trio
            sniffio.current_async_library_cvar.set(None)
        _start_in_asyncio(function)

    _shared_loop(os.getpid()).call_soon_threadsafe(start)


def call_soon_here() -> CallSoon:
    """A function with which any thread can schedule a callback on the running event loop."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return partial(_call_soon, asyncio.get_running_loop().call_soon_threadsafe)
    return partial(_call_soon, import_module("trio.lowlevel").current_trio_token().run_sync_soon)


def task_endings() -> tuple[type[BaseException], ...]:
    """The exceptions that a task must let pass. Any other is for the reader, even `SystemExit`."""
    return anyio.get_cancelled_exc_class(), GeneratorExit


def _start_in_asyncio(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    _tasks.add(task := asyncio.create_task(function()))
    task.add_done_callback(_tasks.discard)


def _call_soon(schedule: Callable[..., object], callback: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # the loop has ended, and the task with it
        schedule(callback)


def _shared_loop(process: int) -> asyncio.AbstractEventLoop:
    """Each process has its own, since the loop's thread does not survive a fork."""
    if process not in _loops:
        loop = asyncio.new_event_loop()
        try:  # before any request can find the loop, since one would wait for ever if this fails
            threading.Thread(target=_serve, args=[loop], name=_THREAD, daemon=True).start()
        except RuntimeError:
            loop.close()
            raise
        if _loops.setdefault(process, loop) is not loop:  # another thread was first
            loop.call_soon_threadsafe(loop.stop)
    return _loops[process]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with closing(loop):
        loop.run_forever()


def may_block() -> bool:
    """Whether this thread may wait for the shared loop.

    The loop's own thread may not, and the garbage collector can close a response there. Nor may any thread
    once the interpreter is exiting, because the loop no longer runs.
    """
    return threading.current_thread().name != _THREAD and not sys.is_finalizing()
