"""Loads each tokenizer once, from whichever library its name asks for."""

import os
from collections.abc import Callable, Hashable, Mapping, Sized
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from threading import Lock
from typing import Any, SupportsIndex

from guardmw.checkpoints import read_text
from guardmw.tokens.tokenizer import Tokenizer

TokenFunction = Callable[[str], int | Sized]
TokenizerSpec = str | os.PathLike[str] | TokenFunction | Tokenizer

_ACCEPTED = "tiktoken:NAME, hf:REPO, the path of a tokenizer.json, or a callable"
_SHORT_TEXT = 256  # characters that take less time to count than the GIL may take to come back
_MAX_FILE_BYTES = 256 << 20  # real ones reach a few tens of MiB

_loaded: dict[str, Tokenizer] = {}
_loading = Lock()


def load_tokenizer(spec: TokenizerSpec) -> Tokenizer:
    """Return this process's tokenizer for `spec`, or raise `ValueError` with the cause."""
    if isinstance(spec, Tokenizer):
        return spec
    try:
        if isinstance(spec, str):
            return _by_name(spec if spec.startswith(("tiktoken:", "hf:")) else _absolute(spec))
        if isinstance(spec, os.PathLike):
            return _by_name(_absolute(spec))
        if callable(spec):
            return _from_known_function(spec) if isinstance(spec, Hashable) else _from_function(spec)
        raise TypeError(f"expected {_ACCEPTED}")
    except Exception as error:  # the libraries raise anything from HTTP errors to a bare Exception
        raise ValueError(f"cannot load the tokenizer {spec!r:.200}: {error}") from error


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _by_name(name: str) -> Tokenizer:
    if name not in _loaded:
        with _loading:
            if name not in _loaded:
                _loaded[name] = _load(name)
    return _loaded[name]


def _load(name: str) -> Tokenizer:
    if name.startswith("tiktoken:"):
        return _from_tiktoken(name.removeprefix("tiktoken:"))
    if name.startswith("hf:"):
        return _from_tokenizers(_require("tokenizers").Tokenizer.from_pretrained(name.removeprefix("hf:")))
    path = os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name
    if not os.path.isfile(path):
        raise FileNotFoundError(f"there is no file {path}; expected {_ACCEPTED}")
    return _from_tokenizers(_require("tokenizers").Tokenizer.from_str(read_text(Path(path), _MAX_FILE_BYTES)))


def _require(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        raise ImportError(f"it needs the {package} extra: pip install 'guardmw[{package}]'") from error


def _from_tiktoken(name: str) -> Tokenizer:
    encode = _require("tiktoken").get_encoding(name).encode_ordinary
    return Tokenizer(lambda text: len(encode(text)))


def _from_tokenizers(source: Any) -> Tokenizer:
    """Count the text alone: no start or end token, no padding or truncation, and no special tokens."""
    if hasattr(source, "compile"):  # 1.0 and later
        source.truncation = source.padding = None
        compiled = source.compile()
        added = compiled.added_tokens

        def count(text: str) -> int:
            return len(compiled.encode(text, add_special_tokens=False, encode_special_tokens=True))
    else:
        source.no_truncation()
        source.no_padding()
        source.encode_special_tokens = True
        added = source.get_added_tokens_decoder()

        def count(text: str) -> int:
            if len(text) <= _SHORT_TEXT:
                return len(source.encode(text, add_special_tokens=False))
            # Only the batch methods release the GIL.
            return len(source.encode_batch_fast([text], add_special_tokens=False)[0])

    return Tokenizer(count, [token.content for token in added.values() if not token.special])


def _from_function(function: TokenFunction) -> Tokenizer:
    def count(text: str) -> int:
        result: object = function(text)
        # A transformers tokenizer, called directly, returns a mapping whose length is not a count.
        if isinstance(result, Sized) and not isinstance(result, str | Mapping):
            return len(result)
        if isinstance(result, SupportsIndex):
            return result.__index__()
        raise TypeError(f"it must return an integer or a sequence of tokens, not {type(result).__name__}")

    return Tokenizer(count)


# Bounded, because a caller may pass a new lambda every time.
_from_known_function = lru_cache(16)(_from_function)
