"""Writes calls with random slips."""

import json

from tests.parsers.writing import render

TAG_SLIPS = {
    "qwen3_coder": [("\n</parameter>", "\n</parameter/>"), ("</function>", "</function></function>")],
    "glm47": [("<arg_value>", "</arg_key><arg_value>"), ("</arg_value><arg_key>", "</arg_value>")],
    "deepseek_v4": [("｜DSML｜", "|DSML|"), ("｜DSML｜", "｜｜DSML｜｜")],
}
JSON_TEMPLATES = [
    ("hermes", '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>\n'),
    ("hermes", "<tool_call>{'arguments': ARGUMENTS, name: 'NAME',}}</tool_call>"),
    ("hermes", '<tool_call>{"name": "NAME", "arguments": ARGUMENTS</tool_call>'),
    ("qwen3_coder", '<tool_call>{"name": "NAME", "arguments": ARGUMENTS}</tool_call>'),
    ("glm47", '{"name": "NAME", "arguments": ARGUMENTS}\n'),
    ("mistral", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
    ("kimi_k2", "<|tool_call_begin|>NAME:0<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>"),
]


def sloppy_json(rng, value):
    if isinstance(value, str):
        quoted = json.dumps(value, ensure_ascii=rng.random() < 0.2)
        return quoted if rng.random() < 0.5 else "'" + quoted[1:-1].replace("'", "\\'") + "'"
    if isinstance(value, dict):
        keys = (
            key if key.isalnum() and key.isascii() and rng.random() < 0.3 else sloppy_json(rng, key)
            for key in value
        )
        items, brackets = (
            [f"{key}: {sloppy_json(rng, item)}" for key, item in zip(keys, value.values(), strict=True)],
            "{}",
        )
    elif isinstance(value, list):
        items = [sloppy_json(rng, item) for item in value]
        brackets = rng.choice(["[]", "()"] if len(items) > 1 else ["[]"])
    else:
        return rng.choice([json.dumps, repr])(value)
    trailing = rng.choice(["", "", ",", " ,\n"]) if items else ""
    return brackets[0] + rng.choice([",", ", ", ",\\n"]).join(items) + trailing + brackets[1]


def sloppy_json_calls(rng, calls):
    """A format, and the calls as a model of that format might get them wrong."""
    format, template = rng.choice(JSON_TEMPLATES)
    texts = (
        template.replace("NAME", name).replace("ARGUMENTS", sloppy_json(rng, arguments))
        for name, arguments in calls
    )
    return format, "".join(texts)


def sloppy_tagged_calls(rng, format, calls):
    return render(format, calls).replace(*rng.choice(TAG_SLIPS[format]))
