"""The text being read, and the few ways of reading it.

Readers are generators, so that a grammar is straight code. A reader that runs out of text yields,
and is resumed once there is more. It may leave only a little unread, because that is scanned again.

A reader in the middle of something long, such as prose or a string, may yield a shortcut: a function that
turns a whole token into events without waking the reader, or returns None if the token needs the reader.
"""

import re
from bisect import bisect
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from guardmw.buffer import TextBuffer, utf8_size
from guardmw.parsers.events import CallStats, MeasuredEvent
from guardmw.parsers.scanner import SPACE_RUN, WHITESPACE, Run

# Text after an opener must prove to be a call within this length. It also bounds the gap between calls.
LOOKAHEAD_CHARACTERS = 4096
# APIs allow names of 64 or 128 characters.
MAX_NAME_CHARACTERS = 256

_T = TypeVar("_T")
Shortcut: TypeAlias = Callable[[str], list[MeasuredEvent] | None]
Reading: TypeAlias = Generator[Shortcut | None, None, _T]


class Mismatch(Exception):
    """The text at the cursor does not continue a call. The message never quotes the text."""


class ThinkingEnded(Mismatch):
    """The think block closes here. A reader that was only looking ahead may catch this, as with `Ended`."""


class Ended(Exception):
    """The reply is over. Thrown into the reader that is waiting for more.

    A reader that was only looking ahead may catch it and go on. It is thrown again at the next wait.
    """


class Markers:
    """Finds the longest of some strings, or the start of one at the very end of the text."""

    __slots__ = ("initial", "match", "search", "texts", "unfinished")

    def __init__(self, *texts: str) -> None:
        self.texts = texts
        longest_first = sorted(filter(None, texts), key=len, reverse=True)
        pattern = re.compile("|".join(map(_or_its_start, longest_first)) or "(?!)")
        self.match = pattern.match
        self.search = pattern.search
        # The first character of all the markers, or "" if they differ. A token without it needs no search.
        initials = {text[0] for text in longest_first}
        self.initial = initials.pop() if len(initials) == 1 else ""
        self.unfinished = frozenset(text[:size] for text in texts for size in range(1, len(text)))


def _or_its_start(marker: str) -> str:
    """For `<a>`, a pattern that matches `<a>` anywhere, and `<` or `<a` at the end of the text."""
    return "(?:".join(map(re.escape, marker)) + r"|\Z)" * (len(marker) - 1)


class RawText:
    """What has been read since an opener, in case it has to go out verbatim."""

    __slots__ = ("stats", "text")

    def __init__(self) -> None:
        self.text = TextBuffer()
        self.stats = CallStats()

    def write(self, text: str) -> None:
        self.text.write(text)
        self.stats.size = self.text.size


