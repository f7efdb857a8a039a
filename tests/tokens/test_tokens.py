import argparse
import inspect
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from guardmw import count_tokens
from guardmw.tokens import TokenCounter, count_until, load_tokenizer
from guardmw.tokens.counting import PROMPT_WINDOW, STREAM_WINDOW
from tests.thinning import sample, thinned
from tests.tokenizers import REPOS, TIKTOKEN_SPLITS, count_at_once, edited_tokenizer, real_tokenizer

CJK = "今天下雨，我们留在家里读书。你呢？「晴れる」と、彼は言った！오늘은 비가 옵니다. 第3章：结果；\n"
TEXTS = {
    "prose": "".join(topics.values())[:40_000],
    "code": inspect.getsource(argparse)[:40_000],
    "cjk": CJK * 700,
}
FRAGMENTS = [
    *"aZ19 \n\t.,'\"/_-()<>{}#é中の。，！😀\u0301\u00a0\u3000\u200b\x1c²",
    *["  ", "\r\n", "\n\n", "'s", "'LL", "the", " word", "HTTP", "2024", "...", "<|endoftext|>", "</s>"],
]


@pytest.fixture(params=[*TIKTOKEN_SPLITS, *REPOS])
def spec(request):
    return real_tokenizer(request.param)


def stream(spec, text, size=4):
    """Return the count after each piece, and the total."""
    counter = TokenCounter(load_tokenizer(spec))
    counts = [counter.feed(text[start : start + size]) for start in range(0, len(text), size)]
    return counts, counter.total()


def assert_random_texts_add_up(spec, fragments):
    rng = random.Random(0)
    for _ in range(sample(150, 400)):
        text = "".join(rng.choices(fragments, k=rng.randint(1, 30)))
        counts, total = stream(spec, text, rng.randint(1, 6))
        assert total == count_at_once(spec, text), text
        assert [*counts, total] == sorted([*counts, total]), text


@pytest.mark.parametrize("kind", TEXTS)
@thinned
def test_windowed_and_streamed_counts_equal_one_shot_counts(spec, kind):
    text = TEXTS[kind]
    assert len(text) > 2 * PROMPT_WINDOW
    expected = count_at_once(spec, text)
    assert count_tokens(text, spec) == expected
    assert stream(spec, text)[1] == expected
    assert stream(spec, text, len(text))[1] == expected


def test_any_text_in_any_pieces_adds_up_and_never_overshoots(spec):
    assert_random_texts_add_up(spec, FRAGMENTS)


def test_a_stream_lags_by_one_word(spec):
    counter = TokenCounter(load_tokenizer(spec))
    text = ""
    for word in ["It", " was", " a", " quiet", " unremarkable", " day"]:
        assert counter.feed(word) == count_at_once(spec, text)
        text += word
        assert counter.total() == counter.total() == count_at_once(spec, text)


