"""What the parts of a reply may know of its retries."""

from guardmw.core.retry.preamble import Preamble
from guardmw.violations import Violation


class Attempts:
    """While `wants_faults` is set, the guard stops at each fault. `Retries` decides whether to ask again."""

    def __init__(self) -> None:
        self.number = 1  # of the latest attempt that has begun
        self.wants_faults = False
        self.preamble: Preamble | None = None  # keeps the attempt's text, if the request may be retried
        self.failed_call: Violation | None = None  # why an earlier attempt's call did not go out

    def make_last(self) -> None:
        self.wants_faults = False
