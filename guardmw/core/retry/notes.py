"""What the model is told when it is asked again.

A note has only our words and names that the request declares. A model copies a failed call that it is shown,
and whatever it wrote would gain the standing of the user's or a tool's words.
"""

from collections.abc import Iterable, Sequence
from heapq import nlargest

from guardmw.core.calls import policy
from guardmw.core.context import ReplyContext
from guardmw.events import Call
from guardmw.violations import (
    CUT_CALL,
    EMPTY_REPLY,
    MALFORMED_CALL,
    MISSING_CALL,
    MISSING_MEMBER,
    NAME_CHARACTERS,
    ONLY_REASONING,
    OTHER_TOOL,
    PARSER_FAILED,
    UNDECLARED_TOOL,
    UNPARSED_CALL,
    Fault,
    Reason,
)

OPENING = "Note: your previous reply was discarded."
_MAX_NAMES = 3  # a note suggests no more tools than this
_COMPARED_CHARACTERS = 64  # of a name

# A stall or a lost upstream is no doing of the model's, so neither has a correction.
CORRECTIONS: dict[str, str] = {
    MALFORMED_CALL: "{call} was not in the right form{detail}. Write it again, exactly in the required form.",
    PARSER_FAILED: "Your tool call could not be parsed. Write it again, exactly in the required form.",
    UNPARSED_CALL: "Your tool call came as plain text and was not run. Make it again, in the required form.",
    CUT_CALL: "{call} reached the token limit and was not run. Make it smaller, or use several calls.",
    MISSING_CALL: "You must answer with a tool call.{choices}",
    UNDECLARED_TOOL: "You called a tool that does not exist.{choices}",
    OTHER_TOOL: "{call} is not allowed in this turn.{choices}",
    MISSING_MEMBER: "{call} was incomplete{detail}. Make the call again, corrected.",
    ONLY_REASONING: "It had only reasoning. Think briefly, and then make a tool call or give your answer.",
    EMPTY_REPLY: "It was empty. Make a tool call or give your answer.",
    Reason.INCOMPLETE_CALL: "{call} stopped before its end. Write it again, whole.",
    Reason.INVALID_ARGUMENTS: "{call} had arguments that are not a JSON object{detail}. Write it again.",
    Reason.SCHEMA: "{call} did not fit the tool's schema{detail}. Make the call again, corrected.",
    Reason.TOOL_DENIED: "{call} was refused{detail}. Do not make it again; find another way.",
    Reason.TOOL_CALL_BYTES: "{call} was longer than the limit of {limit} bytes. Make a shorter call.",
    Reason.DEPTH: "{call} was nested more than {limit} levels deep. Make a simpler call.",
    Reason.WHITESPACE: "{call} ran on with whitespace. Write it again, compactly.",
    Reason.REPETITION: "Your reply kept repeating itself. Answer again without repeating.",
    Reason.IDENTICAL_CALLS: "{call} came many times over. Make each call once.",
    Reason.REPEATED_TURNS: "{call} has already given the same result {limit} times. Do something else.",
}


def write(context: ReplyContext, faults: Sequence[Fault]) -> str:
    """Empty if the model has done nothing wrong. Compares all the tools' names, so it may need a thread."""
    corrections = [_correction(context, fault) for fault in faults if fault.reason in CORRECTIONS]
    return " ".join([OPENING, *dict.fromkeys(corrections)]) if corrections else ""


def _correction(context: ReplyContext, fault: Fault) -> str:
    request, tool = context.request, fault.tool or ""
    reason = fault.reason
    if fault.is_undeclared:
        reason = OTHER_TOOL if tool in request.tools else UNDECLARED_TOOL
    return CORRECTIONS[reason].format(
        call=f"Your call to {tool[:NAME_CHARACTERS]}" if tool in request.tools else "Your tool call",
        detail=f": {fault.detail.rstrip('.')}" if fault.detail else "",
        limit=fault.limit,
        choices=_choices(context, tool) if "{choices}" in CORRECTIONS[reason] else "",
    )


def _choices(context: ReplyContext, written: str) -> str:
    request = context.request
    names = _nearest(
        written,
        (
            name
            for name, tool in request.tools.items()
            for call in [Call(0, name, namespace=next(iter(tool.schema_by_namespace), None))]
            if request.allows(name, call.namespace) and not policy.find_denial(context, call)
        ),
    )
    listed = ", ".join(name[:NAME_CHARACTERS] for name in names)
    if names and request.names_a_tool:
        return f" Call {'one of ' if names[1:] else ''}{listed}."
    return f" Use a declared tool. The nearest names are: {listed}." if names and written else ""


def _nearest(written: str, names: Iterable[str]) -> list[str]:
    """By the share of pairs of letters that two names have in common, which takes linear time."""

    def pairs(name: str) -> set[str]:
        name = name[:_COMPARED_CHARACTERS].casefold()
        return {name[at : at + 2] for at in range(len(name))}

    def likeness(name: str) -> float:
        return len(wanted & pairs(name)) / len(wanted | pairs(name))

    wanted = pairs(written)
    return nlargest(_MAX_NAMES, names, key=likeness)
