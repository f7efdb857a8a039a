"""Whether a request is ours, and whether it may reach the app."""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from guardmw.core import endings
from guardmw.core.actions import Report
from guardmw.core.calls import policy, stand_ins
from guardmw.core.context import GetRequestId, ReplyContext
from guardmw.core.requests.rewriting import may_find_no_parser
from guardmw.dialects.base import Dialect
from guardmw.dialects.body import BLANK_REQUEST, RequestBody
from guardmw.dialects.history import Turn
from guardmw.parsers.fingerprint import fingerprint
from guardmw.request import Request
from guardmw.settings import Settings, or_infinity, shadows_all, tokenizer_for
from guardmw.tokens import count_until
from guardmw.violations import Reason, Unguarded, UnguardedCause, Violation
from guardmw.wire import http
from guardmw.wire.decoding import TooManyValues, check_name
from guardmw.wire.http import End, Head, Headers
from guardmw.wire.inflating import Inflater
from guardmw.wire.jsonio import TooManyItems, dumps

INLINE_BYTES = 32 * 1024  # rewriting this much JSON takes less than a hop to a thread
_INLINE_READ_BYTES = 96 * 1024  # the same for only reading it. A coding agent's first request has about 70 KB
_MAX_MEMBERS = 4096  # of a compressed request; empty ones would cost time and never reach the size limit
_BACKGROUND_HINT = "a background response is fetched past the guard; have clients stream it"
_ZEROS = bytes(4)


def _repeated_calls(turns: Iterable[Turn], rounds: int) -> frozenset[bytes]:
    """The calls that would begin yet another round of a cycle. `turns` go from the latest back.

    A call that every turn makes with the same result is a cycle by itself. A cycle of two or three turns
    must repeat whole, since an agent that edits and then tests is working, whatever else those turns do.
    """
    rounds_by_length = {1: rounds, 2: max(rounds, 2), 3: max(rounds, 2)}  # to look again once is no cycle
    made = [
        {(fingerprint(call.name, call.arguments), dumps(result)) for call, result in turn}
        for turn in islice(turns, 3 * rounds_by_length[3])
    ]
    repeated: set[bytes] = set()
    for length, count in rounds_by_length.items():
        if len(made) >= length * count:
            latest = made[: length * count]
            if length == 1 or latest == latest[:length] * count:
                repeated.update(call for call, _ in set.intersection(*latest[length - 1 :: length]))
    return frozenset(repeated)


def _check_names(request: Request) -> None:
    check_name(request.model or "", "the model's name", Reason.REQUEST_BYTES)
    longest = max([*request.tools, *request.namespaces, *request.toolsets], key=len, default="")
    check_name(longest, "a tool's name", Reason.REQUEST_BYTES)


