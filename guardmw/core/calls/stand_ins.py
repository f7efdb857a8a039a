"""Hands a model's mistake back to the agent, whose own loop then tells the model.

A withheld call leaves an agent nothing to answer, so the agent stops. In its place goes a stand-in: a call to
a tool that nobody has. The agent answers "no such tool", and the model tries again.
"""

import re
from collections.abc import Iterable
from enum import Enum, auto
from itertools import islice, takewhile
from typing import NamedTuple, Self

from guardmw.dialects.history import Turn
from guardmw.events import Call
from guardmw.parsers.names import mistral_id
from guardmw.request import Request
from guardmw.violations import Reason, Violation
from guardmw.wire.jsonio import dumps

PREFIX = "guardmw_error_"
MAX_TURNS = 3  # in a row. Some models never learn, and some agents never give up
_COMPARED_CHARACTERS = 512  # of a malformed call, with one that may correct it
_MARKUP = re.compile(
    r"<[^<>]*+>|\[[A-Z_]++\]|\b(?:name|arguments|parameters|call|functions?|json)\b|:\d++(?=<)"
)


class HandBack(Enum):
    """What a reply does with a mistake that it may not ask about again."""

    NEVER = auto()  # the mistake ends the reply, as under ENDING=finish
    ALLOWED = auto()
    EXHAUSTED = auto()  # too many turns were handed back, so the mistake is a final error


class Malformed(NamedTuple):
    """A call that went out as text, or that the app dropped. The model may yet correct it."""

    call: Call
    fault: Violation
    words: frozenset[str]  # the first of its keys and values, as far as it was read

    @classmethod
    def of(cls, call: Call, cause: str, text: str) -> Self:
        fault = Violation(Reason.INVALID_ARGUMENTS, tool=call.tool or None, detail=cause)
        head = _MARKUP.sub(" ", text[:_COMPARED_CHARACTERS])
        return cls(call, fault, _words(re.sub(r"\w+\Z", "", head)))  # whose last word may be cut

    def is_corrected_by(self, tool: str, arguments: str) -> bool:
        """A call with other values is a second call, as when two files are written."""
        written_again = _words(f"{tool} {arguments[: 4 * _COMPARED_CHARACTERS]}")
        return self.call.tool in ("", tool) and self.words <= written_again


def _words(text: str) -> frozenset[str]:
    """Without what a correction may respell: escapes, quotes, brackets and case."""
    return frozenset(re.findall(r"\w+", re.sub(r"\\+[nrt]?", " ", text).lower()))


class _Advice(NamedTuple):
    """Some agents show the model only the name, so each name says what to do. The two share no word."""

    name: str
    other_name: str
    error: str


_CUT = _Advice(
    "call_was_cut_write_less",
    "too_long_be_briefer",
    "The call reached the token limit and was not run. Make it smaller.",
)
_TOO_LARGE = _CUT._replace(error="The call was too large and was not run. Make it smaller.")
_UNFINISHED = _Advice(
    "call_was_unfinished_repeat_it_whole",
    "ended_early_try_again",
    "The call stopped before its end and was not run. Make it again, whole.",
)
_RUNAWAY = _Advice(
    "call_kept_repeating_shorten_it",
    "ran_on_be_briefer",
    "The call ran on, repeating itself, and was not run. Make it again, compactly.",
)
_ADVICE = {
    Reason.INCOMPLETE_CALL: _CUT,
    Reason.COMPLETION_TOKENS: _CUT,
    Reason.TOOL_CALL_BYTES: _TOO_LARGE,
    Reason.EVENT_BYTES: _TOO_LARGE,
    Reason.WHITESPACE: _RUNAWAY,
    Reason.REPETITION: _RUNAWAY,
    Reason.DEPTH: _Advice(
        "call_was_nested_too_deeply_flatten_it",
        "overly_complex_be_simpler",
        "The call was nested too deeply and was not run. Make it simpler.",
    ),
    Reason.INVALID_ARGUMENTS: _Advice(
        "invalid_syntax_repeat_call_with_quotes_escaped",
        "unparsable_try_again",
        "The call's syntax was invalid, so it was not run. Make it again, and mind quotes and brackets.",
    ),
    Reason.SCHEMA: _Advice(
        "arguments_do_not_fit_schema_correct_them",
        "wrong_parameters_try_again",
        "The call was not run: {detail}. Make it again, corrected.",  # the detail has only the schema's words
    ),
    Reason.TOOL_DENIED: _Advice(
        "no_such_tool_use_a_declared_one",
        "unknown_name_pick_another",
        "There is no tool of that name. Use one of the declared tools.",
    ),
    Reason.REPEATED_TURNS: _Advice(
        "same_call_same_result_do_something_else",
        "going_in_circles_change_approach",
        "This call keeps giving the same result and was not run again. Do something else.",
    ),
}
_NAMES = frozenset(PREFIX + name for advice in (_UNFINISHED, *_ADVICE.values()) for name in advice[:2])
_quotes_a_name = re.compile(f'"(?:{"|".join(_NAMES)})"').search


def hand_back_for(request: Request) -> HandBack:
    """Only a client that has a choice of tools must go by a call's name. Another might run its one tool."""
    client_tools = sum(not tool.is_hosted for tool in request.tools.values())
    has_a_choice = request.expects_calls and client_tools > 1 and not request.names_a_tool
    if not has_a_choice or request.choices > 1 or not _NAMES.isdisjoint(request.tools):
        return HandBack.NEVER
    return HandBack.EXHAUSTED if request.turns_handed_back >= MAX_TURNS else HandBack.ALLOWED


def count_turns(turns: Iterable[Turn]) -> int:
    """How many turns in a row, from the latest back, had a stand-in.

    opencode records an unknown tool as a call to its own tool `invalid`, with the name in the arguments.
    """

    def has_stand_in(turn: Turn) -> bool:
        return any(PREFIX in call.name or _quotes_a_name(call.arguments) for call, _ in turn)

    return len([*takewhile(has_stand_in, islice(turns, MAX_TURNS))])


def is_mistake(violation: Violation) -> bool:
    """Whether the model could put it right. A refusal by the operator's policy or hook is final."""
    return violation.is_undeclared if violation.reason is Reason.TOOL_DENIED else violation.reason in _ADVICE


def is_stand_in(request: Request, name: str) -> bool:
    """Whether a guard nearer to the model may have sent it. If not, the model has copied an earlier one."""
    return name in _NAMES and hand_back_for(request) is HandBack.ALLOWED


def make(request: Request, withheld: Call, violation: Violation, was_cut: bool) -> tuple[Call, str]:
    """The stand-in and its arguments. Of the withheld call they have only the id, and a declared name."""
    is_unfinished = violation.reason is Reason.INCOMPLETE_CALL and not was_cut
    advice = _UNFINISHED if is_unfinished else _ADVICE[violation.reason]
    tool = withheld.tool if withheld.tool in request.tools else None
    declared = set(map(str.lower, request.tools))

    def likeness(name: str) -> tuple[bool, int]:
        """An agent that matches names loosely must not find a tool's in ours."""
        return bool(tool and tool.lower() in name), sum(word in declared for word in name.split("_"))

    name = PREFIX + min(advice.name, advice.other_name, key=likeness)
    # With no name there is no id yet. Mistral's form of id is the only one that every server takes back.
    id = withheld.id if withheld.id or withheld.name else mistral_id()
    call = Call(withheld.choice, name, id, exclusive=request.legacy_functions, stands_in_for=withheld)
    return call, dumps({"tool": tool, "error": advice.error.format(detail=violation.detail)}).decode()
