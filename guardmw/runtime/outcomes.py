"""How a reply fared, for the `guardmw.reply` record and the metrics."""

from collections import Counter
from collections.abc import Callable, Container
from typing import Any

from guardmw.core.calls.tally import HANDED_BACK, LOST, RETRY_ADVICE, RIGHT, Outcome, Rows, add
from guardmw.core.context import ReplyContext
from guardmw.core.retry.notes import CORRECTIONS
from guardmw.violations import TIMEOUTS, UPSTREAM_LOST, Reason, printable_name
from guardmw.wire.http import Headers, header

_CONVERSATION_IDS = (
    *(b"session-id", b"session_id", b"x-session-id", b"x-claude-code-session-id"),
    *(b"conversation-id", b"conversation_id", b"x-conversation-id", b"thread-id", b"x-thread-id"),
)
_SIZES = (
    *(Reason.TOOL_CALL_BYTES, Reason.TOOL_CALLS, Reason.EVENT_BYTES, Reason.REQUEST_BYTES, Reason.HELD_BYTES),
    *(Reason.PROMPT_TOKENS, Reason.COMPLETION_TOKENS),
)
# The other limits stop a model that has run away, and more room would save nothing.
_MORE_ROOM: dict[str | None, str] = {
    **{reason: f"a higher MAX_{reason.upper()}" for reason in _SIZES},
    **{reason: f"a longer {reason.upper()}" for reason in TIMEOUTS},
}
_RETRIED_WITH_TOOLS = {*CORRECTIONS, UPSTREAM_LOST}


def worst(rows: Rows) -> Outcome:
    return max((row.outcome for row in rows), key=list(Outcome).index, default=RIGHT)


def calls_by_outcome(rows: Rows) -> Counter[str]:
    counts: Counter[str] = Counter()
    for row, calls in rows.items():
        counts[row.outcome.value] += calls
    return counts


def faults_to_retry(reply: ReplyContext) -> Container[str | None]:
    """The faults of this request that turning RETRIES on would cover. Empty if RETRIES is on already."""
    if reply.settings.retries or not reply.request.may_be_retried:
        return ()
    return _RETRIED_WITH_TOOLS if reply.request.expects_calls else CORRECTIONS


def fields_of(
    rows: Rows, name_of: Callable[[str | None], str | None], retried: Container[str | None]
) -> dict[str, Any]:
    shown: Rows = {}
    for row, calls in rows.items():
        fix = None
        if row.outcome in (HANDED_BACK, LOST):
            fix = row.fix or _MORE_ROOM.get(row.cause) or (RETRY_ADVICE if row.cause in retried else None)
        add(shown, row._replace(tool=printable_name(name_of(row.tool)) or None, fix=fix), calls)
    counts = calls_by_outcome(rows)
    return {
        "outcome": worst(rows).value,
        "tools": list(dict.fromkeys(row.tool for row in shown if row.tool)),
        "calls": counts.total(),
        **{outcome.value: counts[outcome] for outcome in Outcome if outcome is not RIGHT},
        "tally": [row._asdict() | {"outcome": row.outcome.value, "calls": n} for row, n in shown.items()],
    }


def client_of(headers: Headers) -> dict[str, str | None]:
    conversation = next(filter(None, (header(headers, name) for name in _CONVERSATION_IDS)), None)
    names = {"user_agent": header(headers, b"user-agent"), "conversation_id": conversation}
    return {key: printable_name(name) or None for key, name in names.items()}
