"""Follows the code fences and inline code of an answer, where a call may be only an example."""

import re

# Reading prose in batches is several times cheaper than reading its tokens.
BATCH_CHARACTERS = 512
# Longer runs count as this long, so that a run which is still growing takes no memory.
_MAX_RUN = 64
_FENCE_RUN = 3
# Indentation, and the marks of lists and quotations, may stand before a fence.
_MARGIN = r"[ \t\r>*+.)0-9-]*+"
_is_margin = re.compile(_MARGIN).fullmatch
_has_blank_line = re.compile(rf"\n{_MARGIN}\n").search
_runs = re.compile("`+|~+").finditer


class Code:
    """One fenced block, or one span of inline code."""

    def __init__(self, opener: str, is_fence: bool) -> None:
        self.opener = opener
        self.is_fence = is_fence
        self.is_on_first_line = True
        self.is_closed = False


class Markdown:
    """Reads the text around calls. Any chunking gives the same result."""

    __slots__ = ("_in_margin", "_last", "_run", "_tail", "code", "has_prose", "unread")

    def __init__(self, has_prose: bool = False) -> None:
        self.unread = ""  # text that `read` has yet to see
        self.code: Code | None = None  # the open one
        self.has_prose = has_prose  # anything but whitespace, backticks and a fence's label
        self._run = ""  # at the end of the text, where it may still grow
        self._last = "\n"  # the character before, or "" after a call
        self._tail = ""  # the last two characters, unless a call came after them
        self._in_margin = True

    @property
    def is_in_sentence(self) -> bool:
        """Whether the text ends in a word and a space."""
        return self._last == " " and self._tail[:1].isalpha()

    def read(self, text: str = "") -> None:
        text, self._run, self.unread = self._run + self.unread + text, "", ""
        at = 0
        for run in _runs(text) if "`" in text or "~" in text else ():
            self._take_text(text[at : run.start()])
            at = run.end()
            if at == len(text):
                self._run = run[0][:_MAX_RUN]
            else:
                self._take_run(run[0][:_MAX_RUN], following=text[at])
        self._take_text(text[at:])

    def end_run(self) -> None:
        """A marker follows, or the reply is over."""
        self.read()
        if run := self._run:
            self._run = ""
            self._take_run(run, following="")

    def pass_call(self) -> None:
        self._last, self._tail, self._in_margin = "", "", False
        if self.code and self.code.is_fence:
            self.code.is_on_first_line = False

    def _take_text(self, text: str) -> None:
        if not text:
            return
        code = self.code
        if not self.has_prose:
            has_label = code and code.is_fence and code.is_on_first_line
            self.has_prose = bool((text.partition("\n")[2] if has_label else text).strip())
        _, newline, line = text.rpartition("\n")
        if code and newline:
            code.is_on_first_line = False
            if not code.is_fence and _has_blank_line("\n" * self._in_margin + text):
                self.code = None
        self._in_margin = bool((newline or self._in_margin) and _is_margin(line))
        self._last, self._tail = text[-1], (self._last + text[-2:])[-2:]

    def _take_run(self, run: str, following: str) -> None:
        code = self.code
        if code and self._closes(code, run, following):
            code.is_closed, self.code = True, None
        elif code and code.is_fence:
            self.has_prose = True
        elif self._in_margin and len(run) >= _FENCE_RUN:
            self.code = Code(run, is_fence=True)
        elif run[0] == "`" and self._last != "\\" and (code is None or self._was_stray(code)):
            self.code = Code(run, is_fence=False)
        self._last, self._in_margin = run[0], False

    def _closes(self, code: Code, run: str, following: str) -> bool:
        if not code.is_fence:
            return run == code.opener and not self._was_stray(code)
        may_close = code.is_on_first_line or not self._last or (self._in_margin and not following.isalnum())
        return may_close and run.startswith(code.opener)

    def _was_stray(self, inline: Code) -> bool:
        """On a later line, backticks after a space begin new code, so the earlier ones opened none."""
        return not inline.is_on_first_line and self._last == " " and not self._in_margin
