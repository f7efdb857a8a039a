import pytest

from guardmw import Text, create_parser
from guardmw.parsers.table import FORMATS
from tests.parsers.repair.repairing import SCHEMAS, VIK, declare, parse

CALL = '{"name": "tide_at", "arguments": {"port": "Vik", "days": 2}}'
PYTHON = "tide_at(port='Vik', days=2)"
BELL = ("ring_bell", {})
some_formats = pytest.mark.parametrize(
    "format", ["hermes", "qwen3_coder", "pythonic", "llama3_json", "xlam", "auto"]
)


@some_formats
@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"\n[{CALL}]\n",
        f"```json\n{CALL}\n```\n",
        f"```\n[{CALL}]\n```",
        f'{{"tool_calls": [{CALL}]}}',
        PYTHON,
        f"[{PYTHON}]",
        f"```python\n{PYTHON}\n```",
    ],
)
def test_an_answer_of_nothing_but_a_call(format, text):
    result = parse(format, text, repair="unmarked")
    assert (result.calls, result.content.strip()) == ([VIK], "")


@pytest.mark.parametrize("format", [format.name for format in FORMATS if format.reasoning and format.forms])
def test_every_format_reads_one(format):
    assert parse(format, PYTHON).calls == [VIK]


@pytest.mark.parametrize("between", ["\n", ", ", "; "])
def test_several_calls(between):
    assert parse("hermes", f"{PYTHON}{between}ring_bell()").calls == [VIK, BELL]


def test_it_may_follow_a_think_block():
    result = parse("hermes", f"<think>Tides.</think>\n{CALL}", reasoning="split")
    assert (result.reasoning, result.calls) == ("Tides.", [VIK])


@pytest.mark.parametrize(
    "text",
    [
        f"Like this: {CALL}",
        f"{CALL} is how it looks.",
        f"{PYTHON}.",
        f"```json\n{CALL}\n```\nRun that.",
        f"```json\n{CALL}\n```\n```json\n{CALL}\n```",
        f"```python\n{PYTHON}\nprint(1)\n```",
        f"```python\nimport tides\n{PYTHON}\n```",
        f"{CALL}\n{CALL.replace('tide_at', 'rm')}",
        f"{CALL}\n{CALL[:40]}",
        f"{CALL} <",
        CALL.replace("tide_at", "rm"),
        CALL[:-1],
        '{"name": "tide_at", "description": "Tides.", "parameters": {}}',
        '{"name": "tide_at", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}',
        '{"name": "tide_at"}',
        "tide_at is a tool.",
        "tide_at(port)",
        "tide_a",
        "``",
        "[1, 2]",
    ],
)
def test_anything_else_is_text_and_comes_back_whole(text):
    assert parse("hermes", text).events == [Text(text)]


def test_a_cut_leaves_text():
    assert parse("hermes", CALL, cut=True).events == [Text(CALL)]


def test_a_marked_call_after_it_makes_it_an_example():
    result = parse("hermes", f'{CALL}\n<tool_call>{{"name": "ring_bell"}}</tool_call>')
    assert (result.calls, result.content.strip()) == ([BELL], CALL)


def test_prose_is_not_held_for_it():
    parser = create_parser("hermes", declare(SCHEMAS), repair="on")
    assert parser.feed("Hel") == [Text("Hel")]


@pytest.mark.parametrize("repair", ["off", "syntax,names,types"])
def test_it_is_asked_for(repair):
    assert parse("hermes", CALL, repair=repair).events == [Text(CALL)]


@pytest.mark.parametrize("text", ['\n{"tool_calls": [@]}', '```json\n{\n  "tool_calls" : [\n@\n]\n}\n```'])
def test_xlam_reads_its_own_form_without_repair(text):
    result = parse(
        "xlam", text.replace("@", f'{CALL}, {{"name": "ring_bell", "arguments": {{}}}}'), repair="off"
    )
    assert (result.calls, result.content.strip()) == ([VIK, BELL], "")


@pytest.mark.parametrize("text", ['{"tool_calls": []}', '{"tool_calls": 3}', '{"answer": 3}'])
def test_other_objects_stay_text_for_xlam(text):
    assert parse("xlam", text, repair="off").events == [Text(text)]
