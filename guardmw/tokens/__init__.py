"""Token counts in flat memory, for whole prompts and for streams."""

from guardmw.tokens.counting import TokenCounter, count_until
from guardmw.tokens.loading import TokenizerSpec, load_tokenizer
from guardmw.tokens.tokenizer import Tokenizer

__all__ = ["TokenCounter", "Tokenizer", "TokenizerSpec", "count_until", "load_tokenizer"]
