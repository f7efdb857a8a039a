"""One HTTP request to an ASGI app: it is routed, read and admitted, and then given to a `Responder`."""

import anyio
from anyio.abc import TaskGroup
from starlette.types import ASGIApp, Receive, Scope, Send

from guardmw.asgi.client import as_message
from guardmw.asgi.request import RequestReader
from guardmw.asgi.responder import Responder
from guardmw.asgi.unguarded import Sniffer
from guardmw.core.admission import Admission
from guardmw.dialects.base import Dialect
from guardmw.request import Request
from guardmw.runtime.captures.capture import Capture
from guardmw.runtime.engine import Engine
from guardmw.runtime.reporter import Reporter
from guardmw.settings import shadows_all, with_denials_of
from guardmw.violations import UnguardedCause, Violation

REQUEST_ID_KEY = "guardmw.request_id"  # in the scope of a guarded request


async def serve(engine: Engine, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    dialect = engine.dialect_for(scope["method"], scope["path"])
    if dialect is None:
        if engine.watches(scope["method"], scope["path"]):
            send = Sniffer(engine.unguarded, scope["path"], UnguardedCause.UNKNOWN_ROUTE).watching(send)
        return await app(scope, receive, send)
    error: Exception | None = None
    async with anyio.create_task_group() as tasks:
        try:
            error = await _guard(engine, app, dialect, scope, receive, send, tasks)
        except Exception as raised:
            error = raised
    if error:
        try:
            raise error  # out here, where the task group cannot wrap it
        finally:
            del error


async def _guard(
    engine: Engine,
    app: ASGIApp,
    dialect: Dialect,
    scope: Scope,
    receive: Receive,
    send: Send,
    tasks: TaskGroup,
) -> Exception | None:
    path, headers, threads = scope["path"], scope["headers"], engine.workers.threads
    reporter = Reporter(
        path,
        headers,
        dialect.name,
        engine.settings,
        metrics=engine.metrics,
        unguarded=engine.unguarded,
        threads=threads,
        tasks=tasks,
    )
    reader = RequestReader(scope, receive, engine.budget, threads)
    admission = Admission(dialect, path, headers, engine.settings, lambda: reporter.request_id)
    request, refusal = None, None
    try:
        request = await _admit(engine, dialect, admission, reader, reporter)
    except Violation as violation:
        refusal = admission.refuse(violation)
    finally:
        reader.free()
    for report in admission.reports:
        reporter.report(report)
    if not (request or admission.reports) and reporter.settings.enabled:
        send = Sniffer(engine.unguarded, path, UnguardedCause.UNKNOWN_REQUEST).watching(send)
    del admission  # frees our copy of the body

    if refusal:
        for output in refusal:
            await send(as_message(output, {}))
    elif request is None:
        await app(scope, reader.receive, send)
    else:
        if not shadows_all(reporter.settings):  # or the sidecar would add a header
            reader.scope[REQUEST_ID_KEY] = reporter.request_id
            reader.ask_for_no_compression()
        inner_scope = _at_most_asgi_2_3(reader.scope)
        responder = Responder(
            app, inner_scope, dialect, request, reader, send, reporter=reporter, engine=engine, tasks=tasks
        )
        return await _respond(engine, responder, reporter, dialect, scope)
    return None


async def _admit(
    engine: Engine, dialect: Dialect, admission: Admission, reader: RequestReader, reporter: Reporter
) -> Request | None:
    """Read the request and settle its settings. None: leave it alone."""
    if dialect.reads_request and not await reader.collect(admission):
        return None
    request = await reader.read(admission)
    if request is None:
        return None
    profile = engine.profiles.for_model(request.model)
    reporter.model, reporter.metrics = request.model, engine.metrics.for_profile(profile.name)
    settings = profile.settings
    for other in engine.profiles.by_model if request.is_assumed else ():  # the request may be for any model
        settings = with_denials_of(other.settings, settings)
    reporter.settings = settings = await engine.choose_settings(reader.scope, request.model, settings)
    if not settings.enabled:
        return None
    await reader.admit(admission, request, settings)
    if folder := engine.captures:
        reporter.capture = Capture(folder, await reader.body_for_capture(admission))
    return request


async def _respond(
    engine: Engine, responder: Responder, reporter: Reporter, dialect: Dialect, scope: Scope
) -> Exception | None:
    reporter.metrics.reply_began()
    engine.interrupters.add(responder.interrupt)
    try:
        error = await responder.run()
        if reporter.capture:
            context = reporter.context() | {"dialect": dialect.name + dialect.option}
            await reporter.capture.save(engine.workers.threads, context)
        return error
    finally:
        engine.interrupters.discard(responder.interrupt)
        if reporter.capture:
            reporter.capture.free()
        reply = responder.reply
        reporter.metrics.reply_ended(dialect.name, reply.parse_seconds, not reply.passed_unguarded)
        # Outer middleware reads what the router leaves in the scope, such as the route.
        if (inner := responder.scope) is not scope:
            scope.update({key: value for key, value in inner.items() if key not in ("asgi", "headers")})


def _at_most_asgi_2_3(scope: Scope) -> Scope:
    """From 2.4, Starlette stops listening for a disconnect, and an idle stream could not be stopped."""
    asgi = scope.get("asgi", {})
    if asgi.get("spec_version", "2.0") in ("2.0", "2.1", "2.2", "2.3"):
        return scope
    return {**scope, "asgi": {**asgi, "spec_version": "2.3"}}
