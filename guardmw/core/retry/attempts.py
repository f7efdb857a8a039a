"""The one answer to "may the model still be asked again?"."""


class Attempts:
    """Counts a reply's attempts. Any part of the reply may read `may_retry`, or make this one the last."""

    def __init__(self) -> None:
        self.number = 1  # of the latest attempt that has begun
        self._retries_left = 0

    @property
    def may_retry(self) -> bool:
        return self._retries_left > 0

    def allow(self, retries: int) -> None:
        self._retries_left = retries

    def begin_next(self) -> None:
        self.number += 1
        self._retries_left -= 1

    def make_last(self) -> None:
        self._retries_left = 0