class Admission:
    """Collects one request's body and reads it. Any method may raise a Violation, which goes to `refuse`.

    The order is `check_headers`, `feed`, `read`, and then `admit` with the settings chosen for the model.
    """

    def __init__(
        self, dialect: Dialect, path: str, headers: Headers, settings: Settings, request_id: GetRequestId
    ) -> None:
        self.data = bytearray()  # as the client sent it
        self.size = 0  # after inflating
        self.reports: list[Report] = []
        self.context = ReplyContext(settings, Request(), self.reports.append, request_id)
        self._dialect = dialect
        self._path = path
        self._headers = headers
        self._compression = http.compression(headers)
        self._is_json = self._compression in http.INFLATABLE
        self.body: RequestBody | None = None

    @property
    def is_heavy(self) -> bool:
        """Whether `read` and `admit` belong in a thread."""
        return self.size > _INLINE_READ_BYTES or bool(self._compression)

    def check_headers(self) -> None:
        length = http.header(self._headers, b"content-length")
        if length.isdecimal() and len(length) < 20 and "json" in http.media_type(self._headers):
            self._check_size(int(length))

    def feed(self, chunk: bytes) -> bool:
        """False once the body has shown that it is not JSON. Most apps read JSON under any content type."""
        self.data += chunk
        self.size = len(self.data)
        # Four zeros in a row are in no encoding of JSON, but begin many files.
        if not self._is_json and ((start := chunk.lstrip(http.BEFORE_JSON)) or _ZEROS in chunk):
            self._is_json = start.startswith(b"{")
            if not self._is_json:
                return False
        self._check_size(self.size)
        return True

    def read(self) -> Request | None:
        """None if the request is not in the dialect."""
        dialect, limit = self._dialect, self.context.settings.max_request_tools
        try:
            self.body = self._decode() if dialect.reads_request else RequestBody({})
            request = dialect.read_request(self.body, or_infinity(limit)) if self.body else None
        except TooManyItems:
            raise Violation(
                Reason.REQUEST_TOOLS, limit, detail="the request declares too many tools"
            ) from None
        except TooManyValues as error:
            raise Violation(Reason.REQUEST_BYTES, detail=error.detail) from None
        except RecursionError:
            # Passing it on would let a client slip past the guard to a server that nests deeper.
            self.context.violate(Violation(Reason.DEPTH, detail="the request is nested too deeply to read"))
            return None
        if self.body is None and self._compression:
            self.reports.append(Unguarded(UnguardedCause.ENCODED_REQUEST))
            request = self._assume_request()
        if request:
            dialect.read_path(self._path, request)
            _check_names(request)
            if self.body and stand_ins.PREFIX.encode() in self.body.data:
                request.turns_handed_back = stand_ins.count_turns(dialect.last_turns(self.body))
        return request

    def _assume_request(self) -> Request:
        """The app may well read what we cannot, so its reply is guarded as if it had unknown tools."""
        self.body = RequestBody(BLANK_REQUEST)
        request = self._dialect.read_request(self.body, 0)
        assert request
        request.model, request.is_assumed = None, True
        request.lists_all_tools = request.expects_calls = request.may_be_retried = False
        return request

    def _decode(self) -> RequestBody | None:
        """The app gets the request as it came. It may inflate all of that, the first member, or nothing."""
        readings: Iterable[bytearray] = [self.data] if self._is_json else []
        if self._compression in http.INFLATABLE:
            data, first_size = self._inflate()
            readings = (data, data[:first_size], self.data) if first_size < len(data) else (data, self.data)
        for reading in readings:
            with suppress(ValueError):
                return RequestBody(reading)
        return None

    def _inflate(self) -> tuple[bytearray, int]:
        """As much as inflates, and the size of the first gzip member in it."""
        inflater, data, first_size = Inflater(), bytearray(), 0
        with suppress(zlib.error):
            for piece in inflater.feed(self.data):
                if inflater.members > _MAX_MEMBERS:
                    raise Violation(
                        Reason.REQUEST_BYTES, detail="the request has too many compressed members"
                    )
                data += piece
                first_size = len(data) if inflater.members == 1 else first_size
                self.size = max(self.size, len(data))
                self._check_size(self.size)
        return data, first_size

    def _check_size(self, size: int) -> None:
        self.context.check(Reason.REQUEST_BYTES, size, self.context.settings.max_request_bytes)

    def admit(self, request: Request, settings: Settings, counts_all: bool = False) -> None:
        """With a tokenizer, use a thread. `counts_all`: count the prompt even if nothing depends on it."""
        assert self.body
        self.context.request = request
        if settings is not self.context.settings:
            self.context = ReplyContext(settings, request, self.reports.append, self.context.request_id)
            self._check_size(self.size)
            self.context.check(Reason.REQUEST_TOOLS, request.tool_count, settings.max_request_tools)
        if request.resumable and request.tool_count and not request.stream:
            self.context.check_unknown_reply()
            self.reports.append(Unguarded(UnguardedCause.UNKNOWN_REPLY, hint=_BACKGROUND_HINT))
        self._count_prompt(self.body, request, counts_all)
        if turns := settings.max_repeated_turns:
            request.repeated_calls = _repeated_calls(self._dialect.last_turns(self.body), turns)
        request.ends_with_user = self._dialect.ends_with_user(self.body)
        if not request.is_assumed:  # which has a record of its own
            self.reports += policy.report_unseen(settings, request)

    def may_ask_again(self, request: Request, knows_flags: bool) -> bool:
        settings = self.context.settings
        is_retried = settings.retries and (request.may_be_retried or self._dialect.conversation)
        return bool(is_retried or (may_find_no_parser(settings, request) and not knows_flags))

    def body_to_keep(self, request: Request, rewritten: bytes | None, may_ask_again: bool) -> bytes | None:
        """The request as the app gets it, if it may be sent again or a refusal of it may need a record."""
        assert self.body
        if shadows_all(self.context.settings) or request.is_assumed:
            return None
        # Only for a record, no more is kept than the app holds anyway.
        is_for_record = self._dialect.conversation and (rewritten or self.body.data is self.data)
        return rewritten or bytes(self.body.data) if may_ask_again or is_for_record else None

    def body_for_capture(self) -> bytes:
        """As JSON. Without LOG_ARGUMENTS it has only what the guard reads, and no prompt."""
        assert self.body
        if self.context.settings.log_arguments:
            return bytes(self.body.data)
        return dumps(self._dialect.without_prompts(self.body))

    def _count_prompt(self, body: RequestBody, request: Request, counts_all: bool) -> None:
        """Fill in `request.prompt_tokens`, if a budget or the usage in an ending may need it."""
        settings = self.context.settings
        tokenizer, limit = tokenizer_for(settings), settings.max_prompt_tokens
        if tokenizer and (limit or counts_all or (request.stream and request.wants_usage)):
            stop_at = limit if self.context.enforces(Reason.PROMPT_TOKENS) and not counts_all else None
            texts = self._dialect.prompt_texts(body)
            ids = self._dialect.count_prompt_ids(body)
            request.prompt_tokens = ids + count_until(tokenizer, texts, stop_at)
            self.context.check(Reason.PROMPT_TOKENS, request.prompt_tokens, limit)

    def refuse(self, violation: Violation) -> tuple[Head, End] | None:
        """Report a violation, and return the client's answer. None: the request goes on, unguarded."""
        self.context.report_trip(violation)
        status = 413 if violation.reason in (Reason.REQUEST_BYTES, Reason.HELD_BYTES) else 400
        return endings.http_error(self._dialect, violation, status) if violation.enforced else None
