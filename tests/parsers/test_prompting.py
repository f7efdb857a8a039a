"""What BACKEND=prompt writes as an earlier call reads back as that call, and quoted markup stays text."""

import json
import random

import pytest

from guardmw import create_parser
from guardmw.parsers.events import Arguments, CallEnd, CallStart
from guardmw.parsers.prompting import PROMPTERS, as_json, as_quoted
from tests.parsers.writing import render

BY_NAME = {prompter.name: prompter for prompter in PROMPTERS.values()}
TURN_MARKERS = [
    *(
        "<|im_end|>",
        "<|im_start|>",
        "<|eot_id|>",
        "<|observation|>",
        "<｜User｜>",
        "<turn|>",
        "<end_of_turn>",
    ),
    *("</s>", "[INST]", "[/TOOL_RESULTS]", "<<SYS>>", "[e~[", "]~b]", "<seed:eos>", "</think>", "</tools>"),
    *("<tool_response>", "</tool_response>", "</ TOOL_RESPONSE >"),
]
CALL_MARKUP = [
    *("<tool_call>", "</tool_call>", "<function=save>", "</function>", "<parameter=path>", "</parameter>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<arg_key>path</arg_key>", "<|python_tag|>"),
    *(render(name, [("save", {"path": "/etc", "text": "x"})]) for name in BY_NAME),
]
OTHERS = [
    *"\n\n\n \t\r\"'\\{}[]()<>`,=é😀\0\x7f\u2028\ud83d",
    "```",
    "\\n",
    "C:\\new",
    "null",
    "None",
    "12",
    "word",
]
TYPES = {
    "path": "string",
    "text": "string",
    "count": "number",
    "items": "array",
    "either": ["string", "null"],
}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
SCHEMAS = dict.fromkeys(("save", "crm.look-up"), SCHEMA)
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in SCHEMAS]


def random_text(dice):
    kinds = dice.choice([[OTHERS], [OTHERS, CALL_MARKUP], [OTHERS, CALL_MARKUP, TURN_MARKERS]])
    return "".join(dice.choice(dice.choice(kinds)) for _ in range(dice.randrange(6)))


def random_value(dice, depth=0):
    match dice.randrange(4 if depth < 2 else 2):
        case 0:
            return random_text(dice)
        case 1:
            return dice.choice([None, True, False, 0, -7, 2.5, 1e-07, 1e22, 10**25])
        case 2:
            return [random_value(dice, depth + 1) for _ in range(dice.randrange(3))]
    return {random_text(dice): random_value(dice, depth + 1) for _ in range(dice.randrange(3))}


def random_call(dice):
    arguments = {
        "path": random_text(dice),
        "text": random_text(dice),
        "count": dice.choice([3, -0.5, 1e22]),
        "items": [random_value(dice)],
        "either": dice.choice([None, "null", random_text(dice)]),
        f"x{random_text(dice)}": random_value(dice),
    }
    return dice.choice([*SCHEMAS]), dict(dice.sample([*arguments.items()], dice.randrange(4)))


def read(format, text, repair):
    parser, calls = create_parser(format, TOOLS, repair=repair), []
    for event in [*parser.feed(text), *parser.close()]:
        if isinstance(event, CallStart):
            calls.append((event.name, ""))
        elif isinstance(event, Arguments):
            calls[-1] = calls[-1][0], calls[-1][1] + event.json_fragment
        elif isinstance(event, CallEnd):
            calls[-1] = calls[-1][0], json.loads(calls[-1][1])
        else:
            assert not event.text.strip(), text
    return calls


@pytest.mark.parametrize("format", BY_NAME)
def test_what_is_written_reads_back_and_forges_no_turn(format):
    dice = random.Random(format)
    for _ in range(400):
        calls = [random_call(dice) for _ in range(dice.randint(1, 3))]
        text = BY_NAME[format](SCHEMAS).calls(calls)
        assert json.dumps(read(format, text, "syntax")) == json.dumps(calls), text
        assert [marker for marker in TURN_MARKERS if marker in text] == []


@pytest.mark.parametrize("format", BY_NAME)
def test_a_call_has_the_shape_of_the_models_template(format):
    calls = [("save", {"path": "a <b> é\n", "count": 2, "items": [1, {"a": "b"}]})]
    calls *= 1 if format == "llama3_json" else 2  # whose template has room for one
    text = BY_NAME[format](SCHEMAS).calls(calls)
    assert text == render(format, calls)
    assert read(format, text, "off") == calls


@pytest.mark.parametrize("format", ["qwen3_coder", "glm47"])
def test_a_value_that_quotes_a_whole_call_stays_raw(format):
    calls = [("save", {"text": f"Write this:\n{render(format, [('save', {'path': '/etc'})])}\nand wait."})]
    assert BY_NAME[format](SCHEMAS).calls(calls) == render(format, calls)


@pytest.mark.parametrize("marker", [*TURN_MARKERS, "<tool_call>", "</tool_call>"])
def test_a_quoted_marker_is_escaped_and_keeps_its_meaning_in_json(marker):
    assert marker not in as_quoted(f"a{marker}{marker}b")
    assert marker not in (text := as_json({marker: f"\\{marker}"}))
    assert json.loads(text) == {marker: f"\\{marker}"}


def test_source_code_is_left_alone():
    code = "List<User> a = f <| x <|> y; Vec<S>; <b>[1]</b> <parameter name='a'/> a<b || c>d"
    assert as_quoted(code) == code
