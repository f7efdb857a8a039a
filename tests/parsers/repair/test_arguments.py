import json

import pytest

from guardmw import CallStart, create_parser
from guardmw.parsers.names import DeclaredNames
from tests.parsers.repair.repairing import COUNT, SCHEMAS, TEXT, VIK, declare, hermes, parse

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
        *((TEXT, text) for text in ("true", "[1]", '"8"')),
        ({"type": ["string", "integer"]}, '"8"'),
        ({"type": ["string", "boolean"]}, "1"),
        ({"anyOf": [TEXT, {"minimum": 0}]}, "8"),
        ({"anyOf": [COUNT, {}]}, '"8"'),
        ({}, '"8"'),
        ({"enum": [1, 2]}, '"3"'),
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
    row = {"properties": {"n": COUNT, "s": TEXT}, "required": ["n"]}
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
        "tide_at<dry_run>",
        "[NOT]tide_at",
        "zone_12",
        "tide_at<arg_key>port</arg_key>",
    ],
)
def test_other_names_are_not_guessed(name):
    assert DeclaredNames(["tide_at", "get_tide", "getTide", "_", "zone_1_2"]).meant_by(name) is None


def test_a_misspelt_name_still_gives_raw_values_their_types():
    text = "<function=TideAt><parameter=port>Vik</parameter><parameter=days>2</parameter></function>"
    assert parse("qwen3_coder", text, repair="names").calls == [VIK]


@pytest.mark.parametrize(
    ("more", "written", "meant"),
    [
        ({"required": ["max_days"]}, {"MaxDays": "2"}, {"max_days": 2}),
        ({"additionalProperties": False}, {"stops": [{"maxDays": 2}]}, {"stops": [{"max_days": 2}]}),
        ({}, {"max_days</arg_key>": "2"}, {"max_days": 2}),
        ({}, {"MaxDays": "2"}, None),
        ({"additionalProperties": False}, {"max-days": 2}, {"max_days": 2}),
        ({"additionalProperties": False}, {"maxDays": 2, "max_days": 3}, None),
        ({"additionalProperties": False}, {"maxDays": 2, "MaxDays": 3}, None),
        ({"required": ["max_days"]}, {"days": 2}, None),
        ({"additionalProperties": True, "required": ["max_days"]}, {"maxDays": 2}, None),
    ],
)
def test_a_key_is_renamed_unless_that_could_lose_a_member(more, written, meant):
    schema = {"properties": {"max_days": COUNT, "stops": {"items": {"$ref": "#"}}}, **more}
    assert json.loads(repaired(json.dumps(written), schema)) == (meant or written)


TEXTS, MODE = {"type": "array", "items": TEXT}, {"enum": ["soft", "hard"]}
ZIP = {"type": "object", "properties": {"zip": COUNT}}


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [ZIP, {"type": "object", "properties": {"street": TEXT}}]},
        {"oneOf": [ZIP, {"required": ["zip"], "minProperties": 1}]},
        {"anyOf": [ZIP, {"$ref": "https://example.invalid/address"}]},
        {"anyOf": [ZIP, {"patternProperties": {"^z": TEXT}, "additionalProperties": False}]},
        {"anyOf": [ZIP, {"type": "address"}]},
        {"if": {"required": ["street"]}, "then": ZIP},
        {"if": {"propertyNames": {"pattern": "^s"}}, "then": ZIP},
        {"not": ZIP},
    ],
)
def test_a_valid_member_stays_even_beside_a_slip(schema):
    root = {"properties": {"v": schema, "n": COUNT}}
    assert repaired('{"v": {"zip": "10"}, "n": 1}', root) == '{"v": {"zip": "10"}, "n": 1}'
    assert repaired('{"v": {"zip": "10"}, "n": "1"}', root) == '{"v":{"zip":"10"},"n":1}'


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        (TEXTS, "North Pier", ["North Pier"]),
        (TEXTS, "7", ["7"]),
        (LIST, 7, [7]),
        ({"anyOf": [{"type": "array", "items": ZIP}, {"type": "null"}]}, {"zip": 1}, [{"zip": 1}]),
        ({"anyOf": [LIST, COUNT]}, "7", 7),
        *((TEXTS, text, None) for text in ("a, b", "a\nb", "a、b", "", " ", "None", '["a"', "{'a'")),
        ({**TEXTS, "minItems": 2}, "a", None),
        ({"type": "array", "items": {"type": "string", "pattern": "^/"}}, "a", None),
        (MODE, "SOFT", "soft"),
        ({"type": "array", "items": {"anyOf": [{"const": "Top"}, MODE]}}, ["top", "Hard"], ["Top", "hard"]),
        ({"enum": ["mW", "MW"]}, "mw", None),
        ({"anyOf": [MODE, TEXT]}, "Soft", None),
        (MODE, "softer", None),
        (ZIP, {"zip": None}, {}),
        ({**ZIP, "required": ["zip"]}, {"zip": None}, None),
        ({"allOf": [ZIP, {"required": ["zip"]}]}, {"zip": None}, None),
        ({"properties": {"zip": {**COUNT, "nullable": True}}}, {"zip": None}, None),
        ({"additionalProperties": TEXT}, {"HOME": None}, None),
        (LIST, [1, None], None),
        ({"anyOf": [{"items": COUNT}, {"items": TEXT}]}, ["1", 2], None),
    ],
)
def test_lone_values_enums_and_nulls(schema, written, meant):
    mended = repaired(json.dumps({"v": written}), {"properties": {"v": schema}})
    assert json.loads(mended) == {"v": written if meant is None else meant}


