"""One choice of a reply: its text, its reasoning and its calls."""

from guardmw.core.calls import CallQueue
from guardmw.core.jobs import CustomParsers
from guardmw.core.monitor import PARSER_SLICE, SLICE, TextMonitor, TokenBudget
from guardmw.core.structured import StopKind, StructuredCalls
from guardmw.core.text_calls import BuiltInCalls, CustomCalls, ReasoningCalls, TextCalls
from guardmw.events import ReasoningDelta, TextDelta
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.rows import Format
from guardmw.request import Request, ToolSchemas
from guardmw.settings import Settings, parser_for


class Parsers:
    """Makes the parsers that the settings and the request call for, which may be none."""

    def __init__(self, settings: Settings, request: Request, has_calls: bool) -> None:
        spec = parser_for(settings, request.model) if has_calls else None
        self._settings = settings
        self._schemas = ToolSchemas(request.tools)
        self._format = spec if isinstance(spec, Format) else None
        self._finds_calls = spec is not None and request.expects_calls
        self._custom = (
            CustomParsers(spec, request.tools) if isinstance(spec, type) and self._finds_calls else None
        )
        splits = settings.reasoning == "split" or bool(self._format and self._format.always_splits)
        self.read_text = has_calls and (self._finds_calls or splits)

    def for_text(self, queue: CallQueue) -> TextCalls | None:
        if self._custom:
            return CustomCalls(queue, self._custom)
        if not self.read_text:
            return None
        settings = self._settings
        return BuiltInCalls(
            queue, self._built_in(settings.reasoning == "split", settings.starts_in_reasoning)
        )

    def for_reasoning(self, queue: CallQueue) -> ReasoningCalls | None:
        if not (self._finds_calls and self._format and self._format.forms):
            return None
        return ReasoningCalls(self._built_in(split=False, starts_in_reasoning=True), queue.limits)

    def _built_in(self, split: bool, starts_in_reasoning: bool) -> FormatParser:
        return FormatParser(
            self._format,
            self._schemas,
            split_reasoning=split,
            starts_in_reasoning=starts_in_reasoning,
            calls=self._finds_calls,
            measured=True,
        )


class Choice:
    """Sends each kind of text past its monitor, and on to its parser or to the client."""

    def __init__(
        self, queue: CallQueue, structured: StructuredCalls, parsers: Parsers, budget: TokenBudget | None
    ) -> None:
        self.queue = queue
        self.structured = structured
        self.text_calls = parsers.for_text(queue)
        self.incomplete = False  # its text ended inside something that counts as a call
        self._parsers = parsers
        self._steps = queue.steps
        self._outputs = queue.outputs
        self._budget = budget
        self._text = TextMonitor(
            queue.limits, budget, self.text_calls.slice_size if self.text_calls else SLICE
        )
        self._reasoning: TextMonitor | None = None
        self._reasoning_calls: ReasoningCalls | None = None
        self._has_text = False

    @property
    def held_bytes(self) -> int:
        size = self.queue.held_bytes + (self.text_calls.held_bytes if self.text_calls else 0)
        return size + (self._reasoning_calls.held_bytes if self._reasoning_calls else 0)

    def take_text(self, delta: TextDelta) -> None:
        structured, text = self.structured, delta.text
        if structured.proven or (structured.unproven and text.strip()):
            structured.settle(moved_on=bool(text.strip()))
            self._steps.then(self.take_text, delta)
        elif len(text) > self._text.slice_size:
            self._text.in_slices(
                text, lambda piece: self.take_text(TextDelta(delta.choice, piece)), self._steps
            )
        else:
            if not self._has_text and text.strip():
                self._has_text, self._reasoning_calls = True, None
            self._text.feed(text)
            if self.text_calls:
                self.text_calls.feed(delta)
            else:
                self._outputs.append(delta)

    def take_reasoning(self, delta: ReasoningDelta) -> None:
        structured, text, monitor = self.structured, delta.text, self._reasoning or self._begin_reasoning()
        if structured.proven or structured.unproven:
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
            self._outputs.append(delta)

    def watch(self, text: str) -> None:
        """Count text that is neither content nor reasoning, such as a refusal, and watch it for loops."""
        monitor = self._reasoning or self._begin_reasoning()
        monitor.in_slices(text, monitor.feed, self._steps)

    def _begin_reasoning(self) -> TextMonitor:
        self._reasoning_calls = None if self._has_text else self._parsers.for_reasoning(self.queue)
        step = PARSER_SLICE if self._reasoning_calls else SLICE
        self._reasoning = TextMonitor(self.queue.limits, self._budget, step)
        return self._reasoning

    def start_over(self, cause: str) -> None:
        """Another model takes over. What the first one had begun, or finished, must not be run."""
        self._close_text(cut=True)
        self._steps.then(self._drop_calls, cause)

    def _drop_calls(self, cause: str) -> None:
        self.structured.withdraw(None, cause)
        self.text_calls, self._reasoning_calls = self._parsers.for_text(self.queue), None

    def close(self, stop: StopKind) -> None:
        self._text.close()
        if self._reasoning:
            self._reasoning.close()
        self._close_text(cut=stop is not StopKind.NORMAL)
        self._steps.then(self.structured.close, stop)
        self._steps.then(self._drop_parsers, stop)

    def _close_text(self, cut: bool) -> None:
        if self.text_calls:
            self.text_calls.close(cut)

    def _drop_parsers(self, stop: StopKind) -> None:
        text_calls, reasoning_calls = self.text_calls, self._reasoning_calls
        self.text_calls = self._reasoning_calls = None
        if text_calls:
            self.incomplete = text_calls.incomplete
            if reasoning_calls and stop is StopKind.NORMAL and not self.queue.opened:
                text_calls.apply_all(reasoning_calls.close())

    def free(self) -> None:
        self.text_calls = self._reasoning_calls = None
        self.queue.free()
