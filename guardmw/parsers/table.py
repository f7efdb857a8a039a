"""The built-in formats. Aliases are the names that vLLM and SGLang give their parsers."""

from dataclasses import replace

from guardmw.parsers import headers
from guardmw.parsers.bodies.elements import NestedElements
from guardmw.parsers.bodies.json import JsonEnvelope, NameThenJson
from guardmw.parsers.bodies.literal import LiteralCall
from guardmw.parsers.bodies.tagged import TaggedValues
from guardmw.parsers.rows import AutoFormat, ChannelFormat, Either, Form, Format, MessageFormat

_THINK = ("<think>", "</think>")
_MISTRAL_THINK = ("[THINK]", "[/THINK]")
_GEMMA_THINK = (("<|channel>thought\n", "<channel|>"), ("<|channel>thought", "<channel|>"))
_COHERE_THINK = ("<|START_THINKING|>", "<|END_THINKING|>")
_APERTUS_THINK = ("<|inner_prefix|>", "<|inner_suffix|>")
_PLAMO_THINK = ("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>")
_SEED_THINK = ("<seed:think>", "</seed:think>")
_K2_THINK = tuple((f"<ifm|{tag}>", f"</ifm|{tag}>") for tag in ("think", "think_fast", "think_faster"))
_M3_THINK = ("<mm:think>", "</mm:think>")
_RESPONSE = ("<response>", "</response>")
_CHATML_END = "<|im_end|>"
_LLAMA_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>")
_GLM_ENDS = ("<|observation|>", "<|role_end|>", "</assistant>")
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"

# JSON that holds both the name and the arguments

XLAM_LIST_KEY = "tool_calls"
_JSON = JsonEnvelope()
_HERMES = Form(_JSON, "<tool_call>", "</tool_call>")
_JAMBA = Form(_JSON, "<tool_calls>", "</tool_calls>")
_LLAMA = Form(JsonEnvelope(python=True), "<|python_tag|>", unmarked="{[")
_GRANITE = Form(_JSON, "<|tool_call|>", "<|/tool_call|>")
_MISTRAL_ARRAY = Form(_JSON, "[TOOL_CALLS]", ids="mistral")
_INTERNLM = Form(_JSON, ("<|action_start|><|plugin|>", "<|action_start|> <|plugin|>"), "<|action_end|>")
_LONGCAT = Form(_JSON, "<longcat_tool_call>", "</longcat_tool_call>")
_COHERE = Form(JsonEnvelope(name_key=("tool_name", "name")), "<|START_ACTION|>", "<|END_ACTION|>")
_APERTUS = Form(JsonEnvelope(name_is_key=True), "<|tools_prefix|>", "<|tools_suffix|>")
_GIGACHAT3_SEPARATOR = "<|message_sep|>"
_GIGACHAT3 = Form(
    _JSON,
    tuple(
        before + opener
        for before in ("", *(_GIGACHAT3_SEPARATOR + "\n" * newlines for newlines in range(3)))
        for opener in ("<|function_call|>", "function call<|role_sep|>")
    ),
    _GIGACHAT3_SEPARATOR,
)
_NEMOTRON = Form(_JSON, "<TOOLCALL>", "</TOOLCALL>")
_COMMAND_R = Form(
    JsonEnvelope(name_key="tool_name"),
    tuple(f"Action:{gap}```{label}" for gap in ("\n", " ", "\n\n") for label in ("json", "")),
    ("]```", "]\n```", "```"),
    needs_list=True,
)
_INKLING_ENDS = ("<|end_message|>", "<|content_model_end_sampling|>")
_INKLING = Form(JsonEnvelope(arguments_key=("args", "arguments")), headers.INKLING_CALL, _INKLING_ENDS)

# A name, then JSON