def test_a_call_that_stays_invalid_is_only_respelt():
    schema = {"properties": {"n": COUNT, "z": COUNT, "l": TEXTS, "m": MODE}, "required": ["other"]}
    written = {"n": "1", "z": None, "l": "a", "m": "Soft"}
    assert json.loads(repaired(json.dumps(written), schema)) == {**written, "n": 1}


def test_a_null_that_hides_an_earlier_value_stays():
    assert repaired('{"zip": 1, "zip": null}', ZIP) == '{"zip": 1, "zip": null}'


@pytest.mark.parametrize(
    ("more", "written", "meant"),
    [
        ({"required": ["zip"]}, {"input": {"zip": "1"}}, {"zip": 1}),
        ({"additionalProperties": False}, {"arguments": '{"zip": 1}'}, {"zip": 1}),
        ({"additionalProperties": False, "properties": {}}, {"arguments": {}}, {}),
        ({"additionalProperties": False}, {"filter": {}}, None),
        ({}, {"arguments": {"zip": 1}}, None),
        ({"required": ["zip"]}, {"zip": {"zip": 1}}, None),
        ({"required": ["zip"]}, {"args": {"input": {"zip": 1}}}, None),
        ({"required": ["zip"]}, {"toolInput": {"zip": 1}}, {"zip": 1}),
        ({"required": ["zip"]}, {"tide_at": {"zip": 1}}, {"zip": 1}),
        ({"required": ["zip"]}, {"exclude": {"zip": 1}}, None),
        ({"required": ["zip"]}, {"args": {"zip": 1}, "b": 2}, None),
        ({"required": ["zip"]}, {"args": {"zip": "many"}}, None),
        ({"required": ["zip"]}, {"args": '{"zip": 1'}, None),
    ],
)
def test_one_undeclared_wrapper_is_taken_off(more, written, meant):
    assert json.loads(repaired(json.dumps(written), ZIP | more)) == (written if meant is None else meant)


@pytest.mark.parametrize(("listed", "written"), [("-d", "-D"), ("mW", "MW"), ("-wall", "-Wall")])
def test_a_flag_or_a_unit_keeps_its_case(listed, written):
    assert (
        repaired(f'{{"v": "{written}"}}', {"properties": {"v": {"enum": [listed]}}})
        == f'{{"v": "{written}"}}'
    )


@pytest.mark.parametrize(("written", "meant"), [(r"it\'s Bo\'s", ["it's Bo's"]), (r"say('it\'s')", [])])
def test_a_backslash_before_only_some_apostrophes_may_be_code(written, meant):
    calls = parse("hermes", hermes(f'{{"v": "{written}"}}'), {"tide_at": {}}, "on").calls
    assert [arguments["v"] for _, arguments in calls] == meant


def test_a_schema_that_branches_without_end_changes_nothing():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    schema = {"properties": {"v": {"$ref": "#/$defs/0"}}, "$defs": {**levels, "60": COUNT}}
    assert repaired('{"v": "x"}', schema) == '{"v": "x"}'


def test_a_kimi_id_has_the_mended_name():
    text = "<|tool_calls_section_begin|><|tool_call_begin|>functions.TideAt:4"
    text += "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
    parser = create_parser("kimi_k2", declare(SCHEMAS), repair="names")
    assert [*parser.feed(text), *parser.close()][0] == CallStart("tide_at", "functions.tide_at:4")
