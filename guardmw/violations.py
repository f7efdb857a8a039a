"""Why the guard steps in, and the record it leaves."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from traceback import format_tb
from typing import Any, Self


class Reason(StrEnum):
    """What tripped. Each member equals its name in lower case."""

    TOOL_CALL_BYTES = auto()
    TOOL_CALLS = auto()
    DEPTH = auto()
    EVENT_BYTES = auto()
    REQUEST_BYTES = auto()
    HELD_BYTES = auto()
    FIRST_TOKEN_TIMEOUT = auto()
    IDLE_TIMEOUT = auto()
    TOTAL_TIMEOUT = auto()
    SEND_TIMEOUT = auto()
    PARSE_TIMEOUT = auto()
    PARSE_BUDGET = auto()
    WHITESPACE = auto()
    IDENTICAL_CALLS = auto()
    REPETITION = auto()
    TOOL_DENIED = auto()
    SCHEMA = auto()
    PROMPT_TOKENS = auto()
    COMPLETION_TOKENS = auto()
    INCOMPLETE_CALL = auto()
    INVALID_ARGUMENTS = auto()
    PARSER_ERROR = auto()
    INTERNAL_ERROR = auto()
    REQUEST_TOOLS = auto()
    UNKNOWN_REPLY = auto()
    REPEATED_TURNS = auto()
    SHUTDOWN = auto()
    UNSUPPORTED_REQUEST = auto()


# These cannot be shadowed: going on would take unbounded memory, release half a call or be impossible.
FATAL = frozenset(
    {
        Reason.TOOL_CALL_BYTES,
        Reason.EVENT_BYTES,
        Reason.REQUEST_BYTES,
        Reason.REQUEST_TOOLS,
        Reason.UNSUPPORTED_REQUEST,
        Reason.HELD_BYTES,
        Reason.PARSE_TIMEOUT,
        Reason.INCOMPLETE_CALL,
        Reason.PARSER_ERROR,
        Reason.INTERNAL_ERROR,
        Reason.SHUTDOWN,
    }
)

# These always get the error ending. TOOL_CALLS and IDENTICAL_CALLS are here because agents run
# every call that was released before a soft ending.
ERRORS = frozenset(
    {
        Reason.TOOL_CALLS,
        Reason.IDENTICAL_CALLS,
        Reason.REPEATED_TURNS,
        Reason.TOOL_DENIED,
        Reason.SCHEMA,
        Reason.UNKNOWN_REPLY,
        Reason.INVALID_ARGUMENTS,
        Reason.PARSER_ERROR,
        Reason.INTERNAL_ERROR,
    }
)

STALLS = frozenset({Reason.FIRST_TOKEN_TIMEOUT, Reason.IDLE_TIMEOUT})
TIMEOUTS = STALLS | {Reason.TOTAL_TIMEOUT}

# These say nothing about the request or the model, so the same request may well succeed next time.
TRANSIENT = TIMEOUTS | {Reason.SHUTDOWN, Reason.HELD_BYTES, Reason.PARSE_TIMEOUT, Reason.PARSE_BUDGET}

# The HTTP status of an error. All other reasons are the model's own doing, which a client should not retry.
_STATUSES = {
    **dict.fromkeys(TRANSIENT, 502),
    **dict.fromkeys(
        (Reason.EVENT_BYTES, Reason.UNKNOWN_REPLY, Reason.PARSER_ERROR, Reason.INTERNAL_ERROR), 502
    ),
    **dict.fromkeys(TIMEOUTS, 504),
    Reason.SHUTDOWN: 503,
}

# An exception in the app gets the error ending too, but is not a trip.
APP_ERROR = "app_error"
APP_ERROR_MESSAGE = "The server failed while replying"

# What a model may be asked again about, though none is a trip.
CUT_CALL = "cut_call"  # by the token limit
EMPTY_REPLY = "empty_reply"
MALFORMED_CALL = "malformed_call"
MISSING_CALL = "missing_call"
MISSING_MEMBER = "missing_member"
ONLY_REASONING = "only_reasoning"
OTHER_TOOL = "other_tool"  # than `tool_choice` allows
PARSER_FAILED = "parser_failed"  # the server's
UNDECLARED_TOOL = "undeclared_tool"
UNPARSED_CALL = "unparsed_call"
UPSTREAM_LOST = "upstream_lost"
NO_ANSWER = (EMPTY_REPLY, ONLY_REASONING)

# Clients and models choose names, so what we repeat of them is clipped.
NAME_CHARACTERS = 256


@dataclass(frozen=True, kw_only=True)
class Trip:
    """One intervention, as `on_trip` gets it. Sizes are in bytes and times in seconds."""

    reason: Reason
    limit: float | None
    seen: float | None
    enforced: bool
    request_id: str
    path: str
    model: str | None
    dialect: str
    format: str | None
    tool: str | None
    elapsed: float
    detail: str | None = None
    withheld: tuple[str, ...] = ()
    partial_arguments: dict[str, Any] | None = field(default=None, repr=False)


@dataclass(eq=False)
class Violation(Exception):
    """What the core knows of a trip. Raised, it unwinds to the one place that ends a reply."""

    reason: Reason
    limit: float | None = None
    seen: float | None = None
    tool: str | None = None
    detail: str | None = None  # goes to the client, so it never quotes a value
    hint: str | None = None  # for the operator alone
    withheld: tuple[str, ...] = ()
    arguments: str = ""  # the start of the withheld call's arguments
    traceback: str | None = None  # for the log alone
    error_message: str | None = None  # may quote values
    enforced: bool = True  # false if the request went on as it would have without the guard
    is_retryable: bool = True  # false rules out a retry, even for a reason that usually gets one
    is_undeclared: bool = False  # the tool is denied only because ALLOW_TOOLS asks for a declared one
    is_upstream_lost: bool = False  # the call is incomplete because the app's body broke off
    request_id: str | None = None

    @property
    def is_transient(self) -> bool:
        return self.reason in TRANSIENT or self.is_upstream_lost

    @property
    def status(self) -> int:
        return _STATUSES.get(self.reason, 502 if self.is_upstream_lost else 400)

    @property
    def detail_with_hint(self) -> str | None:
        return "; ".join(filter(None, (self.detail, self.hint))) or None

    def wire_details(self) -> dict[str, Any]:
        """The `guardmw` member of an ending."""
        tool = self.tool and self.tool[:NAME_CHARACTERS]
        return wire_details(self.reason.value, self.request_id, limit=self.limit, seen=self.seen, tool=tool)

    def __str__(self) -> str:
        return self.message()

    def message(self, verdict: str | None = None) -> str:
        """For the client. Some agents retry only if an error has certain words, which `verdict` supplies."""
        details = self.wire_details()
        facts = [f"{key} {details[key]}" for key in ("limit", "seen", "tool") if details[key]]
        summary = f"{self.reason} ({', '.join(facts)})" if facts else self.reason
        message = ": ".join(filter(None, ("Stopped by guardmw", summary, self.detail, verdict)))
        return cite_request(printable(message), self.request_id)


def printable(text: str) -> str:
    """Spell out control and format characters and lone surrogates, so that no terminal obeys them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def printable_name(name: str | None) -> str:
    return printable((name or "")[:NAME_CHARACTERS])[:NAME_CHARACTERS]


