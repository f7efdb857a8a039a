"""Makes the frames of a later attempt go on from the earlier ones: the same id, and usage added up."""

from typing import Any

from msgspec import Raw

from guardmw.dialects.base import Dialect
from guardmw.events import Usage
from guardmw.wire.framing import Frame
from guardmw.wire.jsonio import JSON, as_object, loads


def _as_number(value: Any) -> float | None:
    """One with a fraction, such as a cost, comes as its text."""
    value = loads(bytes(value)) if isinstance(value, Raw) else value
    return value if type(value) in (int, float) else None


def _add(earlier: JSON, later: JSON) -> JSON:
    total = dict(earlier)
    for key, value in later.items():
        if (more := _as_number(value)) is not None and (so_far := _as_number(total.get(key))) is not None:
            total[key] = so_far + more
        elif isinstance(value, dict):
            total[key] = _add(as_object(total.get(key)), value)
        elif value is not None or key not in total:
            total[key] = value
    return total


class Continuation:
    """Follows the id and the usage through all the attempts of one reply."""

    def __init__(self, dialect: Dialect) -> None:
        self.earlier_usage: JSON = {}  # of the attempts before this one
        self._dialect = dialect
        self._usage: JSON = {}  # of this attempt
        self._identity: JSON | None = None  # that the client has had
        self._unread: Frame | None = None  # the latest. Usage comes first, last, or in every frame
        self._is_later = False

    def note_usage(self, frame: Frame | None) -> None:
        """Messages gives its usage in two parts, so a later figure replaces only its namesake."""
        unread, self._unread = self._unread, None
        for each in filter(None, (unread, frame)):
            usage = self._dialect.usage_in(self._dialect.reply_in(as_object(each.value)))
            self._usage |= {key: value for key, value in usage.items() if value is not None}

    def edit(self, frame: Frame) -> None:
        """Take a frame that is about to be written."""
        if self._identity and not self._is_later:
            self._unread = frame
            return
        dialect = self._dialect
        self.note_usage(frame)
        reply = self._dialect.reply_in(as_object(frame.value))
        if self._identity is None and reply.get(dialect.identity_members[0]) and not frame.is_document:
            self._identity = {key: reply[key] for key in dialect.identity_members if key in reply}
        if self._is_later:
            changes = {key: value for key, value in (self._identity or {}).items() if key in reply}
            if self.earlier_usage and dialect.usage_in(reply):
                changes |= dialect.usage_members(_add(self.earlier_usage, self._usage))
            if not changes.items() <= reply.items():
                reply |= changes
                frame.rewrite()

    def start_over(self, counted: Usage | None) -> None:
        """Another attempt begins. `counted` is our own count so far, if the app gave no last figure."""
        self.note_usage(None)
        self.earlier_usage, self._usage, self._is_later = _add(self.earlier_usage, self._usage), {}, True
        for key, ours in self._dialect.usage_of(counted).items() if counted else ():
            theirs = _as_number(self.earlier_usage.get(key))
            if self.earlier_usage.get(key) is None or (theirs is not None and theirs < ours):
                self.earlier_usage[key] = ours
