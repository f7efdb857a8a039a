"""Writing to a terminal or a pipe."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_BROKEN_PIPE = 141  # as a shell reports SIGPIPE
_NARROWEST = 60  # below this a table has no room for names, so the terminal had better wrap it


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if number == 1 else f"{f'{number:,}' if number else 'no'} {plural or noun + 's'}"


class CommandError(Exception):
    """Something that the user can mend. It is printed as one line, without a traceback."""


def new_console(widest: int) -> "Console":
    from rich.console import Console

    class Stdout(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # Rich would exit with 1, which for a replay means a trip

    console = Stdout(highlight=False)
    console.width = max(_NARROWEST, min(console.width, widest))
    return console


@contextmanager
def tolerant_stdout() -> Iterator[None]:
    """Survive an encoding that lacks a character, and a reader such as `head` that leaves early."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
        if isinstance(error, BrokenPipeError):
            raise SystemExit(_BROKEN_PIPE) from None
        raise CommandError(f"cannot write the output: {error.strerror}") from None
