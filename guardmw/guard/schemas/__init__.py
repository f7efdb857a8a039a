"""Checks a call's arguments against its tool's JSON Schema, which comes from an untrusted client.

A few bytes of `pattern` or `$ref` can cost hours or gigabytes, and no thread can be stopped from outside.
So the checks run in small child processes, one for each thread that is checking, which are kept for reuse
and end themselves when a check overruns.
"""

import atexit
import json
import os
import pickle
import sys
from collections import deque
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from time import monotonic

MAX_IDLE_CHECKERS = 8


def require_library() -> None:
    """Raise `ImportError`, naming the extra, unless `check_arguments` has all that it needs."""
    try:
        import_module("jsonschema_rs")
    except ImportError as error:
        raise ImportError(
            "validating arguments needs the schema extra: pip install 'guardmw[schema]'"
        ) from error


def check_arguments(schema_json: bytes, arguments: str, timeout: float) -> str | None:
    """Return `None` if the arguments fit the schema, or else a short cause that holds no argument value.

    A schema that is invalid, refers to another document or needs over `timeout` seconds fails the check.
    Starting a process does not count toward `timeout`. This blocks, so call it in a worker thread.
    """
    try:
        checker = _take_idle() or _Checker()
    except OSError as error:
        return f"the schema checker could not start: {error}"
    reusable = False
    try:
        cause, reusable = checker.check(schema_json, arguments, timeout)
        return cause
    finally:
        if reusable and len(_idle) < MAX_IDLE_CHECKERS:
            _idle.append(checker)
        else:
            checker.close()


class _Checker:
    """A child process that runs `checker.py`, used by one thread at a time."""

    def __init__(self) -> None:
        self.process = Popen(
            # Run as a script, so that it need not import the rest of the package.
            [sys.executable, "-P", str(Path(__file__).with_name("checker.py"))],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,  # a crash report might quote an argument
            start_new_session=True,  # Ctrl-C is for the server, which may still be draining
        )
        assert self.process.stdin and self.process.stdout
        self._requests, self._replies = self.process.stdin, self.process.stdout
        # Start-up hooks such as sitecustomize may print first.
        if not any(line.endswith(b"ready\n") for line in self._replies):
            self.close()
            raise ChildProcessError(f"it exited with status {self.process.returncode}")

    def check(self, schema_json: bytes, arguments: str, timeout: float) -> tuple[str | None, bool]:
        """Return the cause, if any, and whether this process can be used again."""
        started = monotonic()
        with suppress(OSError):  # a dead process shows as a missing reply
            pickle.dump((schema_json, arguments, timeout), self._requests)
            self._requests.flush()
        if (reply := self._replies.readline()).endswith(b"\n"):
            cause, reusable = json.loads(reply)
            return cause, reusable
        if monotonic() - started >= timeout:
            return f"checking the schema took more than {timeout:g} s", False
        return "checking the schema ran out of memory or crashed", False

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._replies.close()
        with suppress(OSError):
            self._requests.close()


_idle: deque[_Checker] = deque()  # its appends and pops are thread-safe


def _take_idle() -> _Checker | None:
    with suppress(IndexError):
        # After a fork, the parent's checkers poll as ended too, so they are never shared.
        while (checker := _idle.pop()).process.poll() is not None:
            checker.close()
        return checker
    return None


@atexit.register
def _close_idle() -> None:
    while checker := _take_idle():
        checker.close()
