import json

import pytest

from guardmw.parsers.events import CallEnd, CallStart, IncompleteCall
from tests.parsers.random_calls import splits
from tests.parsers.reading import CASES, read, read_chunks, tools_of
from tests.thinning import sample

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])


def expected_calls(case):
    return [(call["name"], call["arguments"]) for call in case["calls"]]


@every_case
def test_whole_by_character_and_split_in_two(case):
    text, tools = case["text"], tools_of(case)
    result = read(case["format"], text, tools)
    # As text, so that True and 1 differ.
    assert json.dumps(result.calls, sort_keys=True) == json.dumps(expected_calls(case), sort_keys=True)
    assert result.content.strip() == case["content"]
    for chunks in splits(text):
        assert read_chunks(case["format"], chunks, tools) == result


@every_case
def test_a_cut_anywhere_leaves_only_whole_calls(case):
    text, tools = case["text"], tools_of(case)
    for at in range(0, len(text), 1 + len(text) // sample(250, 500)):
        result = read_chunks(case["format"], [text[:at]], tools, cut=True)
        assert result.calls == expected_calls(case)[: len(result.calls)]
        if case["calls"] and len(result.only(CallStart)) > len(result.only(CallEnd)):
            assert isinstance(result.events[-1], IncompleteCall)
            assert text[:at].endswith(result.events[-1].text)
