"""Keeps the user from reading the same words again when the model is asked again."""

from os.path import commonprefix

from guardmw.events import Activity, Event, ReasoningDelta, TextDelta

_MAX_BYTES = 128 * 1024  # that are kept of one attempt's text
_UNKNOWN_TEXT = "\uffff"  # a noncharacter, so no model's text begins with it


def _decode(data: bytearray) -> str:
    return data.decode("utf-8", "surrogatepass")


class Preamble:
    """Leaves out the start of an attempt's text if that repeats all that the client has read.

    While it may yet do so, the text is held. If it then differs or ends, all of it goes out.
    """

    def __init__(self) -> None:
        self._read = ""  # by the client, apart from what this attempt has written since `_shown_from`
        self._written = bytearray()  # this attempt's text; a list of tokens would take 15 times their size
        self._shown_from = 0  # what comes before it was held
        self._matched = 0  # characters of `_read` that this attempt has repeated
        self._is_holding = False

    @property
    def held_bytes(self) -> int:
        return len(self._read) + len(self._written)

    @property
    def text(self) -> str | None:
        """Of this attempt, so far. None if it is too long to keep."""
        return _decode(self._written) if len(self._written) < _MAX_BYTES else None

    def read_by_client(self) -> str:
        return (self._read + _decode(self._written[self._shown_from :])).lstrip()

    def start_over(self) -> None:
        # If the client has read more than was kept, no text can be known to repeat it.
        self._read = self.read_by_client() if len(self._written) < _MAX_BYTES else _UNKNOWN_TEXT
        self._written, self._shown_from, self._matched = bytearray(), 0, 0
        self._is_holding = bool(self._read)

    def edit(self, events: list[Event], is_last: bool) -> None:
        """Change, in place, the events that are about to be written."""
        if self._is_holding:
            events[:] = self._without_repeat(events, is_last)
            return
        for event in events:
            if type(event) is TextDelta and len(self._written) < _MAX_BYTES:
                self._written += event.text.encode("utf-8", "surrogatepass")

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
        self._written += text.encode("utf-8", "surrogatepass")
        self._shown_from = len(self._written)
        text = text if self._matched else text.lstrip()
        same = len(commonprefix([text, self._read[self._matched : self._matched + len(text)]]))  # noqa: RUF071
        self._matched += same
        return self._stop_holding(text[same:]) if text[same:] or self._shown_from >= _MAX_BYTES else []

    def _stop_holding(self, new: str = "") -> list[Event]:
        """`new` is the text from where it differs. Only whitespace at the end need not be repeated."""
        unmatched = self._read[self._matched :]
        if unmatched.strip() or (unmatched and new[:1].strip()):
            whole = _decode(self._written).lstrip("\n")
            new = whole.strip() and (whole if self._read.endswith("\n") else f"\n\n{whole}")
        self._read += new
        self._is_holding = False
        return [TextDelta(0, new)] if new else []
