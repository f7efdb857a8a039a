"""The parsers of vLLM and SGLang, at their best.

Each gets a reply whole and eased, and for each model the parser with the most right answers counts.
"""

import json
import signal

from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.tool_parsers import ToolParserManager

from benchmarks import bfcl
from benchmarks.accuracy.replies import Reply
from benchmarks.accuracy.scores import Score
from benchmarks.peers.contenders import word_tokenizer
from benchmarks.peers.timing import OutOfTime

TRIAL_STEP = 25  # every parser gets one reply in this many, and all of them if it gets any right
CPU_SECONDS = 1  # for one reply. Most take under a millisecond, but a regex can backtrack for minutes
# Some parsers refuse a tokenizer without their marker, even those that can read a call without it.
MARKERS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]")
TOKENIZER = word_tokenizer([], [*MARKERS, "<|tool_call_start|>", "<|tool_call_end|>"])


def _read_vllm(name, reply):
    question = reply.question
    request = ChatCompletionRequest(messages=question.messages, tools=question.tools, tool_choice="auto")
    parser_class = ParserManager.get_parser(tool_parser_name=name, enable_auto_tools=True)
    _, _, calls = parser_class(TOKENIZER, request.tools).parse(reply.text, request, enable_auto_tools=True)
    return [(call.name, call.arguments) for call in calls or ()]


def _read_sglang(name, reply):
    parser = FunctionCallParser([Tool(**tool) for tool in reply.question.tools], name)
    _, calls = parser.parse_non_stream(reply.text)
    return [(call.name, call.parameters) for call in calls]


PEERS = {
    "vLLM": (_read_vllm, ToolParserManager.list_registered()),
    "SGLang": (_read_sglang, sorted(FunctionCallParser.ToolCallParserEnum)),
}


def score_peer(peer, replies):
    read, names = PEERS[peer]
    replies = [_eased(reply) for reply in replies]
    scores = [
        _score(read, name, replies) for name in names if _score(read, name, replies[::TRIAL_STEP]).right
    ]
    return max(scores, key=lambda score: len(score.right), default=Score(None, set()))


def _eased(reply):
    """Without whitespace before a call or dots in its name, either of which can hide it from a parser."""
    text = reply.text.strip()
    for name in sorted((tool["function"]["name"] for tool in reply.question.tools), key=len, reverse=True):
        text = text.replace(name, bfcl.without_dots(name))
    return Reply(reply.question.renamed(bfcl.without_dots), text)


def _score(read, name, replies):
    right, stopped = set(), 0
    for reply in replies:
        try:
            if reply.question.is_answered_by(_calls(read, name, reply)):
                right.add(reply.question.id)
        except OutOfTime:
            stopped += 1
    return Score(name, right, stopped)


def _calls(read, name, reply):
    signal.signal(signal.SIGPROF, _stop)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        return [bfcl.Call(tool, json.loads(arguments or "{}")) for tool, arguments in read(name, reply)]
    except Exception:  # the parser fails on this reply, or needs another model's tokenizer
        return []
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _stop(*_):
    raise OutOfTime
