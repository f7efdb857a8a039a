"""Calls the user's own functions, sync or async."""

import inspect
import json
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, cast

import anyio
from anyio import from_thread

from guardmw.core.jobs import HookJob
from guardmw.hook import Deny, ToolCall
from guardmw.runtime.workers.threads import Threads, TooManyHung, Work
from guardmw.settings import Settings, or_infinity
from guardmw.violations import Reason, Violation, violation_from
from guardmw.wire.jsonio import load_text

T = TypeVar("T")

_MAX_WORDS = 1024  # characters of a `Deny`
_INLINE_CHARACTERS = 32 * 1024


async def call_back(threads: Threads, work: Work, function: Callable[[T], object], argument: T) -> object:
    """A sync function runs in a thread, which is left behind if this is cancelled."""
    if inspect.iscoroutinefunction(function):
        result: object = function(argument)
    else:
        result = await threads.run_callback(work, partial(function, argument))
    return await result if inspect.isawaitable(result) else result


async def run_hook(
    job: HookJob, settings: Settings, threads: Threads, make_call: Callable[..., ToolCall]
) -> None:
    """`make_call` adds what is known of the request."""
    call = make_call(job.name, await _convert(job, threads, partial(_decoded, job)), job.id)
    # In the app's task, a hook could swallow the app's cancellation or clash with a limiter that it holds.
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_ask, job, call, settings, threads)


async def _ask(job: HookJob, call: ToolCall, settings: Settings, threads: Threads) -> None:
    assert settings.on_call is not None
    cancelled, timeout = anyio.get_cancelled_exc_class(), settings.on_call_timeout
    try:
        with anyio.CancelScope() as scope:
            hook = _timed(settings.on_call, scope, or_infinity(timeout))
            answer = await call_back(threads, Work.HOOK, hook, call)
            if isinstance(answer, Deny):
                job.denial = Violation(Reason.TOOL_DENIED, detail=str(answer.why)[:_MAX_WORDS] or None)
            else:
                job.change, job.denial = await _convert(job, threads, partial(_change_in, answer, job)), None
            return
        job.denial = Violation(Reason.TOOL_DENIED, timeout, detail="the hook ran out of time")
    except TooManyHung as error:
        job.denial = Violation(Reason.TOOL_DENIED, detail=f"the hook {error}")
    except (Exception, SystemExit, cancelled) as error:
        # The hook may also have awaited something that was cancelled.
        if isinstance(error, cancelled) and anyio.current_effective_deadline() == -math.inf:
            raise
        job.denial = violation_from(Reason.TOOL_DENIED, error)
        job.denial.detail = f"the hook failed with {type(error).__name__}"
    job.denial.is_retryable = False


async def _convert(job: HookJob, threads: Threads, function: Callable[[], T]) -> T:
    is_large = len(job.arguments) > _INLINE_CHARACTERS
    return await threads.run(Work.SCAN, function) if is_large else function()


def _timed(hook: Callable[[T], object], scope: anyio.CancelScope, seconds: float) -> Callable[[T], object]:
    """Sets the scope's deadline when the hook starts, since a sync one may first wait for a worker."""

    def start_clock() -> None:
        scope.deadline = anyio.current_time() + seconds

    async def on_the_loop(argument: T) -> object:
        start_clock()
        return await cast(Awaitable[object], hook(argument))

    def in_a_thread(argument: T) -> object:
        from_thread.run_sync(start_clock)
        return hook(argument)

    return on_the_loop if inspect.iscoroutinefunction(hook) else in_a_thread


def _decoded(job: HookJob) -> Any:
    if job.is_free_text:
        return job.arguments
    arguments = load_text(job.arguments)
    return arguments if isinstance(arguments, dict) else job.arguments  # too deep to decode


def _change_in(answer: object, job: HookJob) -> tuple[str, str] | None:
    """The name and arguments that the hook wants, unless they are the model's own."""
    if answer is None:
        return None
    if not isinstance(answer, ToolCall):
        raise TypeError(f"on_call must return None, Deny or ToolCall, not {type(answer).__name__}")
    expected = str if job.is_free_text else dict
    if not (answer.name and isinstance(answer.name, str) and isinstance(answer.arguments, expected)):
        raise TypeError(f"this ToolCall needs a name, and a {expected.__name__} as its arguments")
    # As JSON, since Python takes `True` for `1`.
    if json.dumps(answer.arguments) == json.dumps(_decoded(job)):
        return None if answer.name == job.name else (answer.name, job.arguments)
    if isinstance(answer.arguments, str):
        return answer.name, answer.arguments
    return answer.name, json.dumps(answer.arguments, ensure_ascii=False, allow_nan=False)
