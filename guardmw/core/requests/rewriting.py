"""The one step that changes a request on its way to the app, as BACKEND asks."""

from guardmw.core.context import ReplyContext
from guardmw.core.requests.prompt import with_tools_in_prompt
from guardmw.dialects import vllm
from guardmw.dialects.base import Dialect
from guardmw.dialects.body import RequestBody
from guardmw.request import Request
from guardmw.settings import Settings, parser_for, shadows_all
from guardmw.violations import Reason, Violation
from guardmw.wire.jsonio import JSON, dumps

INLINE_PROMPT_BYTES = 4096  # writing earlier calls as text costs far more than reading them
# These formats' markers are ordinary tokens, which vLLM leaves in the text unasked.
PLAIN_FORMATS = ("hermes", "qwen3_coder", "glm47")


def rewrite(dialect: Dialect, body: RequestBody, context: ReplyContext, knows_flags: bool) -> bytes | None:
    """The body for the app, or None if the client's own will do. Raises a Violation if neither will.

    `knows_flags`: the guard is inside vLLM, and has seen that it will leave the calls in the text.
    """
    if not context.settings.backend or shadows_all(context.settings):
        return None
    try:
        if context.settings.backend == "vllm":
            members = _for_vllm(dialect, body, context, knows_flags)
        else:
            members = with_tools_in_prompt(dialect.transcript(body), context) if dialect.transcript else None
        return None if members is None else _encode(dialect, body, context, members)
    except RecursionError:
        raise Violation(Reason.UNSUPPORTED_REQUEST, detail="it is nested too deeply to rewrite") from None


def rewrite_for_no_parser(dialect: Dialect, body: RequestBody, context: ReplyContext) -> bytes | None:
    """For a vLLM that has said that it has no tool parser. Its other flags are still unknown."""
    if not (may_find_no_parser(context.settings, context.request) and dialect.bypass_vllm_parser(body)):
        return None
    changes = vllm.after_refusal(dialect, body, context.request)
    return _encode(dialect, body, context, body.without(()) | changes)


def may_find_no_parser(settings: Settings, request: Request) -> bool:
    """Whether BACKEND=vllm applies, as it does if the guard will parse the reply's text."""
    return bool(settings.backend == "vllm" and request.expects_calls and parser_for(settings, request.model))


def _for_vllm(dialect: Dialect, body: RequestBody, context: ReplyContext, knows_flags: bool) -> JSON | None:
    settings, request = context.settings, context.request
    changes = dialect.bypass_vllm_parser(body) if may_find_no_parser(settings, request) else {}
    if not knows_flags:  # under the whole bypass, some of vLLM's parsers drop the calls
        format = getattr(parser_for(settings, request.model), "name", None)
        changes = vllm.before_refusal(dialect, changes, format in PLAIN_FORMATS)
    return body.without(()) | changes if changes else None


def _encode(dialect: Dialect, body: RequestBody, context: ReplyContext, members: JSON) -> bytes:
    """Also notes the client's values of the changed members that the reply will repeat."""
    meant = dialect.echoed_defaults | body.only(dialect.echoed_defaults)
    context.request.replaced_members = {
        name: meant[name] for name in meant if members.get(name) is not meant[name]
    }
    return dumps(members)
