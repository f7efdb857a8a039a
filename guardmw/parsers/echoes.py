"""A model may write its calls and their closer again, with no opener. That is neither a call nor prose."""

from contextlib import suppress

from guardmw.buffer import TextBuffer
from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Cursor, Ended, Reading
from guardmw.parsers.emitter import Emitter

# A longer section is not remembered, so its echo is prose.
_MAX_BYTES = 64 * 1024


class Echo:
    """Remembers the text of a section's calls, without the opener."""

    def __init__(self, opener_length: int) -> None:
        self._opener_length = opener_length
        self._text: str | None = ""

    def add(self, gap: str, call: TextBuffer) -> None:
        fits = self._text is not None and len(self._text) + call.size <= _MAX_BYTES
        self._text = f"{self._text}{gap}{call.read()}" if fits else None

    def text(self, closing_brackets: str) -> str:
        return self._text[self._opener_length :].lstrip() + closing_brackets if self._text else ""


def take_echo(cursor: Cursor, emitter: Emitter, calls: str, closer: str) -> Reading[bool]:
    """Consume `calls` and `closer`, of which a server may leave out the last. Other text stays prose."""
    echo, matched = calls + closer, 0
    with suppress(Ended):
        while matched < len(echo):
            if cursor.at == len(cursor.text):
                yield None
            elif cursor.text[cursor.at] == echo[matched]:
                cursor.at, matched = cursor.at + 1, matched + 1
            else:
                break
    if is_echo := matched == len(echo) or (matched >= len(calls) and not cursor.unread):
        emitter.drop_gap()
        emitter.framing(echo[:matched])
    else:
        settled = max(matched - MAX_NAME_CHARACTERS, 0)  # the rest may hold the start of a marker
        emitter.prose(echo[:settled])
        cursor.put_back(echo[settled:matched])
    return is_echo
