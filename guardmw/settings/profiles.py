"""All the settings of one guard: its own, and those for each family of models in its file."""

import os
from collections.abc import Mapping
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
        given, by_model = sources.merged(keywords), []
        tokenizer_for(default := Settings(**given))
        _check_capture_dir(default.capture_dir)
        for glob, table in sources.file.models.items():
            try:
                tokenizer_for(settings := Settings(**given | table))
                if settings.enabled and not default.enabled:
                    raise SettingsError("enabled can only be switched off for a model")
                if or_infinity(settings.max_request_bytes) > or_infinity(default.max_request_bytes):
                    raise SettingsError("max_request_bytes can only be lowered for a model")
            except SettingsError as error:
                raise SettingsError(f"{sources.path}: {heading(glob)}: {error}") from None
            by_model.append(Profile(glob, settings))
        return cls(Profile("", default), tuple(by_model))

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
