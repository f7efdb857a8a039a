"""Calls that the app had already structured.

Chat has no event that closes a call, so its JSON says when it is whole. It then lingers until the app
says something else or falls silent: junk may still follow the closing brace, and so may a signature.
"""

from guardmw.guard.holding import HeldCall, Holding
from guardmw.guard.jobs import Steps
from guardmw.parts import Call, CallClosed
from guardmw.trips import NAME_CHARACTERS, Reason


class StructuredCalls:
    def __init__(self, holding: Holding) -> None:
        self._holding = holding
        self._calls: dict[Call, HeldCall] = {}
        self.lingering: HeldCall | None = None

    def find(self, call: Call, has_arguments: bool) -> HeldCall:
        if call not in self._calls:
            self._calls[call] = self._holding.open(call, scan=True)
        held = self._calls[call]
        if len(call.name) > NAME_CHARACTERS:  # one that comes in pieces could grow without end
            self._holding.limits.check(Reason.TOOL_CALL_BYTES, len(call.name), held.size_limit, call.name)
        if (
            not held.withheld
            and call.name != held.cleared_name
            and (has_arguments or self._is_final(call.name))
        ):
            self._holding.clear_name(held)
        return held

    def _is_final(self, name: str) -> bool:
        """A few servers send a name in pieces, and the first piece must not be judged by itself."""
        tools = self._holding.limits.tools
        return name in tools or not any(tool.startswith(name) for tool in tools)

    def add(self, held: HeldCall, fragment: str) -> None:
        if held.withheld:
            return
        self.lingering = None
        fragment = held.scan(fragment)
        if not held.approved:  # or else that was whitespace after a call that has gone out
            self._holding.show(held, fragment)
            self.note_whole(held)

    def note_whole(self, held: HeldCall) -> None:
        if held.call.whole and held.call.name and not (held.approved or held.withheld or held.invalid):
            self.lingering = held

    def settle(self, moved_on: bool = False) -> Steps:
        """Nothing more of the lingering call is coming. `moved_on`: the model has begun something else."""
        held = self.lingering
        if held and (moved_on or not held.call.doubtful):
            self.lingering = None
            if not held.call.cut:
                yield from self._holding.approve(held)

    def close_call(self, closed: CallClosed) -> Steps:
        yield from self.settle()
        if closed.proven and (held := self._calls.get(closed.call)):
            self.lingering = None
            yield from self._approve_if_whole(held, cut=False)

    def close(self, cut: bool) -> Steps:
        yield from self.settle(moved_on=not cut)
        self.lingering = None
        for held in list(self._holding.queue):
            if held.call in self._calls:
                yield from self._approve_if_whole(held, cut)

    def _approve_if_whole(self, held: HeldCall, cut: bool) -> Steps:
        # Only a normal stop shows that these are all there.
        unprovable = held.blank or held.call.free_text or held.call.doubtful or held.invalid
        if not (held.approved or held.withheld or held.call.cut) and (
            not cut if unprovable else held.call.whole
        ):
            yield from self._holding.approve(held)
