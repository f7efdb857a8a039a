"""The one step that changes a request on its way to the app, as BACKEND asks."""

from guardmw.core.context import ReplyContext
from guardmw.core.prompt import with_tools_in_prompt
from guardmw.dialects.base import Dialect
from guardmw.dialects.body import RequestBody
from guardmw.settings import parser_for, shadows_all
from guardmw.violations import Reason, Violation
from guardmw.wire.jsonio import JSON, dumps


def rewrite(dialect: Dialect, body: RequestBody, context: ReplyContext) -> bytes | None:
    """The body for the app, or None if the client's own will do. Raises a Violation if neither will."""
    if not context.settings.backend or shadows_all(context.settings):
        return None
    try:
        members = _BACKENDS[context.settings.backend](dialect, body, context)
        if members is None:
            return None
        context.request.replaced_members = {
            name: body.option(name) if body.has(name) else default
            for name, default in dialect.echoed_defaults.items()
            if members.get(name) is not body.option(name)
        }
        return dumps(members)
    except RecursionError:
        raise Violation(Reason.UNSUPPORTED_REQUEST, detail="it is nested too deeply to rewrite") from None


def _for_prompt(dialect: Dialect, body: RequestBody, context: ReplyContext) -> JSON | None:
    return with_tools_in_prompt(dialect.transcript(body), context) if dialect.transcript else None


def _for_vllm(dialect: Dialect, body: RequestBody, context: ReplyContext) -> JSON | None:
    """vLLM is to leave the calls in the text, if the guard will parse that."""
    is_parsed = context.request.expects_calls and parser_for(context.settings, context.request.model)
    changes = dialect.bypass_vllm_parser(body) if is_parsed else None
    return body.without(()) | changes if changes else None


_BACKENDS = {"prompt": _for_prompt, "vllm": _for_vllm}
