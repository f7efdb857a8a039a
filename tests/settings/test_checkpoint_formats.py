"""FORMAT=hf, which follows a checkpoint's response_template."""

import json

import pytest

from guardmw import CallStart, Settings, SettingsError, create_parser
from guardmw.settings import parser_for, spell
from tests.parsers.reading import read

CALLS = {"open": "\n<do>", "close": ["</do>", "<done>"], "content": "json", "repeats": True}
THINKING = {"open": "<hm>", "close": "</hm>"}
ENVELOPE = '{"name": "tide_at", "arguments": {"days": 2}}'


@pytest.fixture
def checkpoint(tmp_path):
    def write(**fields):
        config = {"response_template": {"version": 1, "start_anchor_pattern": "(a+)+$", "fields": fields}}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("changes", "body"),
    [
        ({}, ENVELOPE),
        ({"transform": {"type": "function", "function": "{content}"}}, ENVELOPE),
        ({"open_pattern": r"\s*<do>\s*", "close_pattern": r"<\/do>"}, ENVELOPE),
        (
            {"transform_each": True, "transform": {"function": {"name": "{tool}", "arguments": "{input}"}}},
            '[{"tool": "tide_at", "input": {"days": 2}}]',
        ),
    ],
)
def test_literal_markers_make_a_format(checkpoint, changes, body):
    folder = checkpoint(thinking=THINKING, content={"close": "<eot>"}, tool_calls=CALLS | changes)
    format = parser_for(Settings(format=f"hf:{folder}"), None)
    result = read(format, f"<hm>Hm.</hm>Yes.<do>{body}</do><eot>", split_reasoning=True)
    assert (result.reasoning, result.content, result.calls) == ("Hm.", "Yes.", [("tide_at", {"days": 2})])


def test_a_marker_that_is_a_plain_word_leaves_prose_alone(checkpoint):
    folder = checkpoint(content={"close": "END\n"}, tool_calls={"open": "\nAction\n", "content": "json"})
    format = parser_for(Settings(format=f"hf:{folder}"), None)
    prose = f'A LEGEND. Action {ENVELOPE}, or no Action\n{{"name": "Bob"}}\n'
    result = read(format, f"{prose}Action\n{ENVELOPE}END\n")
    assert (result.content, result.calls) == (prose, [("tide_at", {"days": 2})])


def test_each_way_to_name_the_checkpoint(checkpoint):
    folder = checkpoint(tool_calls=CALLS)
    (folder / "tokenizer.json").touch()
    for settings in (
        Settings(format=f"Response_Template:{folder / 'tokenizer_config.json'}"),
        Settings(format="hf", tokenizer=folder),
        Settings(format="m*=response_template", tokenizer=folder / "tokenizer.json"),
    ):
        spelt_again = Settings(format=spell("format", settings.format))
        assert read(parser_for(spelt_again, "m"), f"<do>{ENVELOPE}").calls
    assert create_parser(f"hf:{folder}").feed(f"<do>{ENVELOPE}")[0] == CallStart("tide_at")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"tool_calls": CALLS | {"open_pattern": r"<do (?P<name>\w+)>"}},
            "regular expression as its open_pattern",
        ),
        ({"tool_calls": CALLS, "thinking": {"close_pattern": "(a+)+$"}}, "never run"),
        ({"tool_calls": CALLS | {"content": "xml-inline"}}, "not plain JSON"),
        ({"tool_calls": CALLS | {"content_args": {"unquoted_keys": True}}}, "not plain JSON"),
        ({"tool_calls": CALLS | {"transform": {"name": "x", "arguments": "{content}"}}}, "transform"),
        ({"tool_calls": CALLS | {"open": 3}}, "not a string"),
        ({"tool_calls": CALLS, "citations": {}}, "'citations'"),
        ({"thinking": THINKING}, "no tool_calls"),
        ({"tool_calls": CALLS, "thinking": {"open": "<hm>"}}, "both an opener and a closer"),
        ({"tool_calls": CALLS, "thinking": {"close": "</hm>"}}, "both an opener and a closer"),
        ({"tool_calls": CALLS, "thinking": THINKING | {"close": ["</hm>", "<do>"]}}, "also opens"),
        ({"tool_calls": CALLS, "content": {"close": "\nEND"}}, "begins with whitespace"),
    ],
)
def test_any_other_template_is_refused_with_the_cause(checkpoint, fields, cause):
    with pytest.raises(SettingsError, match=cause):
        Settings(format=f"hf:{checkpoint(**fields)}")


def test_a_missing_checkpoint_is_explained(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("{}")
    for format, cause in {
        "hf": "name the checkpoint",
        f"hf:{tmp_path}": "has no response_template",
        f"hf:{tmp_path}/gone": "no file or folder",
        "hf:~nosuchuser/x": "~nosuchuser/x",
        "hf:/" + "x" * 300: "x" * 300,
    }.items():
        with pytest.raises(SettingsError, match=cause):
            Settings(format=format)
