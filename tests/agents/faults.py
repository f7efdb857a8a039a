"""What goes wrong in the reply that should have made the edit."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from guardmw.testing import Call, Crash, OutOfTokens, Replay, Sleep, Think
from tests.agents.task import AFTER, NEW, OLD

INTRODUCTION = "The port is on the second line.\n"
GEMINI_MALFORMED = Replay(b'data: {"candidates":[{"index":0,"finishReason":"MALFORMED_FUNCTION_CALL"}]}\n\n')


@dataclass(frozen=True)
class Fault:
    steps: Callable  # from the agent and the file's path
    is_accident: bool = False  # it happens once, whereas a model repeats its own mistake until it is told
    settings: dict[str, str] = field(default_factory=dict)  # what the guard needs to know of such a model


def healthy(agent, path):
    return [INTRODUCTION, agent.edit(path, OLD, NEW)]


def sloppy(agent, path):
    """Python's quotes in place of JSON's: a slip with one reading."""
    call = agent.edit(path, OLD, NEW)
    return [INTRODUCTION, _invalid(agent, call.name, repr(call.arguments))]


def broken(agent, path):
    """Quotes that are not escaped, so that nobody can know where the string ends."""
    return [INTRODUCTION, _invalid(agent, *_unescaped(agent, path))]


def cut(agent, path):
    return [INTRODUCTION, *_half_a_write(agent, path), OutOfTokens()]


def unknown_tool(agent, path):
    return [INTRODUCTION, Call("modify_file", agent.edit(path, OLD, NEW).arguments)]


def sloppy_text(agent, path):
    call = agent.edit(path, OLD, NEW)
    return [INTRODUCTION, _left_in_text(call.name, repr(call.arguments))]


def broken_text(agent, path):
    return [INTRODUCTION, _left_in_text(*_unescaped(agent, path))]


def only_reasoning(agent, path):
    return [Think("One number has to change, so a small edit will do.")]


def loop(agent, path):
    return ["That is the right line. Or is it? I had better look once more. " * 500, OutOfTokens()]


def lost(agent, path):
    return [INTRODUCTION, *_half_a_write(agent, path), Sleep(0.2), Crash("the server died")]


def stall(agent, path):
    """The connection drops in the end, or an agent on its own would wait for minutes."""
    return [INTRODUCTION, Sleep(5), Crash("the server gave up")]


def _invalid(agent, name, arguments):
    """Gemini's API has no room for arguments that are not JSON, and reports them in its finish."""
    return GEMINI_MALFORMED if agent.speaks_gemini else Call(name, arguments)


def _unescaped(agent, path):
    call = agent.shell(f'sed -i "s/{OLD}/{NEW}/" {path}')
    return call.name, json.dumps(call.arguments).replace('\\"', '"')


def _half_a_write(agent, path):
    """Gemini's API sends a call whole or not at all."""
    call = agent.write(path, AFTER)
    arguments = json.dumps(call.arguments)
    return [] if agent.speaks_gemini else [Call(call.name, arguments[: len(arguments) // 2])]


def _left_in_text(name, arguments):
    """What a server passes on when its own parser cannot read a call."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


FAULTS = {
    "none": Fault(healthy),
    "sloppy": Fault(sloppy),
    "broken": Fault(broken),
    "cut": Fault(cut),
    "unknown-tool": Fault(unknown_tool),
    "sloppy-text": Fault(sloppy_text, settings={"FORMAT": "hermes"}),
    "broken-text": Fault(broken_text, settings={"FORMAT": "hermes"}),
    "only-reasoning": Fault(only_reasoning, is_accident=True),
    "loop": Fault(loop, is_accident=True),
    "lost": Fault(lost, is_accident=True),
    "stall": Fault(stall, is_accident=True, settings={"IDLE_TIMEOUT": "2s"}),
}
