"""The declared tools, as a parser asks about them."""

from collections.abc import Mapping
from typing import Any

from guardmw.parsers.parameters import Budget, Parameters
from guardmw.parsers.repair.names import DeclaredNames


class Tools:
    """Each tool's parameters, by its name. A schema is read only once a call needs it."""

    __slots__ = ("_budget", "_by_name", "_declared_names", "_schemas")

    def __init__(self, schemas: Mapping[str, Any], repairs_names: bool) -> None:
        self._schemas = schemas
        self._declared_names = DeclaredNames(schemas) if repairs_names else None
        self._budget = Budget()
        self._by_name: dict[str, Parameters] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._schemas

    def __len__(self) -> int:
        return len(self._schemas)

    def declared_name(self, name: str) -> str | None:
        """The tool that this name stands for, if any."""
        if name in self._schemas:
            return name
        return self._declared_names.meant_by(name) if self._declared_names else None

    def any_name_starts_with(self, text: str) -> bool:
        return any(name.startswith(text) for name in self._schemas)

    def parameters(self, name: str) -> Parameters:
        declared = self.declared_name(name)
        if declared is None:
            return Parameters(None, self._budget)
        if declared not in self._by_name:
            self._by_name[declared] = Parameters(self._schemas[declared], self._budget)
        return self._by_name[declared]
