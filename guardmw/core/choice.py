"""One choice of a reply: its text, its reasoning and its calls."""

from collections.abc import Callable

from guardmw.core.calls.parsers import Parsers
from guardmw.core.calls.queue import CallQueue
from guardmw.core.calls.structured import FinishKind, StructuredCalls
from guardmw.core.calls.text import ReasoningCalls
from guardmw.core.limits.monitor import TextMonitor, TokenBudget
from guardmw.core.retry import faults
from guardmw.core.steps import PARSER_SLICE, SLICE, Obstacles
from guardmw.events import Finish, ReasoningDelta, TextDelta, text_in
from guardmw.parsers.identify import FormatSpotter
from guardmw.parsers.rows import Format
from guardmw.violations import CUT_CALL, MALFORMED_CALL, NO_ANSWER, Fault, Reason, Violation


class Choice:
    """Sends each kind of text past its monitor, and on to its parser or to the client."""

    def __init__(
        self, queue: CallQueue, structured: StructuredCalls, parsers: Parsers, tokens: TokenBudget | None
    ) -> None:
        self.queue = queue
        self.structured = structured
        self.text_calls = parsers.for_text(queue)
        self.incomplete: Violation | None = None  # about a call that the queue does not have
        self._parsers = parsers
        self._steps = queue.steps
        self._passed = queue.passed
        self._tokens = tokens
        self._spotter = parsers.spotter(queue.context)
        max_slice = self.text_calls.slice_size if self.text_calls else SLICE
        self._text = TextMonitor(queue.context, tokens, max_slice, self._spotter)
        self._reasoning: TextMonitor | None = None
        self._reasoning_calls: ReasoningCalls | None = None
        self._reasoning_spotter: FormatSpotter | None = None
        self._has_reasoning = False  # that the app has set apart
        self._has_text = False
        self._looks_like: Format | None = None  # of a call that is left in its text

    @property
    def held_bytes(self) -> int:
        size = self.queue.held_bytes + (self.text_calls.held_bytes if self.text_calls else 0)
        return size + (self._reasoning_calls.held_bytes if self._reasoning_calls else 0)

    def take_text(self, delta: TextDelta) -> None:
        structured, text = self.structured, delta.text
        if structured.closed_call or (structured.maybe_cut and text.strip()):
            if self.text_calls and text.strip():
                structured.keep_empty_calls_for_the_finish()
            structured.settle(moved_on=bool(text.strip()))
            self._steps.then(self.take_text, delta)
        elif len(text) > self._text.slice_size:
            self._text.in_slices(
                text, lambda piece: self.take_text(TextDelta(delta.choice, piece)), self._steps
            )
        else:
            if not self._has_text and text.strip():
                self._begin_text(text)
            self._text.feed(text)
            if self.text_calls:
                self.text_calls.feed(delta)
            else:
                self._passed.append(delta)

    def _begin_text(self, text: str) -> None:
        self._has_text, self._reasoning_calls = True, None
        if self._parsers.is_past_reasoning(text, self._has_reasoning):
            self.text_calls = self._parsers.for_text(self.queue, may_be_reasoning=False)

    def take_reasoning(self, delta: ReasoningDelta) -> None:
        self._has_reasoning = True
        if not delta.text:  # a reader's word that a block of reasoning has opened, whose text may be hidden
            return
        structured, text, monitor = self.structured, delta.text, self._reasoning or self._begin_reasoning()
        if structured.closed_call or structured.maybe_cut:
            structured.settle(moved_on=True)
            self._steps.then(self.take_reasoning, delta)
        elif len(text) > monitor.slice_size:
            monitor.in_slices(
                text, lambda piece: self.take_reasoning(ReasoningDelta(delta.choice, piece)), self._steps
            )
        else:
            monitor.feed(text)
            if self._reasoning_calls:
                self._reasoning_calls.feed(text)
            self._passed.append(delta)

    def take_other_text(self, text: str) -> None:
        """Count text that is neither content nor reasoning, such as a refusal, and watch it for loops."""
        monitor = self._reasoning or self._begin_reasoning()
        monitor.in_slices(text, monitor.feed, self._steps)

    def _begin_reasoning(self) -> TextMonitor:
        self._reasoning_calls = None if self._has_text else self._parsers.for_reasoning(self.queue)
        max_slice = PARSER_SLICE if self._reasoning_calls else SLICE
        self._reasoning_spotter = spotter = self._parsers.spotter(self.queue.context)
        self._reasoning = TextMonitor(self.queue.context, self._tokens, max_slice, spotter)
        return self._reasoning

    def switch_model(self, cause: str) -> None:
        """Another model takes over. What the first one had begun, or finished, must not be run."""
        self._close_text(cut=True)
        self._steps.then(self._drop_calls, cause)

    def _drop_calls(self, cause: str) -> None:
        self.structured.withdraw(None, cause)
        self.text_calls, self._reasoning_calls = self._parsers.for_text(self.queue), None

    def close(self, stop: FinishKind) -> None:
        self._text.close()
        if self._reasoning:
            self._reasoning.close()
        self._close_text(cut=stop is not FinishKind.NORMAL)
        self._steps.then(self.structured.close, stop)
        self._steps.then(self._drop_parsers, stop)
        # Before an answer in words, a call in the reasoning was only a draft.
        if spotter := self._spotter if self._has_text else self._reasoning_spotter:
            self._steps.then(self._report_format, spotter)
        self._spotter = self._reasoning_spotter = None

    def _report_format(self, spotter: FormatSpotter) -> None:
        self._looks_like = self._parsers.report_format(spotter, self.queue)

    def find_fault(self, finish: Finish, has_other_answer: bool) -> Obstacles:
        """For a choice that is closed."""
        queue, preamble = self.queue, self.queue.context.attempts.preamble
        if (unfinished := queue.first_unapproved) or self.incomplete:
            reason = CUT_CALL if finish.cut else Reason.INCOMPLETE_CALL.value
            yield Fault(reason, unfinished.tool if unfinished else None)
        elif finish.lost_call:
            yield Fault(MALFORMED_CALL)
        elif queue.context.request.expects_calls and queue.is_empty and not (queue.sent or has_other_answer):
            written = preamble.text if preamble else None if self._has_text else ""
            text = None if written is None else written + text_in(self._passed)
            has_thought = self._has_reasoning or (self._has_text and not queue.left_out)
            for obstacle in faults.in_answer(
                queue.context, text, has_thought=has_thought, looks_like=self._looks_like, cut=finish.cut
            ):
                yield obstacle
                # No retry follows. An agent would stop at an empty reply, so an earlier call's fault stands.
                if isinstance(obstacle, Fault) and obstacle.reason in NO_ANSWER:
                    self.incomplete = queue.context.attempts.failed_call

    def count_missing_answer(self, cut: bool) -> None:
        """For a closed choice that is not asked again. An agent takes no answer for its task's end."""
        context, text = self.queue.context, None if self._has_text else ""
        if context.request.expects_calls and self.queue.opened == self.queue.left_out:
            for fault in faults.in_answer(
                context, text, has_thought=self._has_reasoning, looks_like=None, cut=cut
            ):
                assert isinstance(fault, Fault)
                context.tally.fail_unless_explained(fault.reason)

    def _close_text(self, cut: bool) -> None:
        if self.text_calls:
            self.text_calls.close(cut)

    def _drop_parsers(self, stop: FinishKind) -> None:
        text_calls, reasoning_calls = self.text_calls, self._reasoning_calls
        self.text_calls = self._reasoning_calls = None
        if text_calls:
            self.incomplete = text_calls.incomplete
            if reasoning_calls and stop is FinishKind.NORMAL and not self.queue.opened:
                text_calls.apply_all(reasoning_calls.close())

    def free(self) -> None:
        self.text_calls = self._reasoning_calls = None
        self.queue.free()


class Choices(dict[int, Choice]):
    """Makes a choice when it is first looked up. `all` has every one.

    The dict itself has those that were looked up since memory was last counted. Only they can have
    changed, so counting takes no longer among many choices.
    """

    def __init__(self, make: Callable[[int], Choice]) -> None:
        self.all: dict[int, Choice] = {}
        self._make = make
        self._sizes: dict[int, int] = {}
        self._held_bytes = 0

    def __missing__(self, index: int) -> Choice:
        self[index] = self.all[index] = choice = self.all.get(index) or self._make(index)
        return choice

    def count_held_bytes(self) -> int:
        while self:
            index, choice = self.popitem()
            size = choice.held_bytes
            self._held_bytes += size - self._sizes.get(index, 0)
            self._sizes[index] = size
        return self._held_bytes
