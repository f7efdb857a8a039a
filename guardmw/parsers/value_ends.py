"""Holds a call until the end of the reply, if the marker that seems to end a raw value may be quoted."""

from guardmw.parsers.cursor import Cursor, Ended, Markers, Mismatch, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.events import MeasuredEvent
from guardmw.parsers.lookahead import Scout
from guardmw.parsers.quotations import AMBIGUOUS, Quotations
from guardmw.parsers.scanner import WHITESPACE

_MAX_CLOSERS = 6


def is_quoted(cursor: Cursor, call: CallCandidate, is_plain_end: Reading[bool] | bool) -> Reading[bool]:
    """Whether the marker at the cursor is part of a raw value.

    `is_plain_end` looks past the marker, for what follows a value in a healthy call. Without that, or once
    the call holds another's opener, only the rest of the reply can tell.
    """
    call.has_raw_text = True
    if cursor.quoted is None:
        # A draft must not hold up the text after it. Closers that are left over cancel it instead.
        if not _holds_opener(cursor, call) and (call.is_draft or (yield from _unless_ended(is_plain_end))):
            return False
        if call.follows_failure:  # it may be an example, which has run on to the failed call's closers
            raise Mismatch(AMBIGUOUS)
        yield from _read_rest(cursor, call)
    return cursor.is_in_quotation(ahead=cursor.text.startswith("\n", cursor.at))


def refuse_quoted_end(cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
    """The call seems whole. Raise `Mismatch` if the closer at the cursor belongs to one of its values."""
    if call.has_raw_text and (yield from is_quoted(cursor, call, ends_call(Scout(cursor), call, closers))):
        raise Mismatch(AMBIGUOUS)


def ends_call(scout: Scout, call: CallCandidate, closers: Markers, *others: str) -> Reading[bool]:
    """Whether the call's closers are ahead, with no prose after them. `others` may follow them too."""
    cursor, flood = scout.cursor, tuple(WHITESPACE)  # more whitespace than a scout passes is no value's
    if not (yield from scout.take(closers)):
        return bool((yield from scout.take(cursor.markers(*flood))))
    trailers = cursor.markers(*closers.texts, *call.trailers)
    for _ in range(_MAX_CLOSERS):
        if not (yield from scout.take(trailers)):
            break
    return bool((yield from scout.take(cursor.markers(*call.followers, *others, *flood))))


def _unless_ended(is_plain_end: Reading[bool] | bool) -> Reading[bool]:
    try:
        return is_plain_end if isinstance(is_plain_end, bool) else (yield from is_plain_end)
    except Ended:
        return True


def _holds_opener(cursor: Cursor, call: CallCandidate) -> bool:
    recorded = cursor.recorded
    text, call.searched_bytes = recorded.tail(recorded.size - call.searched_bytes), recorded.size
    return any(opener in text for opener in call.openers)


def _hold(token: str) -> list[MeasuredEvent]:
    return []


def _read_rest(cursor: Cursor, call: CallCandidate) -> Reading[None]:
    """Wait for the end of the reply, find its quotations, and come back to the same place."""
    assert call.markup is not None and call.opening is not None
    start = cursor.recorded.size
    try:
        while True:
            cursor.at = len(cursor.text)
            yield _hold
    except Ended:
        recorded = cursor.recorded
        text = recorded.tail(recorded.size - call.head_bytes)
        if cursor.cut:
            call.prose_after = call.markup.prose_after_call(text)
            raise
    spans = Quotations(call.markup, text, call.opening.name, call.tools).spans
    cursor.quoted = [cursor.position - len(text) + at for span in spans for at in span]
    cursor.read_again(recorded.size - start)
    yield None
