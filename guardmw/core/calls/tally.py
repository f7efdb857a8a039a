"""What became of each call that the model made in one reply. A tally has names and counts, and no values."""

import re
from collections.abc import Collection
from enum import StrEnum, auto
from typing import NamedTuple

from guardmw.core.retry.attempts import Attempts
from guardmw.events import Call
from guardmw.request import Request
from guardmw.states import CallState
from guardmw.violations import (
    CUT_CALL,
    MALFORMED_CALL,
    NAME_CHARACTERS,
    OTHER_TOOL,
    PARSER_FAILED,
    UNDECLARED_TOOL,
    UNPARSED_CALL,
    Reason,
    Violation,
)

_MAX_KEPT = 16  # rows with a tool's name, and malformed calls. A model can write any number of either
RETRY_ADVICE = "RETRIES=2"  # for a fault that asking again may put right
_find_setting = re.compile(r"\b(?:REPAIR|FORMAT)=[\w,]+").search
# Only a call has these faults, though it may not have got as far as its name.
_OF_A_CALL = {
    CUT_CALL,
    MALFORMED_CALL,
    PARSER_FAILED,
    UNPARSED_CALL,
    Reason.INCOMPLETE_CALL,
    Reason.TOOL_CALL_BYTES,
    Reason.WHITESPACE,
}


class Outcome(StrEnum):
    """Of a call, from best to worst. A reply's is the worst of anything in it."""

    RIGHT = auto()
    REPAIRED = auto()
    ASKED_AGAIN = auto()
    HANDED_BACK = auto()
    LOST = auto()


RIGHT, REPAIRED, ASKED_AGAIN, HANDED_BACK, LOST = Outcome


class Row(NamedTuple):
    """Calls that fared alike. `fix` is a setting that could have saved them."""

    tool: str | None
    outcome: Outcome
    cause: str | None = None
    fix: str | None = None


Rows = dict[Row, int]  # the number of calls, which is 0 for a fault outside any call


