"""A lock that costs next to nothing while nobody waits, and knows how long it has been held."""

from time import monotonic

import anyio


class Gate:
    __slots__ = ("since", "waiters")

    def __init__(self) -> None:
        self.since = 0.0  # when it was taken; zero while it is free
        self.waiters: anyio.Event | None = None

    async def __aenter__(self) -> None:
        while self.since:
            self.waiters = self.waiters or anyio.Event()
            await self.waiters.wait()
        self.since = monotonic()

    async def __aexit__(self, *exception: object) -> None:
        self.open()

    def open(self) -> None:
        self.since = 0.0
        if self.waiters:
            self.waiters.set()
            self.waiters = None