def test_a_megabyte_of_spaces(spec):
    text = " " * (1 << 20)
    expected = count_at_once(spec, " " * 1024) * 1024
    assert count_tokens(text, spec) == pytest.approx(expected, abs=len(text) // PROMPT_WINDOW)


@pytest.mark.parametrize("name", ["cl100k", "smollm2"])
def test_forced_cuts_cost_little_and_do_not_depend_on_chunking(name):
    spec = real_tokenizer(name)
    text = "a b" + "".join(random.Random(0).choices("abcdefgh", k=5 * STREAM_WINDOW)) + " end"
    (total,) = {stream(spec, text, size)[1] for size in (1, 7, STREAM_WINDOW, STREAM_WINDOW + 1, len(text))}
    assert total == pytest.approx(count_at_once(spec, text), abs=10)


def test_text_without_a_cut_is_counted_once_and_in_windows():
    lengths = []
    tokenizer = load_tokenizer(lambda text: lengths.append(len(text)) or len(text))
    lengths.clear()
    assert stream(tokenizer, "x" * 100_000)[1] == sum(lengths) == 100_000
    assert max(lengths) == STREAM_WINDOW


@pytest.mark.parametrize("name", ["r50k", "gpt2"])
def test_special_token_text_is_ordinary_text(name):
    assert count_tokens("<|endoftext|>", real_tokenizer(name)) == 7


def test_surrogates(spec):
    assert count_tokens("a \ud800 b\udfff", spec) == count_at_once(spec, "a \ufffd b\ufffd")
    assert stream(spec, "a \ud83d\ude00 b", 1)[1] == count_at_once(spec, "a 😀 b")


def added_token(number, content, **flags):
    defaults = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": 50257 + number, "content": content} | defaults | flags


def test_added_tokens_are_never_cut(tmp_path):
    added = [added_token(0, "<tool_call>"), added_token(1, "</think>"), added_token(2, "<end>", rstrip=True)]
    spec = edited_tokenizer("gpt2", tmp_path / "tokenizer.json", added_tokens=added)
    assert stream(spec, "</think><tool_call>", 1)[1] == 2
    assert_random_texts_add_up(
        spec, ["<tool_call>", "</think>", "<end>", "<tool", "_call", ">", " ", "a", "\n"]
    )


def test_a_tokenizer_that_prepends_a_space_like_llama_2(tmp_path):
    spec = edited_tokenizer(
        "gpt2", tmp_path / "tokenizer.json", normalizer={"type": "Prepend", "prepend": " "}
    )
    assert count_at_once(spec, " word") == 2
    assert_random_texts_add_up(spec, FRAGMENTS)


def test_truncation_and_padding_in_the_file_are_ignored(tmp_path):
    spec = edited_tokenizer(
        "gpt2",
        tmp_path / "tokenizer.json",
        truncation={"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        padding={
            "strategy": {"Fixed": 8},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "!",
        },
    )
    assert [count_tokens(" word" * words, spec) for words in (0, 1, 500)] == [0, 1, 500]


def test_separate_texts_are_counted_separately():
    spec = real_tokenizer("gpt2")
    assert count_tokens(iter(["th", "", "e"]), spec) == 2
    assert count_tokens("the", spec) == 1
    assert count_tokens([], spec) == 0


def test_counting_stops_once_over_the_limit():
    tokenizer = load_tokenizer(real_tokenizer("r50k"))
    assert count_until(tokenizer, repeat(" word"), 10) == 11
    assert 10 < count_until(tokenizer, [" word" * 100_000], 10) <= PROMPT_WINDOW
    assert count_until(tokenizer, [" word" * 10_000, ""], 10_000) == 10_000
    assert count_until(tokenizer, [" word" * 10_000, "!"], 10_000) == 10_001


@pytest.mark.parametrize("text", [b"bytes", [{"role": "user"}]])
def test_only_text_is_counted(text):
    with pytest.raises(TypeError, match="only text"):
        count_tokens(text, len)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(len, 45_000), (str.split, 10_000), (lambda text: ["<s>", *text.split()], 10_001)],
)
def test_functions_may_return_a_count_or_tokens(function, expected):
    text = "one, two " * 5000
    assert count_tokens(text, function) == stream(function, text)[1] == expected


def test_an_estimate_that_never_adds_up_is_off_by_at_most_one_a_window():
    text = "a bc def " * 5000
    assert stream(lambda text: len(text) // 7, text)[1] == pytest.approx(
        len(text) // 7, abs=len(text) // STREAM_WINDOW
    )


def test_loads_from_the_hub_by_name():
    spec = real_tokenizer("smollm2")
    assert count_tokens(CJK, f"hf:{REPOS['smollm2']}") == count_at_once(spec, CJK)


def test_one_tokenizer_per_name_however_many_threads_ask(tmp_path, monkeypatch):
    path = Path(shutil.copy(real_tokenizer("gpt2"), tmp_path))
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(4) as threads:
        (tokenizer,) = set(threads.map(load_tokenizer, [path, str(path), "tokenizer.json"] * 3))
        counts = set(threads.map(count_tokens, [TEXTS["code"]] * 8, repeat(tokenizer)))
    assert counts == {count_tokens(TEXTS["code"], tmp_path)} == {count_at_once(str(path), TEXTS["code"])}
    assert load_tokenizer(len) is load_tokenizer(len)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("gpt2", "there is no file .*gpt2; expected tiktoken:NAME, hf:REPO"),
        ("tiktoken:no_such_name", "Unknown encoding no_such_name"),
        ("hf:not a/repo/name", "hf:not a/repo/name"),
        (Path(__file__), r"test_tokens\.py"),
        (5, "expected tiktoken:NAME"),
        (lambda text: {"input_ids": [1]}, "an integer or a sequence of tokens, not dict"),
        (lambda text: len(text) / 4, "not float"),
        (lambda: 1, "positional argument"),
    ],
    ids=range(8),
)
def test_a_bad_tokenizer_fails_as_it_loads(spec, cause):
    with pytest.raises(ValueError, match=f"cannot load the tokenizer .*{cause}"):
        load_tokenizer(spec)


@pytest.mark.parametrize(("package", "spec"), [("tiktoken", "tiktoken:other"), ("tokenizers", "hf:other")])
def test_a_missing_library_names_the_extra(monkeypatch, package, spec):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ValueError, match=rf"guardmw\[{package}\]"):
        load_tokenizer(spec)
