import json

import pytest

from guardmw.parsers.repair.names import DeclaredNames
from tests.parsers.repair.repairing import COUNT, TEXT, VIK, hermes, parse

FLAG, LIST = {"type": "boolean"}, {"type": "array", "items": COUNT}


def repaired(arguments, schema, repair="on"):
    [(_, text)] = parse("hermes", hermes(arguments), {"tide_at": schema}, repair).raw_calls
    return text


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        (COUNT, '"-8"', "-8"),
        (COUNT, '"12345678901234567890123"', "12345678901234567890123"),
        ({"type": "number"}, '"1.10"', "1.10"),
        (FLAG, '"true"', "true"),
        (FLAG, '"False"', "false"),
        ({"type": ["integer", "null"]}, '"null"', "null"),
        ({"anyOf": [LIST, {"type": "null"}]}, '"[1, \\"2\\"]"', "[1,2]"),
        (LIST, '"(1, 2)"', "[1,2]"),
        ({"enum": [1, 2]}, '"2"', "2"),
        (
            {"$ref": "#/$defs/node"},
            '{"next": "{\\"next\\": {\\"n\\": \\"1\\"}}"}',
            '{"next":{"next":{"n":1}}}',
        ),
        ({"additionalProperties": COUNT}, '{"a": "1"}', '{"a":1}'),
        ({"prefixItems": [TEXT, FLAG], "items": COUNT}, '["1", "true", "1"]', '["1",true,1]'),
        (TEXT, "1.10", '"1.10"'),
        ({"type": ["string", "null"]}, "7", '"7"'),
    ],
)
def test_a_value_gets_the_type_that_it_spells(schema, written, meant):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": COUNT}}
    root = {"properties": {"v": schema}, "$defs": {"node": node}}
    assert repaired(f'{{"v": {written}}}', root) == f'{{"v":{meant}}}'
    assert repaired(f'{{"v": {written}}}', root, "syntax,names") == f'{{"v": {written}}}'


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        *((COUNT, text) for text in ('"8.5"', '"8 days"', '"08"', '""', '"1,000"', '"true"', "8.5", "[8]")),
        *(({"type": "number"}, text) for text in ('"NaN"', '"1e999"', '"$5"')),
        *((FLAG, text) for text in ('"1"', '"yes"', "1", '"null"')),
        *((LIST, text) for text in ('"1"', '"1, 2"', '"[1, 2"', '"[1] and 2"')),
        *((TEXT, text) for text in ("true", "null", "[1]", '"8"')),
        ({"type": ["string", "integer"]}, '"8"'),
        ({"type": ["string", "boolean"]}, "1"),
        ({"anyOf": [TEXT, {"minimum": 0}]}, "8"),
        ({"anyOf": [COUNT, {}]}, '"8"'),
        ({}, '"8"'),
        ({"patternProperties": {"^a": TEXT}, "additionalProperties": COUNT}, '{"a": "1"}'),
        ({"anyOf": [{"prefixItems": [TEXT]}, LIST]}, '["1"]'),
        ({"anyOf": [{"type": "array"}, LIST]}, '["1"]'),
        ({"anyOf": [{"type": "object"}, {"properties": {"n": COUNT}}]}, '{"n": "1"}'),
        *(
            ({"anyOf": [{"type": "object", "properties": {"n": COUNT}}, other]}, '{"n": "1"}')
            for other in (
                {},
                True,
                {"type": "object", "additionalProperties": True},
                {"type": "object", "additionalProperties": TEXT},
            )
        ),
        ({"type": "array"}, json.dumps(r"['D:\Apiary', 'D:\new']")),
    ],
)
def test_other_values_stay_as_they_are(schema, written):
    assert repaired(f'{{"v": {written}}}', {"properties": {"v": schema}}) == f'{{"v": {written}}}'


def test_a_slip_in_any_row_is_mended():
    row = {"properties": {"n": COUNT, "s": TEXT}}
    sound = {"n": 1, "s": "1"}
    for slip in ({"n": "1", "s": "1"}, {"n": 1, "s": 1}, {"N": 1, "s": "1"}):
        rows = [sound, sound, {"n": "many"}, sound, slip, slip, slip]
        mended = repaired(json.dumps({"v": rows}), {"properties": {"v": {"items": row}}})
        assert json.loads(mended) == {"v": [*rows[:4], sound, sound, sound]}


def test_the_other_members_lose_nothing():
    others = '"a":1.10,"a":1e400,"b":"é\\"","c":"\\ud800"'
    assert repaired(f'{{"v": "1", {others}}}', {"properties": {"v": COUNT}}) == f'{{"v":1,{others}}}'


@pytest.mark.parametrize(
    "schema", [None, 7, {"properties": 7}, {"properties": {"v": {"$ref": "#/properties/v"}}}]
)
def test_a_junk_schema_changes_nothing(schema):
    assert repaired('{"v": "1"}', schema) == '{"v": "1"}'


def test_very_deep_arguments_stay_as_they_are():
    arguments = '{"v": ' * 3000 + '"1"' + "}" * 3000
    assert repaired(arguments, {"type": "object", "properties": {"v": {"$ref": "#"}}}) == arguments


@pytest.mark.parametrize(
    "name",
    [
        *(
            "Tide_At",
            "tideAt",
            "tide-at",
            "tide.at",
            " tide_at\n",
            "functions.tide_at",
            "Functions.tide_at",
            "functions.tide_at:0",
        ),
        *(
            "tide_at<|channel|>commentary",
            "tide_at<|channel|>analysis <|constrain|>json",
            "tide_at</arg_value>",
        ),
        *("[TOOL_CALLS]tide_at", "tide_at>"),
    ],
)
def test_a_name_that_fits_one_tool(name):
    assert DeclaredNames(["tide_at", "tide"]).meant_by(name) == "tide_at"


@pytest.mark.parametrize(
    "name",
    [
        "tide_at",
        "tide_a",
        "tides_at",
        "GETTIDE",
        "",
        "<a>",
        "other.tide_at",
        "tide_at<arg_key>port</arg_key>",
    ],
)
def test_other_names_are_not_guessed(name):
    assert DeclaredNames(["tide_at", "get_tide", "getTide", "_"]).meant_by(name) is None


def test_a_misspelt_name_still_gives_raw_values_their_types():
    text = "<function=TideAt><parameter=port>Vik</parameter><parameter=days>2</parameter></function>"
    assert parse("qwen3_coder", text, repair="names").calls == [VIK]


@pytest.mark.parametrize(
    ("more", "written", "meant"),
    [
        ({}, {"MaxDays": "2"}, {"max_days": 2}),
        ({}, {"stops": [{"maxDays": 2}]}, {"stops": [{"max_days": 2}]}),
        ({"additionalProperties": False}, {"max-days": 2}, {"max_days": 2}),
        ({}, {"maxDays": 2, "max_days": 3}, None),
        ({}, {"maxDays": 2, "MaxDays": 3}, None),
        ({}, {"days": 2}, None),
        ({"additionalProperties": True}, {"maxDays": 2}, None),
    ],
)
def test_a_key_is_renamed_unless_that_could_lose_a_member(more, written, meant):
    schema = {"properties": {"max_days": COUNT, "stops": {"items": {"$ref": "#"}}}, **more}
    assert json.loads(repaired(json.dumps(written), schema)) == (meant or written)
