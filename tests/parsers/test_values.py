import ast
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parsers.reading import read, read_chunks
from tests.parsers.strategies import VALUES
from tests.thinning import sample


def of(*names):
    return {"type": list(names)}


def typed(text, root, format="qwen3_coder"):
    call = {
        "qwen3_coder": f"<function=a>\n<parameter=v>\n{text}\n</parameter>\n</function>",
        "glm47": f"<tool_call>a<arg_key>v</arg_key><arg_value>{text}</arg_value></tool_call>",
    }
    ((_, arguments),) = read(format, call[format], {"a": root}).calls
    return arguments["v"]


DEFINITIONS = {
    "count": {"type": "integer"},
    "a/b c": {"type": "boolean"},
    "tree": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "array"}]},
    "loop": {"$ref": "#/$defs/loop"},
    "list": [{"type": "number"}],
}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " null ", " null "),
        ({"type": "string"}, '"q"', '"q"'),
        ({}, "2", "2"),
        ({"type": "integer"}, " 007 ", 7),
        ({"type": "integer"}, "2.5", 2.5),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "", ""),
        ({"type": "integer"}, "None", None),
        ({"type": "integer"}, "1 2", "1 2"),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "+.5", 0.5),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "Float"}, "-1e3", -1000.0),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "boolean"}, "0", False),
        ({"type": "boolean"}, "maybe", "maybe"),
        ({"type": "object"}, "{'a': (True, None)}", {"a": [True, None]}),
        ({"type": "object"}, '{"a": "b\nc"}\n', {"a": "b\nc"}),
        ({"type": "object"}, '{"a": 1', '{"a": 1'),
        ({"type": "array"}, '[1], "b": [2]', '[1], "b": [2]'),
        ({"type": "array"}, "[NaN]", "[NaN]"),
        ({"items": {}}, "[1]", [1]),
        (of("string", "integer"), "007", "007"),
        (of("string", "integer"), "7", 7),
        (of("string", "integer"), "7.5", "7.5"),
        (of("string", "null"), "null", None),
        (of("string", "null"), "None", None),
        (of("string", "null"), "none", "none"),
        (of("string", "object"), '"q"', '"q"'),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["None", "Some", None]}, "None", "None"),
        ({"const": True}, "True", True),
        ({"oneOf": [of("array"), of("null")]}, "[]", []),
        ({"anyOf": [of("integer"), {}]}, "true", "true"),
        ({"allOf": [of("string", "integer"), of("string")]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/count"}, {"minimum": 0}]}, "1", 1),
        ({"$ref": "#/$defs/a~1b%20c"}, "true", True),
        ({"$ref": "#/$defs/list/0"}, "1.5", 1.5),
        ({"$ref": "#/$defs/tree"}, "[[]]", [[]]),
        ({"$ref": "#/$defs/loop"}, "1", "1"),
        ({"$ref": "#/$defs/missing"}, "1", "1"),
        ({"$ref": "other.json#/$defs/count"}, "1", "1"),
        ({"$ref": "#"}, "{}", {}),
    ],
)
def test_a_raw_value_is_typed_by_its_schema(schema, text, value):
    assert repr(typed(text, {"properties": {"v": schema}, "$defs": DEFINITIONS})) == repr(value)


def test_none_is_a_string_where_the_template_writes_json():
    assert typed("None", {"properties": {"v": of("string", "null")}}, "glm47") == "None"


@pytest.mark.parametrize(
    "root",
    [
        {"additionalProperties": of("integer")},
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#", "properties": {"v": of("integer")}}}},
        {"oneOf": [{"properties": {"w": {}}}, {"properties": {"v": of("integer")}}]},
    ],
)
def test_properties_are_found_wherever_they_are_declared(root):
    assert typed("1", root) == 1


def nested(depth):
    schema = of("integer")
    for _ in range(depth):
        schema = {"anyOf": [schema, schema]}
    return schema


@pytest.mark.parametrize(
    "junk",
    [
        None,
        True,
        "object",
        [1],
        {"properties": [1], "type": {"a": 1}, "anyOf": 3, "$ref": 4, "enum": {}},
        {"type": [[], {}], "allOf": [None], "$ref": "#/allOf/" + "9" * 5000},
        {"anyOf": [{}] * 100_000},
        nested(5000),
    ],
    ids=range(8),
)
def test_a_hostile_schema_leaves_a_string(junk):
    assert typed("1", junk) == typed("1", {"properties": {"v": junk}}) == "1"


def test_references_that_double_are_followed_once():
    definitions = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"} for _ in range(9)]} for n in range(14)}
    root = {"properties": {"v": {"$ref": "#/$defs/0"}}, "$defs": definitions | {"14": of("integer")}}
    assert typed("1", root) == 1


@settings(max_examples=sample(100, 300))
@given(VALUES, st.sampled_from([repr, ascii]))
def test_python_values_come_back(value, write):
    assert read("pythonic", f"[tide_at(v={write(value)})]").calls == [("tide_at", {"v": value})]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
@settings(max_examples=sample(200, 500))
@given(
    st.sampled_from(["'", '"', "'''", '"""', "r'", 'R"""', "u'"]),
    st.lists(st.sampled_from([*"'\"\\ nx07é", "\\u00e9", "\\N{BULLET}", "\\U0001F30A", "\\a"])),
)
def test_python_strings_agree_with_ast(opener, pieces):
    literal = opener + "".join(pieces) + opener.lstrip("rRu")
    text = f"[tide_at(v={literal})]"
    result = read_chunks("pythonic", text)
    assert result == read_chunks("pythonic", [text])
    try:
        expected = [("tide_at", {"v": ast.literal_eval(literal)})]
    except (SyntaxError, ValueError):
        expected = []
    assert result.calls == expected


@pytest.mark.parametrize(
    "literal", ["0xFF", "-0b11", "1_000", "1E-2", "5.e1", "()", "(1,)", "((1,), [2,])", "'a\\\nb'"]
)
def test_python_spellings(literal):
    expected = json.loads(json.dumps(ast.literal_eval(literal)))
    assert read("pythonic", f"[tide_at(v={literal})]").calls == [("tide_at", {"v": expected})]


@pytest.mark.parametrize(
    "literal",
    ["x", "1j", "-", "1e", "_1", "b'a'", "[1,,]", "[,]", "{1:}", "{1:2,3}", "([1])", "f(1)", "'\\U99999999'"],
)
def test_what_is_no_literal_stays_text(literal):
    text = f"[tide_at(v={literal})]"
    result = read("pythonic", text)
    assert (result.calls, result.content) == ([], text)


@pytest.mark.parametrize("size", [3, 4096])
@pytest.mark.parametrize("after", ["", " junk"])
def test_a_python_literal_may_be_of_any_length(size, after):
    rows = [{"id": number, "open": True, "note": None} for number in range(1000)]
    text = f'<function name="a"><param name="v">{rows}{after}</param></function>'
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    result = read_chunks("minicpm5", chunks, {"a": {"properties": {"v": of("array")}}})
    assert result.calls == [("a", {"v": f"{rows}{after}" if after else rows})]
