"""Keeps the user from reading the same words again when the model is asked again."""

from io import StringIO
from os.path import commonprefix

from guardmw.events import Activity, Event, ReasoningDelta, TextDelta

_MAX_CHARACTERS = 128 * 1024  # that are kept of one attempt's text


class Preamble:
    """Leaves out the start of an attempt's text if that repeats all that the client has read.

    While it may yet do so, the text is held. If it then differs or ends, all of it goes out.
    """

    def __init__(self) -> None:
        self._read = ""  # by the client, apart from `_rest`
        self._start = StringIO(newline="")  # of this attempt's text: all that was held
        self._rest = StringIO(newline="")
        self._room = _MAX_CHARACTERS
        self._matched = 0  # characters of `_read` that this attempt has repeated
        self._is_holding = False

    @property
    def held_bytes(self) -> int:
        return len(self._read) + self._start.tell() + self._rest.tell()

    @property
    def text(self) -> str | None:
        """Of this attempt, so far. None if it is too long to keep."""
        return self._start.getvalue() + self._rest.getvalue() if self._room > 0 else None

    @property
    def has_shown_text(self) -> bool:
        return bool(self._read or self._rest.getvalue().strip())

    def start_over(self) -> None:
        self._read = (self._read + self._rest.getvalue()).lstrip()
        if self._room <= 0:  # so the client has read more, which no text may be taken to repeat
            self._read = "\0"
        self._start, self._rest = StringIO(newline=""), StringIO(newline="")
        self._room, self._matched, self._is_holding = _MAX_CHARACTERS, 0, bool(self._read)

    def edit(self, events: list[Event], is_last: bool) -> None:
        """Change, in place, the events that are about to be written."""
        if self._is_holding:
            events[:] = self._without_repeat(events, is_last)
            return
        for event in events:
            if type(event) is TextDelta and self._room > 0:
                self._room -= self._rest.write(event.text)

    def _without_repeat(self, events: list[Event], is_last: bool) -> list[Event]:
        kept: list[Event] = []
        for at, event in enumerate(events):
            if type(event) is TextDelta:
                kept += self._compare(event.text)
            elif isinstance(event, ReasoningDelta | Activity):
                kept.append(event)
            else:  # a call or an ending, so the text is over
                kept += [*self._stop_holding(), event]
            if not self._is_holding:
                self.edit(rest := events[at + 1 :], is_last)
                return kept + rest
        return kept + self._stop_holding() if is_last else kept

    def _compare(self, text: str) -> list[Event]:
        self._room -= self._start.write(text)
        text = text if self._matched else text.lstrip()
        same = len(commonprefix([text, self._read[self._matched : self._matched + len(text)]]))  # noqa: RUF071
        self._matched += same
        return self._stop_holding(text[same:]) if text[same:] or self._room <= 0 else []

    def _stop_holding(self, new: str = "") -> list[Event]:
        """`new` is the text from where it differs. Only whitespace at the end need not be repeated."""
        unmatched = self._read[self._matched :]
        if unmatched.strip() or (unmatched and new[:1].strip()):
            whole = self._start.getvalue().lstrip("\n")
            new = whole.strip() and (whole if self._read.endswith("\n") else f"\n\n{whole}")
        self._read += new
        self._is_holding = False
        return [TextDelta(0, new)] if new else []
