"""What all the requests of one guard share."""

import inspect
from collections.abc import Callable, MutableMapping
from threading import RLock
from typing import Any

from guardmw.core.limits.budget import MemoryBudget
from guardmw.dialects.base import Dialect
from guardmw.dialects.routes import Routes, is_below_a_route
from guardmw.request import Request
from guardmw.runtime.captures.folder import CaptureFolder
from guardmw.runtime.reporter import UnguardedLog
from guardmw.runtime.unguarded import Sniffer
from guardmw.runtime.workers.runner import Workers
from guardmw.settings import Settings, SettingsError, or_infinity, variable, with_denials_of, with_policy_of
from guardmw.settings.profiles import Profiles
from guardmw.telemetry import metrics
from guardmw.violations import Reason, UnguardedCause, Violation


class Engine:
    """The settings, routes, memory budget and workers. Each shell holds one. Raises `SettingsError`."""

    def __init__(self, profiles: Profiles) -> None:
        settings = profiles.default.settings
        try:
            self.metrics = metrics.prometheus() if settings.metrics else metrics.Metrics()
        except ImportError as error:
            raise SettingsError(f"{variable('metrics')}: {error}") from None
        self.budget, self.workers = self.new_budget(settings), self.new_workers(settings)
        self.unguarded = UnguardedLog(self.metrics)
        self.interrupters: set[Callable[[Violation], None]] = set()  # one for each reply under way
        self.use(profiles)

    def new_budget(self, settings: Settings) -> MemoryBudget:
        # The lock is reentrant because a holder that is evicted gives up its share at once.
        return MemoryBudget(settings.max_held_bytes, self.metrics.held_changed, RLock())

    def new_workers(self, settings: Settings) -> Workers:
        return Workers(settings.max_workers, self.metrics)

    def use(self, profiles: Profiles) -> None:
        """Take the settings that a reload may change. Requests under way keep theirs."""
        self.profiles, self.settings = profiles, profiles.default.settings
        self.routes = Routes(self.settings.routes)
        self.budget.limit = or_infinity(self.settings.max_held_bytes)
        folder = self.settings.capture_dir
        self.captures = CaptureFolder(folder, self.settings.max_capture_bytes) if folder else None

    def dialect_for(self, method: str, path: str) -> Dialect | None:
        """None if the request is not to be guarded."""
        route = self.routes.match(path) if self.settings.enabled else None
        dialect = route.dialect if route else None
        return dialect if dialect and (method == "POST" or not dialect.reads_request) else None

    def sniffer_for(self, method: str, path: str) -> Sniffer | None:
        """For a request that is not guarded, if the operator would want to hear of a model's reply to it."""
        if method != "POST" or not self.settings.enabled or self.routes.match(path) or is_below_a_route(path):
            return None
        return Sniffer(self.unguarded, path, UnguardedCause.UNKNOWN_ROUTE)

    async def choose_settings(self, scope: MutableMapping[str, Any], request: Request) -> Settings:
        by_profile = self.profiles.for_model(request.model).settings
        for other in self.profiles.by_model if request.is_assumed else ():  # it may be for any model
            by_profile = with_denials_of(other.settings, by_profile)
        if self.settings.settings_for is None:
            return by_profile
        chosen = self.settings.settings_for(scope, request.model)
        if inspect.isawaitable(chosen):
            chosen = await chosen
        if not isinstance(chosen, Settings | None):
            raise TypeError(f"settings_for must return Settings or None, not {type(chosen).__name__}")
        return with_policy_of(by_profile, chosen) if chosen else by_profile

    def end_replies(self) -> None:
        for interrupt in self.interrupters.copy():
            interrupt(Violation(Reason.SHUTDOWN))
