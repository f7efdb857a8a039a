"""Calls that the app had already structured, and when each has been shown to be whole.

    What has come                                     Goes out
    JSON that has closed                              with the app's next event, or after a short silence
    What would look the same if it had been cut       when the model begins something else, or stops normally

The second kind is free text, an object that a server may have closed by itself, and empty arguments, which
may be a placeholder for the real ones. A call waits even after its closing brace, because junk, a signature
or word that it is void may still follow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from guardmw.buffer import utf8_size
from guardmw.core.calls import repairs
from guardmw.core.calls.duplicates import TWICE_UNDER_ONE_ID
from guardmw.core.calls.held import COMPLETE, NAMED, OPEN, SENT, WITHHELD, HeldCall
from guardmw.core.calls.queue import CallQueue
from guardmw.core.calls.resent import ResendFilter
from guardmw.core.limits.monitor import TextMonitor, TokenBudget
from guardmw.events import ArgumentsDelta, ArgumentsEnd, ArgumentsPreview, Call, InvalidArguments
from guardmw.violations import Reason
from guardmw.wire.jsonio import is_placeholder


class FinishKind(Enum):
    """How a choice has ended."""

    NORMAL = auto()
    UNSTATED = auto()  # the stream had its proper last word, but no finish reason
    CUT = auto()


@dataclass(slots=True)
class _Incoming:
    """A held call, and what its fragments pass through."""

    held: HeldCall
    resends: ResendFilter
    monitor: TextMonitor


class StructuredCalls:
    """One choice's structured calls."""

    def __init__(self, queue: CallQueue, tokens: TokenBudget | None, on_wait: Callable[[], None]) -> None:
        """`on_wait` hears when a call begins to wait for silence."""
        self._on_wait = on_wait
        self._queue = queue
        self._steps = queue.steps
        self._tokens = tokens
        self._calls: dict[Call, _Incoming] = {}
        self._by_id_and_name: dict[tuple[str | None, str], list[HeldCall]] = {}
        self._ended: set[Call] = set()
        self._sends_placeholders = False  # with a call's name
        # The COMPLETE calls, not yet approved: at most one whose JSON has closed, and any that would look
        # the same if they had been cut.
        self.closed_call: _Incoming | None = None
        self.maybe_cut: dict[Call, _Incoming] = {}

    @property
    def awaits_silence(self) -> bool:
        """Whether silence would release a call. Not before its end event, which may mark it as cut."""
        call = self.closed_call.held.call if self.closed_call else None
        return call is not None and (not call.has_end_event or call in self._ended)

    def take(self, event: ArgumentsDelta) -> None:
        call, text = event.call, event.text
        incoming = self._calls.get(call)
        if incoming is None:
            # A server may announce all its calls first, each with a placeholder, or announce one again.
            self._sends_placeholders |= is_placeholder(text)
            may_wait = self._sends_placeholders or call.awaits_arguments
            is_only_announced = may_wait and not call.has_end_event and (not text or is_placeholder(text))
            self.settle(moved_on=not (is_only_announced or self._with_same_id_and_name(call)))
            self._steps.then(self._open, event)
            return
        if self.closed_call and self.closed_call is not incoming:
            self.settle()
            self._steps.then(self.take, event)
            return
        held = incoming.held
        if call.state is WITHHELD:
            return
        if call.state is OPEN or (call.name, call.namespace) != held.checked_as:
            self._check_name(held, has_arguments=bool(text))
        if call.free_text:  # which a reader may learn only from the arguments
            held.scanner = None
        if held.previewed and text:
            self._after_preview(incoming)
        text = incoming.resends.new_part(text) if text else ""
        if len(text) <= incoming.monitor.slice_size:
            self._add(incoming, text)
        else:
            incoming.monitor.in_slices(text, partial(self._add, incoming), self._steps)

    def take_preview(self, event: ArgumentsPreview) -> None:
        incoming = self._calls[event.call]
        held, monitor = incoming.held, incoming.monitor
        held.previewed += utf8_size(event.text)
        if held.previewed > held.size_limit:
            held.context.check(Reason.TOOL_CALL_BYTES, held.previewed, held.size_limit, held.call.tool)
        monitor.in_slices(event.text, monitor.feed, self._steps)

    def _open(self, event: ArgumentsDelta) -> None:
        call = event.call
        call.needs_normal_stop |= call.free_text
        held = self._queue.open(call, scan=not call.free_text)
        self._calls[call] = _Incoming(held, ResendFilter(held), TextMonitor(held.context, self._tokens))
        if call.id:
            self._by_id_and_name.setdefault((call.id, call.name), []).append(held)
        self.take(event)

    def _with_same_id_and_name(self, call: Call) -> list[HeldCall]:
        same = self._by_id_and_name.get((call.id, call.name), [])
        if same and same[0].call.id_was_reused:
            same.clear()
        return same

    def _after_preview(self, incoming: _Incoming) -> None:
        """The same text comes again, and its tokens have been counted."""
        incoming.monitor.close()
        incoming.held.previewed = 0
        incoming.monitor = TextMonitor(self._queue.context, None)

    def _check_name(self, held: HeldCall, has_arguments: bool) -> None:
        # A few servers send a name in pieces, and the first piece must not be judged by itself.
        name, tools = held.call.name, self._queue.context.request.tools
        if name and (has_arguments or name in tools or not any(tool.startswith(name) for tool in tools)):
            self._queue.check_name(held)
            self._queue.start_sending(held)

    def _add(self, incoming: _Incoming, text: str) -> None:
        held = incoming.held
        call = held.call
        if text and call.state is not NAMED:
            text = self._take_late_text(held, text)
        if text:
            incoming.monitor.feed(text)
            text = held.scan(text)
            # In any other state, that was whitespace after its end.
            if held.partly_sent and call.state in (NAMED, COMPLETE):
                self._queue.send_piece(held, text)
        if held.scanner and (held.scanner.done or incoming.resends.saw_placeholder) and call.state is NAMED:
            call.needs_normal_stop |= held.is_empty
            held.move(COMPLETE)
            self._wait(incoming)

    def _take_late_text(self, held: HeldCall, text: str) -> str:
        """Text has come for a call that may have looked finished. Return what is to be added to it."""
        call = held.call
        if call.state is COMPLETE and not text.isspace():
            call.needs_normal_stop &= not held.is_blank  # what it had was only a placeholder
            held.move(NAMED)
            self._forget(call)
        return "" if call.is_finished and repairs.try_drop_surplus_brace(held, text) else text

    def _wait(self, incoming: _Incoming) -> None:
        call = incoming.held.call
        if call.needs_normal_stop:
            self.maybe_cut[call] = incoming
        else:
            self.closed_call = incoming
            self._on_wait()

    def _forget(self, call: Call) -> None:
        self.maybe_cut.pop(call, None)
        if self.closed_call and self.closed_call.held.call is call:
            self.closed_call = None

    def end_arguments(self, event: ArgumentsEnd) -> None:
        call = event.call
        incoming = self._calls[call]
        held, resends = incoming.held, incoming.resends
        if call.state in (SENT, WITHHELD):
            return
        self._ended.add(call)
        self._on_wait()
        if isinstance(event, InvalidArguments):
            held.mark_invalid(event.cause)
            self._queue.mark_cut(held)  # even if that is shadowed, there is nothing to send
        elif event.cut:
            self._forget(call)
            self._queue.mark_cut(held)
        elif call.state is NAMED and (held.is_blank or held.scanner is None) and not resends.is_undecided:
            call.needs_normal_stop = True
            held.move(COMPLETE)
            self._wait(incoming)

    def withdraw(self, call: Call | None, cause: str) -> None:
        """Leave out one call, or all that have not been sent."""
        if call is None:
            self.closed_call, self.maybe_cut = None, {}
            self._queue.leave_out_all(cause)
        elif call not in self._calls:  # it was never opened, so there is only the record to write
            self._queue.context.note_withheld(call.name, cause)
        elif self._queue.is_queued(held := self._calls[call].held):
            self._forget(call)
            self._queue.leave_out(held, cause)

    def keep_empty_calls_for_the_finish(self) -> None:
        """Text follows them, in which a server may leak the same call with its arguments."""
        for call in [call for call, incoming in self.maybe_cut.items() if incoming.held.is_empty]:
            call.needs_normal_stop = False
            del self.maybe_cut[call]

    def settle(self, moved_on: bool = False) -> None:
        """Check the call whose JSON has closed; if the model has `moved_on`, all that are complete."""
        ready = list(self.maybe_cut.values()) if moved_on else []
        if moved_on:
            self.maybe_cut.clear()
        if self.closed_call:
            ready.append(self.closed_call)
            self.closed_call = None
        for incoming in ready:
            self._steps.then(self._begin_checks, incoming)

    def _begin_checks(self, incoming: _Incoming) -> None:
        held = incoming.held
        incoming.monitor.close()
        same = self._with_same_id_and_name(held.call) or [held]
        was_only_announced = held.is_blank and (same[-1] is not held or not same[0].is_blank)
        if was_only_announced and not held.partly_sent:
            self._queue.leave_out(held, TWICE_UNDER_ONE_ID)
        else:
            self._queue.begin_checks(held)

    def close(self, stop: FinishKind) -> None:
        self.closed_call, self.maybe_cut = None, {}
        for call, incoming in self._calls.items():
            if call.state in (OPEN, NAMED, COMPLETE) and not call.awaits_arguments:
                if rest := incoming.resends.flush(stop is FinishKind.NORMAL):
                    add = partial(self._add, incoming)
                    self._steps.then(incoming.monitor.in_slices, rest, add, self._steps)
                self._steps.then(self._check_if_whole, incoming, stop)

    def _check_if_whole(self, incoming: _Incoming, stop: FinishKind) -> None:
        held = incoming.held
        call, scanner = held.call, held.scanner
        self._forget(call)
        if scanner and scanner.started and not scanner.done:
            return
        has_closed = incoming.resends.saw_placeholder or bool(scanner and scanner.done)
        is_whole = (call.state is COMPLETE or has_closed) and not call.needs_normal_stop
        # A call with a slip has no scanner to show its end, but the model may have gone on to another.
        is_whole |= call is not next(reversed(self._calls)) and repairs.is_whole_once_repaired(held)
        is_whole |= stop is FinishKind.UNSTATED and has_closed and held.is_empty
        if is_whole or stop is FinishKind.NORMAL:
            self._begin_checks(incoming)
