"""Tool calls as each model writes them. The benchmarks use these too.

The writers follow the models' templates and share nothing with the parsers.
"""

import json
import re
from functools import partial

TOKEN_CHARACTERS = 4

_MARKER = re.compile(r"""(</?[^<>\s=]{3,48}>|\[TOOL_CALLS\]|\[ARGS\])""")


def tokens(text):
    """Four characters a chunk, and each marker a chunk of its own."""
    chunks = []
    for index, part in enumerate(_MARKER.split(text)):
        step = len(part) if index % 2 else TOKEN_CHARACTERS
        chunks += [part[start : start + step] for start in range(0, len(part), step)]
    return chunks


def render(format, calls):
    """The text of `(name, arguments)` pairs in a format."""
    return WRITERS[format](calls)


_json = partial(json.dumps, ensure_ascii=False)


def _writer(call, arguments=_json, *, before="", between="", after=""):
    """In `call`, NAME, ARGUMENTS and NUMBER stand for themselves."""

    def write_one(number, name, values):
        fields = {"NAME": name, "ARGUMENTS": arguments(values), "NUMBER": str(number)}
        return re.sub("NAME|ARGUMENTS|NUMBER", lambda field: fields[field[0]], call)

    return lambda calls: before + between.join(write_one(n, *one) for n, one in enumerate(calls)) + after


_ENVELOPE = '{"name": "NAME", "arguments": ARGUMENTS}'
_KINDS = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_M3 = "]<]minimax[>["
_LLAMA_ENVELOPE = '{"name": "NAME", "parameters": ARGUMENTS}'


def _array(before, after="", call=_ENVELOPE):
    return _writer(call, before=before + "[", between=", ", after="]" + after)


def _tags(template, other=_json):
    def write_one(key, value):
        is_string = isinstance(value, str)
        kind = _KINDS.get(type(value), "number")
        text = value if is_string else other(value)
        return template.format(key=key, value=text, is_string=_json(is_string), kind=kind)

    return lambda arguments: "".join(write_one(*item) for item in arguments.items())


def _qwen(tag, newline="\n"):
    return _writer(
        f"<{tag}>\n<function=NAME>\nARGUMENTS</function>\n</{tag}>",
        _tags(
            f"<parameter={{key}}>{newline}{{value}}{newline}</parameter>\n",
            lambda value: _json(value) if isinstance(value, list | dict) else str(value),
        ),
        between="\n",
    )


def _glm(call, newline="", **section):
    pair = f"<arg_key>{{key}}</arg_key>{newline}<arg_value>{{value}}</arg_value>{newline}"
    return _writer(call, _tags(pair), between=newline, **section)


def _invokes(section, prefix="", attribute=""):
    return _writer(
        f'<{prefix}invoke name="NAME">\nARGUMENTS</{prefix}invoke>\n',
        _tags(f'<{prefix}parameter name="{{key}}"{attribute}>{{value}}</{prefix}parameter>\n'),
        before=f"<{section}>\n",
        after=f"</{section}>",
    )


def _dsml(token, section):
    return _invokes(token + section, token, ' string="{is_string}"')


def _keywords(arguments):
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items())


