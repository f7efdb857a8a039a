"""Each project's streaming parser, driven as its server drives it.

Only `parse` is timed. `deltas` then turns what it returned into `(name, arguments)` fragments.
"""

import json
from functools import partial

from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.tokenizers.hf import get_cached_tokenizer

import guardmw
from benchmarks import workloads

TOOLS = [{"type": "function", "function": {"name": workloads.TOOL, "parameters": workloads.SCHEMA}}]


class Guardmw:
    name = "guardmw"

    def __init__(self, spelling, chunks):
        self.parser = guardmw.create_parser(spelling.format, TOOLS)

    def parse(self, chunks):
        return [*map(self.parser.feed, chunks), self.parser.close()]

    def deltas(self, outputs):
        for events in outputs:
            for event in events:
                if isinstance(event, guardmw.CallStart):
                    yield event.name, None
                elif isinstance(event, guardmw.Arguments):
                    yield None, event.json_fragment


class Vllm:
    name = "vLLM"

    def __init__(self, spelling, chunks):
        tokenizer = word_tokenizer(chunks, spelling.special_tokens)
        vocabulary = tokenizer.get_vocab()
        self.token_ids = [[vocabulary[chunk]] for chunk in chunks]
        request = ChatCompletionRequest(
            model="model",
            messages=[{"role": "user", "content": "Write the file."}],
            tools=TOOLS,
            tool_choice="auto",
            stream=True,
        )
        parser_class = ParserManager.get_parser(tool_parser_name=spelling.format, enable_auto_tools=True)
        parser = parser_class(tokenizer, request.tools)
        self.feed = partial(parser.parse_delta, request=request, prompt_token_ids=[0], finished=False)

    def parse(self, chunks):
        return [*map(self.feed, chunks, self.token_ids), self.feed("", [], finished=True)]

    def deltas(self, outputs):
        for message in filter(None, outputs):
            for call in message.tool_calls:
                if call.function:
                    yield call.function.name, call.function.arguments


def word_tokenizer(chunks, special_tokens):
    """Has a token for each chunk, so that vLLM handles one id a step, as it does when serving."""
    words = dict.fromkeys(["<prompt>", *special_tokens, *chunks])
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<prompt>"))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=list(special_tokens))
    return get_cached_tokenizer(tokenizer)


class Sglang:
    name = "SGLang"

    def __init__(self, spelling, chunks):
        self.parser = FunctionCallParser([Tool(**tool) for tool in TOOLS], spelling.sglang)

    def parse(self, chunks):
        return [*map(self.parser.parse_stream_chunk, chunks), self.parser.parse_stream_end()]

    def deltas(self, outputs):
        for _, calls in outputs:
            for call in calls:
                yield call.name, call.parameters
        yield None, self._unsent_arguments()

    def _unsent_arguments(self):
        """SGLang's server ends a stream with whatever the parser has read but not yet returned."""
        detector = self.parser.detector
        if not (detector.prev_tool_call_arr and detector.streamed_args_for_tool):
            return ""
        read, sent = detector.prev_tool_call_arr[-1].get("arguments", {}), detector.streamed_args_for_tool[-1]
        text = read if isinstance(read, str) else json.dumps(read, ensure_ascii=False)
        return text.removeprefix(sent) if text.startswith(sent) else ""
