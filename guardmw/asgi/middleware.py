"""The middleware: it holds the settings, and hands each request of ours to a responder."""

import inspect
import os
from typing import Any

import anyio
from anyio.abc import TaskGroup
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from guardmw import logs, metrics
from guardmw.asgi import vllm
from guardmw.asgi.client import as_message
from guardmw.asgi.request import RequestReader
from guardmw.asgi.responder import Responder
from guardmw.asgi.unguarded import Sniffer
from guardmw.captures.capture import Capture
from guardmw.captures.folder import CaptureFolder
from guardmw.core.admission import Admission
from guardmw.core.budget import MemoryBudget
from guardmw.dialects.base import Dialect
from guardmw.dialects.routes import Routes, is_below_a_route
from guardmw.reporter import Reporter, UnguardedLog
from guardmw.request import Request
from guardmw.settings import (
    Settings,
    SettingsError,
    Sources,
    or_infinity,
    shadows_all,
    variable,
    with_denials_of,
    with_policy_of,
)
from guardmw.settings.profiles import Profiles
from guardmw.violations import Unguarded, UnguardedCause, Violation
from guardmw.workers.runner import Workers

REQUEST_ID_KEY = "guardmw.request_id"  # in the scope of a guarded request


class GuardMiddleware:
    """Parses, bounds and safely ends the replies of a language model.

    Keywords are the settings' names in lower case, and win over the `GUARDMW_` variables.
    `on_trip(trip)` hears of each trip. `settings_for(scope, model)` may return other `Settings` for a
    request, or None. `on_call(call)` may allow, deny or change each call. Each may be sync or async.
    """

    def __init__(self, app: ASGIApp, **settings: Any) -> None:
        self.app = app
        self._error: SettingsError | None = None
        self._responders: set[Responder] = set()
        try:
            self._start(self._load_profiles(settings))
        except SettingsError as error:
            # Starlette builds middleware on the first call, which is the lifespan's. There uvicorn
            # takes an exception for "lifespan unsupported" and starts anyway.
            if not _in_event_loop():
                raise
            logs.error("guardmw.bad_settings", detail=str(error))
            self._error = error

    def _load_profiles(self, keywords: dict[str, Any]) -> Profiles:
        return Profiles.load(Sources.read(os.environ, keywords), keywords)

    def _start(self, profiles: Profiles) -> None:
        settings = profiles.default.settings
        try:
            self._metrics = metrics.prometheus() if settings.metrics else metrics.Metrics()
        except ImportError as error:
            raise SettingsError(f"{variable('metrics')}: {error}") from None
        self._budget = MemoryBudget(settings.max_held_bytes, self._metrics.held_changed)
        self._workers = Workers(settings.max_workers, self._metrics)
        self._unguarded = UnguardedLog(self._metrics)
        self._use(profiles)

    def _use(self, profiles: Profiles) -> None:
        """Take the settings that may change while the middleware runs."""
        self._profiles, self._settings = profiles, profiles.default.settings
        self._routes = Routes(self._settings.routes)
        self._budget.limit = or_infinity(self._settings.max_held_bytes)
        folder = self._settings.capture_dir
        self._captures = CaptureFolder(folder, self._settings.max_capture_bytes) if folder else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" and not self._error:
            try:
                vllm.check_start_up(scope, self._settings)
            except SettingsError as conflict:
                self._error = conflict
        if self._error:
            return await _refuse_to_run(self._error, scope, receive, send)
        if scope["type"] != "http" or not self._settings.enabled:
            return await self.app(scope, receive, send)
        dialect = self._dialect_for(scope["method"], scope["path"])
        if dialect is None:
            if self._is_worth_watching(scope["method"], scope["path"]):
                send = self._sniffer(scope["path"], UnguardedCause.UNKNOWN_ROUTE).watching(send)
            return await self.app(scope, receive, send)
        error: Exception | None = None
        async with anyio.create_task_group() as tasks:
            try:
                error = await self._guard(dialect, scope, receive, send, tasks)
            except Exception as raised:
                error = raised
        if error:
            try:
                raise error  # out here, where the task group cannot wrap it
            finally:
                del error

    def _dialect_for(self, method: str, path: str) -> Dialect | None:
        route = self._routes.match(path)
        dialect = route.dialect if route else None
        return dialect if dialect and (method == "POST" or not dialect.reads_request) else None

    def _is_worth_watching(self, method: str, path: str) -> bool:
        """Whether the operator would want to hear of a model's reply on a route that is not guarded."""
        return method == "POST" and not (self._routes.match(path) or is_below_a_route(path))

    def _sniffer(self, path: str, cause: UnguardedCause) -> Sniffer:
        return Sniffer(lambda dialect: self._unguarded.report(path, Unguarded(cause, dialect)))

    async def _guard(
        self, dialect: Dialect, scope: Scope, receive: Receive, send: Send, tasks: TaskGroup
    ) -> Exception | None:
        threads = self._workers.threads
        reporter = Reporter(
            scope["path"],
            scope["headers"],
            dialect.name,
            self._settings,
            metrics=self._metrics,
            unguarded=self._unguarded,
            on_trip=self._settings.on_trip,
            threads=threads,
            tasks=tasks,
        )
        reader = RequestReader(scope, receive, self._budget, threads)
        admission = Admission(
            dialect, scope["path"], scope["headers"], self._settings, lambda: reporter.request_id
        )
        request, refusal = None, None
        try:
            request = await self._admit(dialect, admission, reader, reporter)
        except Violation as violation:
            refusal = admission.refuse(violation)
        finally:
            reader.free()
        for report in admission.reports:
            reporter.report(report)
        if not (request or admission.reports) and reporter.settings.enabled:
            send = self._sniffer(scope["path"], UnguardedCause.UNKNOWN_REQUEST).watching(send)
        del admission  # and with it our copy of the body

        if refusal:
            for output in refusal:
                await send(as_message(output, {}))
        elif request is None:
            await self.app(scope, reader.receive, send)
        else:
            if not shadows_all(reporter.settings):  # or the sidecar would add a header
                reader.scope[REQUEST_ID_KEY] = reporter.request_id
                reader.ask_for_no_compression()
            responder = Responder(
                self.app,
                _at_most_asgi_2_3(reader.scope),
                dialect,
                request,
                reader,
                send,
                reporter=reporter,
                budget=self._budget,
                workers=self._workers,
                tasks=tasks,
            )
            return await self._respond(responder, reporter, dialect, scope)
        return None

    async def _admit(
        self, dialect: Dialect, admission: Admission, reader: RequestReader, reporter: Reporter
    ) -> Request | None:
        """Read the request and settle its settings. None: leave it alone."""
        if dialect.reads_request and not await reader.collect(admission):
            return None
        request = await reader.read(admission)
        if request is None:
            return None
        profile = self._profiles.for_model(request.model)
        reporter.model, reporter.metrics = request.model, self._metrics.for_profile(profile.name)
        settings = profile.settings
        for other in self._profiles.by_model if request.is_assumed else ():  # it may be for any model
            settings = with_denials_of(other.settings, settings)
        reporter.settings = settings = await self._choose_settings(reader.scope, request.model, settings)
        if not settings.enabled:
            return None
        await reader.admit(admission, request, settings)
        if folder := self._captures:
            reporter.capture = Capture(folder, await reader.body_for_capture(admission))
        return request

    async def _respond(
        self, responder: Responder, reporter: Reporter, dialect: Dialect, scope: Scope
    ) -> Exception | None:
        reporter.metrics.reply_began()
        self._responders.add(responder)
        try:
            error = await responder.run()
            if reporter.capture:
                context = reporter.context() | {"dialect": dialect.name + dialect.option}
                await reporter.capture.save(self._workers.threads, context)
            return error
        finally:
            self._responders.discard(responder)
            if reporter.capture:
                reporter.capture.free()
            reply = responder.reply
            reporter.metrics.reply_ended(dialect.name, reply.parse_seconds, not reply.passed_unguarded)
            # Outer middleware reads what the router leaves in the scope, such as the route.
            if (inner := responder.scope) is not scope:
                scope.update({key: value for key, value in inner.items() if key not in ("asgi", "headers")})

    async def _choose_settings(self, scope: Scope, model: str | None, by_profile: Settings) -> Settings:
        if self._settings.settings_for is None:
            return by_profile
        chosen = self._settings.settings_for(scope, model)
        if inspect.isawaitable(chosen):
            chosen = await chosen
        if not isinstance(chosen, Settings | None):
            raise TypeError(f"settings_for must return Settings or None, not {type(chosen).__name__}")
        return with_policy_of(by_profile, chosen) if chosen else by_profile


def _in_event_loop() -> bool:
    try:
        anyio.current_time()
    except RuntimeError:
        return False
    return True


def _at_most_asgi_2_3(scope: Scope) -> Scope:
    """From 2.4, Starlette stops listening for a disconnect, and an idle stream could not be stopped."""
    asgi = scope.get("asgi", {})
    if asgi.get("spec_version", "2.0") in ("2.0", "2.1", "2.2", "2.3"):
        return scope
    return {**scope, "asgi": {**asgi, "spec_version": "2.3"}}


async def _refuse_to_run(error: SettingsError, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.failed", "message": f"guardmw: {error}"})
        raise error  # as Starlette does. Its TestClient would otherwise wait for a shutdown for good
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1011})
    else:  # a server that runs no lifespan, or an app mounted in another
        await PlainTextResponse("guardmw has a bad setting; see the server's log", 500)(scope, receive, send)
