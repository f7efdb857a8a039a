"""A saved file, read as text a block at a time."""

import re
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import NamedTuple

from guardmw.checkpoints import decode_text

STDIN = "-"
BLOCK = 64 * 1024

# What `curl -i` puts on top. CR CR LF is what an editor makes of headers, which had CRLF to begin with.
_HEADERS = re.compile(r"\s*HTTP/\d(?:\.\d)? (\d{3}).*?(?:(?>\r{0,2}\n|\r)[ \t]*){2}", re.DOTALL)


class Unreadable(Exception):
    """A file cannot be replayed. The message says why, and follows the file's name."""


class SavedText(NamedTuple):
    """`blocks` has all of the text. `head` is a copy of its start, which shows what the file holds."""

    head: str
    blocks: Iterator[str]


@contextmanager
def open_saved(name: str) -> Iterator[SavedText]:
    """Yield a file's text, less any HTTP headers."""
    with closing(_read(name)) as blocks:
        head, status = next(blocks, ""), None
        while headers := _HEADERS.match(head):  # an interim response or a redirect has its own
            head, status = head[headers.end() :], headers[1]
        if status and not status.startswith("2"):
            raise Unreadable(f"the response has status {status}, and only a 2xx response is guarded")
        if not (head := head + next(blocks, "")).strip():
            raise Unreadable("it has headers but no body" if status else "it is empty")
        # The first line end shows how the file was saved. After an LF there, any CR is the model's own.
        saved_as = "\r" if "\n" not in head else "\r\n" if head.partition("\n")[0].endswith("\r") else "\n"
        restored = (block.replace(saved_as, "\n") for block in chain([head], blocks))
        yield SavedText(head.replace(saved_as, "\n"), restored)


def _read(name: str) -> Generator[str, None, None]:
    try:
        with nullcontext(sys.stdin.buffer) if name == STDIN else open(name, "rb") as file:
            yield from decode_text(iter(partial(file.read, BLOCK), b""), may_be_cut=True)
    except OSError as error:
        raise Unreadable(f"cannot read it: {error.strerror}") from None
    except ValueError as error:
        raise Unreadable(f"{error}; unpack it if it is compressed, or save it as UTF-8") from None
