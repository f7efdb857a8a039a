"""Counts text piece by piece, cutting only where the pieces add up to the count of the whole."""

from collections.abc import Iterable

from guardmw.tokens.tokenizer import Tokenizer

# The most characters counted at once. Text with no safe cut in a window is cut at its end regardless.
PROMPT_WINDOW = 16384  # a few MB inside the tokenizer
STREAM_WINDOW = 4096  # a stream keeps this much, and may count it on the event loop


class TokenCounter:
    """Counts one text that arrives in pieces. The total does not depend on the pieces' sizes."""

    __slots__ = ("_after_cut", "_tail", "_tokenizer", "_window", "counted")

    def __init__(self, tokenizer: Tokenizer, window: int = STREAM_WINDOW) -> None:
        self._tokenizer = tokenizer
        self._window = window
        self.counted = 0
        self._tail = ""
        self._after_cut = False

    def feed(self, text: str) -> int:
        """Return the count up to the last safe cut, which later text can only add to."""
        tokenizer, window = self._tokenizer, self._window
        searched = len(self._tail) - 1 if self._tail else 0
        text = self._tail + text
        start = 0
        while (cut := tokenizer.last_cut(text, searched, start + window + 1)) or len(text) - start > window:
            end = cut or start + window
            self.counted += tokenizer.count(text[start:end], self._after_cut)
            self._after_cut = cut > 0
            start = searched = end
        self._tail = text[start:]
        return self.counted

    def total(self) -> int:
        """Return the count if the text were to end here. Feeding may go on afterwards."""
        return self.counted + self._tokenizer.count(self._tail, self._after_cut)


def count_until(tokenizer: Tokenizer, texts: Iterable[str], limit: int | None) -> int:
    """Add up the counts of separate texts, and stop within a window of passing `limit`."""
    total = 0
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"only text can be counted, not {type(text).__name__}")
        if len(text) <= PROMPT_WINDOW:
            total += tokenizer.count(text)
        else:
            counter = TokenCounter(tokenizer, PROMPT_WINDOW)
            for start in range(0, len(text), PROMPT_WINDOW):
                so_far = total + counter.feed(text[start : start + PROMPT_WINDOW])
                if limit is not None and so_far > limit:
                    return so_far
            total += counter.total()
        if limit is not None and total > limit:
            break
    return total
