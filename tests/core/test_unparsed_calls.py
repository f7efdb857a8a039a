"""A call in another format than FORMAT passes as text, and the log names the format."""

import json

import pytest

from guardmw.cli import main
from guardmw.testing import Call, ScriptedModel
from tests.harness import chat_request, guard, hermes
from tests.parsers.writing import WRITERS, render
from tests.thinning import thinned

CALLS = [("rm", {"path": "/tmp/" + "a" * 20})]
WITHOUT_A_SURE_MARKER = {"auto", "phi4_mini_json", "functionary_v32", "command_r"}


def looks_like(records, *steps, request=None, token_size=4, **settings):
    result = guard(ScriptedModel(*steps, token_size=token_size), request, **settings)
    return result, [record.looks_like for record in records("guardmw.unparsed_call")]


@pytest.mark.parametrize("format", sorted(WRITERS.keys() - WITHOUT_A_SURE_MARKER))
def test_the_format_that_is_named_reads_the_call(format, records):
    text = render(format, CALLS)
    result, [named] = looks_like(records, text)
    assert (
        result.chat.content == text and f"GUARDMW_FORMAT={named}" in records("guardmw.unparsed_call")[0].hint
    )
    assert [name for name, _ in guard(ScriptedModel(text), format=named).chat.calls] == ["rm"]


@pytest.mark.parametrize("padding", [0, 250, 5000])
@pytest.mark.parametrize("token_size", [1, 9999])
@pytest.mark.parametrize(
    ("configured", "written"), [("hermes", "qwen3_coder"), ("glm45", "hermes"), ("hermes", "mistral")]
)
@thinned("padding", "token_size")
def test_a_wrong_pick_is_reported_wherever_the_call_stands(records, configured, written, padding, token_size):
    text = "Use <tool_call> tags. " + "".join(map(str, range(padding)))[:padding] + render(written, CALLS)
    assert looks_like(records, text, format=configured, token_size=token_size, repair="off")[1] == [written]


@pytest.mark.parametrize(("configured", "written"), [("hermes", "qwen3_coder"), ("glm45", "hermes")])
def test_by_default_a_wrong_pick_with_the_same_marker_is_repaired(records, configured, written):
    result, named = looks_like(records, render(written, CALLS), format=configured)
    assert (result.chat.calls, named) == (CALLS, [])


@pytest.mark.parametrize("token_size", [1, 9999])
@pytest.mark.parametrize(
    ("before", "written"),
    [
        ("<tool_call>, " * 9, "mistral"),
        ("<think>Hm.</think>\n", "llama3_json"),
        ("Hm.</think>", "mistral"),
        ("I will run `rm`. ", "mistral"),
        ("A stray ` mark. ", "mistral"),
    ],
)
def test_what_comes_first_does_not_hide_the_call(records, before, written, token_size):
    text = before + render(written, CALLS)
    assert looks_like(records, text, format="hermes", token_size=token_size)[1] == [written]


@pytest.mark.parametrize(
    ("steps", "members", "format"),
    [
        (["Models write <tool_call> or [TOOL_CALLS] first."], {}, "none"),
        (['{"name": "Ada", "parameters": {}}'], {}, "none"),
        ([hermes(*CALLS[0])], {"tools": []}, "none"),
        ([hermes(*CALLS[0])], {"tool_choice": "none"}, "none"),
        ([render("mistral", CALLS), Call("ls", {})], {}, "none"),
        ([f"<think>{hermes(*CALLS[0])}</think>No."], {}, "granite"),
        ([hermes("rm", "{]")], {}, "hermes"),
        (['Llama writes `<function=name>{"a":1}</function>`.'], {}, "hermes"),
        ([f"A call looks like `{hermes(*CALLS[0])}` there."], {}, "none"),
        ([f"{'Some `code` first. ' * 30}Write:\n```\n{hermes(*CALLS[0])}\n```"], {}, "mistral"),
        (['In XML: <function name="onLoad"></function>'], {}, "auto"),
    ],
)
def test_other_text_is_not_reported(records, steps, members, format):
    assert looks_like(records, *steps, request=chat_request(**members), format=format)[1] == []


@pytest.mark.parametrize("format", ["qwen3_coder", "harmony", "kimi_k3"])
def test_replay_names_the_format_under_auto_and_after_a_wrong_pick(format, tmp_path, capsys, monkeypatch):
    def replay(configured, *options):
        monkeypatch.setenv("GUARDMW_FORMAT", configured)
        main(["replay", *options, str(tmp_path / "reply.txt")])
        return capsys.readouterr().out

    monkeypatch.setenv("GUARDMW_REPAIR", "off")
    (tmp_path / "reply.txt").write_text(render(format, CALLS))
    assert json.loads(replay("auto", "--json"))[0]["matched_format"] == format
    assert f"which matched {format}" in replay("auto")
    assert f"GUARDMW_FORMAT={format}" in replay("hermes")