class Cursor:
    """The position in the latest chunk of text. A reader moves it by setting `at`."""

    def __init__(self, markers: Callable[..., Markers]) -> None:
        self.markers = markers  # builds `Markers`, through the format's own cache
        self.text = ""
        self.at = 0
        self.cut = False  # set before `Ended` is thrown
        self.lookahead_left: int | None = None  # characters until a candidate that is not committed fails
        self.raw = RawText()
        # Once the whole reply is known: the positions at which each quotation in a raw value starts and ends.
        self.quoted: list[int] | None = None
        self.backlog = ""  # the end of the reply, which the engine is to give again
        self._given = 0  # characters of the reply
        self._recording = False
        self._recorded = 0  # the index in `text` up to which `raw` is filled
        self._stops: Markers | None = None
        self._hidden = ""  # the text from a stop marker on, such as `</think>Hi` or just `</th`

    def extend(self, text: str) -> None:
        unread = self.text[self.at :]
        self.text = unread + self._hidden + text
        self.at = self._recorded = 0
        self._given += len(text)
        if self.lookahead_left is not None:
            self.lookahead_left -= len(text)
        if self._stops is not None:
            self.stop_at(self._stops, len(unread))

    def stop_at(self, among: Markers, start: int) -> None:
        """Hide the text from the first of these markers after `start`, so that no reader can pass it."""
        found = among.search(self.text, start)
        stop = found.start() if found else len(self.text)
        self._stops, self.text, self._hidden = among, self.text[:stop], self.text[stop:]

    def clear_stop(self) -> bool:
        """Undo `stop_at`, and return whether any text was hidden."""
        hidden, self._stops, self._hidden = self._hidden, None, ""
        self.text += hidden
        return bool(hidden)

    @property
    def is_at_stop(self) -> bool:
        """Whether a whole marker is hidden, so that a reader would wait for ever."""
        return bool(self._stops and self._hidden and self._hidden not in self._stops.unfinished)

    @property
    def unread(self) -> str:
        return self.text[self.at :]

    @property
    def position(self) -> int:
        """In characters, not counting tokens that took a shortcut."""
        return self._given - len(self._hidden) - len(self.text) + self.at

    def is_in_quotation(self, ahead: int = 0) -> bool:
        return self.quoted is not None and bisect(self.quoted, self.position + ahead) % 2 == 1

    def start_lookahead(self) -> None:
        self.raw = RawText()
        self._recording, self._recorded = True, self.at
        self.lookahead_left = LOOKAHEAD_CHARACTERS - (len(self.text) - self.at + len(self._hidden))

    def record(self) -> None:
        """Copy the text that was read to `raw`. Call this before `extend`, which discards that text."""
        if self._recording and self.at > self._recorded:
            self.raw.write(self.text[self._recorded : self.at])
            self._recorded = self.at

    @property
    def recorded(self) -> TextBuffer:
        """All that has been read since `start_lookahead`."""
        self.record()
        return self.raw.text

    def rewind(self, text: str) -> None:
        """Go back over `text`, which is the last that was read."""
        self.recorded.take_back(utf8_size(text))
        self.put_back(text)

    def read_again(self, size: int) -> None:
        """Go back over the last `size` bytes of the reply, which may be too many to read in one piece."""
        self.backlog = self.recorded.tail(size)
        self.recorded.take_back(size)
        self._given -= len(self.backlog)

    def put_back(self, text: str) -> None:
        """The same for text that was read while nothing was recorded."""
        self.text = text + self.unread
        self.at = self._recorded = 0

    def stop_recording(self) -> TextBuffer:
        self.record()
        text, self.raw = self.raw.text, RawText()
        self._recording, self.lookahead_left = False, None
        return text

    def marker_at(self, at: int, among: Markers) -> str | None:
        """The marker at `at`: empty if there is none, and None if only more text can tell."""
        found = among.match(self.text, at)
        if found is None:
            return "" if at < len(self.text) else None
        return found[0] if found.end() < len(self.text) or found[0] not in among.unfinished else None

    def peek(self, among: Markers) -> Reading[str]:
        """The marker at the cursor, or the empty string."""
        while (marker := self.marker_at(self.at, among)) is None:
            yield None
        return marker

    def take(self, among: Markers) -> Reading[str]:
        """Consume and return the marker at the cursor, if there is one."""
        while (marker := self.marker_at(self.at, among)) is None:
            yield None
        self.at += len(marker)
        return marker

    def expect(self, marker: str) -> Reading[None]:
        """Consume whitespace and then this marker, or raise `Mismatch`."""
        yield from self.skip_space()
        if not (yield from self.take(self.markers(marker))):
            raise Mismatch(f"expected {marker}")

    def skip_space(self) -> Reading[str]:
        """Skip and measure whitespace, and return the next character without consuming it."""
        run = 0
        while True:
            if self.at < len(self.text):
                if self.text[self.at] not in WHITESPACE:
                    return self.text[self.at]
                start, self.at = self.at, SPACE_RUN(self.text, self.at).end()
                run += self.at - start
                self.raw.stats.whitespace = max(self.raw.stats.whitespace, run)
            else:
                yield None

    def take_run(self, run: Run) -> Reading[str]:
        """Consume a name or a key: a short run of some class of characters."""
        while True:
            start = self.at
            end = run(self.text, start).end()
            if end - start > MAX_NAME_CHARACTERS:
                raise Mismatch("a name is too long")
            if end < len(self.text):
                self.at = end
                return self.text[start:end]
            yield None

    def copy_until(self, among: Markers, write: Callable[[str], None]) -> str:
        """Write the text up to a marker, and return the marker unconsumed, or "" if none has come yet."""
        found = among.search(self.text, self.at)
        start, self.at = self.at, found.start() if found else len(self.text)
        if self.at > start:
            write(self.text[start : self.at])
        return (found and self.marker_at(self.at, among)) or ""
