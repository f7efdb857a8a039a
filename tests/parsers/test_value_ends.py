"""Where a raw value ends, when its closer is lost, quoted or wrapped."""

import pytest

from guardmw.formats import Form, Format, TaggedValues
from guardmw.parsers.events import MalformedCall, RepairKind
from tests.parsers.reading import read
from tests.parsers.writing import render

DAYS = ("tide_at", {"days": 2})
SYNTAX = frozenset({RepairKind.SYNTAX})


def open_value(format):
    return render(format, [("tide_at", {"port": "HERE"})]).partition("HERE")[0] + "Vik"


def from_marker(marker, format, call):
    text = render(format, [call])
    return text[text.index(marker) :]


def assert_malformed(result, calls=()):
    assert (result.calls, len(result.only(MalformedCall))) == (list(calls), 1)


@pytest.mark.parametrize("repair", [frozenset(), SYNTAX])
@pytest.mark.parametrize("key", ["days", "port"])
@pytest.mark.parametrize(
    ("format", "opener"),
    [
        ("deepseek_v32", "<｜DSML｜invoke"),
        ("kimi_k3", "<|open|>call"),
        ("glm47", "<tool_call>"),
        ("minimax_m2", "<invoke"),
        ("qwen3_coder", "<function="),
    ],
)
def test_an_open_value_does_not_join_two_calls(format, opener, key, repair):
    text = open_value(format) + from_marker(opener, format, ("tide_at", {key: 2}))
    assert_malformed(read(format, text, repair=repair))


@pytest.mark.parametrize(
    ("format", "opener"), [("deepseek_v32", "<｜DSML｜param"), ("kimi_k3", "<|open|>arg")]
)
def test_the_next_parameter_ends_a_value_if_it_is_another_declared_one(format, opener):
    def followed_by(key):
        return read(format, open_value(format) + from_marker(opener, format, ("tide_at", {key: "b"})))

    assert followed_by("days").calls == [("tide_at", {"port": "Vik", "days": "b"})]
    assert_malformed(followed_by("my key"))
    assert_malformed(followed_by("port"))


@pytest.mark.parametrize(("format", "end"), [("beam", "\n<|end|>"), ("muse", "<|eom|>"), ("muse", "")])
def test_a_whole_header_ends_an_open_value(format, end):
    text = f"{open_value(format)}{end}<|start|>assistant{render(format, [DAYS])}"
    assert_malformed(read(format, text), [DAYS])


def test_a_type_tag_does_not_hide_the_next_parameter():
    rest = from_marker("<ifm|arg_key>", "k2_horizon", DAYS)
    text = open_value("k2_horizon") + rest.replace("<ifm|arg_v", "<ifm|arg_type>int</ifm|arg_type><ifm|arg_v")
    assert_malformed(read("k2_horizon", text))
    assert read("k2_horizon", text, repair=SYNTAX).calls == [("tide_at", {"port": "Vik", "days": 2})]


@pytest.mark.parametrize(
    ("format", "value"),
    [
        ("qwen3_coder", "Write `</function><function=NAME>` between calls."),
        ("qwen3_coder", "Write `</function><function=ring_bell>` next."),
        ("minimax_m2", 'Put </invoke><invoke name="x"> between calls'),
        ("glm47", "<tool_call>a</tool_call>\n<tool_call>...</tool_call>"),
        ("glm47", "Use </tool_call><tool_call>foo</tool_call> so"),
        ("muse", "<|eom|><|start|>assistant begins a message"),
        ("beam", "<|end|><|start|>assistant begins a message"),
        ("seed_oss", ""),
    ],
)
def test_markup_that_begins_no_call_is_data(format, value):
    call = ("tide_at", {"port": value})
    assert read(format, render(format, [call])).calls == [call]


@pytest.mark.parametrize("repair", [frozenset(), SYNTAX])
def test_short_markers_of_a_user_s_own_may_overlap_the_text(repair):
    between_tags = TaggedValues("@", "[/]", key_closer="<=>", value_opener="[[")
    format = Format("short", Form(between_tags, "<call ", "</call>"))
    result = read(format, "<call tide_at>@@type<=>[[x = a[[/]</call>", repair=repair)
    assert result.calls == [("tide_at", {"@type": "x = a["})]


def test_a_lone_newline_is_an_empty_value_in_seed_oss():
    text = "<function=tide_at><parameter=port>\n</parameter></function>"
    assert read("seed_oss", text).calls == [("tide_at", {"port": ""})]


@pytest.mark.parametrize(
    ("written", "port"),
    [
        ("<![CDATA[a < b]]>\n", "a < b"),
        ("\n <![CDATA[ a < b ]]>\n", " a < b "),
        ("<![CDATA[a]]]]><![CDATA[>b]]>", "a]]>b"),
        (" a", " a"),
        ("<![CDATA[a < b", None),
    ],
)
def test_cdata_ends_before_the_next_parameter(written, port):
    text = f'<function name="tide_at"><param name="port">{written}</param>'
    result = read("minicpm5", text + '<param name="days"><![CDATA[2]]></param></function>')
    assert result.calls == ([] if port is None else [("tide_at", {"port": port, "days": 2})])


def test_open_cdata_does_not_swallow_the_next_call():
    call = ("tide_at", {"port": "a < b"})
    assert_malformed(read("minicpm5", render("minicpm5", [call, call]).replace("]]>", "", 1)), [call])


@pytest.mark.parametrize(
    ("format", "key", "closer"),
    [
        ("minimax_m3", "]<]minimax[>[<days>", "]<]minimax[>[</invoke>"),
        ("minimax_m2", '<parameter name="days">', "</invoke>\n"),
        ("qwen3_coder", "<parameter=days>", "</function>\n</tool_call>\n"),
        ("glm47", "<arg_key>days", "</tool_call>"),
    ],
)
def test_arguments_after_a_surplus_closer_make_the_call_malformed(format, key, closer):
    text = render(format, [("tide_at", {"port": "Vik", "days": 2})])
    assert_malformed(read(format, text.replace(key, closer + key)))


def test_functiongemma_types_values_at_every_depth():
    pair = {"prefixItems": [{"type": "string"}], "items": {"properties": {"n": {"type": "integer"}}}}
    tools = {"tide_at": {"properties": {"a": pair, "b": {"items": {"type": "boolean"}}}}}
    text = render("functiongemma", [("tide_at", {"a": ["1", {"n": "2", "s": "3"}], "b": ["true"]})])
    assert read("functiongemma", text, tools).calls == [
        ("tide_at", {"a": ["1", {"n": 2, "s": "3"}], "b": [True]})
    ]


@pytest.mark.parametrize(
    ("format", "closer"), [("qwen3_coder", "</function>"), ("glm45", "</tool_call>"), ("minimax_m3", None)]
)
@pytest.mark.parametrize(("required", "calls"), [(["days"], [DAYS]), (["days", "port"], [])])
def test_a_normal_stop_ends_a_call_only_if_nothing_required_is_missing(format, closer, required, calls):
    text = render(format, [DAYS])
    text = text[: text.index(closer) if closer else text.index("</days>") + len("</days>")]
    schema = {"properties": {"days": {"type": "integer"}}, "required": required}
    assert read(format, text, {"tide_at": schema}).calls == calls
