"""The messages of gpt-oss and Beam, where a header sends each body to the reasoning, the answer or a tool."""

from functools import cache, partial
from typing import NoReturn

from guardmw.parsers.bodies.json_values import read_json_arguments
from guardmw.parsers.bodies.tagged import TaggedValues
from guardmw.parsers.cursor import Cursor, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate, Emitter
from guardmw.parsers.events import Reasoning, Text
from guardmw.parsers.lookahead import SPACE
from guardmw.parsers.names import NAME_RUN
from guardmw.parsers.overrun import Overrun, Punctuation
from guardmw.parsers.quotations import Markup, any_of
from guardmw.parsers.value_ends import refuse_quoted_end

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_RECIPIENT, _FUNCTIONS = "to=", "functions."
_PEOPLE = ("", "assistant", "user")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
# A real header has up to nine markers and words.
_MAX_HEADER_PARTS = 16

# What Beam writes in place of JSON, in a message that is constrained to `xml`.
_TAGS = TaggedValues(
    "<rfl:parameter name=",
    "</rfl:parameter>",
    trims_newlines=True,
    ends_value="<rfl:parameter name=",
    in_messages=True,
)
_HEADER_STARTS = Markers(_START, _CHANNEL, _RECIPIENT, *_ENDS)
_HEADER_PARTS = Markers(_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _RECIPIENT)
_BODY_ENDS = Markers(_START, _CHANNEL, *_ENDS)
_TERMINATORS = Markers(*_ENDS)
# Its patterns are slow to compile, so that waits for the first call.
_overrun = cache(partial(Overrun, Punctuation(), in_list=False, closer_is_due=True))

_MARKUP = Markup(
    _TAGS.raw_syntax._replace(
        before_name=f"{any_of([_FUNCTIONS])}?+", after_name=rf"[^\n]{{0,300}}?{any_of([_MESSAGE])}{SPACE}"
    ),
    (_RECIPIENT,),
    _ENDS,
)


def read_messages(cursor: Cursor, emitter: Emitter, *, calls: bool, prefix: str) -> Reading[NoReturn]:
    while True:
        call = emitter.begin_call()
        emitter.prose_kind = Text
        try:
            yield from cursor.skip_space()
            first = yield from cursor.peek(_HEADER_STARTS)
            if not first:
                raise Mismatch("expected a header")
            if first in _ENDS:
                cursor.at += len(first)
                emitter.drop_call()
                continue
            channel, recipient, is_xml = yield from _read_header(cursor, call if calls else None, prefix)
            if call.opening is not None:
                if cursor.is_in_quotation():
                    raise Mismatch("the header is part of a failed call's value")
                call.markup, call.followers, call.closers = _MARKUP, (_START, _CHANNEL), _ENDS
                call.openers, call.searched_bytes = (_MESSAGE,), cursor.recorded.size
                yield from (_TAGS.read_values if is_xml else read_json_arguments)(cursor, call, _TERMINATORS)
                yield from _overrun().refuse(cursor, call, _TERMINATORS)
                yield from refuse_quoted_end(cursor, call, _TERMINATORS)
                call.end()
                continue
            emitter.prose_kind = Reasoning if channel == "analysis" else Text
            if recipient in _PEOPLE:
                emitter.drop_call()
            else:
                raise Mismatch("the recipient is not one of the client's tools")
        except Mismatch as mismatch:
            emitter.fail_call(str(mismatch))
            if call.is_committed:
                # The rest of a failed call is prose, headers included, unless one begins right here.
                yield from emitter.read_space()
                if not (yield from cursor.peek(_BODY_ENDS)):
                    yield from emitter.read_prose(_TERMINATORS)
        yield from emitter.read_prose(_BODY_ENDS)


def _read_header(
    cursor: Cursor, call: CallCandidate | None, tool_prefix: str
) -> Reading[tuple[str, str, bool]]:
    """Consume a header, and start the call if it is to a client's tool.

    Return the channel, the recipient, and whether the body is constrained to XML.
    """
    channel = recipient = previous = constraint = ""
    for _ in range(_MAX_HEADER_PARTS):
        yield from cursor.skip_space()
        part = yield from cursor.peek(_HEADER_PARTS)
        if previous and part == _START:
            break
        cursor.at += len(part)
        if part == _MESSAGE:
            return channel, recipient, constraint == "xml"
        if part == _RECIPIENT:
            if recipient:
                yield from _skip_same_recipient(cursor, call, recipient)
                previous = part
                continue
            prefix = yield from cursor.take(cursor.markers(_FUNCTIONS))
            recipient = yield from (call.read_name() if call else cursor.take_run(NAME_RUN))
            is_a_tool = prefix or (not tool_prefix and recipient not in _PEOPLE)
            if call and (is_a_tool or call.is_declared(recipient)):
                call.start(recipient)
            recipient = prefix + recipient
        elif not part:
            part = yield from cursor.take_run(NAME_RUN)
            if not part:
                break
            if previous == _CHANNEL:
                channel = part
            elif previous == _CONSTRAIN:
                constraint = part
        previous = part
    raise Mismatch(f"expected {_MESSAGE}")


def _skip_same_recipient(cursor: Cursor, call: CallCandidate | None, recipient: str) -> Reading[None]:
    cause = "the header has two recipients"
    again = yield from cursor.take_run(NAME_RUN)
    if not (call and call.opening) or again.removeprefix(_FUNCTIONS) != recipient.removeprefix(_FUNCTIONS):
        raise Mismatch(cause)
    call.repair(cause)
