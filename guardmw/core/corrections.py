"""What the model is told when it is asked again."""

from guardmw.violations import MALFORMED_CALL, MISSING_CALL, NAME_CHARACTERS, Fault, Reason

# A model copies a failed call that it is shown, so these name the fault and quote nothing of the call.
_CORRECTIONS: dict[str, str] = {
    MALFORMED_CALL: "{call} was not in the right form{detail}. Write it again, exactly in the required form.",
    MISSING_CALL: "You must answer with a tool call.",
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


def has_correction(reason: str) -> bool:
    return reason in _CORRECTIONS


def correction(fault: Fault) -> str:
    call = f"Your call to {fault.tool[:NAME_CHARACTERS]}" if fault.tool else "Your tool call"
    detail = f": {fault.detail.rstrip('.')}" if fault.detail else ""
    return _CORRECTIONS[fault.reason].format(call=call, detail=detail, limit=fault.limit)


def note(corrections: list[str]) -> str:
    return " ".join(["Note: your previous reply was discarded.", *dict.fromkeys(corrections)])
