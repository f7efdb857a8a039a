"""The bounds on one check's time and depth, and on what is kept between checks."""

from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from threading import Lock
from time import monotonic
from typing import Generic, TypeVar

# Subschemas applied inside one another. Each takes up to five of Python's 1,000 frames, and running out of
# those inside the reference resolver's Rust code is a panic.
MAX_NESTING = 160

Key = TypeVar("Key")
Value = TypeVar("Value")


class UnusableSchema(Exception):
    """The schema cannot be applied. The message is the cause to report."""


class Budget:
    """What one check has left."""

    __slots__ = ("_deadline", "_nesting")

    def __init__(self, timeout: float) -> None:
        self._deadline = monotonic() + timeout
        self._nesting = 0

    def check_time(self) -> float:
        """Return the seconds left, or raise `TimeoutError`."""
        left = self._deadline - monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    def __enter__(self) -> None:
        """Go one subschema deeper."""
        self.check_time()
        if self._nesting >= MAX_NESTING:
            raise RecursionError
        self._nesting += 1

    def __exit__(self, *exception: object) -> None:
        self._nesting -= 1


# Validators are shared between threads, so they cannot carry the budget.
budget: ContextVar[Budget] = ContextVar("budget")


class Cache(Generic[Key, Value]):
    """Keeps the most recently used results of `build`, which returns a value and its size."""

    def __init__(self, build: Callable[[Key], tuple[Value, int]], max_count: int, max_size: int) -> None:
        self._build = build
        self._max_count = max_count
        self._max_size = max_size
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._size = 0
        self._lock = Lock()

    def get(self, key: Key) -> Value:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        value, size = self._build(key)  # unlocked, so that a slow schema delays no other
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, size
                self._size += size
            while len(self._entries) > self._max_count or self._size > self._max_size:
                _, (_, freed) = self._entries.popitem(last=False)
                self._size -= freed
        return value
