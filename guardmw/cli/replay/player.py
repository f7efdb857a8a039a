"""Plays a recording through the core, with the workers that a server would use."""

from collections.abc import Iterator
from time import perf_counter

import anyio
from anyio.lowlevel import checkpoint

from guardmw.cli.replay.recording import FileKind, SavedReply
from guardmw.cli.replay.request import SavedRequest
from guardmw.cli.replay.result import LIMITS, NO_ENDING, Nearness, Result, Tripped
from guardmw.cli.replay.saved import Unreadable
from guardmw.core.actions import Action, RepairedCall, SentCall, UnparsedCall
from guardmw.core.calls.stand_ins import is_stand_in
from guardmw.core.context import Peaks
from guardmw.core.limits.budget import Account, MemoryBudget
from guardmw.core.limits.deadlines import Times
from guardmw.core.opening import AppExit
from guardmw.core.reply import DONE, FAILED, Reply
from guardmw.core.requests.admission import Admission
from guardmw.core.steps import SLICE, Job
from guardmw.dialects import DIALECTS
from guardmw.dialects.base import Dialect
from guardmw.events import AppError, Finish
from guardmw.request import Request
from guardmw.runtime.workers.runner import JobRunner, Workers
from guardmw.settings import Settings, parser_for, shadows_all, with_hook
from guardmw.settings.values import spell_parser
from guardmw.violations import LogNote, Reason, Violation
from guardmw.wire.framing import encode_event
from guardmw.wire.http import Head
from guardmw.wire.jsonio import dumps

# Chunking is nothing to a built-in parser. A custom one gets tokens, which is where its cost shows.
_TOKEN_CHARACTERS = 4
_PIECES_PER_TURN = 256  # of the event loop, which is when Ctrl-C is noticed
# These are measured only where there are events or a request.
_NOT_ALWAYS_MEASURED = (Reason.EVENT_BYTES, Reason.REQUEST_BYTES, Reason.PROMPT_TOKENS)


def _ignore(news: object) -> None:
    pass


