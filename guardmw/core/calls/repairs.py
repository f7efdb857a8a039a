"""Applies REPAIR to held calls, however they came. The parsers repair the syntax of calls in text."""

from guardmw.core.actions import RepairedCall
from guardmw.core.calls.checks import replace_checked
from guardmw.core.calls.held import INLINE_REPAIR_BYTES, HeldCall
from guardmw.core.context import ReplyContext
from guardmw.core.steps import PAUSE, Obstacles
from guardmw.events import Call
from guardmw.parsers.events import RepairKind
from guardmw.parsers.names import DeclaredNames, id_for_name
from guardmw.parsers.repair import arguments, syntax
from guardmw.request import Request
from guardmw.wire.decoding import decode_schema

_INLINE_CHECK_BYTES = 64 * 1024  # only decoded, as an event of this size is


def repair_name(held: HeldCall) -> None:
    """As soon as the name is known, since policy and the cap go by it."""
    call, request, kinds = held.call, held.context.request, held.context.settings.repair
    call.renamed_to = None  # an earlier piece of the name may have had a repair
    if call.name in request.tools or call.item is not None:
        return
    if not request.lists_all_tools or call.namespace in request.toolsets:
        return
    inside = _call_inside_name(held)
    meant = Call(call.choice, inside.name if inside else call.name)
    if RepairKind.NAMES in kinds:
        meant.renamed_to = _plain_name_meant_by(meant.name, held.context)
    elif not inside:
        return
    request.resolve(meant)
    if meant.renamed_to:
        meant.namespace = call.namespace or meant.namespace
    if not _may_become(call, meant, request):
        return
    call.renamed_to, call.namespace = meant.tool, meant.namespace
    call.needs_normal_stop |= bool(inside)  # a cut between two values would look the same
    if call.is_from_text:
        call.free_text, call.id = meant.free_text, id_for_name(call.id, meant.tool)


def _plain_name_meant_by(name: str, context: ReplyContext) -> str | None:
    """`crm.lookup` is no misspelling of `crm_lookup` if the namespace `crm` has a `lookup`."""
    meant = context.declared_names.meant_by(name)
    if meant and context.request.namespaces:
        return DeclaredNames(context.request.schemas).meant_by(name)
    return meant


def _may_become(call: Call, meant: Call, request: Request) -> bool:
    """Only a tool that the request lists by name, and never one of another namespace."""
    tool = request.tools.get(meant.tool)
    if tool is None or meant.namespace not in tool.schema_by_namespace:
        return False
    lacks_namespace = meant.renamed_to and meant.namespace and not call.namespace
    is_ambiguous = lacks_namespace and len(tool.schema_by_namespace) > 1
    if is_ambiguous or call.namespace not in (None, meant.namespace):
        return False
    # A call in text takes its kind of input from its tool, and is left out if `tool_choice` excludes that.
    fits = call.free_text == meant.free_text and request.allows(meant.tool, meant.namespace)
    return fits or call.is_from_text


def _call_inside_name(held: HeldCall) -> syntax.InnerCall | None:
    call, context = held.call, held.context
    may_repair = RepairKind.SYNTAX in context.settings.repair and len(call.name) <= INLINE_REPAIR_BYTES
    if may_repair and not call.free_text:
        return syntax.read_call_in_name(call.name, context.request.schemas)
    return None


def repair_syntax(held: HeldCall) -> Obstacles:
    """For finished arguments that are not JSON."""
    yield from leave_the_loop_if_large(held)
    cause, held.syntax_error = held.syntax_error or "", None
    repaired = syntax.repair_json(held.arguments.read())
    if repaired is None:
        held.mark_invalid(cause)
    else:
        held.repairs |= {RepairKind.SYNTAX}
        yield from replace_checked(held, repaired)


def is_whole_once_repaired(held: HeldCall) -> bool:
    """False also for arguments that are too long to try on the event loop."""
    is_short = held.arguments.size <= INLINE_REPAIR_BYTES
    return bool(held.syntax_error and is_short and syntax.repair_json(held.arguments.read()))


def try_drop_surplus_brace(held: HeldCall, text: str) -> bool:
    """Whether `text` is an extra `}` that came after its call was approved. If so, report the repair."""
    if text.strip() != "}" or RepairKind.SYNTAX not in held.context.settings.repair - held.repairs:
        return False
    held.report_late_repair(RepairKind.SYNTAX)
    return True


def repair_values(held: HeldCall) -> Obstacles:
    """Mend the keys and types of a whole call. Afterwards `held.repairs` has every kind that it needed."""
    if held.call.renamed_to:
        yield from _finish_renaming(held)
    if not held.context.settings.repair.isdisjoint(arguments.OF_ARGUMENTS):
        yield from _check_values(held)


def _finish_renaming(held: HeldCall) -> Obstacles:
    inside = _call_inside_name(held)
    if inside is None:
        held.repairs |= {RepairKind.NAMES}
    elif "".join(held.arguments.read()[:INLINE_REPAIR_BYTES].split()) == "{}":
        held.repairs |= {RepairKind.SYNTAX}
        yield from replace_checked(held, inside.arguments)
    else:
        held.mark_invalid("the call has arguments both in its name and after it")
        held.call.renamed_to = None  # if that is shadowed, the call goes out as it came


def _check_values(held: HeldCall) -> Obstacles:
    call = held.call
    schema = held.context.request.schema_of(call.tool, call.namespace)
    if not schema or call.free_text or held.invalid:
        return
    is_quick = held.arguments.size + len(schema) <= _INLINE_CHECK_BYTES
    if is_quick and not arguments.may_need_repair(held.arguments.read(), decode_schema(schema)):
        return
    yield from leave_the_loop_if_large(held, len(schema))
    text, allowed = held.arguments.read(), held.context.settings.repair
    repaired, kinds = arguments.repair_arguments(text, decode_schema(schema), allowed, call.tool)
    if kinds:
        held.repairs |= kinds
        yield from replace_checked(held, repaired)


def report(held: HeldCall) -> None:
    for kind in RepairKind:
        if kind in held.repairs:
            held.context.emit(RepairedCall(held.call.tool, kind))


def leave_the_loop_if_large(held: HeldCall, schema_bytes: int = 0) -> Obstacles:
    if held.arguments.size + schema_bytes // 16 > INLINE_REPAIR_BYTES:  # a schema is only decoded
        yield PAUSE
