"""Writing to a terminal or a pipe."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_BROKEN_PIPE = 141  # as a shell reports SIGPIPE


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if number == 1 else f"{f'{number:,}' if number else 'no'} {plural or noun + 's'}"


class CommandError(Exception):
    """Something that the user can mend. It is printed as one line, without a traceback."""


@contextmanager
def tolerant_stdout() -> Iterator[None]:
    """Survive an encoding that lacks a character, and a reader such as `head` that leaves early."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
        raise SystemExit(_BROKEN_PIPE) from None
