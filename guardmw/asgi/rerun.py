"""Calls the app again, for a reply that asks the model again."""

from collections.abc import Awaitable, Callable
from contextvars import copy_context

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint
from starlette.types import Scope

from guardmw.asgi.app_runner import AppRunner
from guardmw.asgi.request import RequestReader
from guardmw.core.actions import AskAgain
from guardmw.runtime.exchange import Exchange

# A stopped app gets this long to close its upstream. Its background tasks may go on beside the next attempt.
_UNWIND_SECONDS = 0.25


def _copy(scope: Scope) -> Scope:
    """Routers and middleware write to the scope, and to its `state`."""
    return {**scope, **({"state": dict(scope["state"])} if isinstance(scope.get("state"), dict) else {})}


class Reruns:
    """Keeps the scope and the context as they were before the app first ran, and starts each later run."""

    def __init__(self, scope: Scope, exchange: Exchange, reader: RequestReader, tasks: TaskGroup) -> None:
        self._scope = _copy(scope)
        self._context = copy_context()
        self._exchange = exchange
        self._reader = reader
        self._tasks = tasks
        self._exits: list[anyio.Event] = []

    def start(self, run: Callable[[], Awaitable[None]]) -> None:
        async def run_and_tell(has_exited: anyio.Event) -> None:
            try:
                await run()
            finally:
                has_exited.set()

        self._exits.append(anyio.Event())
        self._context.run(self._tasks.start_soon, run_and_tell, self._exits[-1])

    async def wait(self) -> None:
        for has_exited in self._exits:  # which grows meanwhile
            await has_exited.wait()

    async def prepare(self, ask: AskAgain, previous: AppRunner, on_client_gone: Callable[[], None]) -> Scope:
        """Put the next body in the reader, and return its scope. Meanwhile no app listens for the client."""

        async def listen() -> None:
            if (await self._reader.receive())["type"] == "http.disconnect":
                on_client_gone()

        body, headers = await self._exchange.next_request(ask, self._scope["headers"])
        self._reader.replace_body(None)
        async with anyio.create_task_group() as listener:
            listener.start_soon(listen)
            with anyio.move_on_after(_UNWIND_SECONDS):
                await previous.wait_for_exit()
            await checkpoint()
            listener.cancel_scope.cancel()
        self._reader.replace_body(body)
        return {**_copy(self._scope), "headers": headers}
