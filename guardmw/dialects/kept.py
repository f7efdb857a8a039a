"""What a reader or writer keeps between frames.

What is kept until the reply ends is simply added to the owner's `held_bytes`. What may be let go sooner is
kept in one of the containers here, which alone subtract from it.
"""

from typing import TypeVar
from weakref import proxy

from guardmw.buffer import TextBuffer
from guardmw.dialects.base import Reader, Writer
from guardmw.wire.jsonio import JSON, dumps, without

K = TypeVar("K")
V = TypeVar("V")


class Kept(dict[K, V]):
    """Change it only by `put` and `take`. Each value counts toward the owner's `held_bytes` meanwhile."""

    def __init__(self, owner: Reader | Writer) -> None:
        self._sizes: dict[K, int] = {}
        self._owner = proxy(owner)  # a cycle would keep the values until the garbage collector ran

    def put(self, key: K, value: V, size: int) -> None:
        self._owner.held_bytes += size - self._sizes.get(key, 0)
        self[key], self._sizes[key] = value, size

    def take(self, key: K) -> V | None:
        self._owner.held_bytes -= self._sizes.pop(key, 0)
        return self.pop(key, None)


class KeptText:
    """Text that counts toward the owner's `held_bytes` until it is taken."""

    def __init__(self, owner: Reader | Writer) -> None:
        self._buffer = TextBuffer()
        self._owner = proxy(owner)

    def write(self, text: str) -> None:
        self._owner.held_bytes += self._buffer.write(text)

    def read(self) -> str:
        return self._buffer.read()

    def take(self) -> str:
        text = self._buffer.read()
        self._owner.held_bytes -= self._buffer.size
        self._buffer.clear()
        return text


class DeltaMembers:
    """What a call's deltas carry besides its arguments, for the one delta that replaces them.

    That is the members of the latest delta, and the first value of each that only earlier deltas had.
    """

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
        members, self._earlier, self._latest = self._earlier | self._latest, {}, {}
        return without(members, *self._ignored)
