"""Where the sidecar's settings come from, in a form that a worker can be given and can read again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from guardmw.settings import SettingsError, Sources, variable
from guardmw.settings.profiles import Profiles


@dataclass
class SidecarSources:
    """`latest` has been loaded without an error, so a new worker can start from it whatever the files say."""

    read_environment: Callable[[], dict[str, str]]  # with the env files as they are now
    upstream: str | None  # from the command line
    latest: Sources

    @classmethod
    def read(cls, read_environment: Callable[[], dict[str, str]], upstream: str | None) -> Self:
        return cls(read_environment, upstream, Sources.read(read_environment()))

    def load(self, sources: Sources | None = None) -> Profiles:
        """Raises SettingsError."""
        profiles = Profiles.load(sources or self.latest, {"upstream": self.upstream or ""})
        if not profiles.default.settings.upstream:
            raise SettingsError(f"name the server to guard, with --upstream URL or {variable('upstream')}")
        return profiles

    def reload(self) -> Profiles:
        """Read the files again. If that raises, nothing has changed."""
        sources = Sources.read(self.read_environment())
        profiles, self.latest = self.load(sources), sources
        return profiles
