import json

import pytest

from guardmw import CallEnd, IncompleteCall, MalformedCall, create_parser
from guardmw.parsers.repair.syntax import could_repair_json, repair_json
from tests.parsers.repair.broken_json import MENDED, REFUSED
from tests.parsers.repair.repairing import VIK, hermes, parse
from tests.parsers.writing import render


@pytest.mark.parametrize("arguments", MENDED)
@pytest.mark.parametrize(
    ("format", "template"),
    [
        ("hermes", hermes("@")),
        ("hermes", '<tool_call>{"arguments": @, "name": "tide_at"}</tool_call>'),
        ("mistral", "[TOOL_CALLS]tide_at[ARGS]@"),
        ("harmony", "<|channel|>commentary to=functions.tide_at<|message|>@<|call|>"),
        ("hermes", "<think>" + hermes("@")),
    ],
)
def test_arguments_with_one_reading_are_mended(format, template, arguments):
    text = template.replace("@", arguments)
    assert parse(format, text, repair="syntax").calls == [("tide_at", MENDED[arguments])]
    assert parse(format, text, repair="off").calls == []


@pytest.mark.parametrize("arguments", MENDED)
def test_arguments_from_a_server_are_mended_alike(arguments):
    assert json.loads(repair_json(arguments)) == MENDED[arguments]
    for end in range(len(arguments)):
        assert could_repair_json(arguments[:end])
        assert repair_json(arguments[:end]) is None


@pytest.mark.parametrize("arguments", REFUSED)
def test_arguments_without_one_reading_stay_text(arguments):
    result = parse("hermes", hermes(arguments))
    assert (result.calls, result.content) == ([], hermes(arguments))
    assert result.only(MalformedCall)
    assert repair_json(arguments) is None


def test_control_characters_are_spelt_alike_in_any_chunking():
    port = "".join(map(chr, range(32)))
    assert parse("gemma4", f"<|tool_call>call:tide_at{{port:'V{port}'}}<tool_call|>").calls == [
        ("tide_at", {"port": "V" + port})
    ]


def test_what_comes_before_a_slip_is_kept_as_written():
    [(_, arguments)] = parse("hermes", hermes('{"at":  [1.10, "\\u00e9"], "days": 2,}')).raw_calls
    assert arguments.startswith('{"at":  [1.10, "\\u00e9"], "days": 2')


QWEN = "<tool_call>\n<function=tide_at>\n<parameter=port>\nVik\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
GLM = "<tool_call>tide_at<arg_key>port</arg_key><arg_value>Vik</arg_value><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"  # noqa: E501
MINIMAX = '<minimax:tool_call><invoke name="tide_at"><parameter name="port">Vik</parameter><parameter name="days">2</parameter></invoke></minimax:tool_call>'  # noqa: E501
JSON = '{"port": "Vik", "days": 2}'


