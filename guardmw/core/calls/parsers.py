"""Which parsers a reply gets."""

from guardmw.core.actions import UnparsedCall
from guardmw.core.calls.queue import CallQueue
from guardmw.core.calls.text import BuiltInCalls, CustomCalls, ReasoningCalls, TextCalls
from guardmw.core.context import ReplyContext
from guardmw.core.jobs import CustomParsers
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import RepairKind
from guardmw.parsers.identify import FormatSpotter
from guardmw.parsers.rows import Format
from guardmw.request import Request
from guardmw.settings import Settings, parser_for
from guardmw.violations import UNPARSED_CALL


class Parsers:
    """Makes the parsers that the settings and the request call for, which may be none."""

    def __init__(self, settings: Settings, request: Request, has_calls: bool) -> None:
        spec = parser_for(settings, request.model) if has_calls else None
        self._settings = settings
        self._schemas = request.schemas
        self._repair = settings.repair
        self._starts_in_reasoning = settings.starts_in_reasoning and request.thinking is not False
        self._wants_json = request.wants_json
        if request.wants_json and not request.requires_call:
            self._repair -= {RepairKind.UNMARKED}
        self._format = spec if isinstance(spec, Format) else None
        self._finds_calls = spec is not None and request.expects_calls
        self._may_miss_calls = has_calls and request.expects_calls and bool(request.tools)
        self._custom = (
            CustomParsers(spec, request.tools) if isinstance(spec, type) and self._finds_calls else None
        )
        splits = settings.reasoning == "split" or bool(self._format and self._format.always_splits)
        self.parses_text = has_calls and (self._finds_calls or splits)

    def for_text(self, queue: CallQueue, may_be_reasoning: bool = True) -> TextCalls | None:
        if self._custom:
            return CustomCalls(queue, self._custom)
        if not self.parses_text:
            return None
        starts_in_reasoning = self._starts_in_reasoning and may_be_reasoning
        return BuiltInCalls(queue, self._built_in(self._settings.reasoning == "split", starts_in_reasoning))

    def is_past_reasoning(self, first_text: str, was_set_apart: bool) -> bool:
        """Whether a reply's text is its answer, although STARTS_IN_REASONING says otherwise.

        Either the server has taken the reasoning out, or its grammar for JSON left no room for any.
        """
        is_json = self._wants_json and first_text.lstrip().startswith(("{", "["))
        return self._starts_in_reasoning and not self._custom and (was_set_apart or is_json)

    def spotter(self, context: ReplyContext) -> FormatSpotter | None:
        return FormatSpotter() if self._may_miss_calls or context.formats_seen is not None else None

    def report_format(self, spotter: FormatSpotter, queue: CallQueue) -> Format | None:
        """A choice is over. If it has no call, but its text has one in another format, report that format."""
        context = queue.context
        if not queue.opened and (format := spotter.best_format(self._schemas, unless=self._format)):
            context.note(UnparsedCall(format.name))
            context.tally.fail(UNPARSED_CALL, hint=f"FORMAT={format.name}")
            return format
        if context.formats_seen is not None and (format := spotter.best_format(self._schemas)):
            context.formats_seen.add(format.name)
        return None

    def for_reasoning(self, queue: CallQueue) -> ReasoningCalls | None:
        if not (self._finds_calls and self._format) or self._format.always_splits:
            return None
        return ReasoningCalls(self._built_in(split=False, starts_in_reasoning=True), queue.context)

    def _built_in(self, split: bool, starts_in_reasoning: bool) -> FormatParser:
        return FormatParser(
            self._format,
            self._schemas,
            split_reasoning=split,
            starts_in_reasoning=starts_in_reasoning,
            calls=self._finds_calls,
            measured=True,
            repair=self._repair,
        )
