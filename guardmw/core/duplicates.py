"""Calls that a server has sent twice."""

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

    def may_repeat(self, call: Call) -> bool:
        has_other_form = (not call.is_from_text) in self._single
        return has_other_form or bool(call.copy_of) or (call.id is not None and call.id in self._ids)

    def add(self, call: Call, fingerprint: bytes) -> str | None:
        """Remember a call, and say in what way it repeats an earlier one, if it does."""
        in_text = call.is_from_text
        self._fingerprints[call] = fingerprint
        if call.copy_of and self._fingerprints.get(call.copy_of) == fingerprint:
            return "the app sent it both in deltas and in a message"
        if call.id and not in_text:
            earlier = self._by_id.get((call.id, fingerprint))
            if earlier and not earlier.id_was_reused:
                return TWICE_UNDER_ONE_ID
            self._by_id[call.id, fingerprint] = call
            self._ids.add(call.id)
        if (twins := self._single.get(not in_text)) and twins.get(fingerprint):
            twins[fingerprint] -= 1
            return "the app sent it both as text and structured"
        single = self._single.setdefault(in_text, {})
        single[fingerprint] = single.get(fingerprint, 0) + 1
        return None