class Player:
    """A shell for one `Reply`, with no client and a clock that stands still."""

    def __init__(
        self, recording: SavedReply, saved: SavedRequest | None, settings: Settings, result: Result
    ) -> None:
        self._recording = recording
        self._saved = saved
        self._settings = settings
        self._result = result
        self._pieces_fed = self._largest_piece = self._largest_call = 0
        self._refused = self._stopped = False
        dialect = recording.dialect
        is_read = dialect.reads_request or recording.kind is not FileKind.STREAM  # by the guard
        self._request, self._request_dialect = saved.read(dialect) if saved and is_read else (Request(), None)
        request = self._request
        request.model = request.model or (saved and saved.model) or recording.model
        request.stream = recording.kind is not FileKind.DOCUMENT
        if not (saved and saved.capture):  # which shows for certain whether there were tools
            request.expects_calls |= not request.tools
        self._parser = parser_for(settings, request.model)
        self._reply = Reply(
            DIALECTS["chat"] if recording.kind is FileKind.RAW else dialect,
            request,
            with_hook(settings, None),
            # `_check_held` looks after every piece instead.
            account=Account(MemoryBudget(None, _ignore), _ignore),
            times=Times(0),
            began=0,
            request_id=lambda: None,
            stopwatch=perf_counter,
        )
        self._peaks: Peaks = {}
        self._reply.context.peaks = self._peaks
        self._reply.context.formats_seen = set()

    def play(self, workers: Workers) -> None:
        anyio.run(self._run, JobRunner(workers, self._settings))
        self._sum_up()

    async def _run(self, jobs: JobRunner) -> None:
        reply = self._reply
        if self._saved and self._request_dialect:
            self._admit(self._saved, self._request_dialect)
        framing = self._recording.dialect.stream_framing
        media_type = framing.media_type if self._request.stream else "application/json"
        reply.receive_head(Head(200, [(b"content-type", media_type.encode())]), 0)
        try:
            for piece in () if self._stopped else self._pieces():
                self._pieces_fed += 1
                self._largest_piece = max(self._largest_piece, len(piece))
                reply.receive(piece, 0)
                await self._act(jobs)
                self._check_held(reply.held_bytes)
                if not reply.is_open:
                    break
                if self._pieces_fed % _PIECES_PER_TURN == 0:
                    await checkpoint()
            if self._saved and (interruption := self._saved.captured_interruption):
                reply.interrupt(interruption)
            if reply.is_open and not self._stopped:
                reply.receive_end(b"", AppExit.ENDED, 0)
            await self._act(jobs)
        finally:
            jobs.close()

    def _admit(self, saved: SavedRequest, dialect: Dialect) -> None:
        admission = Admission(dialect, "", [], self._settings, lambda: None)
        admission.context.peaks = self._peaks
        try:
            if admission.feed(saved.data) and (request := admission.read()):
                admission.admit(request, self._settings, counts_all=True)
        except Violation as violation:
            self._refused, self._stopped = admission.refuse(violation) is not None, True
        for report in admission.reports:
            self._note(report)

    def _pieces(self) -> Iterator[bytes]:
        if self._recording.kind is not FileKind.RAW:
            yield from (piece.encode() for piece in self._recording.pieces)
            return
        # Text with nothing around it is played as a Chat stream that stops normally.
        size = _TOKEN_CHARACTERS if isinstance(self._parser, type) else SLICE
        for block in self._recording.pieces:
            for at in range(0, len(block), size):
                yield encode_event(dumps({"choices": [{"delta": {"content": block[at : at + size]}}]}))
        yield encode_event(dumps({"choices": [{"finish_reason": "stop"}]})) + encode_event(b"[DONE]")

    async def _act(self, jobs: JobRunner) -> None:
        reply = self._reply
        while reply.actions:
            if isinstance(action := reply.actions.popleft(), Job):
                reply.resume(0, await jobs.run(action))
            else:
                self._note(action)
        reply.outbox.clear()

    def _check_held(self, size: int) -> None:
        try:
            self._reply.context.check(Reason.HELD_BYTES, size, self._settings.max_held_bytes)
        except Violation as violation:
            self._reply.interrupt(violation)

    def _note(self, action: Action) -> None:
        result = self._result
        if isinstance(action, SentCall) and is_stand_in(self._request, action.name):
            result.stand_ins.append(action)
        elif isinstance(action, SentCall):
            result.calls.append(action)
            self._largest_call = max(self._largest_call, action.size)
        elif isinstance(action, RepairedCall):
            result.repairs.append(action)
        elif isinstance(action, UnparsedCall):
            result.looks_like = action.format
            result.notes.append(f"Its text has a call in another format. Set GUARDMW_FORMAT={action.format}.")
        elif isinstance(action, Violation):
            event = self._pieces_fed or None if self._recording.kind is FileKind.STREAM else None
            result.trips.append(Tripped.of(action, event))
        elif isinstance(action, LogNote) and action.event == "guardmw.malformed_call":
            result.malformed.append(action)
        elif isinstance(action, LogNote):
            result.notes.append(f"{action.event} ({action.tool}): {action.detail}.")

    def _sum_up(self) -> None:
        recording, reply, result = self._recording, self._reply, self._result
        if reply.passed_unguarded and not result.trips:
            raise Unreadable(f"nothing in it is in the {recording.dialect.name} dialect")
        result.kind = recording.kind
        result.dialect = None if recording.kind is FileKind.RAW else recording.dialect.name
        result.model, result.tools = self._request.model, list(self._request.tools)
        result.format = spell_parser(self._parser) if self._parser else None
        if result.format == "auto":
            result.matched_format = min(reply.context.formats_seen or (), default=None)
        result.request = self._saved.file if self._saved else None
        result.ending = self._ending() if result.status else None
        result.limits = dict(self._nearness())
        result.notes += self._notes()

    def _ending(self) -> str | None:
        """After an enforced trip. None if the reply still ended as the app ended it."""
        reply, result, last = self._reply, self._result, self._reply.final_event
        if self._refused:
            return "refusal"
        if reply.state is not DONE:
            return "error" if reply.state is FAILED else "soft"
        if isinstance(last, AppError):
            return None
        all_handed_back = sum(trip.enforced for trip in result.trips) <= len(result.stand_ins)
        return None if all_handed_back and not (isinstance(last, Finish) and last.cut) else "soft"

    def _nearness(self) -> Iterator[tuple[Reason, Nearness]]:
        settings, peaks, tokens = self._settings, self._peaks, self._reply.tokens
        if self._recording.kind is FileKind.STREAM and self._largest_piece:  # each piece is one event
            peaks[Reason.EVENT_BYTES] = self._largest_piece, settings.max_event_bytes
        for reason, name in LIMITS.items():
            limit = getattr(settings, name)
            if reason is Reason.TOOL_CALL_BYTES:
                limit = dict(limit)["*"]
            seen, limit = peaks.get(reason, (0, limit))
            if reason is Reason.COMPLETION_TOKENS and limit and tokens:  # a reply may end without a finish
                seen = max(seen, tokens.total())
            if reason is Reason.HELD_BYTES:  # a call may come and go within one piece
                seen = max(seen, self._largest_call)
            if reason in peaks or (limit and reason not in _NOT_ALWAYS_MEASURED):
                yield reason, Nearness(seen, limit)

    def _notes(self) -> Iterator[str]:
        settings, reply, ending = self._settings, self._reply, self._reply.final_event
        was_stopped = self._stopped or reply.state is not DONE
        if not settings.enabled:
            yield "ENABLED is false, so a server would not guard this. It is replayed as if it were true."
        if shadows_all(settings):
            yield "SHADOW is all, so the client gets the reply unchanged."
        if settings.on_call:
            yield "ON_CALL is not run, since a hook may have effects of its own."
        if settings.retries and (self._result.status or self._result.malformed):
            yield "A server might ask the model again here, under RETRIES. A file has only one attempt."
        has_failed = self._result.malformed or any(trip.withheld for trip in self._result.trips)
        if has_failed and self._reply.context.ending == "auto" and not self._saved:
            yield "Give --request to see whether a server would hand this back to the agent."
        if self._recording.dialect.has_calls:
            yield from self._notes_on_parsing(self._request)
        if reply.unknown_events:
            count = reply.unknown_events
            yield f"Events that are cut short or in another dialect, and pass unguarded: {count:,}."
        if isinstance(ending, AppError):
            yield "The server itself sent an error."
        elif isinstance(ending, Finish) and ending.cut:
            yield "The server itself cut the reply short, as at its token limit."
        elif self._recording.kind is FileKind.STREAM and not (ending or was_stopped):
            yield NO_ENDING
        if was_stopped:
            yield "What follows the trip is not judged."

    def _notes_on_parsing(self, request: Request) -> Iterator[str]:
        if not self._parser:
            if self._recording.kind is FileKind.RAW or not self._result.calls:
                yield "GUARDMW_FORMAT names no format for this reply, so its text is not read for calls."
        elif not request.expects_calls:
            yield "The request turns tools off, so the text is not read for calls."
        elif self._request_dialect and not request.tools:
            if self._result.calls or self._result.trips or self._result.malformed:
                yield "The request declares no tools, so a server would leave calls in the text."
        elif not request.tools:
            yield "No tools are known, so only marked calls are found, with no schema for values."
