"""The built-in formats. Aliases are the names that vLLM and SGLang give their parsers."""

from dataclasses import replace

from guardmw.parsers.bodies.json import JsonEnvelope, NameThenJson
from guardmw.parsers.bodies.literal import LiteralCall
from guardmw.parsers.bodies.tagged import TaggedValues
from guardmw.parsers.rows import ChannelFormat, Form, Format

_THINK = ("<think>", "</think>")
_MISTRAL_THINK = ("[THINK]", "[/THINK]")
_GEMMA_THINK = (("<|channel>thought\n", "<channel|>"), ("<|channel>thought", "<channel|>"))
_COHERE_THINK = ("<|START_THINKING|>", "<|END_THINKING|>")
_APERTUS_THINK = ("<|inner_prefix|>", "<|inner_suffix|>")
_PLAMO_THINK = ("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>")
_SEED_THINK = ("<seed:think>", "</seed:think>")
_RESPONSE = ("<response>", "</response>")
_CHATML_END = "<|im_end|>"
_LLAMA_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>")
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
_GIGACHAT3 = Form(_JSON, ("<|function_call|>", "function call<|role_sep|>"), "<|message_sep|>")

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
_SEED = replace(_QWEN, opener="<seed:tool_call>", closer="</seed:tool_call>")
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
    Form(LiteralCall(stray_quotes_until=_LFM2_END), "<|tool_call_start|>", _LFM2_END),
    Form(_JSON, "<|tool_call_start|>", _LFM2_END),
)
_GEMMA4 = Form(LiteralCall(("call:", ":"), '<|"|>'), "<|tool_call>", "<tool_call|>")
_FUNCTIONGEMMA = Form(LiteralCall("call:", "<escape>"), "<start_function_call>", "<end_function_call>")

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
    Format("glm45", _GLM, aliases=("glm", "poolside_v1", "spark25")),
    Format("glm47", _GLM, aliases="ling3"),
    Format("minimax_m2", _MINIMAX, aliases="minimax-m2", end_of_turn="[e~["),
    ChannelFormat("harmony", aliases=("openai", "gpt-oss")),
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
    Format("granite-20b-fc", Form(_JSON, "<function_call>")),
    Format(
        "cohere_command4",
        _COHERE,
        aliases="cohere_command3",
        reasoning=[_COHERE_THINK],
        answer_tags=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    Format("apertus", _APERTUS, aliases="apertus2509", reasoning=[_APERTUS_THINK]),
    Format("gigachat3", _GIGACHAT3, answer_tags="<|message_sep|>", end_of_turn="</s>"),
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
    # Only markers that prose is unlikely to hold, and none that two forms read differently.
    ChannelFormat(
        "auto",
        *(_HERMES, _JAMBA, _GRANITE, _MISTRAL_ARRAY, _INTERNLM, _LONGCAT, _COHERE, _APERTUS),
        *(_MISTRAL_NAMED, _DEEPSEEK_V3, _DEEPSEEK_V31, _KIMI, _PLAMO),
        *(_QWEN, _SEED, _DOTS, _DOTS_JSON, _STEP3, _GLM, _IQUEST, _DSML, _SPACED_DSML, _GCML),
        *(_GEMMA4, _FUNCTIONGEMMA),
        *(replace(form, unmarked="") for form in (_LLAMA, *_PYTHONIC)),
        *(replace(form, needs_opener=True) for form in (_MINIMAX, *_HUNYUAN)),
        reasoning=(
            *(_THINK, _MISTRAL_THINK, _COHERE_THINK, _APERTUS_THINK, _PLAMO_THINK, _SEED_THINK),
            *_GEMMA_THINK,
            *_HUNYUAN_THINK,
        ),
        end_of_turn=(_CHATML_END, *_LLAMA_ENDS, _DEEPSEEK_END, "</s>", "[e~["),
    ),
)

# Names of parsers in vLLM or SGLang whose formats need more than a row.
UNSUPPORTED = frozenset(
    {
        *("inkling", "k2_horizon", "minicpm5", "kimi_k3", "muse", "muse_glimmer", "musespark1x"),
        *("minimax_m3", "minimax-m3", "hf", "beam", "response_template"),
    }
)
