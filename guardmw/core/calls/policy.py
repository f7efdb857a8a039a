"""The rules that go by a tool's name: ALLOW_TOOLS, DENY_TOOLS and MAX_TOOL_CALL_BYTES."""

import math

from guardmw.core.calls.stand_ins import is_stand_in
from guardmw.core.context import ReplyContext, hint_for
from guardmw.events import Call
from guardmw.parsers.events import RepairKind
from guardmw.request import Request
from guardmw.settings import Settings, matches, or_infinity, parser_for, variable
from guardmw.violations import NAME_CHARACTERS, Reason, Unguarded, UnguardedCause, Violation


def size_limit(settings: Settings, call: Call | None = None) -> float:
    """The cap on a call. Until it shows its name, it may be one of the tool with the most room."""
    rules = settings.max_tool_call_bytes
    if len(rules) == 1:
        return rules[0][1] or math.inf
    if call is None:
        return max([or_infinity(limit) for _, limit in rules])
    names = [name[:NAME_CHARACTERS] for name in _names_for(call.tool, call.namespace)]
    return or_infinity(next(limit for pattern, limit in rules if _matches_any(names, pattern)))


def find_denial(context: ReplyContext, call: Call) -> Violation | None:
    allowed, denied, request = context.settings.allow_tools, context.settings.deny_tools, context.request
    allow_lists = request.outer_allow_tools if allowed is None else [allowed, *request.outer_allow_tools]
    if not (allow_lists or denied) or is_stand_in(request, call.tool):
        return None
    # A namespace that the request never declared can get a call denied, but not allowed.
    is_known = call.namespace in request.namespaces or call.namespace in request.toolsets
    known_namespace = call.namespace if is_known else None
    unmet = [
        patterns for patterns in allow_lists if not _is_listed(request, call.tool, known_namespace, patterns)
    ]
    if denied and any(
        _is_listed(request, name, namespace, denied)
        for name in (call.name, call.tool)
        for namespace in request.namespaces_of(name, call.namespace)
    ):
        return Violation(Reason.TOOL_DENIED, tool=call.tool)
    if not unmet:
        return None
    hint = hint_for(RepairKind.NAMES) if context.declared_names.meant_by(call.tool) else None
    return Violation(
        Reason.TOOL_DENIED, tool=call.tool, hint=hint, is_undeclared=all(map(_asks_for_declared, unmet))
    )


def _asks_for_declared(patterns: tuple[str, ...] | None) -> bool:
    return "declared" in map(str.lower, patterns or ())


def report_unseen(settings: Settings, request: Request) -> list[Unguarded]:
    """A record of the settings that need tools or turns which the request does not show, if any are set."""
    hides_tools = not (request.lists_all_tools or request.is_for_agent)
    hides_turns = request.history_on_server and (hides_tools or bool(request.tools))
    if not (hides_tools or hides_turns):
        return []
    lacks_input = {
        "allow_tools": hides_tools and _asks_for_declared(settings.allow_tools),
        "validate_arguments": hides_tools and settings.validate_arguments,
        "format": hides_tools and parser_for(settings, request.model) is not None,
        "max_repeated_turns": hides_turns and settings.max_repeated_turns,
    }
    names = ", ".join(variable(name) for name, lacks in lacks_input.items() if lacks)
    hint = f"the request does not show all its tools or earlier turns, which these settings need: {names}"
    return [Unguarded(UnguardedCause.KEPT_BY_SERVER, hint=hint)] if names else []


def _is_listed(request: Request, name: str, namespace: str | None, patterns: tuple[str, ...]) -> bool:
    names, is_declared = _names_for(name, namespace), request.declares(name, namespace)
    return any(
        is_declared if pattern.lower() == "declared" else _matches_any(names, pattern) for pattern in patterns
    )


def _names_for(name: str, namespace: str | None) -> list[str]:
    return [name, namespace, f"{namespace}.{name}", f"{namespace}__{name}"] if namespace else [name]


def _matches_any(names: list[str], pattern: str) -> bool:
    return any(matches(name, pattern) for name in names)
