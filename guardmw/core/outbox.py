"""What waits to be written to the client."""

from collections import deque

from guardmw.wire.http import Head, Output


class Outbox:
    """Takes what the guard makes. Under SHADOW=all that goes nowhere, and the app's own output goes out."""

    def __init__(self, shadows_all: bool) -> None:
        self.queue: deque[Output] = deque()  # for the shell to write
        self.guarded: deque[Output] = deque(maxlen=0) if shadows_all else self.queue
        self.has_head = False

    def add(self, output: Output) -> None:
        """Only the first head counts."""
        if not (self.has_head and isinstance(output, Head)):
            self.guarded.append(output)
        self.has_head = True

    def take_back_head(self) -> bool:
        """Empty the outbox, if the client has had nothing yet."""
        if not (self.guarded and isinstance(self.guarded[0], Head)):
            return False
        self.guarded.clear()
        self.has_head = False
        return True
