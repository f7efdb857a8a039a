"""The middleware: it starts an engine, and puts that in front of each HTTP request."""

import os
from typing import Any

import anyio
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from guardmw.asgi import vllm
from guardmw.asgi.exchange import serve
from guardmw.runtime.engine import Engine
from guardmw.settings import SettingsError, Sources
from guardmw.settings.profiles import Profiles
from guardmw.telemetry import logs
from guardmw.violations import Unguarded, UnguardedCause


class GuardMiddleware:
    """Parses, bounds and safely ends the replies of a language model.

    Keywords are the settings' names in lower case, and win over the `GUARDMW_` variables.
    `on_trip(trip)` hears of each trip. `settings_for(scope, model)` may return other `Settings` for a
    request, or None. `on_call(call)` may allow, deny or change each call. Each may be sync or async.
    """

    def __init__(self, app: ASGIApp, **settings: Any) -> None:
        self.app = app
        self._error: SettingsError | None = None
        try:
            self._engine = Engine(Profiles.load(Sources.read(os.environ, settings), settings))
        except SettingsError as error:
            # Starlette builds middleware on the first call, which is the lifespan's. There uvicorn
            # takes an exception for "lifespan unsupported" and starts anyway.
            if not _in_event_loop():
                raise
            logs.error("guardmw.bad_settings", detail=str(error))
            self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" and not self._error:
            try:
                vllm.check_start_up(scope, self._engine.settings)
            except SettingsError as conflict:
                self._error = conflict
        if self._error:
            await _refuse_to_run(self._error, scope, receive, send)
        elif scope["type"] == "http":
            await serve(self._engine, self.app, scope, receive, send)
        else:
            if scope["type"] == "websocket":
                _notice_websocket(self._engine, scope["path"])
            await self.app(scope, receive, send)


def _notice_websocket(engine: Engine, path: str) -> None:
    """Of the dialects, only Responses has a WebSocket form. A chat app's `/messages` is no model's."""
    dialect = engine.dialect_for("POST", path)
    if dialect and dialect.name == "responses":
        hint = "Responses over a WebSocket cannot be guarded; have the client use HTTP"
        engine.unguarded.report(path, Unguarded(UnguardedCause.UNKNOWN_REQUEST, hint=hint))


def _in_event_loop() -> bool:
    try:
        anyio.current_time()
    except RuntimeError:
        return False
    return True


async def _refuse_to_run(error: SettingsError, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.failed", "message": f"guardmw: {error}"})
        raise error  # as Starlette does. Its TestClient would otherwise wait for a shutdown for good
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1011})
    else:  # a server that runs no lifespan, or an app mounted in another
        await PlainTextResponse("guardmw has a bad setting; see the server's log", 500)(scope, receive, send)
