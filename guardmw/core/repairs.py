"""Applies REPAIR to held calls, however they came. The parsers mend the syntax of calls in text."""

from guardmw.core.actions import RepairedCall
from guardmw.core.checks import replace_checked
from guardmw.core.held_call import INLINE_REPAIR_BYTES, HeldCall
from guardmw.core.steps import PAUSE, Steps
from guardmw.decoding import decode_schema
from guardmw.parsers.parameters import Parameters
from guardmw.parsers.repair import arguments, syntax
from guardmw.parsers.repair.kinds import OF_ARGUMENTS, RepairKind


def repair_name(held: HeldCall) -> None:
    """As soon as the name is known, since policy and the cap go by it."""
    call, request = held.call, held.limits.request
    has_declared_name = (
        request.lists_all_tools and call.item is None and call.namespace not in request.toolsets
    )
    if has_declared_name and RepairKind.NAMES in held.limits.settings.repair:
        call.renamed_to = held.limits.declared_names.meant_by(call.name)
        if call.renamed_to and call.is_from_text:
            request.resolve(call)


def repair_syntax(held: HeldCall, steps: Steps) -> None:
    """For finished arguments that are not JSON."""
    _move_off_the_loop_if_large(held, steps)
    steps.then(_repair_syntax, held, steps)


def _repair_syntax(held: HeldCall, steps: Steps) -> None:
    cause, held.syntax_error = held.syntax_error or "", None
    repaired = syntax.repair_json(held.arguments.read())
    if repaired is None:
        held.mark_invalid(cause)
    else:
        held.repairs |= {RepairKind.SYNTAX}
        replace_checked(held, repaired, steps)


def is_whole_once_mended(held: HeldCall) -> bool:
    """False also for arguments that are too long to try on the event loop."""
    is_short = held.arguments.size <= INLINE_REPAIR_BYTES
    return bool(held.syntax_error and is_short and syntax.repair_json(held.arguments.read()))


def try_drop_surplus_brace(held: HeldCall, text: str) -> bool:
    """Whether `text` is an extra `}` that came after its call was approved. If so, report the repair."""
    if text.strip() != "}" or RepairKind.SYNTAX not in held.limits.settings.repair - held.repairs:
        return False
    held.repairs |= {RepairKind.SYNTAX}
    held.limits.emit(RepairedCall(held.call.tool, RepairKind.SYNTAX))
    return True


def repair_values(held: HeldCall, steps: Steps) -> None:
    """Mend the keys and types of a whole call. Afterwards `held.repairs` has every kind that it needed."""
    call, limits = held.call, held.limits
    if call.renamed_to:
        held.repairs |= {RepairKind.NAMES}
    schema = limits.request.schema_of(call.tool, call.namespace)
    if schema and limits.settings.repair & OF_ARGUMENTS and not (call.free_text or held.invalid):
        _move_off_the_loop_if_large(held, steps, len(schema))
        steps.then(_repair_values, held, schema, steps)


def _repair_values(held: HeldCall, schema: bytes, steps: Steps) -> None:
    repaired, kinds = arguments.repair_arguments(
        held.arguments.read(), Parameters(decode_schema(schema)), held.limits.settings.repair
    )
    if kinds:
        held.repairs |= kinds
        replace_checked(held, repaired, steps)


def report(held: HeldCall) -> None:
    for kind in RepairKind:
        if kind in held.repairs:
            held.limits.emit(RepairedCall(held.call.tool, kind))


def _move_off_the_loop_if_large(held: HeldCall, steps: Steps, schema_bytes: int = 0) -> None:
    if held.arguments.size + schema_bytes // 16 > INLINE_REPAIR_BYTES:  # a schema is only decoded
        steps.wait_for(PAUSE)
