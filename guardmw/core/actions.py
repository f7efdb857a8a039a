"""What a `Reply` asks of its shell."""

from collections.abc import Callable
from enum import Enum, StrEnum, auto

from msgspec import Struct

from guardmw.core.steps import Job
from guardmw.parsers.events import RepairKind
from guardmw.violations import Fault, LogNote, Unguarded, Violation
from guardmw.wire.http import Output


class SentCall(Struct, frozen=True):
    """A call that the client is getting whole. `size` is what counted toward MAX_TOOL_CALL_BYTES."""

    choice: int
    name: str
    arguments: str
    size: int
    is_stand_in: bool


class RepairedCall(Struct, frozen=True):
    """One kind of repair, made to one call."""

    tool: str
    kind: RepairKind


class MendedHistory(Struct, frozen=True):
    """One kind of defect, mended in the conversation of a request that the server had refused."""

    defect: str


class UnparsedCall(Struct, frozen=True):
    """A choice has no call, though its text has one in this format."""

    format: str


class Retried(Struct, frozen=True):
    """The model is asked again, in attempt number `attempt`. The failed one's calls are `withheld`."""

    fault: Fault
    attempt: int
    withheld: tuple[str, ...]


class RetryOutcome(StrEnum):
    """What came of asking again."""

    SUCCEEDED = auto()
    FAILED = auto()  # the new attempt had a fault too
    NOT_STARTED = auto()  # the app gave no reply that could go on from the failed attempt
    ABANDONED = auto()  # the client left first


class RetryEnded(Struct, frozen=True):
    """`detail` is the new attempt's fault, or why it did not start."""

    retry: Retried
    outcome: RetryOutcome
    detail: str | None


class RetrySkipped(Struct, frozen=True):
    """A retry is left, and yet the model is not asked again."""

    fault: Fault
    why: str


class AskAgain(Struct, frozen=True):
    """Stop the app. Then call `Reply.begin_retry`, and the app with a new body of about `size` bytes."""

    attempt: int
    build_body: Callable[[], bytes]
    size: int
    app_has_finished: bool


class StopApp(Struct, frozen=True):
    """Stop the app. The reply goes on without it."""

    app_has_finished: bool


class EndEarly(Struct, frozen=True):
    """Send `outputs` after any write in flight, and stop the app. It may have sent its last message."""

    outputs: list[Output]
    app_has_finished: bool


class Signal(Enum):
    """Requests that need no details."""

    CANCEL_JOB = auto()  # and call `Reply.resume` once no thread is in the reply
    DEADLINE_MOVED = auto()  # `Reply.next_deadline` may be sooner than it was
    YIELD = auto()  # let other streams run, even if this app never awaits


RetryReport = Retried | RetryEnded | RetrySkipped
Report = (
    Violation | LogNote | Unguarded | SentCall | RepairedCall | MendedHistory | UnparsedCall | RetryReport
)
Action = Job | Report | AskAgain | StopApp | EndEarly | Signal
