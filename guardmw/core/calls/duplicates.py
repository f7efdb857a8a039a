"""Compares each whole call with the earlier ones of its choice."""

from collections import Counter

from guardmw.core.calls.held import HeldCall
from guardmw.events import Call
from guardmw.parsers.fingerprint import Respellings, fingerprint
from guardmw.violations import Reason

TWICE_UNDER_ONE_ID = "the app sent it twice under one id"


class EarlierCalls:
    """Tells a call that is there twice by mistake from two calls that are merely equal."""

    def __init__(self) -> None:
        self._by_id: dict[tuple[str, bytes], Call] = {}
        self._ids: set[str | None] = set()
        self._fingerprints: dict[Call, bytes] = {}
        # Approved calls that have had no twin yet, apart by whether they were parsed from text.
        self._single: dict[bool, Counter[bytes]] = {}
        self._tools_in_text: Counter[str] = Counter()
        self._respellings = Respellings()
        self._has_exclusive = False
        self._last_fingerprint = b""
        self._identical = 0  # calls in a row

    def may_repeat(self, call: Call) -> bool:
        has_other_form = (not call.is_from_text) in self._single
        return has_other_form or bool(call.copy_of) or (call.id is not None and call.id in self._ids)

    def add(self, held: HeldCall) -> str | None:
        """Remember a call, and return why it is to be left out, if it is."""
        call, context = held.call, held.context
        as_repaired = fingerprint(call.tool, held.arguments.read()) if held.repairs else held.fingerprint
        in_namespace = fingerprint(call.namespace, "") + as_repaired if call.namespace else as_repaired
        if cause := self._sent_twice(held, as_repaired) or self._respellings.add(in_namespace, held.repairs):
            return cause
        self._identical = self._identical + 1 if in_namespace == self._last_fingerprint else 1
        self._last_fingerprint = in_namespace
        limit = context.settings.max_identical_calls
        context.check(Reason.IDENTICAL_CALLS, self._identical, limit, call.tool)
        if call.exclusive and self._has_exclusive:
            context.check(Reason.TOOL_CALLS, seen=2, limit=1, tool=call.tool)
            return "the reply has room for one call only"  # clients would join their names
        self._has_exclusive |= call.exclusive
        return None

    def _sent_twice(self, held: HeldCall, fingerprint: bytes) -> str | None:
        call, in_text = held.call, held.call.is_from_text
        self._fingerprints[call] = fingerprint
        if call.copy_of and self._fingerprints.get(call.copy_of) == fingerprint:
            return "the app sent it twice"
        if call.id and not in_text:
            earlier = self._by_id.get((call.id, fingerprint))
            if earlier and not earlier.id_was_reused:
                return TWICE_UNDER_ONE_ID
            self._by_id[call.id, fingerprint] = call
            self._ids.add(call.id)
        if (twins := self._single.get(not in_text)) and twins[fingerprint]:
            twins[fingerprint] -= 1
            return "the app sent it both as text and structured"
        if in_text:
            self._tools_in_text[call.tool] += 1
        elif held.is_empty and self._tools_in_text[call.tool] and not held.partly_sent:
            self._tools_in_text[call.tool] -= 1
            return "the app sent it as text, and structured without its arguments"
        self._single.setdefault(in_text, Counter())[fingerprint] += 1
        return None