_MISTRAL_NAMED = Form(NameThenJson("[ARGS]", id_marker="[CALL_ID]"), "[TOOL_CALLS]", ids="mistral")
_DEEPSEEK_V31 = Form(
    NameThenJson("<｜tool▁sep｜>"),
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    call_opener="<｜tool▁call▁begin｜>",
    call_closer="<｜tool▁call▁end｜>",
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    body=NameThenJson(("```json", "```")),
    call_opener="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    call_closer=("```", "<｜tool▁call▁end｜>"),
)
_KIMI = Form(
    NameThenJson("<|tool_call_argument_begin|>"),
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    call_opener="<|tool_call_begin|>",
    call_closer="<|tool_call_end|>",
    ids="kimi",
)
_SOLAR = Form(
    NameThenJson("<|tool_call:args|>", name_marker="<|tool_call:name|>"),
    "<|tool_calls|>",
    "<|calls|>",
    call_opener="<|tool_call:begin|>",
    call_closer="<|tool_call:end|>",
)
_FUNCTIONARY_V31 = Form(NameThenJson(">"), "<function=", "</function>")
_FUNCTIONARY_V32 = Form(
    NameThenJson(name_ends_line=True), headers.FUNCTIONARY_START, needs_declared=True, touches_opener=True
)


def _plamo(name: str) -> str:
    return f"<|plamo:{name}:plamo|>"


_PLAMO = Form(
    NameThenJson(
        (_plamo("end_tool_name"), _plamo("begin_tool_arguments"), "<|plamo:constrain|>json<|plamo:msg|>")
    ),
    _plamo("begin_tool_requests"),
    _plamo("end_tool_requests"),
    call_opener=_plamo("begin_tool_request") + _plamo("begin_tool_name"),
    call_closer=(_plamo("end_tool_arguments"), _plamo("end_tool_request")),
)

# Tags around raw values

_QWEN_VALUES = TaggedValues(
    "<parameter=", "</parameter>", trims_newlines=True, ends_value="</function>", python_words=True
)
_QWEN = Form(_QWEN_VALUES, "<tool_call>", "</tool_call>", call_opener="<function=", call_closer="</function>")
_SEED = replace(
    _QWEN,
    body=replace(_QWEN_VALUES, inline_values=True),
    opener="<seed:tool_call>",
    closer="</seed:tool_call>",
)
_MINICPM = Form(
    TaggedValues("<param name=", "</param>", python_words=True, cdata=True),
    call_opener="<function name=",
    call_closer="</function>",
)
_MUSE = Form(
    TaggedValues("<atem:parameter name=", "</atem:parameter>", in_messages=True),
    "<atem:function_calls>",
    "</atem:function_calls>",
    call_opener="<atem:invoke name=",
    call_closer="</atem:invoke>",
    doubles_names=True,
)
_MUSE_ENDS = ("<|eom|>", "<|eot|>")
_K2 = Form(
    Either(
        _JSON,
        TaggedValues(
            "<ifm|arg_key>",
            "</ifm|arg_value>",
            name_closer="",
            key_closer="</ifm|arg_key>",
            value_opener="<ifm|arg_value>",
            type_tags=("<ifm|arg_type>", "</ifm|arg_type>"),
        ),
    ),
    "<ifm|tool_calls>",
    "</ifm|tool_calls>",
    call_opener="<ifm|tool_call>",
    call_closer="</ifm|tool_call>",
)
_M3_PREFIX = "]<]minimax[>["
_M3 = Form(
    NestedElements(_M3_PREFIX),
    _M3_PREFIX + "<tool_call>",
    _M3_PREFIX + "</tool_call>",
    call_opener=_M3_PREFIX + "<invoke name=",
    call_closer=_M3_PREFIX + "</invoke>",
)
_MINIMAX = Form(
    TaggedValues("<parameter name=", "</parameter>"),
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    call_opener="<invoke name=",
    call_closer="</invoke>",
)
_DOTS_JSON = Form(_JSON, "<dots_function_call>", "</dots_function_call>")
_DOTS = replace(
    _MINIMAX,
    body=TaggedValues("<parameter name=", "</parameter>", trims_newlines=True),
    opener=_DOTS_JSON.opener,
    closer=_DOTS_JSON.closer,
    needs_opener=True,
)
_STEP3 = Form(
    TaggedValues("<steptml:parameter name=", "</steptml:parameter>"),
    "<｜tool_calls_begin｜>",
    "<｜tool_calls_end｜>",
    call_opener=tuple(
        f"<｜tool_call_begin｜>function<｜tool_sep｜>{gap}<steptml:invoke name=" for gap in ("", "\n")
    ),
    call_closer=("</steptml:invoke>", "<｜tool_call_end｜>"),
)


def _k3_tags(name: str) -> tuple[str, str]:
    return f"<|open|>{name}<|sep|>", f"<|close|>{name}<|sep|>"


_K3 = Form(
    TaggedValues(
        "<|open|>argument key=",
        _k3_tags("argument")[1],
        name_closer="<|sep|>",
        key_closer="<|sep|>",
        attributes=True,
    ),
    *_k3_tags("tools"),
    call_opener="<|open|>call tool=",
    call_closer=_k3_tags("call")[1],
)
_K3_THINK = _k3_tags("think")
_K3_ENDS = (_k3_tags("message")[1], "<|end_of_msg|>")
_K3_FRAMING = (*_k3_tags("response"), *_K3_ENDS)


def _glm_values(suffix: str = "") -> TaggedValues:
    return TaggedValues(
        f"<arg_key{suffix}>",
        f"</arg_value{suffix}>",
        name_closer=f"<tool_sep{suffix}>",
        key_closer=f"</arg_key{suffix}>",
        value_opener=f"<arg_value{suffix}>",
    )


def _hunyuan(suffix: str) -> Form:
    return Form(
        _glm_values(suffix),
        f"<tool_calls{suffix}>",
        f"</tool_calls{suffix}>",
        call_opener=f"<tool_call{suffix}>",
        call_closer=f"</tool_call{suffix}>",
    )


def _dsml(token: str, *sections: str) -> Form:
    return Form(
        TaggedValues(f"<{token}parameter name=", f"</{token}parameter>", dsml=True),
        tuple(f"<{token}{section}>" for section in sections),
        tuple(f"</{token}{section}>" for section in sections),
        call_opener=f"<{token}invoke name=",
        call_closer=f"</{token}invoke>",
    )


_GLM = Form(_glm_values(), "<tool_call>", "</tool_call>")
# The three bodies that go in `<tool_call>`. A model that knows one of them slips into the others.
TOOL_CALL_FORMS = (_HERMES, _QWEN, _GLM)
_IQUEST = Form(_glm_values(), "<iquest_tool_call>", "</iquest_tool_call>")
_DSML = _dsml("｜DSML｜", "function_calls", "tool_calls", "toolcalls", "tool")
_SPACED_DSML = _dsml("｜DSML｜ ", "calls")
_GCML = _dsml("｜GCML｜", "tool_calls")
# Each checkpoint may add a suffix of its own to every tag. These are the published ones.
_HUNYUAN_SUFFIXES = ("", ":opensource", ":6124c78e")
_HUNYUAN_THINK = tuple((f"<think{suffix}>", f"</think{suffix}>") for suffix in _HUNYUAN_SUFFIXES)
_HUNYUAN = tuple(map(_hunyuan, _HUNYUAN_SUFFIXES))

# A name, then a literal that is not JSON

_LFM2_END = "<|tool_call_end|>"
_PYTHONIC = (
    Form(LiteralCall(), "<|python_start|>", "<|python_end|>", unmarked="["),
    Form(LiteralCall(), "<function_calls>", "</function_calls>"),
    Form(LiteralCall(stray_quotes_until=_LFM2_END), "<|tool_call_start|>", _LFM2_END, echoes=True),
    Form(_JSON, "<|tool_call_start|>", _LFM2_END, echoes=True),
)
_GEMMA4 = Form(LiteralCall(("call:", ":"), '<|"|>'), "<|tool_call>", "<tool_call|>")
_FUNCTIONGEMMA = Form(
    LiteralCall("call:", "<escape>", delimits_all=True), "<start_function_call>", "<end_function_call>"
)

# Replies that are runs of messages

_HARMONY_FORMAT = ChannelFormat("harmony", "functions.", aliases=("openai", "gpt-oss"))
_INKLING_FORMAT = MessageFormat("inkling", _INKLING, headers.INKLING, headers.INKLING_STARTS, _INKLING_ENDS)
_MUSE_FORMAT = MessageFormat(
    "muse", _MUSE, headers.MUSE, headers.ASSISTANT_START, _MUSE_ENDS, aliases="musespark1x"
)
_K3_FORMAT = Format(
    "kimi_k3",
    _K3,
    # Either tag of the response also ends the thinking.
    reasoning=[_K3_THINK, *((_K3_THINK[0], tag) for tag in _k3_tags("response"))],
    framing=(_K3_THINK[1], *_K3_FRAMING),
    always_splits=True,
)
_SOLAR_FORMAT = Format(
    "solar_open",
    _SOLAR,
    reasoning=[("<|think|>", "<|end|>")],
    framing=("<|begin|>assistant", "<|content|>", "<|end|>", "<|flush|>"),
    always_splits=True,
)

FORMATS = (
    Format(
        "hermes",
        _HERMES,
        aliases=("qwen3_json", "granite4", "qwen", "qwen25", "trinity"),
        end_of_turn=_CHATML_END,
    ),
    Format("llama3_json", _LLAMA, aliases=("llama4_json", "llama3"), end_of_turn=_LLAMA_ENDS),
    Format("mistral", _MISTRAL_ARRAY, _MISTRAL_NAMED, reasoning=(_MISTRAL_THINK, _THINK), end_of_turn="</s>"),
    Format(
        "pythonic",
        *_PYTHONIC,
        aliases=("llama4_pythonic", "olmo3", "lfm2"),
        end_of_turn=(*_LLAMA_ENDS, _CHATML_END),
    ),
    Format(
        "qwen3_coder", _QWEN, aliases=("qwen3_xml", "step3p5", "step5", "nanbeige"), end_of_turn=_CHATML_END
    ),
    Format("deepseek_v3", _DEEPSEEK_V3, aliases="deepseekv3", end_of_turn=_DEEPSEEK_END),
    Format("deepseek_v31", _DEEPSEEK_V31, aliases="deepseekv31", end_of_turn=_DEEPSEEK_END),
    Format("deepseek_v32", _DSML, aliases="deepseekv32", end_of_turn=_DEEPSEEK_END),
    Format("deepseek_v4", _DSML, aliases="deepseekv4", end_of_turn=_DEEPSEEK_END),
    Format("kimi_k2", _KIMI, end_of_turn=_CHATML_END),
    Format("glm45", _GLM, aliases=("glm", "poolside_v1", "spark25"), end_of_turn=(*_GLM_ENDS, _DEEPSEEK_END)),
    Format("glm47", _GLM, aliases="ling3", end_of_turn=_GLM_ENDS),
    Format("minimax_m2", _MINIMAX, aliases="minimax-m2", end_of_turn="[e~["),
    _HARMONY_FORMAT,
    Format("gemma4", _GEMMA4, reasoning=_GEMMA_THINK),
    Format(
        "granite",
        _GRANITE,
        _HERMES,
        reasoning=(_THINK, ("Here is my thought process:", "Here is my response:")),
        answer_tags=_RESPONSE,
    ),
    Format("phi4_mini_json", Form(_JSON, "functools", needs_list=True)),
    Format("internlm", _INTERNLM, aliases="interns1", end_of_turn=_CHATML_END),
    Format("jamba", _JAMBA),
    Format(
        "xlam",
        Form(_JSON, "[TOOL_CALLS]", needs_list=True, unmarked="[{", list_key=XLAM_LIST_KEY),
        Form(_JSON, ("```json", "```"), "```", needs_list=True, needs_declared=True, list_key=XLAM_LIST_KEY),
        _HERMES,
    ),
    Format("longcat", _LONGCAT),
    Format("ernie45", _HERMES, answer_tags=_RESPONSE),
    Format("hunyuan_a13b", _JAMBA, answer_tags=("<answer>", "</answer>")),
    Format("granite-20b-fc", Form(_JSON, "<function_call>", no_call="no_function")),
    Format(
        "cohere_command4",
        _COHERE,
        aliases="cohere_command3",
        reasoning=[_COHERE_THINK],
        answer_tags=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    Format("apertus", _APERTUS, aliases="apertus2509", reasoning=[_APERTUS_THINK]),
    Format("gigachat3", _GIGACHAT3, answer_tags=_GIGACHAT3_SEPARATOR, end_of_turn="</s>"),
    Format("plamo3", _PLAMO, reasoning=[_PLAMO_THINK], end_of_turn="<|plamo:tag|>"),
    Format("deepseek_v41", _SPACED_DSML, aliases="deepseekv41", end_of_turn=_DEEPSEEK_END),
    Format("gigachat35", _GCML, end_of_turn=("<|message_sep|>", "</s>")),
    Format("seed_oss", _SEED, reasoning=[_SEED_THINK], end_of_turn="<seed:eos>"),
    Format("mimo", replace(_QWEN, body=replace(_QWEN_VALUES, trims_newlines=False)), end_of_turn=_CHATML_END),
    Format("iquest_q1", _IQUEST),
    Format("hunyuan", *_HUNYUAN, aliases=("hy_v3", "hy_v4"), reasoning=_HUNYUAN_THINK),
    Format("dots", _DOTS, _DOTS_JSON),
    Format("step3", _STEP3, end_of_turn=_DEEPSEEK_END),
    Format("functiongemma", _FUNCTIONGEMMA),
    _INKLING_FORMAT,
    Format("k2_horizon", _K2, reasoning=_K2_THINK, end_of_turn="<|ifm|im_end|>"),
    _K3_FORMAT,
    Format("minicpm5", _MINICPM, end_of_turn=_CHATML_END),
    Format(
        "minimax_m3",
        _M3,
        aliases="minimax-m3",
        reasoning=[_M3_THINK],
        no_reasoning=_M3_THINK[1],
        end_of_turn="[e~[",
    ),
    _MUSE_FORMAT,
    MessageFormat("muse_glimmer", _MUSE, headers.MUSE_GLIMMER, headers.ASSISTANT_START, _MUSE_ENDS),
    ChannelFormat("beam", tool_prefix=""),
    Format("nemotron_json", _NEMOTRON, end_of_turn="<SPECIAL_12>"),
    Format("functionary_v31", _FUNCTIONARY_V31, end_of_turn=_LLAMA_ENDS),
    MessageFormat(
        "functionary_v32",
        _FUNCTIONARY_V32,
        headers.FUNCTIONARY,
        headers.FUNCTIONARY_START,
        _LLAMA_ENDS,
        prompt_opens_call=True,
    ),
    _SOLAR_FORMAT,
    Format("command_r", _COMMAND_R, end_of_turn="<|END_OF_TURN_TOKEN|>"),
    # Only markers that prose is unlikely to hold, and none that two forms read differently.
    AutoFormat(
        "auto",
        *(_HERMES, _JAMBA, _GRANITE, _MISTRAL_ARRAY, _INTERNLM, _LONGCAT, _COHERE, _APERTUS),
        *(_MISTRAL_NAMED, _DEEPSEEK_V3, _DEEPSEEK_V31, _KIMI, _PLAMO),
        *(_QWEN, _SEED, _DOTS, _DOTS_JSON, _STEP3, _GLM, _IQUEST, _DSML, _SPACED_DSML, _GCML),
        *(_GEMMA4, _FUNCTIONGEMMA, _INKLING, _K2, _K3, _M3, _MUSE, _NEMOTRON, _SOLAR),
        replace(_MINICPM, needs_declared=True),
        *(replace(form, unmarked="") for form in (_LLAMA, *_PYTHONIC)),
        *(replace(form, needs_opener=True) for form in (_MINIMAX, *_HUNYUAN)),
        reasoning=(
            *(_THINK, _MISTRAL_THINK, _COHERE_THINK, _APERTUS_THINK, _PLAMO_THINK, _SEED_THINK),
            *_GEMMA_THINK,
            *_HUNYUAN_THINK,
            *(*_K2_THINK, _K3_THINK, _M3_THINK),
        ),
        end_of_turn=(_CHATML_END, *_LLAMA_ENDS, *_GLM_ENDS, *_K3_ENDS, _DEEPSEEK_END, "</s>", "[e~["),
        framing=_K3_FRAMING,
        framing_sign=headers.K3_SIGN,
        no_reasoning=_M3_THINK[1],
        by_opening={
            headers.OPENS_HARMONY_CALL: _HARMONY_FORMAT,
            headers.OPENS_MUSE: _MUSE_FORMAT,
            headers.OPENS_HARMONY: _HARMONY_FORMAT,
            headers.OPENS_INKLING: _INKLING_FORMAT,
            headers.OPENS_SOLAR: _SOLAR_FORMAT,
            headers.OPENS_K3: _K3_FORMAT,
        },
        by_marker_after_name={headers.INKLING_CALL: _INKLING_FORMAT},
    ),
)
