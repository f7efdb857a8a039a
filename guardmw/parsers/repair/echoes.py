"""Keeps a repair from making a tool run twice."""

from collections.abc import Collection

from guardmw.parsers.repair.kinds import RepairKind


class Echoes:
    """A model that has made its calls sometimes goes on, and writes them again in a sloppier form."""

    def __init__(self) -> None:
        self._well_formed: set[bytes] = set()

    def add(self, fingerprint: bytes, repairs: Collection[RepairKind]) -> str | None:
        """Why the call is to be left out, if it is."""
        if not repairs:
            self._well_formed.add(fingerprint)
        elif fingerprint in self._well_formed:
            return "it needed a repair, and repeats a call that needed none"
        return None
