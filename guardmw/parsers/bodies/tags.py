"""How the tags around raw values are spelt, and what stands inside one: a name or a key, and attributes."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from guardmw.parsers.cursor import Cursor, Markers, Mismatch, Reading
from guardmw.parsers.lookahead import SPACE, WORD, Lookahead
from guardmw.parsers.rows import Spellings, check_markers, spellings
from guardmw.parsers.scanner import Run, run_of

QUOTED_RUNS = {quote: run_of(rf"[^{quote}\n]*+") for quote in "'\""}
ATTRIBUTE_RUN = run_of(r"[^<>\s]*+")
KEY_IN_TAG_RUN = run_of(r"[^<>\n]*+")

_MAX_ATTRIBUTES = 8
_ATTRIBUTE = Lookahead((f"({WORD})", "=", '"', r'([^"\n]{0,256}+)', '"'), after=SPACE)


@dataclass(frozen=True)
class Tags:
    """The fields of `TaggedValues`, whose docstring shows where each tag stands."""

    key_opener: str
    value_closer: str
    _: KW_ONLY
    name_closer: str = ">"
    key_closer: str = ">"
    value_opener: str = ""
    # Whether one newline at each end of a value is framing.
    trims_newlines: bool = False
    # Markers that, like `key_opener`, end a value whose closer is missing if they begin a line.
    ends_value: Spellings = ()
    # Whether the template writes `True`, `False` and `None`.
    python_words: bool = False
    # Whether this is DSML, where a `string` attribute gives the type.
    dsml: bool = False
    # Whether attributes follow a name or a key, as in XML, and `type` gives the type.
    attributes: bool = False
    # The opener and the closer of a type that may stand between a key and its value.
    type_tags: tuple[str, ...] = ()
    # Whether a value may be wrapped in CDATA.
    cdata: bool = False
    # With `trims_newlines`: whether a value that starts on its tag's line keeps its last newline.
    inline_values: bool = False
    # Whether a key that comes twice makes the call malformed. If not, the JSON has the key twice.
    refuses_repeats: bool = True
    # Whether calls stand in messages that begin with `<|start|>assistant`, which a value cannot outlast.
    in_messages: bool = False

    def __post_init__(self) -> None:
        markers = ("key_opener", "value_closer", "name_closer", "key_closer", "value_opener")
        check_markers(self, *markers, "ends_value", "type_tags")
        if not isinstance(self.type_tags, tuple) or len(self.type_tags) not in (0, 2):
            raise ValueError("type_tags must be an opener and a closer")
        if not (self.key_opener and self.value_closer and self.key_closer.startswith(("<", ">"))):
            raise ValueError("key_opener and value_closer are needed, and key_closer must begin with < or >")

    @cached_property
    def value_ends(self) -> Markers:
        framed = [self.value_closer] if self.trims_newlines else []
        line_starts = spellings(self.ends_value, self.key_opener) if self.ends_value else ()
        unclosed = [self.key_opener] if self.has_attributes else line_starts
        on_new_lines = ("\n" + marker for marker in (*framed, *unclosed))
        return Markers(self.value_closer, self.key_opener, *spellings(self.value_opener), *on_new_lines)

    @property
    def has_attributes(self) -> bool:
        return self.dsml or self.attributes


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
