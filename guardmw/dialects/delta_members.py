"""What a call's deltas carry besides its arguments, kept for the one delta that replaces them."""

from guardmw.wire.jsonio import JSON, dumps


class DeltaMembers:
    """The members of the latest delta, and the first value of each that only earlier deltas had."""

    __slots__ = ("_earlier", "_ignored", "_latest", "_seen")

    def __init__(self, *ignored: str) -> None:
        self._ignored = ignored
        self._seen = set(ignored)
        self._earlier: JSON = {}
        self._latest: JSON = {}

    def add(self, delta: JSON) -> int:
        """Return how many more bytes are kept."""
        self._latest = delta
        if self._seen.issuperset(delta):
            return 0
        new = {key: value for key, value in delta.items() if key not in self._seen}
        self._seen.update(new)
        self._earlier |= new
        return len(dumps(new))

    def take(self) -> JSON:
        members = self._earlier | self._latest
        self._earlier, self._latest = {}, {}
        for key in self._ignored:
            members.pop(key, None)
        return members
