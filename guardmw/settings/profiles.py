"""All the settings of one guard: its own, and those for each family of models in its file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from guardmw.settings import Settings, SettingsError, Sources, matches, tokenizer_for, variable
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
                if settings.enabled and not default.enabled and "enabled" in table:
                    raise SettingsError("enabled can only be switched off for a model")
            except SettingsError as error:
                raise SettingsError(f"{sources.path}: {heading(glob)}: {error}") from None
            by_model.append(Profile(glob, settings))
        return cls(Profile("", default), tuple(by_model))

    @property
    def all(self) -> tuple[Profile, ...]:
        return *self.by_model, self.default

    def for_model(self, model: str | None) -> Profile:
        for profile in self.by_model:
            if matches(model or "", profile.name):
                return profile
        return self.default


def _check_capture_dir(folder: str | None) -> None:
    """It is made when the first capture is saved, which would be late to learn that it cannot be."""
    if folder:
        path = Path(folder).expanduser().absolute()
        nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise SettingsError(
                f"{variable('capture_dir')}: {nearest} is not a folder that can be written to"
            )
