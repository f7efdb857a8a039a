"""The four state machines, and the moves that each may make.

A state changes only by `state = state.to(NEW)`, so a move that is not in the table is a bug that shows.
"""

from enum import Enum, auto
from typing import Self


class State(Enum):
    """A state that knows which states may follow it."""

    successors: tuple["State", ...]

    def to(self, new: Self) -> Self:
        if new not in self.successors:
            raise AssertionError(f"{self} cannot become {new}")
        return new


class CallState(State):
    """One tool call, from its first sign until the client has it or never will."""

    OPEN = auto()  # its name is not known yet, or may still grow
    NAMED = auto()  # policy has passed its name
    COMPLETE = auto()  # its arguments look finished, but the app may still add to them
    CHECKING = auto()  # nothing more is coming, and the checks that need all of it are running
    APPROVED = auto()  # it has passed them, and waits for its turn
    SENT = auto()
    WITHHELD = auto()
    MALFORMED = auto()  # it began like a call in the text, and goes out as text


class ReplyState(State):
    """The response to one guarded request."""

    UNDECIDED = auto()  # nothing so far has had the dialect's shape
    REFUSED = auto()  # the status may mean that the server cannot take the request; its answer is kept
    RESEND_REQUESTED = auto()  # the shell is about to send the request again, in another form
    ACTIVE = auto()
    DRAINING = auto()  # the attempt has failed; the rest of it is read only for its usage and finish
    RETRY_REQUESTED = auto()  # the shell is stopping the app; what that still sends is dropped
    RETRYING = auto()  # the app has been called again, and nothing in the dialect has come yet
    PASSTHROUGH = auto()  # the app's bytes go out unread and untimed
    DONE = auto()  # the app ended it
    TRUNCATED = auto()  # we gave it the soft ending
    FAILED = auto()  # we gave it the error ending
    ABANDONED = auto()  # the client has left, or the request is over


class ClientState(State):
    """The connection to the client."""

    OPEN = auto()  # whether a write is in flight, `Times.write_began` says
    COMPLETE = auto()  # the server has had the last of the body
    BROKEN = auto()  # a write failed or was cancelled, and may or may not have arrived
    GONE = auto()


class AppState(State):
    """One run of the wrapped app."""

    RUNNING = auto()
    STOPPING = auto()  # what it sends is discarded; it has not been told yet
    DISCONNECT_SENT = auto()
    CANCELLED = auto()
    EXITED = auto()


_Call, _Reply, _Client, _App = CallState, ReplyState, ClientState, AppState
_EARLY_ENDS = (_Reply.TRUNCATED, _Reply.FAILED, _Reply.ABANDONED)
_REPLY_ENDS = (_Reply.PASSTHROUGH, _Reply.DONE, *_EARLY_ENDS)

MOVES: dict[State, tuple[State, ...]] = {
    _Call.OPEN: (_Call.NAMED, _Call.WITHHELD, _Call.MALFORMED),
    _Call.NAMED: (_Call.COMPLETE, _Call.WITHHELD, _Call.MALFORMED),
    _Call.COMPLETE: (_Call.NAMED, _Call.CHECKING, _Call.WITHHELD),  # back, if more arguments come
    _Call.CHECKING: (_Call.APPROVED, _Call.WITHHELD),
    _Call.APPROVED: (_Call.SENT, _Call.WITHHELD),
    _Reply.UNDECIDED: (_Reply.REFUSED, _Reply.ACTIVE, _Reply.DRAINING, *_REPLY_ENDS),
    _Reply.REFUSED: (_Reply.RESEND_REQUESTED, _Reply.PASSTHROUGH, _Reply.FAILED, _Reply.ABANDONED),
    _Reply.RESEND_REQUESTED: (_Reply.UNDECIDED, _Reply.FAILED, _Reply.ABANDONED),
    _Reply.ACTIVE: (_Reply.DRAINING, *_REPLY_ENDS),
    _Reply.DRAINING: (_Reply.RETRY_REQUESTED, _Reply.ACTIVE, *_EARLY_ENDS),
    _Reply.RETRY_REQUESTED: (_Reply.RETRYING, _Reply.ACTIVE, *_EARLY_ENDS),
    _Reply.RETRYING: (_Reply.ACTIVE, _Reply.RETRY_REQUESTED, *_EARLY_ENDS),
    _Client.OPEN: (_Client.COMPLETE, _Client.BROKEN, _Client.GONE),
    _App.RUNNING: (_App.STOPPING, _App.EXITED),
    _App.STOPPING: (_App.DISCONNECT_SENT, _App.EXITED),
    _App.DISCONNECT_SENT: (_App.CANCELLED, _App.EXITED),
    _App.CANCELLED: (_App.EXITED,),
}

for _machine in State.__subclasses__():
    for _state in _machine:
        _state.successors = MOVES.get(_state, ())
