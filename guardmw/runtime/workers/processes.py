"""Child processes, for code that a timeout must be able to stop even while it holds the GIL.

They are kept for reuse, and each ends itself when an answer overruns.
"""

import os
import pickle
import sys
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from time import monotonic
from typing import Any


class ChildDied(ChildProcessError):
    """A child gave no answer. After `seconds` over the timeout, that is why."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def _kill(process: "Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # leaving closes the pipes and reaps it
        pass


class Child:
    """One process, used by one thread at a time. Its methods block."""

    def __init__(self, script: str, quiet: bool) -> None:
        here = Path(__file__).parent
        self.process = Popen(
            # Run as a script, so that it need not import the rest of the package.
            [sys.executable, "-P", str(here / "child.py"), str(here / script)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)},
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL if quiet else None,
            start_new_session=True,  # Ctrl-C is for the server, which may still be draining
        )
        self.kill = weakref.finalize(self, _kill, self.process)
        assert self.process.stdin and self.process.stdout
        self._questions, self._answers = self.process.stdin, self.process.stdout
        # Start-up hooks such as sitecustomize may print first.
        if not any(line.endswith(b"ready\n") for line in self._answers):
            self.kill()
            raise ChildProcessError(f"it exited with status {self.process.returncode}")

    def ask(self, question: tuple[object, ...], timeout: float) -> tuple[Any, float]:
        """The answer and the time that it took. Raises ChildDied, also if the child is killed meanwhile."""
        began = monotonic()
        try:
            pickle.dump((question, timeout), self._questions)
            self._questions.flush()
            answer, seconds = pickle.load(self._answers)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            seconds = monotonic() - began
            self.kill()
            raise ChildDied(seconds) from None
        return answer, seconds


class Pool:
    """The idle children that run one script. `quiet` drops their stderr. Threads may share a pool."""

    def __init__(self, script: str, max_idle: int, quiet: bool = False) -> None:
        self.idle: deque[Child] = deque()
        self._script = script
        self._max_idle = max_idle
        self._quiet = quiet

    def take(self) -> Child:
        """Blocks if it has to start one. Raises OSError if it cannot."""
        with suppress(IndexError):
            # After a fork, the parent's children poll as ended too, so they are never shared.
            while (child := self.idle.pop()).process.poll() is not None:
                child.kill()
            return child
        return Child(self._script, self._quiet)

    def give_back(self, child: Child) -> None:
        if len(self.idle) < self._max_idle:
            self.idle.append(child)
        else:
            child.kill()
