"""What the parts of a reply may know of its retries."""

from guardmw.core.retry.preamble import Preamble


class Attempts:
    """While it `wants_faults`, the guard stops at each one. `Retries` then decides whether to ask again."""

    def __init__(self) -> None:
        self.number = 1  # of the latest attempt that has begun
        self.wants_faults = False
        self.preamble: Preamble | None = None  # which has the attempt's text, if the request may be retried

    def make_last(self) -> None:
        self.wants_faults = False
