import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardmw.parsers.events import CallStats
from guardmw.parsers.scanner import InvalidJSON, ObjectScanner
from tests.parsers.strategies import VALUES
from tests.thinning import sample


def scan(chunks):
    stats = CallStats()
    scanner = ObjectScanner(stats)
    try:
        text = "".join(map(scanner.feed, chunks))
    except InvalidJSON as error:
        return str(error)
    return text, scanner.done, stats


def is_object(text):
    def refuse(constant):
        raise ValueError(constant)

    try:
        return isinstance(json.loads(text, strict=False, parse_constant=refuse), dict)
    except ValueError:
        return False


@settings(max_examples=sample(150, 400))
@given(VALUES, st.sampled_from([None, 0, 3]), st.randoms(use_true_random=False))
def test_agrees_with_json_on_mutated_text(value, indent, random):
    text = json.dumps({"v": value, "padding": "x" * 40}, indent=indent, ensure_ascii=random.random() < 0.5)
    for _ in range(random.randrange(3)):
        at = random.randrange(len(text))
        text = (
            text[:at] + random.choice(['"', "\\", "", *"{}[],:0-.eE \n\0"]) + text[at + random.randrange(2) :]
        )
    result = scan([text])
    assert scan(text) == result
    assert (isinstance(result, tuple) and result[1]) == is_object(text)
    if is_object(text):
        assert json.loads(result[0]) == json.loads(text, strict=False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[1]", "expected an object"),
        ('{"a": NaN}', "expected a value"),
        ('{"a": -Infinity}', "expected a digit"),
        ('{"a": 01}', "expected a comma or a closing bracket"),
        ('{"a": 1 2}', "expected a comma or a closing bracket"),
        ('{"a": [1}}', "the brackets do not match"),
        ('{"a": 1,}', "expected a quoted key"),
        ('{"a": "\\x"}', "expected a valid escape"),
        ('{"a": "\\u12"}', "expected four hex digits"),
        ('{"a": tru}', "expected true, false or null"),
        ("{} {}", "text follows the object"),
        ("{}x", "text follows the object"),
    ],
)
def test_names_the_cause(text, cause):
    assert scan([text]) == scan(text) == cause


def test_escapes_control_characters_only_in_strings():
    assert scan(['{\n"a\t": "b\n\0"}\n'])[0] == '{\n"a\\t": "b\\n\\u0000"}\n'


@pytest.mark.parametrize(
    ("text", "depth", "whitespace"),
    [
        ("{}", 1, 0),
        ('{"a":[[{"b":"         [[[["}]],"padding":"' + "x" * 40 + '"}', 4, 0),
        ('{"a":  \n  1}', 1, 5),
        ("   {}  ", 1, 3),
        (" {}    ", 1, 4),
    ],
)
def test_measures(text, depth, whitespace):
    assert scan([text]) == scan(text) == (text, True, CallStats(0, depth, whitespace))


def test_whitespace_does_not_start_the_object():
    scanner = ObjectScanner(CallStats())
    scanner.feed(" \n")
    assert not scanner.started
    scanner.feed("{")
    assert scanner.started
    assert not scanner.done


def test_depth_needs_no_recursion():
    assert scan(['{"a":' + "[" * 50_000 + "]" * 50_000 + "}"])[1:] == (True, CallStats(0, 50_001, 0))


def test_a_run_of_whitespace_goes_on_from_a_fragment_that_was_mended():
    scanner = ObjectScanner(measure := CallStats())
    assert scanner.feed('{"a":"\n"  ') + scanner.feed(" }") == '{"a":"\\n"   }'
    assert measure.whitespace == 3
