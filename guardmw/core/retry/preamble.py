"""Keeps the user from reading the same words again when the model is asked again.

Text is held in two cases, and all of it goes out as soon as it proves to be neither:

- The start of a later attempt, which is left out if it repeats all that the client has read.
- More rounds of a loop, which are left out if the attempt is retried. Gemini CLI gives up at the tenth round,
  long before `repetition` trips, and any agent would keep the loop in its history for the model to copy.
"""

from os.path import commonprefix

from guardmw.events import Activity, Event, ReasoningDelta, TextDelta

_MAX_BYTES = 128 * 1024  # that are kept of one attempt's text
_BATCH_CHARACTERS = 64  # that are stored at once, with a look for a loop
_LOOP_ROUNDS = 4
_MIN_PERIOD, _MAX_PERIOD = 16, 256  # about a sentence
_UNKNOWN_TEXT = "\uffff"  # a noncharacter, so no model's text begins with it


def _decode(data: bytearray) -> str:
    return data.decode("utf-8", "surrogatepass")


class Preamble:
    """Follows the text of each attempt, and what the client has read of it."""

    def __init__(self) -> None:
        self._read = ""  # what the client has read, without `_written` from `_shown_from` on
        self._written = bytearray()  # this attempt's text; a list of tokens would take 15 times their size
        self._shown_from = 0  # an offset in `_written`. The text before it was held
        self._matched = 0  # characters of `_read` that this attempt has repeated
        self._period = 0  # of the loop that is being held
        self._shown_until: int | None = None  # while there is such a loop
        self._batch = ""  # what has gone out since `_written` last grew
        self.holds_loops = False
        self.is_holding = False

    @property
    def held_bytes(self) -> int:
        return len(self._read) + len(self._written)

    @property
    def text(self) -> str | None:
        """Of this attempt, so far. None if it is too long to keep."""
        return _decode(self._written) + self._batch if len(self._written) < _MAX_BYTES else None

    def read_by_client(self) -> str:
        return (
            self._read + _decode(self._written[self._shown_from : self._shown_until]) + self._batch
        ).lstrip()

    def start_over(self) -> None:
        # If the client has read more than was kept, no text can be known to repeat it.
        self._read = self.read_by_client() if len(self._written) < _MAX_BYTES else _UNKNOWN_TEXT
        self._written, self._shown_from, self._matched = bytearray(), 0, 0
        self._shown_until, self._batch = None, ""
        self.is_holding = bool(self._read)

    def keep(self, events: list[Event]) -> None:
        """Copy the text that is about to be written. While `is_holding`, call `without_held` instead."""
        for event in events:
            if type(event) is TextDelta:
                self.keep_text(event.text)

    def keep_text(self, text: str) -> None:
        self._batch = batch = self._batch + text
        if len(batch) >= _BATCH_CHARACTERS:
            if len(self._written) < _MAX_BYTES:
                self._written += batch.encode("utf-8", "surrogatepass")
                self._look_for_loop()
            self._batch = ""

    def _look_for_loop(self) -> None:
        written = self._written
        end = written[-2 * _MIN_PERIOD :]
        earlier = written.rfind(end, -_MAX_PERIOD - len(end), -1)
        if earlier >= 0 and self.holds_loops and len(written) < _MAX_BYTES:
            period = len(written) - len(end) - earlier
            if period >= _MIN_PERIOD and written.endswith(written[-period:] * _LOOP_ROUNDS):
                self.is_holding, self._period, self._shown_until = True, period, len(written)

    def without_held(self, events: list[Event], is_last: bool) -> list[Event]:
        """Return the events that may be written while `is_holding`."""
        is_loop = self._shown_until is not None
        take, let_go = (self._follow_loop, self._end_loop) if is_loop else (self._compare, self._end_repeat)
        kept: list[Event] = []
        for at, event in enumerate(events):
            if type(event) is TextDelta:
                kept += take(event.text)
            elif isinstance(event, ReasoningDelta | Activity) and not is_loop:
                kept.append(event)
            else:
                kept += [*let_go(), event]
            if not self.is_holding:
                self.keep(rest := events[at + 1 :])
                return kept + rest
        return kept + let_go() if is_last else kept

    def _follow_loop(self, text: str) -> list[Event]:
        written, new = self._written, text.encode("utf-8", "surrogatepass")
        written += new
        goes_on = written.endswith(new, 0, len(written) - self._period) and len(written) < _MAX_BYTES
        return [] if goes_on else self._end_loop()

    def _end_loop(self) -> list[Event]:
        held = _decode(self._written[self._shown_until :])
        self.is_holding, self._shown_until = False, None
        return [TextDelta(0, held)] if held else []

    def _compare(self, text: str) -> list[Event]:
        self._written += text.encode("utf-8", "surrogatepass")
        self._shown_from = len(self._written)
        text = text if self._matched else text.lstrip()
        same = len(commonprefix([text, self._read[self._matched : self._matched + len(text)]]))  # noqa: RUF071
        self._matched += same
        return self._end_repeat(text[same:]) if text[same:] or self._shown_from >= _MAX_BYTES else []

    def _end_repeat(self, new: str = "") -> list[Event]:
        """`new` is the text from where it differs. Only whitespace at the end need not be repeated."""
        unmatched = self._read[self._matched :]
        if unmatched.strip() or (unmatched and new[:1].strip()):
            whole = _decode(self._written).lstrip("\n")
            new = whole.strip() and (whole if self._read.endswith("\n") else f"\n\n{whole}")
        self._read += new
        self.is_holding = False
        return [TextDelta(0, new)] if new else []
