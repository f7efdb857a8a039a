import json

import pytest

from tests.parsers.random_calls import splits
from tests.parsers.reading import tools_of
from tests.parsers.repair.cases import CASES
from tests.parsers.repair.repairing import parse, parse_chunks

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])


def expected_calls(case):
    return [(call["name"], call["arguments"]) for call in case["calls"]]


@every_case
def test_whole_by_character_and_split_in_two(case):
    text, tools = case["text"], tools_of(case)
    result = parse(case["format"], text, tools)
    assert json.dumps(result.calls, sort_keys=True) == json.dumps(expected_calls(case), sort_keys=True)
    assert result.content.strip() == case["content"]
    for chunks in splits(text):
        assert parse_chunks(case["format"], chunks, tools) == result


@every_case
def test_a_cut_anywhere_leaves_only_whole_calls(case):
    for at in range(len(case["text"]) + 1):
        calls = parse_chunks(case["format"], [case["text"][:at]], tools_of(case), cut=True).calls
        assert calls == expected_calls(case)[: len(calls)]


@every_case
def test_without_the_repair_of_syntax_a_call_is_right_or_not_made(case):
    calls = parse(case["format"], case["text"], tools_of(case), repair="names,types").calls
    assert calls in ([], expected_calls(case))
