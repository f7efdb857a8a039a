"""The engine of one guard in a client, and of several that stand one inside another."""

import os
from collections.abc import Callable, MutableMapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from guardmw.dialects.base import Dialect
from guardmw.hook import ToolCall
from guardmw.request import Request
from guardmw.runtime.engine import Engine
from guardmw.runtime.workers.callbacks import call_back
from guardmw.runtime.workers.threads import Work
from guardmw.settings import Settings, Sources, with_denials_of, with_hook
from guardmw.settings.profiles import Profiles, enforces_policy
from guardmw.violations import Trip

# An inner guard takes none of these from an outer one, because `choose_settings` applies each one's policy.
_NOT_INHERITED = ("allow_tools", "deny_tools", "on_call", "shadow", "settings_for", "config")

_shared: dict[tuple[object, ...], Any] = {}  # budgets and workers, by process and size


class ClientEngine(Engine):
    """The engine of one `instrument` call or transport. Two are equal if given the same settings."""

    def __init__(self, keywords: dict[str, Any], sources: Sources | None = None) -> None:
        self.keywords, self.sources = keywords, sources or Sources.read(os.environ, keywords)
        self.combined: _Combined | None = None  # a cache: this engine with its latest outer ones
        # The reader is the program itself, which may rightly pause in mid-stream for as long as it likes.
        super().__init__(Profiles.load(self.sources, {"send_timeout": None} | self.sources.merged(keywords)))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, ClientEngine)
            and (self.keywords, self.sources) == (other.keywords, other.sources)
        )

    def share_with_process(self) -> None:
        """Share a budget and workers with all engines that have the same limits. A fork gets new ones."""
        process, settings = (os.getpid(), self.settings.metrics), self.settings
        budget, workers = (
            ("budget", settings.max_held_bytes, process),
            ("workers", settings.max_workers, process),
        )
        self.budget = _shared.get(budget) or _shared.setdefault(budget, self.new_budget(settings))
        self.workers = _shared.get(workers) or _shared.setdefault(workers, self.new_workers(settings))


def combine(engines: list[ClientEngine]) -> ClientEngine:
    """One engine that does the work of all these. The last is the innermost."""
    *outer, inner = [engine for at, engine in enumerate(engines, 1) if engine not in engines[at:]]
    if not outer:
        return inner
    combined = inner.combined
    if not (combined and combined.outer == outer):
        combined = inner.combined = _Combined(outer, inner)
    return combined


class _Combined(ClientEngine):
    """The innermost guard that gives a keyword decides it, but a call must pass the policy of each."""

    def __init__(self, outer: list[ClientEngine], inner: ClientEngine) -> None:
        self.outer, self._all = outer, [inner, *outer[::-1]]
        given = {name: value for engine in outer for name, value in engine.keywords.items()}
        keywords = {name: given[name] for name in given.keys() - _NOT_INHERITED} | inner.keywords
        self._listeners = [engine.settings.on_trip for engine in self._all if engine.settings.on_trip]
        if len(self._listeners) > 1:
            keywords["on_trip"] = self._tell_each
        super().__init__(keywords, inner.sources)

    def dialect_for(self, method: str, path: str) -> Dialect | None:
        return next(filter(None, (engine.dialect_for(method, path) for engine in self._all)), None)

    async def choose_settings(self, scope: MutableMapping[str, Any], request: Request) -> Settings:
        settings = await super().choose_settings(scope, request)
        hooks = [settings.on_call]
        for engine in self._all[1:]:
            outer = await engine.choose_settings(scope, request)
            has_policy = outer.deny_tools or outer.allow_tools is not None or outer.on_call
            if not (enforces_policy(outer) and (has_policy or not settings.enabled)):
                continue
            if not enforces_policy(settings):  # the inner guard is off or in shadow, so the outer one decides
                settings, hooks = outer, []
            elif outer.allow_tools is not None:
                request.outer_allow_tools.append(outer.allow_tools)
            if outer.on_call and settings.release == "stream":  # the hook must see a call before it goes out
                settings = replace(settings, release=outer.release)
            settings = with_denials_of(outer, settings)
            hooks.append(outer.on_call)
        distinct = [hook for at, hook in enumerate(hooks) if hook and hook not in hooks[:at]]
        return with_hook(settings, self._in_turn(distinct) if distinct[1:] else next(iter(distinct), None))

    def _in_turn(self, hooks: list[Callable[..., Any]]) -> Callable[..., Any]:
        async def ask_each(call: ToolCall) -> object:
            for hook in hooks:  # each gets a copy, since only a change that a hook returns counts
                answer = await call_back(self.workers.threads, Work.HOOK, hook, deepcopy(call))
                if isinstance(answer, ToolCall):
                    call = answer
                elif answer is not None:
                    return answer
            return call

        return ask_each

    async def _tell_each(self, trip: Trip) -> None:
        for at, listener in enumerate(self._listeners):
            if listener not in self._listeners[:at]:
                await call_back(self.workers.threads, Work.CALLBACK, listener, trip)
