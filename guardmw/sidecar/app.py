"""The sidecar as an ASGI app: its own routes, and the guard around the proxy."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Self

from starlette.responses import JSONResponse
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from guardmw.asgi.exchange import serve
from guardmw.runtime.engine import Engine
from guardmw.settings import SettingsError, Sources, variable
from guardmw.settings.profiles import Profiles
from guardmw.sidecar import stalls
from guardmw.sidecar.connections import open_session
from guardmw.sidecar.proxy import Proxy, UpstreamBrokeOff
from guardmw.telemetry import logs
from guardmw.telemetry.metrics import metrics_app

# Under a prefix of our own, since model servers have a /health and a /metrics too.
HEALTH_PATH = "/guardmw/health"
READY_PATH = "/guardmw/ready"
METRICS_PATH = "/guardmw/metrics"

_NEEDS_A_RESTART = ("metrics", "max_workers")
_SWEEP_SECONDS = 0.5

Beside = Callable[["Sidecar"], AbstractAsyncContextManager[object]]


@dataclass
class SidecarSources:
    """Where the settings come from, in a form that a worker can be given and can read again."""

    read_environment: Callable[[], dict[str, str]]  # with the env files as they are now
    upstream: str | None  # from the command line
    latest: Sources  # has loaded without an error, so a new worker can start from it whatever the files say

    @classmethod
    def read(cls, read_environment: Callable[[], dict[str, str]], upstream: str | None) -> Self:
        return cls(read_environment, upstream, Sources.read(read_environment()))

    def load(self, sources: Sources | None = None) -> Profiles:
        """Raises SettingsError."""
        profiles = Profiles.load(sources or self.latest, {"upstream": self.upstream or ""})
        if not profiles.default.settings.upstream:
            raise SettingsError(f"name the server to guard, with --upstream URL or {variable('upstream')}")
        return profiles

    def reload(self) -> Profiles | None:
        """Read the files again. If that fails, it is logged and nothing has changed."""
        try:
            sources = Sources.read(self.read_environment())
            profiles, self.latest = self.load(sources), sources
        except Exception as error:  # a hook's module may raise anything
            logs.error("guardmw.reload_failed", detail=f"{error}; the old settings stay")
            return None
        return profiles


class Sidecar:
    """One worker's app. `beside` gives a context that is open while it serves."""

    def __init__(self, sources: SidecarSources, beside: Beside = nullcontext) -> None:
        self.is_draining = False
        self._sources = sources
        self._beside = beside
        self._reloading = asyncio.Lock()
        self.engine = Engine(sources.load())
        self._lifespan = Router(lifespan=self._serving)
        self._own_routes: dict[str, ASGIApp] = {
            HEALTH_PATH: JSONResponse({"status": "ok"}),
            READY_PATH: self._say_if_ready,
        }

    @asynccontextmanager
    async def _serving(self, app: object) -> AsyncIterator[None]:
        if self.engine.settings.metrics:
            self._own_routes[METRICS_PATH] = metrics_app()
        async with open_session() as self._session, self._beside(self):
            self._point_at_upstream()
            sweeper = asyncio.create_task(self._sweep())
            try:
                yield
            finally:
                sweeper.cancel()

    def _point_at_upstream(self) -> None:
        engine = self.engine
        assert engine.settings.upstream
        self._proxy = Proxy(engine.settings.upstream, engine.routes, self._session, engine.metrics)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            timeouts = [stalls.patience_under(profile.settings) for profile in self.engine.profiles.all]
            if any(timeouts):  # a little longer than the guard waits, so that it logs the trip
                patience = max(filter(None, timeouts)) + _SWEEP_SECONDS
                stalls.drop_stalled_connections(patience, self.is_draining)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif own_route := self._own_routes.get(scope["path"]):
            await own_route(scope, receive, send)
        else:
            patience = stalls.patience_under(self.engine.settings)
            try:
                await stalls.with_upload_timer(
                    partial(serve, self.engine, self._forward), patience, scope, receive, send
                )
            except UpstreamBrokeOff:
                stalls.break_connection(send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._proxy(scope, receive, send)

    async def _say_if_ready(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_ready = await self._proxy.is_ready()
        status = {"status": "ready" if is_ready else "upstream_unavailable"}
        await JSONResponse(status, 200 if is_ready else 503)(scope, receive, send)

    async def reload(self) -> None:
        """New requests get what the files say now. Those under way keep what they have."""
        async with self._reloading:
            if profiles := await asyncio.to_thread(self._sources.reload):
                changed = profiles.changes_from(self.engine.profiles)
                self.engine.use(profiles)
                self._point_at_upstream()
                logs.warning("guardmw.reloaded", changed=changed, detail=_waiting_for_a_restart(changed))


def _waiting_for_a_restart(changed: list[str]) -> str | None:
    names = [variable(name) for name in _NEEDS_A_RESTART if name in changed]
    return f"a change to {' and '.join(names)} takes effect at the next start" if names else None
