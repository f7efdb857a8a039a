"""Calls that a server has sent twice."""

from collections import Counter

from guardmw.core.calls.held import HeldCall
from guardmw.events import Call

TWICE_UNDER_ONE_ID = "the app sent it twice under one id"


class Duplicates:
    """Tells a call that a server has sent twice from two calls that are merely equal."""

    def __init__(self) -> None:
        self._by_id: dict[tuple[str, bytes], Call] = {}
        self._ids: set[str | None] = set()
        self._fingerprints: dict[Call, bytes] = {}
        # Approved calls that have had no twin yet, apart by whether they were parsed from text.
        self._single: dict[bool, dict[bytes, int]] = {}
        self._tools_in_text: Counter[str] = Counter()

    def may_repeat(self, call: Call) -> bool:
        has_other_form = (not call.is_from_text) in self._single
        return has_other_form or bool(call.copy_of) or (call.id is not None and call.id in self._ids)

    def add(self, held: HeldCall, fingerprint: bytes) -> str | None:
        """Remember a call, and say in what way it repeats an earlier one, if it does."""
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
        if (twins := self._single.get(not in_text)) and twins.get(fingerprint):
            twins[fingerprint] -= 1
            return "the app sent it both as text and structured"
        if in_text:
            self._tools_in_text[call.tool] += 1
        elif held.is_empty and self._tools_in_text[call.tool] and not held.partly_sent:
            self._tools_in_text[call.tool] -= 1
            return "the app sent it as text, and structured without its arguments"
        single = self._single.setdefault(in_text, {})
        single[fingerprint] = single.get(fingerprint, 0) + 1
        return None
