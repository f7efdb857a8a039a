"""Writing to a terminal that must not obey what is written."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Self

QUIET_SECONDS = 1.0  # input that takes less shows no progress
_BROKEN_PIPE = 141  # as a shell reports SIGPIPE


def printable(text: str, most: int | None = None) -> str:
    """Spell out control and format characters and lone surrogates, keeping about `most` characters."""
    if most is not None and len(text) > most:
        text = text[:most] + "..."
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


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


class Progress:
    """On stderr: one line that is redrawn on a terminal, and elsewhere a line now and then."""

    def __init__(self, name: str) -> None:
        self._name = printable(os.path.basename(name), 40)
        self._redraws = sys.stderr.isatty()
        self._due = monotonic() + QUIET_SECONDS
        self._width = 0

    def update(self, done: int, total: int) -> None:
        if done and (now := monotonic()) >= self._due:
            self._due = now + (0.1 if self._redraws else 5.0)
            share = f" of {total / 2**20:,.1f} MiB ({done / total:.0%})" if total else " MiB"
            line = f"{self._name}: {done / 2**20:,.1f}{share}"
            self._width = len(self._name) + len(line)  # a character may take two columns
            print(line, end="\r" if self._redraws else "\n", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._redraws and self._width:
            print(" " * min(self._width, 79), end="\r", file=sys.stderr, flush=True)
