"""The guard of one reply: parts go in, and what the client may have comes out."""

from collections.abc import Sequence
from contextlib import suppress

from guardmw.guard.choice import Choice, ShortPath
from guardmw.guard.holding import HeldCall, Holding
from guardmw.guard.jobs import CustomParsers, Steps
from guardmw.guard.limits import Limits
from guardmw.guard.raw import BuiltInCalls, CustomCalls, RawCalls
from guardmw.guard.runaways import TokenBudget
from guardmw.parsers.engine import FormatParser
from guardmw.parts import (
    CallClosed,
    Content,
    Failure,
    Finish,
    Fragment,
    Output,
    Part,
    Progress,
    Request,
    Schemas,
    Terminator,
    Thought,
    Usage,
)
from guardmw.settings import Settings, parser_for, tokenizer_for
from guardmw.trips import ERRORS, Breach, Reason, Remark

_PARTIAL_CHARACTERS = 16384  # of a cut call, for Trip.partial_arguments


class Guard:
    def __init__(self, settings: Settings, request: Request, streamed: bool, parse: bool) -> None:
        self.outputs: list[Output] = []
        self.limits = Limits(settings, request.tools)
        self.choices: dict[int, Choice] = {}
        self.needs_error = False  # the client has seen part of a call that was then withheld
        self._settings = settings
        self._request = request
        self._release = settings.release if streamed or settings.release == "reply" else "call"
        self._format = parser_for(settings, request.model)
        self._schemas = Schemas(request.tools)
        self._custom = CustomParsers(self._format, request.tools) if isinstance(self._format, type) else None
        row = self._row = None if isinstance(self._format, type) else self._format
        finds_calls = self._format is not None and request.expects_calls
        request.parsed = parse and (
            finds_calls or settings.reasoning == "split" or bool(row and row.always_splits)
        )
        tokenizer = tokenizer_for(settings)
        counts = settings.max_completion_tokens or request.wants_usage
        self._budget = TokenBudget(tokenizer, self.limits) if tokenizer and counts else None
        self._cut_short: dict[int, Breach] = {}

    @property
    def held(self) -> int:
        return sum(choice.held for choice in self.choices.values())

    @property
    def lingering(self) -> bool:
        return any(choice.structured.lingering for choice in self.choices.values())

    @property
    def call_sizes(self) -> list[int]:
        return [size for choice in self.choices.values() for size in choice.holding.sizes]

    def usage(self) -> Usage | None:
        prompt = self._request.prompt_tokens
        return Usage(prompt, self._budget.total()) if self._budget and prompt is not None else None

    def take(self, parts: Sequence[Part]) -> Steps:
        for part in parts:
            if isinstance(part, Content | Thought):
                choice = self._choice(part.choice)
                if choice.structured.lingering:
                    yield from choice.structured.settle(moved_on=True)
                yield from choice.take_text(part)
            elif isinstance(part, Fragment):
                choice = self._choice(part.call.choice)
                if (held := choice.structured.lingering) and held.call is not part.call:
                    yield from choice.structured.settle(moved_on=True)
                yield from choice.take_fragment(part)
            elif isinstance(part, CallClosed):
                yield from self._choice(part.call.choice).structured.close_call(part)
            elif isinstance(part, Finish):
                yield from self._finish(part)
            else:
                if not isinstance(part, Progress):
                    yield from self.close(
                        part if isinstance(part, Failure) else None, whole=isinstance(part, Terminator)
                    )
                elif part.text:
                    yield from self._choice(part.choice).watch_text(part.text)
                self.outputs.append(part)

    def short_path(self, part: Content | Thought | Fragment) -> ShortPath | None:
        return self._choice(part.call.choice if isinstance(part, Fragment) else part.choice).short_path(part)

    def settle(self) -> Steps:
        for choice in self.choices.values():
            yield from choice.structured.settle()

    def close(self, failure: Failure | None, whole: bool) -> Steps:
        """No more parts come. The app's own `failure` may end the reply. `whole`: it said that was all."""
        for choice in self.choices.values():
            yield from choice.close(cut=True)
        if breach := self._withhold_unfinished(list(self.choices.values()), whole):
            if not failure or (self.needs_error and not failure.raises):
                raise breach
            self.limits.notices.append(breach)

    def abandon(self, breach: Breach) -> None:
        """A trip ends the reply: let out what was waiting and is fine, and withhold the rest."""
        for choice in self.choices.values():
            with suppress(Breach):
                if choice.raw:
                    choice.raw.abandon()
                # There is no time for a job, so a lingering call that needs one is withheld.
                next(choice.structured.settle(), None)
        withheld = [held for choice in self.choices.values() for held in choice.holding.drain(False)]
        self._name_withheld(breach, withheld)
        raws = [choice.raw for choice in self.choices.values()]
        kept = sum(raw.held for raw in raws if isinstance(raw, CustomCalls))
        if kept and not (breach.detail or breach.traceback):
            breach.detail = f"the parser was holding {kept} bytes of text"

    def release(self) -> None:
        for choice in self.choices.values():
            choice.raw = None
            for held in choice.holding.queue:
                held.arguments.clear()
        self.outputs.clear()
        self._custom = None

    def is_error(self, breach: Breach) -> bool:
        return self.needs_error or breach.reason in ERRORS or self._settings.ending == "error"

    def _finish(self, finish: Finish) -> Steps:
        choice = self._choice(finish.choice)
        if self._budget:
            self._budget.check()
        yield from choice.close(finish.cut)
        if breach := self._withhold_unfinished([choice], whole=not finish.cut):
            if self.is_error(breach):
                raise breach
            # The app is ending by itself. Reading on keeps its usage, and any other choices.
            if self._cut_short:
                self.limits.remark(Remark("guardmw.withheld_call", breach.tool, "another choice was cut too"))
            else:
                self.limits.notices.append(breach)
            self._cut_short[finish.choice] = breach
        if breach := self._cut_short.get(finish.choice):  # also if the app repeats its finish
            finish = Finish(finish.choice, cut=True, breach=breach)
        self.outputs.append(finish)

    def _withhold_unfinished(self, choices: list[Choice], whole: bool) -> Breach | None:
        withheld = []
        incomplete = False
        for choice in choices:
            withheld += choice.holding.drain(whole and not choice.incomplete)
            incomplete, choice.incomplete = incomplete or choice.incomplete, False
        if not (withheld or incomplete):
            return None
        breach = Breach(Reason.INCOMPLETE_CALL)
        self._name_withheld(breach, withheld)
        return breach

    def _name_withheld(self, breach: Breach, withheld: list[HeldCall]) -> None:
        if not withheld:
            return
        self.needs_error |= any(held.shown for held in withheld)
        unfinished = [held for held in withheld if not held.approved] or withheld
        culprit = next((held for held in unfinished if held.call.name == breach.tool), unfinished[-1])
        breach.tool = breach.tool or culprit.call.name or None
        breach.withheld += tuple(held.call.name for held in withheld)
        breach.arguments = culprit.arguments.head(_PARTIAL_CHARACTERS)
        for held in withheld:
            held.arguments.clear()

    def _choice(self, index: int) -> Choice:
        if index not in self.choices:
            holding = Holding(index, self.limits, self._release, self.outputs)
            self.choices[index] = Choice(
                holding, self._raw_calls(holding) if self._request.parsed else None, self._budget
            )
        return self.choices[index]

    def _raw_calls(self, holding: Holding) -> RawCalls:
        settings, request = self._settings, self._request
        if self._custom and request.expects_calls:
            return CustomCalls(holding, request.single_call, self._custom)
        parser = FormatParser(
            self._row,
            self._schemas,
            split_reasoning=settings.reasoning == "split",
            starts_in_reasoning=settings.starts_in_reasoning,
            calls=self._row is not None and request.expects_calls,
            measured=True,
        )
        return BuiltInCalls(holding, request.single_call, parser)
