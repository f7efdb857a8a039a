"""What stands inside a tag: a name or a key, and attributes."""

from guardmw.parsers.cursor import Cursor, Mismatch, Reading
from guardmw.parsers.lookahead import SPACE, WORD, Lookahead
from guardmw.parsers.scanner import Run, run_of

QUOTED_RUNS = {quote: run_of(rf"[^{quote}\n]*+") for quote in "'\""}
ATTRIBUTE_RUN = run_of(r"[^<>\s]*+")
KEY_IN_TAG_RUN = run_of(r"[^<>\n]*+")

_MAX_ATTRIBUTES = 8
_ATTRIBUTE = Lookahead((f"({WORD})", "=", '"', r'([^"\n]{0,256}+)', '"'), after=SPACE)


def read_label(cursor: Cursor, bare: Run) -> Reading[str]:
    quote = yield from cursor.skip_space()
    if quote not in QUOTED_RUNS:
        return (yield from cursor.take_run(bare)).rstrip()
    cursor.at += 1
    label = yield from cursor.take_run(QUOTED_RUNS[quote])
    if not (yield from cursor.take(cursor.markers(quote))):
        raise Mismatch("a quote is not closed")
    return label


def read_attributes(cursor: Cursor) -> Reading[dict[str, str]]:
    attributes = {}
    for _ in range(_MAX_ATTRIBUTES):
        if not (found := (yield from _ATTRIBUTE.peek(cursor))):
            break
        attributes[found[1]], cursor.at = found[2], found.end()
    return attributes


def without_entities(label: str) -> str:
    return label.replace("&quot;", '"').replace("&amp;", "&")
