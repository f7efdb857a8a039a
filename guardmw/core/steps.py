"""How the core does long work without waiting.

Nearly all input is dealt with at once, by plain calls. When something needs a job, or is too long for the
event loop, it is deferred, and so is all that must follow it: `steps.then(f)` calls `f` now if nothing has
been deferred, and otherwise later, in order.

While a worker thread takes the steps, it owns the attempt. The loop may then only add a comment or a
signal to the reply's queues, and take what is in them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVarTuple

from guardmw.violations import Fault

Args = TypeVarTuple("Args")


class Job:
    """Work that must not run on the event loop. The shell does it, and then calls `Reply.resume`."""


class Pause:
    """Heavy work follows: a moment to move to a worker thread, or to let the loop have the GIL."""


PAUSE = Pause()

# What the steps stop at. A fault is a chance to ask the model again; if that is not taken, they go on.
Obstacle = Job | Pause | Fault
# A generator that yields each obstacle, so that work which waits several times reads from top to bottom.
Obstacles = Iterator[Obstacle]

MANY_EVENTS = 64  # more than this at once are heavy work, as in a whole reply with many choices or calls
# Characters that are dealt with in one step. Parsing this many costs about as much as a hop to a worker
# thread and back, and well under a millisecond on the worst text that we know.
PARSER_SLICE = 256
SLICE = 1024  # for text that is only monitored, is checked as JSON, or goes to a custom parser


class Steps:
    """The work that one reply has put off."""

    __slots__ = ("_stack", "deferred")

    def __init__(self) -> None:
        self.deferred: list[Callable[[], None] | Obstacle] = []  # by the step that is running
        self._stack: list[Callable[[], None] | Obstacle] = []  # by earlier steps; the next is on top

    def then(self, function: Callable[[*Args], None], *args: *Args) -> None:
        if self.deferred:
            self.deferred.append(partial(function, *args))
        else:
            function(*args)

    def run(self, work: Obstacles) -> None:
        """Not for tokens, which a generator would slow down."""
        if (obstacle := next(work, None)) is not None:
            self.deferred += obstacle, partial(self.run, work)

    def add_last(self, step: Callable[[], None]) -> None:
        """Take `step` after all that has been put off, from outside the steps."""
        self._stack.insert(0, step)

    def wait_for(self, obstacle: Obstacle) -> None:
        self.deferred.append(obstacle)

    def advance(self) -> Obstacle | None:
        """Run the steps up to the next obstacle, and return that. None if no work is left."""
        deferred, stack = self.deferred, self._stack
        while deferred or stack:
            while deferred:
                stack.append(deferred.pop())
            step = stack.pop()
            if not callable(step):
                return step
            step()
        return None

    def clear(self) -> None:
        self.deferred.clear()
        self._stack.clear()
