"""Keeps a repair from making a tool run twice."""

from collections.abc import Collection

from guardmw.parsers.repair.kinds import RepairKind


class Echoes:
    """A model sometimes writes a call again in another form: more sloppily, or to correct itself."""

    def __init__(self) -> None:
        self._first_repairs: dict[bytes, frozenset[RepairKind]] = {}

    def add(self, fingerprint: bytes, repairs: Collection[RepairKind]) -> str | None:
        """Why the call is to be left out, if it is."""
        needed = frozenset(repairs)
        if self._first_repairs.setdefault(fingerprint, needed) != needed:
            return "it repeats an earlier call in another spelling"
        return None