def last(text, old, new):
    return new.join(text.rsplit(old, 1))


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", "<tool_call>{name: 'tide_at', type: 'function', arguments: @,}</tool_call>"),
        ("hermes", '<tool_call>{{"name": "tide_at", "arguments": @}}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": @, "name": "tide_at"\n</tool_call>'),
        ("hermes", GLM),
        ("hermes", "<tool_call>tide_at\n@</tool_call>"),
        ("hermes", hermes("@") + "</tool_call>"),
        ("mistral", '[TOOL_CALLS][{"name": "tide_at", "arguments": @}}]'),
        ("mistral", "[TOOL_CALLS]tide_at[ARGS]@}"),
        ("mistral", '[TOOL_CALLS][{"name": "tide_at", "arguments": @]'),
        ("jamba", '<tool_calls>[{"name": "tide_at", "arguments": @]</tool_calls>'),
        ("glm45", QWEN),
        ("glm45", hermes("@")),
        ("seed_oss", '<seed:tool_call>{"name": "tide_at", "arguments": @}</seed:tool_call>'),
        ("deepseek_v31", "<|tool▁calls▁begin|><|tool▁call▁begin|>tide_at<|tool▁sep|>@<|tool▁call▁end|>"),
        ("pythonic", "[tide_at(@)]"),
        ("qwen3_coder", "<tool_call><function=tide_at>@</function></tool_call>"),
        *(
            ("qwen3_coder", change(QWEN, "\n</parameter>", closer))
            for change in (last, lambda text, *pair: text.replace(*pair))
            for closer in (
                "\n</param>",
                "</parameters>",
                "\n</parameter",
                "\n<parameter/>",
                "\n<parameter>",
                "\n/parameter>",
                "</parameter>" * 2,
                "\n</parameter>" * 2,
            )
        ),
        ("qwen3_coder", QWEN.replace("2\n</parameter>\n", "2</days>")),
        ("qwen3_coder", QWEN.replace("Vik\n</parameter>\n", "Vik</port>")),
        ("qwen3_coder", QWEN.replace("Vik\n</parameter>", "Vik\n</Port>")),
        ("qwen3_coder", QWEN.replace("<parameter=port>", "<parameter=port>" * 2)),
        ("glm47", GLM.replace("Vik</arg_value>", "Vik")),
        ("glm47", GLM.replace("Vik</arg_value>", "Vik<arg_value>")),
        ("glm47", GLM.replace("</arg_key>", "")),
        ("glm47", GLM.replace("</arg_key>", "</arg_value>")),
        ("glm47", GLM.replace("<arg_key>", "<arg_key>" * 2)),
        ("glm47", GLM.replace("</arg_value>", "</value>")),
        ("glm47", GLM.replace("</arg_value>", "</arg_key>")),
        ("glm47", GLM.replace("<arg_key>", "\n")),
        ("glm47", GLM.replace("<arg_key>days", "<arg_value>days")),
        ("glm47", GLM.replace("<arg_value>", "")),
        ("minimax_m2", MINIMAX.replace("</parameter>", "\n")),
        ("minimax_m2", MINIMAX.replace("</parameter>", "</param>")),
        ("gemma4", "<|tool_call>call:tide_at{'port':\"Vik\",days:2}<tool_call|>"),
        ("functiongemma", "<start_function_call>call:tide_at{port:Vik<escape>,days:2}<end_function_call>"),
    ],
)
def test_slips_around_the_arguments(format, text):
    text = text.replace("@", JSON)
    result = parse(format, text, repair="syntax")
    assert (result.calls, result.content.strip()) == ([VIK], "")
    assert parse(format, text, repair="off").calls in ([], [VIK])


@pytest.mark.parametrize("repair", ["on", "off"])
@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", "<tool_call>{'name': 'tide_at', 'arguments': @, 'dry_run': True}</tool_call>"),
        ("hermes", '<tool_call>{"name": "tide_at", "arguments": {"at": [{"a": 1}]</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide_at", "arguments": {"port": "Vik"}}}, "days": 2}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tide_at", "arguments": @}}}</tool_call>'),
        ("hermes", '<tools>{"name": "tide_at", "description": "Tides.", "parameters": {}}</tools>'),
        ("hermes", '<tools>{"name": "ring_bell", "parameters": {}}</tools>'),
        ("hermes", '{"name": "tide_at", "parameters": {"required": ["port"], "type": "object"}}'),
        ("mistral", '[TOOL_CALLS][{"name": "tide_at", "arguments": {"port": "Vik"}], "days": 2}}]'),
        ("pythonic", "[tide_at({'height': 2})]"),
        ("pythonic", "[tide_at('Vik', 2)]"),
        (
            "harmony",
            "to=functions.tide_at<|channel|>commentary to=functions.ring_bell<|message|>{}",
        ),
        ("glm47", GLM.replace("<arg_value>Vik", "<arg_val>Vik")),
        ("glm47", GLM.replace("<arg_value>Vik", "arg_value>Vik")),
        ("glm47", GLM.replace("<arg_value>Vik", ": <arg_value>Vik")),
        ("glm47", GLM.replace("</arg_value><arg_key>days", "<arg_key>Days")),
        ("glm47", GLM.replace("</arg_value><arg_key>days", "\ndays")),
        ("glm47", GLM.replace("Vik</arg_value>", "Vik").replace("<arg_value>", "")),
        ("glm47", GLM.replace("2</arg_value>", "2<arg_key>port</arg_key><arg_value>Oslo</arg_value>")),
        ("glm47", GLM.replace("<arg_key>port", "harbour")),
        ("hermes", hermes("{}").replace("}</", "}@</")),
        ("mistral", '[TOOL_CALLS]tide_at[ARGS]{"port": "Vik"}{"days": 2}'),
        ("harmony", "<|channel|>commentary to=functions.tide_at<|message|>{}@<|call|>"),
        ("pythonic", r"[tide_at(note='D:\Apiary\new')]"),
        ("pythonic", r"[tide_at(note='\d+\b')]"),
        *(
            ("gemma4", f"<|tool_call>call:tide_at{{{arguments}}}<tool_call|>")
            for arguments in ("days:2 port:Vik", "days:2;port:Vik", "port:`Vik`", r"port:\"Vik\"")
        ),
        ("gemma4", r'<|tool_call>call:tide_at{note:"D:\Apiary",port:"D:\new"}<tool_call|>'),
        ("gemma4", '<|tool_call>call:tide_at{note:calm, port: fine<|"|>}<tool_call|>'),
        ("gemma4", "<|tool_call>call:tide_at{note:calm, brood: patchy}<tool_call|>"),
        ("gemma4", '<|tool_call>call:tide_at{note:lid } cracked<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:tide_at{note:"calm<|"|>}<tool_call|>'),
    ],
)
def test_a_slip_with_two_readings_gives_no_call(format, text, repair):
    assert parse(format, text.replace("@", JSON), repair=repair).calls == []


