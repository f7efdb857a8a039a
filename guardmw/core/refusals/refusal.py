"""The app's answer to a request that it refuses, and what is to be done about it."""

import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from guardmw.core.actions import MendedHistory, Report
from guardmw.core.context import ReplyContext
from guardmw.core.refusals import history
from guardmw.core.requests.rewriting import rewrite_for_no_parser
from guardmw.core.steps import Job
from guardmw.dialects import vllm
from guardmw.dialects.base import Dialect
from guardmw.dialects.body import RequestBody
from guardmw.violations import LogNote
from guardmw.wire import http
from guardmw.wire.decoding import TooManyValues
from guardmw.wire.http import Head
from guardmw.wire.inflating import Inflater

_ERROR_BYTES = 2048  # an error gives its cause first, and may go on to quote the request
_find_codes = re.compile(r'"(?:type|code|status)": ?"([\w.]{1,64})"').findall


class Refusal:
    """A response whose status may mean that the server cannot take the request as it is."""

    STATUSES = (400, 422, 500)

    def __init__(self, head: Head) -> None:
        self.head = head
        self.body = bytearray()
        self.is_whole = False
        self.was_raised = False  # by the app, so there is no response to pass on

    @classmethod
    def of_exception(cls, error: Exception) -> "Refusal":
        refusal = cls(Head(500, []))
        refusal.body += str(error)[:_ERROR_BYTES].encode(errors="replace")
        refusal.was_raised = True
        return refusal

    def text(self) -> str:
        """The start of the body, as far as we can read it."""
        start = bytes(self.body[:_ERROR_BYTES])
        if http.compression(self.head.headers) in http.INFLATABLE:
            with suppress(zlib.error):
                start = next(Inflater().feed(start), b"")
        return start[:_ERROR_BYTES].decode(errors="replace")

    def describe(self, with_values: bool) -> str:
        """For the log. A message may quote the request or the model, and a code does not."""
        text = self.text() if with_values else ", ".join(dict.fromkeys(_find_codes(self.text())[:3]))
        return f"the server answered {self.head.status}" + (f": {text}" if text else "")


class Verdict(NamedTuple):
    """What a remedy makes of a refusal. Without a `request` to send next, the client gets the refusal."""

    reports: Sequence[Report] = ()
    request: bytes | None = None
    keeps_refusal: bool = True  # whether the client gets this refusal if `request` is refused too


# Takes the request that was refused. None: this is not its kind of refusal. It runs in a thread.
Remedy = Callable[[Refusal, bytes, Dialect, ReplyContext], Verdict | None]


def bypass_vllms_parser(
    refusal: Refusal, body: bytes, dialect: Dialect, context: ReplyContext
) -> Verdict | None:
    """Nothing is remembered for later requests, since vLLM may be restarted or be one of several servers."""
    if vllm.NO_PARSER not in refusal.text():
        return None
    rewritten = rewrite_for_no_parser(dialect, RequestBody(body), context)
    # An error that the new request gets, such as one about the context's length, is the one that counts.
    return Verdict(request=rewritten, keeps_refusal=False) if rewritten else None


def mend_history(refusal: Refusal, body: bytes, dialect: Dialect, context: ReplyContext) -> Verdict | None:
    request = context.request
    # Before a 500, the server may have added the request to the conversation that it keeps.
    if not dialect.conversation or (request.history_on_server and refusal.head.status == 500):
        return None
    conversation = dialect.conversation(RequestBody(body))
    items, defects = history.mend(conversation, request, refusal.text())
    if not defects:
        return None
    context.tally.refused_history(is_mended=bool(context.settings.retries))
    if context.settings.retries:
        return Verdict([*map(MendedHistory, defects)], conversation.to_bytes(items))
    detail = f"{', '.join(defects)}; RETRIES=1 mends such a conversation"
    return Verdict([LogNote("guardmw.refused_history", None, detail)])


@dataclass
class RefusalJob(Job):
    """`run` asks the remedies in turn, and keeps the first `verdict` and the `remedy` that gave it."""

    remedies: Sequence[Remedy]
    refusal: Refusal
    request: bytes
    dialect: Dialect
    context: ReplyContext
    remedy: Remedy | None = None
    verdict: Verdict = Verdict()  # noqa: RUF009  (it is frozen)

    def run(self) -> None:
        with suppress(TooManyValues, RecursionError):  # what BACKEND wrote may be past a limit of ours
            for remedy in self.remedies:
                if verdict := remedy(self.refusal, self.request, self.dialect, self.context):
                    self.remedy, self.verdict = remedy, verdict
                    return
