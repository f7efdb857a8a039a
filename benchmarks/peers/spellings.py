"""The texts that the parsers compete on. Within a spelling, all of them get the same chunks."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import workloads
from tests.parsers import writing


@dataclass(frozen=True)
class Spelling:
    title: str
    format: str  # our name for the parser, and vLLM's
    sglang: str
    # vLLM looks for these in the tokenizer, and picks Mistral's form by whether `[ARGS]` is there.
    special_tokens: tuple[str, ...] = ()
    write: Callable[[dict], str] | None = None

    def chunks(self, arguments):
        if self.write:
            return writing.tokens(self.write(arguments))
        return workloads.call_tokens(self.format, arguments)


def _mistral_array(arguments):
    # Spaced so that both peers read it. SGLang needs the space before the array, and vLLM garbles
    # the arguments if one chunk holds both their colon and their opening brace.
    return f'[TOOL_CALLS] [{{"name":"{workloads.TOOL}", "arguments": {json.dumps(arguments)}}}]'


_QWEN = ("<tool_call>", "</tool_call>")
_KIMI = (
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)

SPELLINGS = {
    spelling.title: spelling
    for spelling in (
        Spelling("hermes", "hermes", "hermes", _QWEN),
        Spelling("llama3_json", "llama3_json", "llama3", ("<|python_tag|>",)),
        Spelling("mistral", "mistral", "mistral", ("[TOOL_CALLS]", "[ARGS]")),
        Spelling("mistral_array", "mistral", "mistral", ("[TOOL_CALLS]",), _mistral_array),
        Spelling("pythonic", "pythonic", "pythonic"),
        Spelling("qwen3_coder", "qwen3_coder", "qwen3_coder", _QWEN),
        Spelling("kimi_k2", "kimi_k2", "kimi_k2", _KIMI),
    )
}
