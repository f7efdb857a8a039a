"""One HTTP request to an ASGI app: it is routed, read and admitted, and then given to a `Responder`."""

from functools import partial

import anyio
from anyio.abc import TaskGroup
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from guardmw.asgi import vllm
from guardmw.asgi.client import as_message
from guardmw.asgi.request import RequestReader
from guardmw.asgi.responder import Responder
from guardmw.runtime.engine import Engine
from guardmw.runtime.exchange import Exchange
from guardmw.runtime.unguarded import Sniffer
from guardmw.settings import shadows_all
from guardmw.wire import http

REQUEST_ID_KEY = "guardmw.request_id"  # in the scope of a guarded request


async def serve(engine: Engine, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    dialect = engine.dialect_for(scope["method"], scope["path"])
    if dialect is None:
        if sniffer := engine.sniffer_for(scope["method"], scope["path"]):
            send = _watching(sniffer, send)
        return await app(scope, receive, send)
    error: Exception | None = None
    async with anyio.create_task_group() as tasks:
        try:
            exchange = Exchange(engine, dialect, scope, tasks.start_soon)
            error = await _guard(exchange, app, scope, receive, send, tasks)
        except Exception as raised:
            error = raised
    if error:
        try:
            raise error  # out here, where the task group cannot wrap it
        finally:
            del error


async def _guard(
    exchange: Exchange, app: ASGIApp, scope: Scope, receive: Receive, send: Send, tasks: TaskGroup
) -> Exception | None:
    reader = RequestReader(receive)
    if await reader.collect(exchange):
        await exchange.admit(partial(vllm.keeps_parsing, scope))
    if exchange.refusal:
        for output in exchange.refusal:
            await send(as_message(output, {}))
        return None
    if exchange.request is None:
        await app(scope, reader.receive, _watching(exchange.sniffer, send) if exchange.sniffer else send)
        return None

    inner = scope
    if exchange.rewritten:
        reader.replace_body(exchange.rewritten[0])
        inner = {**inner, "headers": exchange.rewritten[1]}
    if not shadows_all(exchange.reporter.settings):  # or the sidecar would add a header
        inner[REQUEST_ID_KEY] = exchange.reporter.request_id
        inner = _asking_for_no_compression(inner)
    inner = _at_most_asgi_2_3(inner)
    responder = Responder(app, inner, exchange, reader, send, tasks)
    try:
        error = await responder.run()
        await exchange.save_capture()
        return error
    finally:
        exchange.end_reply()
        if inner is not scope:  # outer middleware reads what the router leaves there, such as the route
            scope.update({key: value for key, value in inner.items() if key not in ("asgi", "headers")})


def _watching(sniffer: Sniffer, send: Send) -> Send:
    """A `send` that changes nothing."""

    async def sniff_and_send(message: Message) -> None:
        if message["type"] == "http.response.start":
            sniffer.begin(message["status"], message.get("headers", ()))
        elif sniffer.is_looking and (body := message.get("body")):
            sniffer.feed(body)
        await send(message)

    return sniff_and_send


def _asking_for_no_compression(scope: Scope) -> Scope:
    """Otherwise a middleware between us and the app could make the reply unreadable."""
    if not http.header(scope["headers"], b"accept-encoding"):
        return scope
    return {**scope, "headers": http.with_header(scope["headers"], b"accept-encoding", "identity")}


def _at_most_asgi_2_3(scope: Scope) -> Scope:
    """From 2.4, Starlette stops listening for a disconnect, and an idle stream could not be stopped."""
    asgi = scope.get("asgi", {})
    if asgi.get("spec_version", "2.0") in ("2.0", "2.1", "2.2", "2.3"):
        return scope
    return {**scope, "asgi": {**asgi, "spec_version": "2.3"}}
