"""All the settings of one guard: its own, and those for each family of models in its file."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from guardmw import checkpoints
from guardmw.settings import (
    NAMES,
    Settings,
    SettingsError,
    Sources,
    matches,
    or_infinity,
    tokenizer_for,
    variable,
)
from guardmw.settings.file import heading
from guardmw.settings.values import advice_on_list
from guardmw.telemetry import logs
from guardmw.violations import Reason


class Profile(NamedTuple):
    """`name` is the glob of its table, or empty for the models that have none."""

    name: str
    settings: Settings


@dataclass(frozen=True)
class Profiles:
    """Loading may block, since it loads the tokenizers."""

    default: Profile
    by_model: tuple[Profile, ...]

    @classmethod
    def load(cls, sources: Sources, keywords: Mapping[str, Any]) -> Self:
        """Raises SettingsError."""
        by_model = []
        tokenizer_for(default := Settings(**sources.merged(keywords)))
        _check_capture_dir(default.capture_dir)
        for glob, table in sources.file.models.items():
            try:
                tokenizer_for(settings := Settings(**sources.merged(keywords, table)))
                if settings.enabled and not default.enabled:
                    raise SettingsError("enabled can only be switched off for a model")
                if or_infinity(settings.max_request_bytes) > or_infinity(default.max_request_bytes):
                    raise SettingsError("max_request_bytes can only be lowered for a model")
            except SettingsError as error:
                raise SettingsError(f"{sources.path}: {heading(glob)}: {error}") from None
            if lifted := _policy_lifted(default, settings):
                detail = f"a client that names such a model escapes {' and '.join(map(variable, lifted))}"
                logs.warning("guardmw.policy_lifted", profile=glob, detail=detail)
            by_model.append(Profile(glob, settings))
        profiles = cls(Profile("", default), tuple(by_model))
        for detail in dict.fromkeys(_unused_globs(profiles)):
            logs.warning("guardmw.unused_glob", detail=detail)
        return profiles

    @property
    def all(self) -> tuple[Profile, ...]:
        return *self.by_model, self.default

    def changes_from(self, before: "Profiles") -> list[str]:
        """The names of the settings that differ, and the headings of the profiles that do."""
        old, new = before.default.settings, self.default.settings
        names = [name for name in NAMES if getattr(old, name) != getattr(new, name)]
        ours, theirs = dict(self.by_model), dict(before.by_model)
        return names + [heading(glob) for glob in ours | theirs if ours.get(glob) != theirs.get(glob)]

    def for_model(self, model: str | None) -> Profile:
        for profile in self.by_model:
            if matches(model or "", profile.name):
                return profile
        return self.default


def _unused_globs(profiles: Profiles) -> Iterator[str]:
    """Why a profile or a rule will not apply. No error, since a model's name may have any character."""
    globs = [profile.name for profile in profiles.by_model]
    for position, glob in enumerate(globs):
        if advice := advice_on_list(glob):
            yield f"{heading(glob)} {advice}"
        for earlier in globs[:position]:
            # Only a `*` stands for all that another glob's wildcard does.
            if matches(glob, earlier) and (set("?[").isdisjoint(earlier) or set("*?[").isdisjoint(glob)):
                yield f"{heading(glob)} never applies; move it above {heading(earlier)}, which matches first"
    for profile in profiles.all:
        for name in ("max_tool_call_bytes", "format"):
            for glob, _ in getattr(profile.settings, name):
                if advice := advice_on_list(glob):
                    yield f"{variable(name)}: {glob} {advice}"


def _policy_lifted(default: Settings, profile: Settings) -> list[str]:
    """The settings of the policy that bind other models, and not those of a profile."""
    if not enforces_policy(default):
        return []
    is_off, allowed = not enforces_policy(profile), profile.allow_tools
    is_wider = allowed is None or not all(
        any(matches(glob, limit) for limit in default.allow_tools or ()) for glob in allowed
    )
    lifted = {
        "deny_tools": is_off,
        "allow_tools": is_off or is_wider,
        "on_call": is_off or profile.on_call != default.on_call,
    }
    return [name for name, is_lifted in lifted.items() if is_lifted and getattr(default, name) is not None]


def enforces_policy(settings: Settings) -> bool:
    return settings.enabled and Reason.TOOL_DENIED not in settings.shadow


def _check_capture_dir(folder: str | None) -> None:
    """It is made when the first capture is saved, which would be late to learn that it cannot be."""
    if folder:
        try:
            path = checkpoints.local_path(folder).absolute()
        except ValueError as error:
            raise SettingsError(f"{variable('capture_dir')}: {error}") from None
        nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise SettingsError(
                f"{variable('capture_dir')}: {nearest} is not a folder that can be written to"
            )
