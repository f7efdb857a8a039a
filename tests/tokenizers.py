"""Real tokenizers for tests and benchmarks, from the Hugging Face Hub.

`real_tokenizer("gpt2")` returns a value for the `TOKENIZER` setting, and `count_at_once` is the reference
count, straight from the library.
"""

import json
import os
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext import openai_public

REPOS = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}
# tiktoken's own vocabularies are not on the Hub, so each of its three ways to split text gets GPT-2's.
TIKTOKEN_SPLITS = {"r50k": "r50k_base", "cl100k": "cl100k_base", "o200k": "o200k_base"}


def real_tokenizer(name):
    """Return the spec of one of `REPOS`, or of one of `TIKTOKEN_SPLITS`, which only this process knows."""
    if name in REPOS:
        return download(REPOS[name], "tokenizer.json")
    return f"tiktoken:{_encoding(name).name}"


def count_at_once(spec, text):
    if spec.startswith("tiktoken:"):
        return len(tiktoken.get_encoding(spec.removeprefix("tiktoken:")).encode_ordinary(text))
    return _reference(spec)(text)


def download(repo, filename):
    path = _download(repo, filename)
    if isinstance(path, Exception):
        if os.environ.get("CI", "").lower() == "true":
            raise path
        pytest.skip(f"cannot get {repo} from the Hugging Face Hub ({type(path).__name__})")
    return path


def edited_tokenizer(name, path, **changes):
    """Write a copy of a real tokenizer.json with some top-level keys changed, and return its spec."""
    original = json.loads(Path(real_tokenizer(name)).read_bytes())
    path.write_text(json.dumps(original | changes))
    return str(path)


@cache
def _download(repo, filename):
    try:
        return hf_hub_download(repo, filename)
    except Exception as error:  # returned, so that the failure is cached too
        return error


@cache
def _encoding(name):
    with mock.patch.object(openai_public, "load_tiktoken_bpe"):  # which would download
        pattern = openai_public.ENCODING_CONSTRUCTORS[TIKTOKEN_SPLITS[name]]()["pat_str"]
    files = [download(REPOS["gpt2"], filename) for filename in ("merges.txt", "vocab.json")]
    # The files are local, so tiktoken need not copy them to its cache.
    with mock.patch("tiktoken.load.read_file_cached", lambda path, *_: Path(path).read_bytes()):
        ranks = data_gym_to_mergeable_bpe_ranks(*files)
    encoding = tiktoken.Encoding(
        f"gpt2-{name}", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 50256}
    )
    tiktoken.registry.ENCODINGS[encoding.name] = encoding
    return encoding


@cache
def _reference(path):
    source = tokenizers.Tokenizer.from_file(path)
    if hasattr(source, "compile"):
        compiled = source.compile()
        return lambda text: len(compiled.encode(text, add_special_tokens=False, encode_special_tokens=True))
    source.encode_special_tokens = True
    return lambda text: len(source.encode(text, add_special_tokens=False))