def _gemma(delimiter, value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(delimiter, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_gemma(delimiter, item) for item in value) + "]"
    return delimiter + value + delimiter if isinstance(value, str) else _json(value)


def _minicpm(arguments):
    def spelt(value):
        return f"<![CDATA[{value}]]>" if isinstance(value, str) and re.search("[<&\n]", value) else value

    return "".join(f'<param name="{key}">{spelt(value)}</param>' for key, value in arguments.items())


def _elements(value):
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else _json(value)
    children = value.items() if isinstance(value, dict) else (("item", item) for item in value)
    return "".join(f"{_M3}<{tag}>{_elements(child)}{_M3}</{tag}>" for tag, child in children)


def _plamo(name, inside):
    return f"<|plamo:begin_{name}:plamo|>{inside}<|plamo:end_{name}:plamo|>"


_DEEPSEEK_SECTION = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
_HERMES = _writer(f"<tool_call>\n{_ENVELOPE}\n</tool_call>", between="\n")
_MUSE = _writer(
    ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n'
    "ARGUMENTS</atem:invoke>\n</atem:function_calls>",
    _tags('<atem:parameter name="{key}">{value}</atem:parameter>\n'),
    between="<|eom|><|start|>assistant",
    after="<|eot|>",
)

WRITERS = {
    "hermes": _HERMES,
    "llama3_json": _writer(_LLAMA_ENVELOPE, between="; "),
    "mistral": _writer("[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
    "pythonic": _writer("NAME(ARGUMENTS)", _keywords, before="[", between=", ", after="]"),
    "qwen3_coder": _qwen("tool_call"),
    "deepseek_v3": _writer(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
        between="\n",
        **_DEEPSEEK_SECTION,
    ),
    "deepseek_v31": _writer(
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>", **_DEEPSEEK_SECTION
    ),
    "deepseek_v32": _dsml("｜DSML｜", "function_calls"),
    "deepseek_v4": _dsml("｜DSML｜", "tool_calls"),
    "kimi_k2": _writer(
        "<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "glm45": _glm("<tool_call>NAME\nARGUMENTS</tool_call>", "\n"),
    "glm47": _glm("<tool_call>NAMEARGUMENTS</tool_call>"),
    "minimax_m2": _invokes("minimax:tool_call"),
    "harmony": _writer(
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>",
        between="<|start|>assistant",
    ),
    "gemma4": _writer("<|tool_call>call:NAMEARGUMENTS<tool_call|>", partial(_gemma, '<|"|>')),
    "granite": _array("<|tool_call|>"),
    "phi4_mini_json": _array("functools"),
    "internlm": _writer(f"<|action_start|><|plugin|>\n{_LLAMA_ENVELOPE}<|action_end|>"),
    "jamba": _array("<tool_calls>", "</tool_calls>"),
    "xlam": _array(""),
    "longcat": _writer(f"<longcat_tool_call>\n{_ENVELOPE}\n</longcat_tool_call>", between="\n"),
    "ernie45": _HERMES,
    "hunyuan_a13b": _array("<tool_calls>", "</tool_calls>"),
    "granite-20b-fc": _writer(f"<function_call> {_ENVELOPE}", between="\n"),
    "cohere_command4": _array(
        "<|START_ACTION|>",
        "<|END_ACTION|>",
        '{"tool_call_id": "NUMBER", "tool_name": "NAME", "parameters": ARGUMENTS}',
    ),
    "apertus": _array("<|tools_prefix|>", "<|tools_suffix|>", '{"NAME": ARGUMENTS}'),
    "gigachat3": _writer(f"<|function_call|>{_ENVELOPE}"),
    "plamo3": _writer(
        _plamo(
            "tool_request",
            _plamo("tool_name", "NAME")
            + _plamo("tool_arguments", "<|plamo:constrain|>json<|plamo:msg|>ARGUMENTS"),
        ),
        before="<|plamo:begin_tool_requests:plamo|>",
        after="<|plamo:end_tool_requests:plamo|>",
    ),
    "deepseek_v41": _dsml("｜DSML｜ ", "calls"),
    "gigachat35": _dsml("｜GCML｜", "tool_calls"),
    "seed_oss": _qwen("seed:tool_call"),
    "mimo": _qwen("tool_call", newline=""),
    "iquest_q1": _glm("<iquest_tool_call>NAMEARGUMENTS</iquest_tool_call>"),
    "hunyuan": _glm(
        "<tool_call>NAME<tool_sep>\nARGUMENTS</tool_call>",
        "\n",
        before="<tool_calls>\n",
        after="\n</tool_calls>",
    ),
    "dots": _invokes("dots_function_call"),
    "step3": _writer(
        '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="NAME">\n'
        "ARGUMENTS</steptml:invoke><｜tool_call_end｜>\n",
        _tags('<steptml:parameter name="{key}">{value}</steptml:parameter>\n'),
        before="<｜tool_calls_begin｜>\n",
        after="<｜tool_calls_end｜>",
    ),
    "functiongemma": _writer(
        "<start_function_call>call:NAMEARGUMENTS<end_function_call>", partial(_gemma, "<escape>")
    ),
    "inkling": _writer(
        '<|message_model|>NAME<|content_invoke_tool_json|>{"name": "NAME", "args": ARGUMENTS}<|end_message|>'
    ),
    "k2_horizon": _writer(
        "<ifm|tool_call>NAME\nARGUMENTS</ifm|tool_call>\n",
        _tags("<ifm|arg_key>{key}</ifm|arg_key>\n<ifm|arg_value>{value}</ifm|arg_value>\n"),
        before="<ifm|tool_calls>\n",
        after="</ifm|tool_calls>",
    ),
    "kimi_k3": _writer(
        '<|open|>call tool="NAME" index="NUMBER"<|sep|>ARGUMENTS<|close|>call<|sep|>',
        _tags('<|open|>argument key="{key}" type="{kind}"<|sep|>{value}<|close|>argument<|sep|>'),
        before="<|open|>tools<|sep|>",
        after="<|close|>tools<|sep|>",
    ),
    "minicpm5": _writer('<function name="NAME">ARGUMENTS</function>', _minicpm, between="\n"),
    "minimax_m3": _writer(
        f'{_M3}<invoke name="NAME">ARGUMENTS{_M3}</invoke>\n',
        _elements,
        before=f"{_M3}<tool_call>\n",
        after=f"{_M3}</tool_call>",
    ),
    "muse": _MUSE,
    "muse_glimmer": _MUSE,
    "beam": _writer(
        " to=NAME<|channel|>analysis <|constrain|>xml<|message|>ARGUMENTS",
        _tags('<rfl:parameter name="{key}">\n{value}\n</rfl:parameter>\n'),
        between="<|end|><|start|>assistant",
        after="<|call|>",
    ),
    "nemotron_json": _array("<TOOLCALL>", "</TOOLCALL>"),
    "functionary_v31": _writer("<function=NAME>ARGUMENTS</function>"),
    "functionary_v32": _writer("NAME\nARGUMENTS", between=">>>"),
    "solar_open": _writer(
        "<|tool_call:begin|>idNUMBER<|tool_call:name|>NAME<|tool_call:args|>ARGUMENTS<|tool_call:end|>",
        before="<|tool_calls|>",
        after="<|calls|>",
    ),
    "command_r": _array("Action:\n```json\n", "```", '{"tool_name": "NAME", "parameters": ARGUMENTS}'),
    "auto": _HERMES,
}


def near_misses(format, size):
    """Prose in which calls keep beginning, and always stop before a name."""
    call = render(format, [("write_file", {})])
    opening = call[: call.index("write_file")] or ">>>"
    misses = "".join(f"{opening[:end]}~ " for end in range(1, len(opening) + 1)).replace('"~', '"\\~')
    return misses * (size // len(misses) + 1)
