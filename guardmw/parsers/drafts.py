"""Calls that the text after them may yet show to be a thought or an example."""

import re

from guardmw.buffer import TextBuffer
from guardmw.parsers.events import CallStats, MalformedCall, MeasuredEvent
from guardmw.parsers.markdown import Code

# No more prose than this waits behind a draft.
PROSE_AFTER_DRAFT = 1024
# Each draft costs a few hundred bytes beyond its text. A reply with more has run away, and they stay text.
MAX_DRAFTS = 256
# Enough to hold any closer.
_TAIL_CHARACTERS = 100
_ends_in_brackets = re.compile(r"""(?:\}\s*+\]?+|["']\s*+\)\s*+\]?+)\s*+(?:<[^<>\s]++>\s*+)?+\Z""").search


class Drafts:
    """A run of drafts and the prose after them, kept both as text and as calls."""

    def __init__(self) -> None:
        self.as_text = TextBuffer()
        self.as_calls: list[MeasuredEvent | str] = []
        self.stats = CallStats()
        self.count = 0
        self.prose_since = 0
        self.code: Code | None = None  # in which they stand
        # In the prose after them, one of these shows that they were inside another call's value.
        self.closers: tuple[str, ...] = ()
        self.follows_failure = False
        self.is_shown = False  # their text has gone out, so prose no longer waits
        self.ends_thinking = False  # they are the end of a closed think block
        self.shown_bytes = 0
        self._tail = ""  # of the prose after them

    def add(self, text: str, events: list[MeasuredEvent], stats: CallStats, code: Code | None) -> None:
        self.stats = with_drafts(self, stats)
        self.as_text.write(text)
        self.as_calls += events
        self.count += 1
        self.prose_since, self.is_shown, self._tail = 0, False, ""
        if code and not (self.code and self.code.is_closed):
            self.code = code

    def hold_prose(self, text: str) -> None:
        self.as_text.write(text)
        self.prose_since += len(text)
        if self.as_calls and isinstance(last := self.as_calls[-1], str):
            self.as_calls[-1] = last + text
        else:
            self.as_calls.append(text)

    def show(self) -> str:
        """Give up their text. The calls are kept."""
        text = self.as_text.read()
        self.shown_bytes += self.as_text.size
        self.as_text.clear()
        self.as_calls = [
            MalformedCall("", event.cause) if isinstance(event, MalformedCall) else event
            for event in self.as_calls
            if not isinstance(event, str)
        ]
        self.is_shown = True
        return text

    def keep_last_calls(self) -> bool:
        """Forget the calls that prose follows, and return whether any are left."""
        prose = [at for at, event in enumerate(self.as_calls) if isinstance(event, str) and event.strip()]
        del self.as_calls[: max(prose, default=-1) + 1]
        return bool(self.as_calls)

    def is_cancelled_by(self, prose: str) -> bool:
        text = self._tail + prose
        self._tail = text[-_TAIL_CHARACTERS:]
        return bool(self.ends_thinking and prose.strip()) or any(closer in text for closer in self.closers)

    @property
    def are_in_a_failed_call(self) -> bool:
        """At the end: whether the prose after them ends as arguments do, which need not have a closer."""
        return self.follows_failure and _ends_in_brackets(self._tail) is not None


def with_drafts(drafts: Drafts | None, call: CallStats) -> CallStats:
    """Add the drafts' stats to a call's. They are all in memory at once, so one cap covers them."""
    if drafts is None:
        return call
    earlier = drafts.stats
    return CallStats(
        drafts.shown_bytes + drafts.as_text.size + call.size,
        max(earlier.depth, call.depth),
        max(earlier.whitespace, call.whitespace),
    )
