"""The accuracy benchmarks accept the calls that answer a question, and no others."""

import pytest

from benchmarks.accuracy.replies import Model, Reply
from benchmarks.accuracy.scores import score_guardmw
from benchmarks.bfcl import Call, Question, json_schema, without_dots

TOOLS = [{"type": "function", "function": {"name": "port.moor", "parameters": {"type": "object"}}}]


def question(*accepted, id="q"):
    return Question(id, [], TOOLS, [Call("port.moor", arguments) for arguments in accepted])


def moor(**arguments):
    return Call("port.moor", arguments)


@pytest.mark.parametrize(
    ("value", "choices", "is_right"),
    [
        (7, [6, 7], True),
        (7, [7.0], True),
        (8, [6, 7], False),
        ("7", [7], False),
        (1, [True], False),
        (False, [0], False),
        (True, [True], True),
        (None, ["", 7], False),
        ("north-quay, 2", ["North Quay 2"], True),
        ("south quay", ["North Quay"], False),
        (["A", 2], [["a", 2]], True),
        ([2, "a"], [["a", 2]], False),
        (["a"], [["a", 2]], False),
        ({"side": "port"}, [{"side": ["port"], "lines": ["", 2]}], True),
        ({"side": "port"}, [{"side": "port"}], True),
        ({"side": "p"}, [{"side": "port"}], False),
        ({"side": "port", "tug": 1}, [{"side": ["port"]}], False),
    ],
)
def test_a_value_must_be_one_of_those_accepted(value, choices, is_right):
    assert question({"berth": choices}).is_answered_by([moor(berth=value)]) == is_right


def test_only_optional_arguments_may_be_left_out_and_none_added():
    asked = question({"berth": [7], "tug": ["", True]})
    assert asked.is_answered_by([moor(berth=7)])
    assert not asked.is_answered_by([moor(tug=True)])
    assert not asked.is_answered_by([moor(berth=7, pilot=True)])


def test_each_call_is_made_once_in_any_order():
    asked = question({"berth": [1]}, {"berth": [2]})
    one, two = moor(berth=1), moor(berth=2)
    assert asked.is_answered_by([two, one])
    for calls in ([], [one], [one, one], [one, two, two], [one, two._replace(name="port.leave")]):
        assert not asked.is_answered_by(calls)


def test_renaming_changes_the_tools_and_the_answer_alike():
    asked = question({}).renamed(without_dots)
    assert asked.tools[0]["function"]["name"] == "port_moor"
    assert asked.is_answered_by([Call("port_moor", {})])
    assert not asked.is_answered_by([moor()])


def test_types_are_respelled_at_any_depth_and_the_rest_is_kept():
    members = {"type": {"type": "any"}, "at": {"type": "tuple", "items": {"type": "float", "maximum": 90}}}
    assert json_schema({"type": "dict", "properties": members, "required": ["at"]}) == {
        "type": "object",
        "properties": {"type": {}, "at": {"type": "array", "items": {"type": "number", "maximum": 90}}},
        "required": ["at"],
    }


def test_only_whole_calls_are_scored():
    call = '<tool_call>{"name": "port.moor", "arguments": {"berth": 7}}</tool_call>'
    texts = {"whole": call, "cut": call[:57], "twice": call * 2, "then cut": call + call[:57], "prose": "7"}
    replies = [Reply(question({"berth": [7]}, id=id), text) for id, text in texts.items()]
    assert score_guardmw(Model("", "", "hermes"), replies, repair="off").right == {"whole", "then cut"}
