"""Plays a recording through the core, with the driver and the workers that a server would use."""

from collections.abc import Iterator

import anyio
from anyio.lowlevel import checkpoint

from guardmw.asgi.driver import Driver
from guardmw.asgi.shared import Shared
from guardmw.cli.replay.recording import Kind, Recording
from guardmw.cli.replay.request import SavedRequest
from guardmw.cli.replay.result import LIMITS, Malformed, Nearness, Result, Tripped
from guardmw.cli.replay.saved import Text, Unreadable
from guardmw.cli.replay.tap import Tap
from guardmw.guard.jobs import SLICE, Steps
from guardmw.parts import Content, Finish, Request
from guardmw.reply import Reply, StreamedReply, WholeReply
from guardmw.settings import Settings, only_watches, parser_for, tokenizer_for
from guardmw.settings.spelling import spell_parser
from guardmw.tokens import count_until
from guardmw.trips import Breach, Reason

# Chunking is nothing to a built-in parser. A custom one gets tokens, which is where its cost shows.
_TOKEN_CHARACTERS = 4
_PIECES_PER_TURN = 256  # of the event loop, which is when Ctrl-C is noticed
# These are measured only where there are events or a request.
_NOT_ALWAYS_MEASURED = (Reason.EVENT_BYTES, Reason.REQUEST_BYTES, Reason.PROMPT_TOKENS)


class RawReply(Reply):
    """A model's text with nothing around it, taken to have stopped normally."""

    streamed = True

    def feed(self, data: bytes, tried_lane: bool = False) -> Steps:
        yield from self.guard.take([Content(0, data.decode())])
        self._write()

    def close(self, orderly: bool) -> Steps:
        yield from self.guard.take([Finish(0, cut=False)])
        yield from self.guard.close(None, whole=True)
        self._write()
        self.closed = True


_REPLIES: dict[Kind, type[StreamedReply | WholeReply | RawReply]] = {
    Kind.STREAM: StreamedReply,
    Kind.DOCUMENT: WholeReply,
    Kind.RAW: RawReply,
}


def play(
    recording: Recording, saved: SavedRequest | None, settings: Settings, shared: Shared, result: Result
) -> None:
    player = Player(recording, saved, settings, result)
    anyio.run(player.run, shared)
    player.sum_up()


