"""What becomes of frames that are not in the dialect. Clients ignore most of them, so guarding goes on."""

import re

from guardmw.core.context import ReplyContext
from guardmw.violations import Reason
from guardmw.wire.framing import BOM, PING_NAMES, Frame
from guardmw.wire.jsonio import as_object

_PING_DATA = re.compile(
    rb'\s*(?:|\{\}|\[DONE\]|%b|\{"type": ?"(?:%b)"\})\s*' % ((b"|".join(PING_NAMES),) * 2)
)
_MAX_PING_BYTES = 2048
_DATA_STARTS = (b"{", b"[", b"data:")  # of a stray line that some client might read
_WORD = re.compile(r"[\w/-]{0,128}")


class UnknownFrames:
    """Applies ON_UNKNOWN, and remembers what has passed."""

    def __init__(self, context: ReplyContext) -> None:
        self.events = 0  # that may hold what a model wrote
        self.has_stray_text = False  # lines that are no SSE field and no JSON
        self._context = context
        self._refuses = context.settings.on_unknown == "refuse"
        self._last_event = 0  # a hash

    def admit(self, frame: Frame) -> bool:
        """Whether the client gets this frame. Raises a Violation if it must end the reply."""
        if _is_filler(frame) or (frame.is_document and _is_status(frame.value) and not self._refuses):
            return True
        if frame.data is None and not frame.raw.lstrip().startswith(_DATA_STARTS):
            self.has_stray_text = True  # if that is all there is, it is refused at the end
            return not (self._refuses and self._context.enforces(Reason.UNKNOWN_REPLY))
        self._context.check_unknown_reply()
        self.events += 1
        return True

    def is_new(self, frame: Frame) -> bool:
        """Whether an event differs from the last. A changing status counts as progress; a ping does not."""
        last, self._last_event = self._last_event, hash(frame.data or frame.raw)
        return last != self._last_event


def _is_filler(frame: Frame) -> bool:
    """Whether a frame can hold no call: a comment, a home-made ping, or the app's own error."""
    if frame.data is None:
        line = frame.raw.removeprefix(BOM).lstrip()
        return bool(line.startswith(b":") or frame.name or frame.other_lines or _PING_DATA.fullmatch(line))
    if _PING_DATA.fullmatch(frame.data) or (frame.name in PING_NAMES and len(frame.data) < _MAX_PING_BYTES):
        return True
    return bool(as_object(frame.value).get("error"))


def _is_status(document: object) -> bool:
    """Whether a whole reply is a flat object of single words, such as `{"ok": true}`. No model wrote that."""
    return isinstance(document, dict) and all(
        _WORD.fullmatch(value) if isinstance(value, str) else isinstance(value, int | None)
        for value in document.values()
    )