class Tally:
    """Counts a call when it is sent. The others wait for the reply's end, which decides their outcome."""

    def __init__(self, request: Request, attempts: Attempts) -> None:
        self.from_text = 0
        self.trips = 0
        self._request = request
        self._attempts = attempts
        self._rows: Rows = {}
        self._unsent: dict[Call, tuple[int, Row | None]] = {}  # each with its attempt and its own fault
        self._faults: dict[tuple[int, str], Row] = {}  # of whole attempts, by their number and cause
        self._blamed: set[tuple[int, str | None]] = set()  # the keys of those that a call accounts for
        self._malformed = 0
        self._last_right: Call | None = None
        self._history: Row | None = None

    def open(self, call: Call) -> None:
        self._unsent[call] = self._attempts.number, None

    def forget(self, call: Call) -> None:
        """The call was left out through no fault of its own, or the model has corrected it."""
        self._unsent.pop(call, None)

    def start_over(self) -> None:
        """A retry has taken over. A dialect's call may keep its arguments, so only names and states stay."""
        self._unsent = {
            Call(call.choice, call.tool, state=call.state): fate for call, fate in self._unsent.items()
        }

    def blame(self, call: Call, cause: str, hint: str | None) -> None:
        """A call goes by its first fault."""
        attempt, fault = self._unsent.get(call, (self._attempts.number, None))
        self._blamed.add((attempt, cause))
        self._unsent[call] = attempt, fault or _lost(call.tool, cause, hint)

    def malformed(self, call: Call, hint: str | None) -> None:
        self.blame(call, MALFORMED_CALL, hint)
        self.blame(call, Reason.INVALID_ARGUMENTS, hint)  # the reason of its trip, if it gets one
        self._malformed += 1
        if self._malformed > _MAX_KEPT:
            self.forget(call)
            add(self._rows, _lost(call.tool, MALFORMED_CALL, hint))

    def fail(self, cause: str, tool: str | None = None, hint: str | None = None) -> None:
        """The attempt has failed, and with it each of its calls that is not sent."""
        self._faults[self._attempts.number, cause] = _lost(tool, cause, hint)

    def fail_in_app(self, cause: str) -> None:
        """The app's last answer is an error, or stops short. A defect in the conversation says more."""
        self._faults[self._attempts.number, cause] = self._history or _lost(None, cause, None)
        self._history = None

    def fail_unless_explained(self, cause: str) -> None:
        """For a reply that lacks an answer, which may be only the effect of another fault."""
        if all(attempt < self._attempts.number for attempt, _ in (*self._blamed, *self._faults)):
            self.fail(cause)

    def refused_history(self, is_mended: bool) -> None:
        self._history = Row(None, LOST, "history", None if is_mended else RETRY_ADVICE)

    def trip(self, violation: Violation) -> None:
        self.trips += 1
        self.fail(violation.reason, violation.tool, violation.hint)

    def send(self, call: Call, repairs: Collection[str]) -> None:
        _, fault = self._unsent.pop(call.stands_in_for or call, (0, None))
        self.from_text += call.is_from_text and not call.stands_in_for
        if fault:  # which is shadowed, unless a stand-in goes out for it
            row = fault._replace(outcome=HANDED_BACK) if call.stands_in_for else fault
        elif self._is_undeclared(call):
            row = Row(call.tool, LOST, OTHER_TOOL if call.tool in self._request.tools else UNDECLARED_TOOL)
        elif repairs:
            row = Row(call.tool, REPAIRED, min(repairs))
        else:
            row, self._last_right = Row(call.tool, RIGHT), call
        add(self._rows, row)

    def _is_undeclared(self, call: Call) -> bool:
        request = self._request
        return bool(request.tools) and call.item is None and not request.declares(call.tool, call.namespace)

    def repair_late(self, call: Call, kind: str) -> None:
        """A slip has shown only after its call was sent."""
        if call is self._last_right:
            self._last_right = None
            add(self._rows, Row(call.tool, RIGHT), -1)
            add(self._rows, Row(call.tool, REPAIRED, kind))

    def rows(self) -> Rows:
        """Once the reply is over. Asking again has saved nothing if the last attempt has lost something."""
        last, blamed = self._attempts.number, set(self._blamed)
        endings = {attempt: fault for (attempt, _), fault in self._faults.items()}
        failed: list[tuple[int, Row, int]] = []
        for call, (attempt, own_fault) in self._unsent.copy().items():
            is_made_again = attempt < last and call.state is CallState.APPROVED
            if (fault := own_fault or endings.get(attempt)) and not is_made_again:  # or the client has left
                blamed.add((attempt, fault.cause))
                failed.append((attempt, fault._replace(tool=call.tool), 1))
        for (attempt, cause), fault in self._faults.items():
            is_of_a_call = cause in _OF_A_CALL  # which a retry and a trip may give different names
            if not any(one == attempt and (is_of_a_call or its == cause) for one, its in blamed):
                blamed.add((attempt, cause))
                failed.append((attempt, fault, int(is_of_a_call)))
        rows = {row: calls for row, calls in self._rows.items() if calls}
        if self._history:
            rows[self._history._replace(outcome=REPAIRED, fix=None)] = 0
        is_lost = any(attempt == last for attempt, _, _ in failed) or any(row.outcome is LOST for row in rows)
        outcome = LOST if is_lost else ASKED_AGAIN
        for _, fault, calls in failed:
            add(rows, fault._replace(outcome=outcome), calls)
        return rows


def add(rows: Rows, row: Row, calls: int = 1) -> None:
    """Past `_MAX_KEPT` rows, calls are counted without their tool's name."""
    if row not in rows and (len(rows) >= _MAX_KEPT or len(row.tool or "") > NAME_CHARACTERS):
        row = row._replace(tool=None)
    rows[row] = rows.get(row, 0) + calls


def _lost(tool: str | None, cause: str, hint: str | None) -> Row:
    setting = _find_setting(hint or "")
    return Row(tool, LOST, str(cause), setting[0] if setting else None)
