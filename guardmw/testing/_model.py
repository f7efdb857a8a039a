"""The scripted model as an ASGI app."""

import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import anyio
import anyio.lowlevel
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from guardmw.testing._script import Performance
from guardmw.testing._steps import Sleep, Step
from guardmw.testing._writers import WRITERS, writer_for

Script = Callable[[Mapping[str, Any]], Iterable[Step]]


@dataclass
class Reply:
    """A request that the model got, and how far it came with the answer."""

    path: str
    request: Mapping[str, Any]
    headers: Headers = field(default_factory=Headers)
    pulled: int = 0  # events taken from the model so far
    stopped: bool = False  # it was closed or cancelled before the end of its script
    _ended: threading.Event = field(default_factory=threading.Event, init=False, repr=False, compare=False)

    def wait(self, timeout: float = 5.0) -> "Reply":
        """Block until the reply has ended in any way, for a model that is served in another thread."""
        if not self._ended.wait(timeout):
            raise TimeoutError(f"the model is still replying after {timeout} s and {self.pulled} events")
        return self


class ScriptedModel:
    """An ASGI app that answers every request by following `steps`.

    The request's path chooses the dialect (`/chat/completions`, `/completions`, `/responses`, `/messages`,
    Gemini's, `/interactions`, Ollama's `/api/chat`, `/vercel` or `/ag-ui`, under any prefix), and the request
    the form. In place of a step you may give a function from the request's JSON body to steps.
    Text is cut into tokens of `token_size` characters, and each event takes
    `pace` seconds. `replies` has a `Reply` for every request so far.
    """

    def __init__(self, *steps: Step | Script, token_size: int = 4, pace: float = 0.0) -> None:
        if token_size < 1:
            raise ValueError(f"token_size must be at least 1, not {token_size}")
        self._steps = steps
        self._token_size = token_size
        self._pace = pace
        self.replies: list[Reply] = []

    def events(
        self, request: Mapping[str, Any], path: str = "/v1/chat/completions"
    ) -> AsyncGenerator[bytes, None]:
        """The reply to `request` as encoded events, for an endpoint of your own."""
        return self._generate(Reply(path, {**request, "stream": True}), streams=True)

    def _generate(self, reply: Reply, streams: bool) -> AsyncGenerator[bytes, None]:
        writer = writer_for(reply.path, reply.request)
        if writer is None:
            raise ValueError(f"{reply.path!r} does not end in one of {', '.join(WRITERS)}")
        steps: list[Step] = []
        for step in self._steps:
            steps.extend(step(reply.request) if callable(step) else [step])
        performance = Performance(writer({**reply.request, "stream": streams}), self._token_size)
        perform = performance.stream if streams else performance.whole
        self.replies.append(reply)
        return self._paced(perform(steps), reply)

    async def _paced(self, items: Iterable[bytes | Sleep], reply: Reply) -> AsyncGenerator[bytes, None]:
        cancelled = anyio.get_cancelled_exc_class()  # the collector may close us outside any task
        try:
            for item in items:
                if isinstance(item, Sleep):
                    await anyio.sleep(item.seconds)
                    continue
                await (anyio.sleep(self._pace) if self._pace else anyio.lowlevel.checkpoint())
                if item:
                    reply.pulled += 1
                    yield item
        except (GeneratorExit, cancelled):
            reply.stopped = True
            raise
        finally:
            reply._ended.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
            return None
        request = Request(scope, receive)
        try:
            body = await request.json()
        except ClientDisconnect:
            return None
        except ValueError:
            body = None
        writer = writer_for(scope["path"], body if isinstance(body, dict) else ())
        if request.method != "POST" or writer is None:
            return await refusal(404, f"POST to a path that ends in {', '.join(WRITERS)}")(
                scope, receive, send
            )
        if not isinstance(body, dict):
            return await refusal(400, "the request body is not a JSON object")(scope, receive, send)
        streams = writer.streams(scope["path"], body)
        chunks = self._generate(Reply(scope["path"], body, request.headers), streams)
        try:
            async with anyio.create_task_group() as tasks, aclosing(chunks):
                tasks.start_soon(cancel_on_disconnect, receive, tasks.cancel_scope)
                if streams:
                    await send_stream(chunks, writer.media_type, send)
                else:
                    whole = b"".join([chunk async for chunk in chunks])
                    await Response(whole, media_type="application/json")(scope, receive, send)
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None  # a crash should look like any app's


def refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)


async def cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def send_stream(events: AsyncGenerator[bytes, None], media_type: str, send: Send) -> None:
    headers = [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    async for event in events:
        await send({"type": "http.response.body", "body": event, "more_body": True})
    await send({"type": "http.response.body", "body": b"", "more_body": False})
