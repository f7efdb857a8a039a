"""What a `Reply` asks of its shell."""

from enum import Enum, auto

from msgspec import Struct

from guardmw.core.http import Output
from guardmw.core.steps import Job
from guardmw.violations import LogNote, Unguarded, Violation


class SentCall(Struct, frozen=True):
    """A call that the client is getting whole. `size` is what counted toward MAX_TOOL_CALL_BYTES."""

    choice: int
    name: str
    arguments: str
    size: int


class EndEarly(Struct, frozen=True):
    """Send `ending` after any write in flight, and stop the app. It may have sent its last message."""

    ending: list[Output]
    app_has_finished: bool


class Signal(Enum):
    """Requests that need no details."""

    CANCEL_JOB = auto()  # and call `Reply.resume` once no thread is in the reply
    DEADLINE_MOVED = auto()  # `Reply.next_deadline` may be sooner than it was
    TAKE_TURNS = auto()  # let other streams run, even if this app never awaits


Report = Violation | LogNote | Unguarded | SentCall
Action = Job | Report | EndEarly | Signal