@pytest.mark.parametrize("repair", ["on", "off"])
@pytest.mark.parametrize("value", ["<html>\nhi\n</html>", "</div>", "<param>a</param>", "a <parameter=days>"])
def test_a_tag_of_the_value_s_own_stays_in_it(value, repair):
    text = f"<function=tide_at>\n<parameter=html>\n{value}\n</function>"
    assert parse("qwen3_coder", text, repair=repair).calls == [("tide_at", {"html": value})]


@pytest.mark.parametrize("repair", ["on", "off"])
@pytest.mark.parametrize(
    ("format", "note"),
    [
        ("glm47", "Keys look like <arg_key>port</arg_key> there"),
        ("glm47", "<arg_value>calm"),
        ("glm47", "As in <arg_key>note</arg_key><arg_value> here"),
        ("minimax_m2", '<parameter name="note">calm'),
        ("mimo", "<parameter=note>calm"),
    ],
)
def test_a_value_that_quotes_tags_is_not_mended(format, note, repair):
    call = ("tide_at", {"port": "Vik", "note": note})
    assert parse(format, render(format, [call]), repair=repair).calls == [call]


@pytest.mark.parametrize(
    ("arguments", "is_mended"), [("{}@", True), ("@ @", True), ("@{}", False), ('@{"days": 3}', False)]
)
def test_a_placeholder_or_a_replay_that_a_server_joined_to_the_arguments(arguments, is_mended):
    assert repair_json(arguments.replace("@", JSON)) == (JSON if is_mended else None)


def test_a_value_never_takes_in_the_next_call():
    text = GLM.partition("</arg_value>")[0] + "</tool_call>" + GLM.replace("port", "note")
    assert all("tool_call" not in str(arguments) for _, arguments in parse("glm47", text).calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("glm47", last(GLM, "</arg_value>", "")),
        ("mistral", f"[TOOL_CALLS]tide_at[ARGS]{JSON}}}"),
        ("mistral", f'[TOOL_CALLS][{{"name": "tide_at", "arguments": {JSON}]'),
    ],
)
def test_a_repair_that_needs_a_normal_stop_is_not_made_after_a_cut(format, text):
    assert parse(format, text).calls == [VIK]
    assert parse(format, text, cut=True).calls == []


def test_a_surplus_brace_is_dropped_before_the_next_call():
    assert parse("mistral", f"[TOOL_CALLS]tide_at[ARGS]{JSON}}}" * 2).calls == [VIK, VIK]


def test_a_lost_brace_needs_the_closer():
    result = parse("hermes", hermes(JSON).removesuffix("}</tool_call>"))
    assert result.calls == []
    assert result.only(IncompleteCall)


def test_closers_without_end_show_as_text():
    assert parse("hermes", hermes(JSON) + "</tool_call>" * 20).content == "</tool_call>" * 12


@pytest.mark.parametrize(
    ("name", "arguments"), [("LS", '{"n": 1}'), ("ls", '{"N": 1}'), ("ls", '{"n": "1"}')]
)
def test_an_echo_with_another_spelling_or_type_does_not_run_it_twice(name, arguments):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    parser = create_parser(
        "hermes", [{"type": "function", "function": {"name": "ls", "parameters": schema}}], repair="on"
    )
    text = "".join(
        f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'
        for name, arguments in [("ls", '{"n": 1}'), (name, arguments)]
    )
    assert [*parser.feed(text), *parser.close()].count(CallEnd()) == 1


def test_a_sloppy_echo_of_a_call_does_not_run_it_twice():
    sloppy = hermes(str(VIK[1]))
    assert parse("hermes", hermes(JSON) + sloppy).calls == [VIK]
    assert parse("hermes", sloppy * 2).calls == parse("hermes", hermes(JSON) * 2).calls == [VIK, VIK]
