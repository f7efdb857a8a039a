"""Where a reply's timers and jobs run: on an async client's event loop, or on one for all sync clients."""

import asyncio
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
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


def start_task(function: Callable[[], Coroutine[Any, Any, None]]) -> CallSoon:
    """Start a task that outlives its caller. Return a way for any thread to call into its event loop."""
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        _start_in_asyncio(function)
        return partial(_call_soon, asyncio.get_running_loop().call_soon_threadsafe)
    trio = import_module("trio.lowlevel")
    trio.spawn_system_task(function, context=contextvars.copy_context())
    return partial(_call_soon, trio.current_trio_token().run_sync_soon)


def start_in_shared_loop(function: Callable[[], Coroutine[Any, Any, None]]) -> CallSoon:
    """The same for a sync client. `function` sees the caller's context variables."""

    def start() -> None:
        if sniffio := sys.modules.get("sniffio"):  # the caller may be inside another kind of loop
            sniffio.current_async_library_cvar.set(None)
        _start_in_asyncio(function)

    loop = _shared_loop(os.getpid())
    loop.call_soon_threadsafe(start)
    return partial(_call_soon, loop.call_soon_threadsafe)


def _start_in_asyncio(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    _tasks.add(task := asyncio.create_task(function()))
    task.add_done_callback(_tasks.discard)


def _call_soon(schedule: Callable[..., object], callback: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # the loop has ended, and the task with it
        schedule(callback)


def _shared_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since its thread does not survive a fork."""
    if process not in _loops:
        if _loops.setdefault(process, loop := asyncio.new_event_loop()) is loop:
            threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
        else:  # another thread was first
            loop.close()
    return _loops[process]


def may_block() -> bool:
    """Whether this thread may wait for the shared loop. The garbage collector closes things in any thread."""
    return threading.current_thread().name != _THREAD and not sys.is_finalizing()
