"""Finds exactly periodic output, in constant time per byte and a few KiB of memory.

A *run* is a stretch in which every byte equals the one a period before it. Once a run is `size + period`
bytes long, for any `size >= period`, its last `size` bytes occur one period earlier and nowhere nearer.
So one `rfind` now and then reveals the period, and from there a slice comparison follows the run to its
end. Searches are close enough together that every run is found before it passes the limit, which makes
the answer exact for any chunking.
"""

from functools import cache

MAX_PERIOD = 1024
MIN_PERIODS = 4

_MAX_CHAR_BYTES = 4
_SLICE = 16384  # characters encoded at a time, so that a huge chunk is never copied whole


@cache
def first_batch(limit: int) -> int:
    """How many characters may come before a detector is needed at all."""
    return _search_step(limit) // _MAX_CHAR_BYTES


def _search_step(limit: int) -> int:
    return max(1, min(limit // MIN_PERIODS, MAX_PERIOD))


class RepetitionDetector:
    """Watches one text for a run of over `limit` UTF-8 bytes and at least four periods of up to 1 KiB.

    `longest` is the longest such run so far. Runs shorter than about half the limit, or than 3 KiB under
    a large limit, may go unnoticed. A caller may gather `batch` characters for the next feed, and still
    hears of a run as soon as it passes the limit.
    """

    __slots__ = ("_limit", "_runs", "_step", "_until_search", "_window", "batch", "longest")

    def __init__(self, limit: int) -> None:
        self.longest = 0
        self.batch = first_batch(limit)
        self._limit = limit
        self._step = self._until_search = _search_step(limit)
        self._window = b""
        # A short run can pass a small limit before a long search string fits in it, so sizes double.
        self._runs = [_Run(self._step)]
        while (size := self._runs[-1].max_period) < MAX_PERIOD:
            self._runs.append(_Run(min(2 * size, MAX_PERIOD)))

    def feed(self, text: str) -> int:
        """Return 0, or from the moment that a run has passed the limit, the longest run's length."""
        for start in range(0, len(text), _SLICE):
            self._scan(text[start : start + _SLICE].encode("utf-8", "surrogatepass"))
        if self.longest > self._limit:
            return self.longest
        room = self._step
        for run in self._runs:
            if run.period:
                room = min(room, max(self._limit, MIN_PERIODS * run.period) - run.length)
        self.batch = room // _MAX_CHAR_BYTES
        return 0

    def _scan(self, data: bytes) -> None:
        while data:
            piece, data = data[: self._until_search], data[self._until_search :]
            window = self._window + piece
            self._until_search -= len(piece)
            for run in self._runs:
                if run.period:
                    self.longest = max(self.longest, run.follow(window, len(piece)))
                if not self._until_search and not run.period:
                    self.longest = max(self.longest, run.search(window))
            self._until_search = self._until_search or self._step
            # Enough to hold the start of any run that the last search was too early for.
            self._window = window[-(2 * MAX_PERIOD + self._step) :]


class _Run:
    """The run that reaches the end of the text, if its period is at most `max_period`.

    Both methods return its length, or 0 if it has too few periods to count.
    """

    __slots__ = ("length", "max_period", "period")

    def __init__(self, max_period: int) -> None:
        self.max_period = max_period
        self.period = 0  # no run
        self.length = 0

    def search(self, window: bytes) -> int:
        size = self.max_period
        earlier = window.rfind(window[-size:], -2 * size, -1)
        if earlier < 0:
            return 0
        self.period = period = len(window) - size - earlier
        # Read little-endian, the highest differing bit lies in the last differing byte.
        difference = int.from_bytes(window[period:], "little") ^ int.from_bytes(window[:-period], "little")
        self.length = len(window) - (difference.bit_length() + 7) // 8
        return self.length if self.length >= MIN_PERIODS * period else 0

    def follow(self, window: bytes, added: int) -> int:
        period = self.period
        new, expected = window[-added:], window[-added - period : -period]
        if new != expected:
            # Read big-endian, it lies in the first.
            difference = int.from_bytes(new, "big") ^ int.from_bytes(expected, "big")
            added -= (difference.bit_length() + 7) // 8
            self.period = 0
        self.length += added
        return self.length if self.length >= MIN_PERIODS * period else 0
