"""Keeps the user from reading the same words again when the model is asked again."""

import re
from io import StringIO
from os.path import commonprefix

from guardmw.events import Event, TextDelta

_MAX_CHARACTERS = 16384  # of each attempt's text, which is all that a later one is compared with
_MAX_INDENTATION = 128
_WHOLE_SENTENCES = re.compile(r".*(?:[.!?:]\s|[\n。！？])", re.DOTALL)
_THINK_TAG = re.compile(r"[<\[]/?[\w:|]{0,16}think[\w:|]{0,16}[>\]]", re.IGNORECASE)


class Preamble:
    """Leaves out the start of an attempt's text, as far as the user has read it in an earlier attempt."""

    def __init__(self) -> None:
        self._earlier: list[str] = []
        self._shown = StringIO(newline="")  # this attempt's text after the first new piece
        self._room = _MAX_CHARACTERS
        self._text = ""  # this attempt's text up to and including that piece
        self._may_be_a_repeat = False  # while true, text is held back
        self._last_shown = ""

    @property
    def held_bytes(self) -> int:
        return len(self._text) + self._shown.tell() + sum(map(len, self._earlier))

    def start_over(self) -> None:
        whole = self._text + self._shown.getvalue()
        if not self._may_be_a_repeat and (text := whole[:_MAX_CHARACTERS].strip()):
            self._earlier.append(text)
        self._shown, self._room = StringIO(newline=""), _MAX_CHARACTERS
        self._text, self._may_be_a_repeat = "", bool(self._earlier)

    def edit(self, events: list[Event]) -> None:
        """Change, in place, the events that are about to be written."""
        if self._may_be_a_repeat:
            events[:] = filter(None, map(self._without_repeat, events))
            return
        for event in events:
            if type(event) is TextDelta:
                self._last_shown = text = event.text
                if self._room > 0:
                    self._room -= self._shown.write(text)

    def _without_repeat(self, event: Event) -> Event | None:
        if type(event) is not TextDelta:
            return event
        self._text += event.text
        text = self._new_text() if self._may_be_a_repeat else event.text
        if not text:
            return None
        self._may_be_a_repeat, self._last_shown = False, text
        return TextDelta(event.choice, text)

    def _new_text(self) -> str:
        """What follows the repeat, set off from what the user has read. Nothing, until there is some."""
        text = self._text = self._text.lstrip()
        repeated = max(_repeated(text, earlier) for earlier in self._earlier)
        if not (new := text[repeated:].lstrip()):
            self._text = text[:repeated] + _shortened(text[repeated:])
            return ""
        line_so_far = text.removesuffix(new).rpartition("\n")[2]
        indented = line_so_far + new if line_so_far.isspace() else new
        if self._last_shown.endswith("\n"):
            return indented
        if self._last_shown[-1:].isspace():
            return new
        return text[repeated:] if text[:repeated] == self._earlier[-1] else "\n\n" + indented


def _shortened(whitespace: str) -> str:
    """A blank line is enough, and the indentation after it."""
    return "\n" * min(whitespace.count("\n"), 2) + whitespace.rpartition("\n")[2][:_MAX_INDENTATION]


def _repeated(text: str, earlier: str) -> int:
    """How much of `text` repeats `earlier`. Where the two part, only whole sentences count."""
    if text.startswith(earlier) or earlier.startswith(text):
        return min(len(text), len(earlier))
    sentences = _WHOLE_SENTENCES.match(commonprefix([text, earlier]))  # noqa: RUF071  (not paths)
    if not sentences or _open_blocks(sentences[0]) - _open_blocks(earlier):
        return 0  # keep the repeat, or an opening fence or `<think>` would be lost
    return sentences.end()


def _open_blocks(text: str) -> set[str]:
    """The kinds of block inside which the text ends."""
    tags = _THINK_TAG.findall(text)
    is_open = {"fence": text.count("```") % 2 == 1, "think": bool(tags) and "/" not in tags[-1]}
    return {kind for kind in is_open if is_open[kind]}
