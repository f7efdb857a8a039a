"""A counting function, and the places where text can be cut without changing its count."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import pairwise

# Each rule matches the character before a cut.
_BEFORE_SPACE = r"\S(?= )"
_BEFORE_CJK_MARK = r"[^\W_](?=[、。，！？：；])"
_BEFORE_MARK = r"[^\W_](?=[\t\r\n!-&(-/:-@\[-`{-~])"  # ASCII punctuation, but not the apostrophe of "it's"

# SentencePiece starts every text with a word mark, and some functions add a start token. For those, what
# follows a cut is counted behind this word, whose own count is then taken off.
_LEAD = "a"

# Finest first. A tokenizer gets the first under which the sample's pieces add up.
_SCHEMES = (
    (f"{_BEFORE_SPACE}|{_BEFORE_MARK}|{_BEFORE_CJK_MARK}", ""),
    (f"{_BEFORE_SPACE}|{_BEFORE_CJK_MARK}", _LEAD),
    (_BEFORE_SPACE, _LEAD),
)
_SAMPLE = (
    "It's 3.14, isn't it?  See e.g. item 2) of the U.S. well-known list: 10% off!\n\n"
    'def read_all(self, path="/srv/a.txt"):\r\n\treturn {"rows":[1,22,333]}  # <b>x</b>\n    pass\n'
    "今天下雨，我们在家。你呢？好！ 雨です、はい。 1。 2， Ça va; да, нет. "
)

_CACHED_WORDS = 4096
_CACHED_WORD_LENGTH = 32


class Tokenizer:
    """Counts tokens. Safe to share between threads if `count` is.

    `added_tokens` are strings that the tokenizer matches whole before it splits the text, like `</think>`.
    """

    def __init__(self, count: Callable[[str], int], added_tokens: Iterable[str] = ()) -> None:
        self._count = count
        # A stream is counted word by word, and most words recur.
        self._count_word = lru_cache(_CACHED_WORDS)(self._count_text)
        rule, self._lead = next((scheme for scheme in _SCHEMES if self._adds_up(*scheme)), ("(?!)", ""))
        self._lead_count = self._count_text(self._lead)
        self._match_to_last_cut = re.compile(f"(?s:.*)(?:{rule})").match
        # By length, each added token up to the character after a would-be cut.
        self._uncuttable: dict[int, set[str]] = {}
        for token in added_tokens:
            padded = token + " "  # some swallow the spaces after them
            for cut in re.finditer(rule, padded):
                self._uncuttable.setdefault(cut.end() + 1, set()).add(padded[: cut.end() + 1])

    def count(self, text: str, after_cut: bool = False) -> int:
        """Count `text` at once. With `after_cut`, count what it adds to the text that it was cut from."""
        count = self._count_word if len(text) <= _CACHED_WORD_LENGTH else self._count_text
        return count(self._lead + text) - self._lead_count if after_cut else count(text)

    def last_cut(self, text: str, start: int, end: int) -> int:
        """Return the last safe cut strictly between `start` and `end`, or 0."""
        while match := self._match_to_last_cut(text, start, end):
            end = match.end()
            for length, beginnings in self._uncuttable.items():
                if text[max(0, end + 1 - length) : end + 1] in beginnings:
                    break
            else:
                return end
        return 0

    def _count_text(self, text: str) -> int:
        if not text.isascii():
            # Joins a surrogate pair that arrived in halves, and replaces a lone half.
            text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        return self._count(text) if text else 0

    def _adds_up(self, rule: str, lead: str) -> bool:
        count = self._count_text
        total = 0
        for start, end in pairwise([0, *(cut.end() for cut in re.finditer(rule, _SAMPLE)), len(_SAMPLE)]):
            total += count(lead + _SAMPLE[start:end]) - count(lead) if start else count(_SAMPLE[:end])
            if total != count(_SAMPLE[:end]):
                return False
        return True
