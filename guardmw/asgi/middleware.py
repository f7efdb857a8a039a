"""The middleware: it holds the settings, and hands each request of ours to a responder."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from guardmw import logs, vllm
from guardmw.asgi.intake import Intake
from guardmw.asgi.messages import refusal
from guardmw.asgi.reporter import OnTrip, Reporter
from guardmw.asgi.responder import Responder
from guardmw.asgi.shared import Shared
from guardmw.dialects.codec import Dialect
from guardmw.dialects.routes import Routes
from guardmw.parts import Request
from guardmw.settings import Settings, SettingsError, only_watches, tokenizer_for
from guardmw.trips import Breach, Reason

SettingsFor = Callable[[Scope, str | None], Settings | Awaitable[Settings | None] | None]


class GuardMiddleware:
    """Parses, bounds and safely ends the replies of a language model.

    Keywords are the settings' names in lower case, and win over the `GUARDMW_` variables.
    `on_trip(trip)` hears of each trip. `settings_for(scope, model)` may return other `Settings` for a
    request, or None. Either may be sync or async.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        on_trip: OnTrip | None = None,
        settings_for: SettingsFor | None = None,
        **settings: Any,
    ) -> None:
        self.app = app
        self._on_trip = on_trip
        self._settings_for = settings_for
        self._error: SettingsError | None = None
        try:
            self._configure(Settings.from_env(**settings))
        except SettingsError as error:
            # Starlette builds middleware on the first call, which is the lifespan's. There uvicorn
            # takes an exception for "lifespan unsupported" and starts anyway.
            if not _in_event_loop():
                raise
            logs.error("guardmw.bad_settings", detail=str(error))
            self._error = error

    def _configure(self, settings: Settings) -> None:
        for name, callback in (("on_trip", self._on_trip), ("settings_for", self._settings_for)):
            if callback is not None and not callable(callback):
                raise SettingsError(f"{name}={callback!r}: expected a function")
        tokenizer_for(settings)
        self._settings = settings
        self._routes = Routes(settings.routes)
        self._shared = Shared(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" and not self._error:
            try:
                vllm.check_start_up(scope, self._settings)
            except SettingsError as conflict:
                self._error = conflict
        if self._error:
            return await _refuse_to_run(self._error, scope, receive, send)
        dialect = self._routes.match(scope["path"]) if scope["type"] == "http" else None
        if not (dialect and self._settings.enabled) or (dialect.members and scope["method"] != "POST"):
            return await self.app(scope, receive, send)
        async with anyio.create_task_group() as errands:
            try:
                error = await self._guard(dialect, scope, receive, send, errands)
            except Exception as raised:
                error = raised
        if error:
            try:
                raise error  # out here, where the task group cannot wrap it
            finally:
                del error

    async def _guard(
        self, dialect: Dialect, scope: Scope, receive: Receive, send: Send, errands: TaskGroup
    ) -> Exception | None:
        shared = self._shared
        reporter = Reporter(scope, dialect.name, self._settings, shared, self._on_trip, errands)
        intake = Intake(scope, receive, dialect, shared)
        try:
            request = await self._admit(intake, reporter)
        except Breach as breach:
            request = None
            reporter.report(breach.with_traceback(None))  # whose frames hold the request
            if reporter.enforces(breach.reason):
                status = 413 if breach.reason in (Reason.REQUEST_BYTES, Reason.HELD_BYTES) else 400
                for message in refusal(dialect, breach, status):
                    await send(message)
                return None
        finally:
            intake.release()
        if request is None:
            await self.app(scope, intake.receive, send)
            return None
        inner = _at_most_asgi_2_3(intake.scope)
        try:
            responder = Responder(shared, dialect, request, reporter, intake.receive, send)
            return await responder.run(self.app, inner)
        finally:
            # Outer middleware reads what the router leaves in the scope, such as the route.
            scope.update({key: value for key, value in inner.items() if key not in ("asgi", "headers")})

    async def _admit(self, intake: Intake, reporter: Reporter) -> Request | None:
        """Read the request and settle its settings. None: leave it alone. Raises a Breach to refuse it."""
        request = await intake.read(self._settings.max_request_bytes)
        if request is None:
            return None
        reporter.model = request.model
        reporter.settings = settings = await self._choose_settings(intake.scope, request.model)
        if not settings.enabled:
            return None
        if settings.max_request_bytes and intake.size > settings.max_request_bytes:
            raise Breach(Reason.REQUEST_BYTES, settings.max_request_bytes, intake.size)
        await intake.count_prompt(request, settings)
        if settings.max_prompt_tokens and (request.prompt_tokens or 0) > settings.max_prompt_tokens:
            breach = Breach(Reason.PROMPT_TOKENS, settings.max_prompt_tokens, request.prompt_tokens)
            if reporter.enforces(breach.reason):
                raise breach
            reporter.report(breach)
        if settings.backend and not (
            only_watches(settings) or vllm.keeps_parsing(intake.scope, intake._body)
        ):
            await intake.adapt_to_backend(request, settings)
        intake.check_eviction()
        return request

    async def _choose_settings(self, scope: Scope, model: str | None) -> Settings:
        chosen = self._settings_for(scope, model) if self._settings_for else None
        if inspect.isawaitable(chosen):
            chosen = await chosen
        if not isinstance(chosen, Settings | None):
            raise TypeError(f"settings_for must return Settings or None, not {type(chosen).__name__}")
        return chosen or self._settings


def _in_event_loop() -> bool:
    try:
        anyio.current_time()
    except RuntimeError:
        return False
    return True


def _at_most_asgi_2_3(scope: Scope) -> Scope:
    """From 2.4, Starlette stops listening for a disconnect, and an idle stream could not be stopped."""
    asgi = scope.get("asgi", {})
    if tuple(map(int, asgi.get("spec_version", "2.0").split("."))) <= (2, 3):
        return scope
    return {**scope, "asgi": {**asgi, "spec_version": "2.3"}}


async def _refuse_to_run(error: SettingsError, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.failed", "message": f"guardmw: {error}"})
    elif scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1011})
    else:  # a server that runs no lifespan, or an app mounted in another
        await PlainTextResponse("guardmw has a bad setting; see the server's log", 500)(scope, receive, send)