def wire_details(reason: str, request_id: str | None, **facts: Any) -> dict[str, Any]:
    details = {"reason": reason, "limit": None, "seen": None, "tool": None, **facts}
    return details | {"request_id": request_id} if request_id else details


def cite_request(message: str, request_id: str | None) -> str:
    """SDKs and gateways drop the `guardmw` member of an error, but show its message."""
    return f"{message} [request {request_id}]" if request_id else message


@dataclass(frozen=True)
class Fault:
    """What went wrong in an attempt. With no `violation`, the attempt can be resumed."""

    reason: str
    tool: str | None = None
    detail: str | None = None
    limit: float | None = None
    violation: Violation | None = None
    is_undeclared: bool = False  # as in a `Violation`

    @classmethod
    def of(cls, violation: Violation, is_resumable: bool = False) -> Self:
        ending = None if is_resumable else violation
        facts = violation.tool, violation.detail, violation.limit
        return cls(violation.reason.value, *facts, ending, violation.is_undeclared)


def violation_from(reason: Reason, error: BaseException) -> Violation:
    """Describe an exception, keeping its message apart since that may quote the model's text."""
    stack = "".join(format_tb(error.__traceback__)) + type(error).__name__
    return Violation(reason, traceback=stack, error_message=str(error)[:1024])


@dataclass(frozen=True)
class LogNote:
    """Something about a call for the log that is not a trip."""

    event: str
    tool: str | None
    detail: str
    size: int | None = None


class UnguardedCause(StrEnum):
    """Why model traffic passed unguarded."""

    UNKNOWN_ROUTE = auto()
    UNKNOWN_REQUEST = auto()
    UNKNOWN_REPLY = auto()
    UNKNOWN_EVENT = auto()
    ENCODED_REQUEST = auto()
    ENCODED_RESPONSE = auto()
    KEPT_BY_SERVER = auto()


@dataclass(frozen=True)
class Unguarded:
    """Model traffic that passed unguarded. `dialect` is the one that its reply looks like, if any."""

    cause: UnguardedCause
    dialect: str | None = None
    hint: str | None = None  # of the dialect that could not read it
