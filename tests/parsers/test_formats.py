from pathlib import Path

import pytest

from guardmw.formats import (
    Form,
    Format,
    JsonEnvelope,
    LiteralCall,
    NameThenJson,
    TaggedValues,
    register_format,
)
from guardmw.parsers import registry
from guardmw.parsers.events import Text
from guardmw.parsers.registry import FROM_CHECKPOINT, find_format
from guardmw.parsers.table import FORMATS
from tests.parsers.reading import read
from tests.parsers.writing import WRITERS, render

PAGE = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")
CALLS = [("tide_at", {"port": "Vik", "days": 2}), ("ring_bell", {})]
SERVER_NAMES = {
    "hermes": "hermes qwen3_json granite4 qwen qwen25 trinity",
    "llama3_json": "llama3_json llama4_json llama3",
    "mistral": "mistral",
    "granite": "granite",
    "phi4_mini_json": "phi4_mini_json",
    "internlm": "internlm interns1",
    "jamba": "jamba",
    "xlam": "xlam",
    "deepseek_v3": "deepseek_v3 deepseekv3",
    "deepseek_v31": "deepseek_v31 deepseekv31",
    "kimi_k2": "kimi_k2",
    "harmony": "openai gpt-oss",
    "qwen3_coder": "qwen3_coder qwen3_xml step3p5 step5 nanbeige",
    "glm45": "glm45 poolside_v1 glm spark25",
    "glm47": "glm47 ling3",
    "minimax_m2": "minimax_m2 minimax-m2",
    "deepseek_v32": "deepseek_v32 deepseekv32",
    "deepseek_v4": "deepseek_v4 deepseekv4",
    "pythonic": "pythonic llama4_pythonic olmo3 lfm2",
    "gemma4": "gemma4",
}
UNDETECTED = {"llama3_json", "pythonic", "xlam", "phi4_mini_json", "granite-20b-fc", "gigachat3"}
UNDETECTED |= {"functionary_v31", "functionary_v32", "command_r"}


@pytest.fixture
def own_table(monkeypatch):
    monkeypatch.setattr(registry, "_by_name", dict(registry._by_name))


def test_the_servers_names_are_aliases():
    pairs = [(format, name) for format, names in SERVER_NAMES.items() for name in names.split()]
    assert len(pairs) == 45
    for format, name in pairs:
        assert find_format(f" {name.upper()} ").name == format


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("llama3_json", '{"name": "tide_at"}'),
        ("llama3_json", '[{"name": "ring_bell"}, {"name": "tide_at"}]'),
        ("xlam", '[{"name": "tide_at"}, {"name": "ring_bell"}]'),
        ("xlam", '```json\n[{"name": "ring_bell"}]\n```'),
    ],
)
def test_an_answer_that_only_names_tools_is_text(format, text):
    assert read(format, text).unmeasured == [Text(text)]


@pytest.mark.parametrize(
    ("format", "text", "calls"),
    [
        ("llama3_json", '{"name": "ring_bell"}', CALLS[1:]),
        ("llama3_json", '<|python_tag|>[{"name": "ring_bell"}]', CALLS[1:]),
        (
            "xlam",
            '[{"name": "tide_at", "arguments": {"port": "Vik", "days": 2}}, {"name": "ring_bell"}]',
            CALLS,
        ),
    ],
)
def test_a_name_is_enough_to_call_a_tool_without_parameters(format, text, calls):
    assert read(format, text).calls == calls


def test_a_bad_name_is_explained():
    with pytest.raises(ValueError, match="unknown format 'qwen3-coder'; did you mean 'qwen3_coder'"):
        find_format("qwen3-coder")
    with pytest.raises(ValueError, match="needs a checkpoint, as in hf:FOLDER"):
        find_format("hf")


def test_only_formats_with_markup_in_every_reply_always_split():
    names = "harmony inkling kimi_k3 muse muse_glimmer beam functionary_v32 solar_open"
    assert [format.name for format in FORMATS if format.always_splits] == names.split()


@pytest.mark.parametrize("format", WRITERS)
def test_auto_reads_unambiguous_markers_and_leaves_the_rest(format):
    text = render(format, CALLS)
    result = read("auto", text)
    assert (result.calls, result.content) == (([], text) if format in UNDETECTED else (CALLS, ""))


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (Form(JsonEnvelope("tool", "input"), "@@"), '@@{"tool": "tide_at", "input": {"days": 2}}'),
        (Form(NameThenJson(">"), "<function=", "</function>"), '<function=tide_at>{"days": 2}</function>'),
        (Form(TaggedValues("<p ", "</p>"), "<do ", "</do>"), "<do tide_at><p days>2</p></do>"),
        (Form(LiteralCall(), "CALL:"), "CALL: tide_at(days=2)"),
    ],
)
def test_a_row_of_ones_own(own_table, form, text):
    register_format(Format("Acme", form, aliases="acme2"))
    assert find_format("acme") is find_format("acme2")
    result = read("acme", "So: " + text)
    assert (result.calls, result.content) == ([("tide_at", {"days": 2})], "So: ")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Format("hermes", Form(JsonEnvelope(), "@")), "is taken"),
        (lambda: Format("none", Form(JsonEnvelope(), "@")), "is taken"),
        (lambda: Format("a:b", Form(JsonEnvelope(), "@")), "may hold only"),
        (lambda: Format("acme"), "at least one Form"),
        (lambda: Format("acme", JsonEnvelope()), "Form rows"),
        (lambda: Format("acme", reasoning=("<a>", "</a>")), "pairs"),
        (lambda: Form("json", "@"), "body must be"),
        (lambda: Form(JsonEnvelope()), "needs an opener"),
        (lambda: Form(JsonEnvelope(), ["@"]), "opener must be a string"),
        (lambda: Form(JsonEnvelope(), "@", "\n@"), "closer must not begin with whitespace"),
        (lambda: Form(NameThenJson(), "@", needs_list=True), "needs_list"),
        (lambda: Form(JsonEnvelope(), "@", ids="uuid"), "ids must be"),
        (lambda: TaggedValues("<p ", ""), "value_closer"),
    ],
)
def test_a_bad_row_is_explained(own_table, make, message):
    with pytest.raises(ValueError, match=message):
        register_format(make())


def test_the_page_lists_every_name():
    names = {name for format in FORMATS for name in (format.name, *format.aliases)} | {*FROM_CHECKPOINT}
    assert {name for name in names if f"`{name}`" not in PAGE} == set()


def test_a_format_may_let_a_key_come_twice():
    text = "<f=tide_at><p=days>1</p><p=days>2</p></f>"
    for options, calls in (({}, []), ({"refuses_repeats": False}, [("tide_at", {"days": 2})])):
        assert (
            read(Format("acme", Form(TaggedValues("<p=", "</p>", **options), "<f=", "</f>")), text).calls
            == calls
        )
