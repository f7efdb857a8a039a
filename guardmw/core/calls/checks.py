"""The checks that need a whole call: the request's earlier turns, the tool's schema, and the hook."""

from guardmw.buffer import utf8_size
from guardmw.core.calls import policy
from guardmw.core.calls.held import INLINE_REPAIR_BYTES, HeldCall
from guardmw.core.calls.stand_ins import is_stand_in
from guardmw.core.context import hint_for
from guardmw.core.jobs import HookJob, SchemaJob
from guardmw.core.steps import PAUSE, SLICE, Obstacles
from guardmw.events import Call
from guardmw.parsers.events import CallStats, RepairKind
from guardmw.parsers.fingerprint import fingerprint
from guardmw.parsers.repair.arguments import repair_arguments
from guardmw.parsers.scanner import InvalidJSON, ObjectScanner
from guardmw.request import Request
from guardmw.violations import Reason, Violation
from guardmw.wire.decoding import decode_schema
from guardmw.wire.jsonio import dumps

_SCHEMA_SECONDS = 30.0  # even with PARSE_TIMEOUT off, a client's schema must not keep a worker for good


def check_whole_call(held: HeldCall) -> Obstacles:
    if held.fault or is_stand_in(held.context.request, held.call.tool):
        return
    _check_turns(held)
    yield from _check_schema(held)
    if held.context.settings.on_call is not None and not held.fault:
        yield from _ask_hook(held)


def _check_turns(held: HeldCall) -> None:
    context, tool = held.context, held.call.tool
    repeated, turns = context.request.repeated_calls, context.settings.max_repeated_turns
    if repeated and turns and fingerprint(tool, held.arguments.read()) in repeated:
        held.fail(Violation(Reason.REPEATED_TURNS, turns, turns + 1, tool))


def _check_schema(held: HeldCall) -> Obstacles:
    call, settings = held.call, held.context.settings
    if not settings.validate_arguments or call.free_text or held.invalid or held.fault:
        return
    if schema := held.context.request.schema_of(call.tool, call.namespace):
        job = SchemaJob(schema, held.arguments.read(), settings.parse_timeout or _SCHEMA_SECONDS)
        yield job
        if job.error:
            hint = _repair_hint(job) if len(job.arguments) <= INLINE_REPAIR_BYTES else None
            held.fail(Violation(Reason.SCHEMA, tool=call.tool, detail=job.error, hint=hint))


def _repair_hint(job: SchemaJob) -> str | None:
    _, kinds = repair_arguments(job.arguments, decode_schema(job.schema), frozenset(RepairKind))
    return hint_for(*kinds) if kinds else None


def _ask_hook(held: HeldCall) -> Obstacles:
    call, request = held.call, held.context.request
    if call.item is None:
        is_free_text = call.free_text or held.invalid
        job = HookJob(call.tool, held.arguments.read(), is_free_text, _client_id(request, call))
    else:
        job = HookJob(call.tool, dumps(call.item).decode(), is_free_text=False, id=call.id)
    yield job
    yield from _take_hook_verdict(held, job)


def _client_id(request: Request, call: Call) -> str | None:
    if call.exclusive:  # the old `function_call` has none
        return None
    if call.is_from_text:
        call.id = request.id_for(call)
    return request.id_for(call) if request.needs_call_ids else call.id


def _take_hook_verdict(held: HeldCall, job: HookJob) -> Obstacles:
    call, context = held.call, held.context
    if job.denial:
        job.denial.tool = call.tool
        context.violate(job.denial)
    elif job.change and (detail := _why_not_changed(context.request, call, job.change[0])):
        context.violate(Violation(Reason.TOOL_DENIED, tool=call.tool, detail=detail, is_retryable=False))
    elif job.change:
        call.renamed_to, arguments = job.change
        if denial := policy.find_denial(context, call):
            context.violate(denial)
        held.size_limit = policy.size_limit(context.settings, call)
        context.check(Reason.TOOL_CALL_BYTES, utf8_size(arguments), held.size_limit, call.tool)
        if job.is_free_text:
            held.replace_arguments(arguments)
        else:
            yield from replace_checked(held, arguments)
        _check_turns(held)  # the request's earlier turns have the hook's version
        yield from _check_schema(held)


def _why_not_changed(request: Request, call: Call, name: str) -> str | None:
    if call.item is not None:
        return "the hook changed the call of a built-in tool, which can only be allowed or denied"
    return None if request.may_rename(call, name) else "the hook named a tool of another namespace or kind"


def replace_checked(held: HeldCall, arguments: str) -> Obstacles:
    """Put in place arguments that the model did not write, once they have passed as JSON and for depth."""
    stats = CallStats()
    scanner = ObjectScanner(stats)
    for start in range(0, len(arguments), SLICE):
        if len(arguments) > SLICE:
            yield PAUSE
        try:
            scanner.feed(arguments[start : start + SLICE])
        except InvalidJSON as error:
            held.mark_invalid(str(error))
    held.context.check(Reason.DEPTH, stats.depth, held.context.depth, held.call.tool)
    held.replace_arguments(arguments)
    held.scanner = scanner  # which has reached the end, and so rejects any later fragment