class Player:
    def __init__(
        self, recording: Recording, saved: SavedRequest | None, settings: Settings, result: Result
    ) -> None:
        self._recording = recording
        self._saved = saved
        self._settings = settings
        self._result = result
        self._pieces_fed = 0
        self._refused = False
        dialect = recording.dialect
        self._request, self._request_dialect = saved.read(dialect) if saved else (Request(), None)
        if recording.kind is Kind.STREAM and not dialect.members:
            self._request, self._request_dialect = Request(), None  # the guard never reads such a request
        request = self._request
        request.model = request.model or recording.model
        request.expects_calls |= not request.tools
        self._parser = parser_for(settings, request.model)
        codec = dialect.document_codec(request) if recording.kind is Kind.DOCUMENT else None
        self._tap = Tap(codec or dialect.stream_codec(request), result.calls)
        self._reply: Reply = _REPLIES[recording.kind](settings, self._tap, dialect.structured)
        self._limits = self._reply.guard.limits

    async def run(self, shared: Shared) -> None:
        reply = self._reply
        self._check_request()
        driver = Driver(reply, self._settings, shared)
        try:
            for piece in () if reply.ended else self._pieces():
                self._pieces_fed += 1
                await driver.run(reply.feed(piece.encode()))
                self._check_held(reply.held)
                reply.take()
                if self._limits.notices:
                    self._take_notices()
                if reply.ended:
                    break
                if self._pieces_fed % _PIECES_PER_TURN == 0:
                    await checkpoint()
            if not reply.ended:
                await driver.run(reply.close(orderly=True))
            self._take_notices()
        finally:
            driver.release()

    def _pieces(self) -> Iterator[str]:
        if self._recording.kind is not Kind.RAW:
            return iter(self._recording.pieces)
        size = _TOKEN_CHARACTERS if isinstance(self._parser, type) else SLICE
        return Text(self._recording.pieces).pieces(size)

    def _check_request(self) -> None:
        settings, saved, dialect = self._settings, self._saved, self._request_dialect
        try:
            if saved and dialect:
                self._limits.check(Reason.REQUEST_BYTES, len(saved.data), settings.max_request_bytes)
                if tokenizer := tokenizer_for(settings):
                    tokens = count_until(tokenizer, dialect.prompt_texts(saved.body(dialect)), None)
                    self._limits.check(Reason.PROMPT_TOKENS, tokens, settings.max_prompt_tokens)
        except Breach as breach:
            self._refused = True
            self._reply.end(breach)
        self._take_notices()

    def _check_held(self, held: int) -> None:
        try:
            self._limits.check(Reason.HELD_BYTES, held, self._settings.max_held_bytes)
        except Breach as breach:
            self._reply.end(breach)

    def _take_notices(self) -> None:
        for notice in self._limits.notices:
            if isinstance(notice, Breach):
                self._result.trips.append(self._tripped(notice))
            elif notice.event == "guardmw.malformed_call":
                self._result.malformed.append(Malformed(notice.tool, notice.size, notice.detail))
            else:
                self._result.notes.append(f"{notice.event} ({notice.tool}): {notice.detail}.")
        self._limits.notices.clear()

    def _tripped(self, breach: Breach) -> Tripped:
        return Tripped(
            reason=breach.reason,
            enforced=self._limits.enforces(breach.reason) and not only_watches(self._settings),
            limit=breach.limit,
            seen=breach.seen,
            tool=breach.tool,
            detail=breach.detail or breach.error_message,
            withheld=breach.withheld,
            arguments=breach.arguments,
            event=self._pieces_fed or None if self._recording.kind is Kind.STREAM else None,
            traceback=breach.traceback,
        )

    def sum_up(self) -> None:
        recording, reply, result = self._recording, self._reply, self._result
        is_raw = recording.kind is Kind.RAW
        if not (is_raw or reply.recognised or reply.ended):
            raise Unreadable(f"nothing in it is in the {recording.dialect.name} dialect")
        result.kind, result.dialect = recording.kind, None if is_raw else recording.dialect.name
        result.model, result.tools = self._request.model, list(self._request.tools)
        result.format = spell_parser(self._parser) if self._parser else None
        result.request = self._saved.file if self._saved else None
        if result.status:
            result.ending = "refusal" if self._refused else "error" if reply.failed else "soft"
        result.limits = dict(self._nearness())
        result.notes += self._notes()

    def _nearness(self) -> Iterator[tuple[Reason, Nearness]]:
        settings, peaks = self._settings, self._limits.peaks
        for reason, name in LIMITS.items():
            limit = getattr(settings, name)
            if reason is Reason.TOOL_CALL_BYTES:
                limit = dict(limit)["*"]
            seen, limit = peaks.get(reason, (0, limit))
            if reason is Reason.COMPLETION_TOKENS and limit:
                seen = max(seen, self._completion_tokens())
            if reason is Reason.HELD_BYTES:  # a call may come and go within one piece
                seen = max([seen, *self._reply.guard.call_sizes])
            if reason in peaks or (limit and reason not in _NOT_ALWAYS_MEASURED):
                yield reason, Nearness(seen, limit)

    def _completion_tokens(self) -> int:
        """The guard checks the count at a finish, and a reply may end without one."""
        self._request.prompt_tokens = 0
        usage = self._reply.guard.usage()
        return usage.completion if usage else 0

    def _notes(self) -> Iterator[str]:
        settings, request, tap, reply = self._settings, self._request, self._tap, self._reply
        if not settings.enabled:
            yield "ENABLED is false, so a server would not guard this. It is replayed as if it were true."
        if only_watches(settings):
            yield "SHADOW is all, so the client gets the reply unchanged."
        if self._recording.dialect.structured:
            yield from self._notes_on_parsing(request)
        if tap.unread:
            yield f"Events that are cut short or in another dialect, and pass unguarded: {tap.unread:,}."
        if tap.failed:
            yield "The server itself sent an error."
        elif tap.cut:
            yield "The server itself cut the reply short, as at its token limit."
        elif self._recording.kind is Kind.STREAM and not (tap.finished or reply.ended):
            yield "The stream stops without an ending."
        if reply.ended:
            yield "What follows the trip is not judged."

    def _notes_on_parsing(self, request: Request) -> Iterator[str]:
        if not self._parser:
            if self._recording.kind is Kind.RAW or not self._result.calls:
                yield "GUARDMW_FORMAT names no format for this reply, so its text is not read for calls."
        elif not request.expects_calls:
            yield "The request turns tools off, so the text is not read for calls."
        elif self._request_dialect and not request.tools:
            if self._result.calls or self._result.trips or self._result.malformed:
                yield "The request declares no tools, so a server would leave calls in the text."
        elif not request.tools:
            yield "No tools are known, so only marked calls are found, with no schema for values."
