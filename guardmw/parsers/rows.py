"""The types that describe a format. `table.py` has the built-in rows."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Final, NamedTuple, TypeAlias

from guardmw.parsers.cursor import Cursor, Markers, Reading
from guardmw.parsers.emitter import CallCandidate
from guardmw.parsers.lookahead import SPACE, Lookahead, literally
from guardmw.parsers.names import IdRule
from guardmw.parsers.overrun import Punctuation
from guardmw.parsers.quotations import Markup, RawSyntax

# The longest built-in marker, a pair of PLaMo's tokens, has under 70 characters.
_MAX_MARKER_CHARACTERS = 100

Spellings: TypeAlias = str | tuple[str, ...]


def spellings(*markers: Spellings) -> tuple[str, ...]:
    return tuple(text for one in markers for text in ((one,) if isinstance(one, str) else one) if text)


def check_markers(row: object, *fields: str) -> None:
    _check(**{field: getattr(row, field) for field in fields})


def _check(**fields: object) -> None:
    for field, value in fields.items():
        texts = value if isinstance(value, tuple) else (value,)
        if not all(isinstance(text, str) and len(text) <= _MAX_MARKER_CHARACTERS for text in texts):
            raise ValueError(
                f"{field} must be a string of up to {_MAX_MARKER_CHARACTERS} characters, or a tuple of them"
            )
        if any(text[:1].isspace() for text in texts):
            raise ValueError(f"{field} must not begin with whitespace, which is allowed before any marker")


class CallSyntax:
    """Reads the name and the arguments of one call."""

    # What the body begins with. Empty if it begins with a name.
    leads: tuple[str, ...] = ()
    # Whether bodies may follow one another, in a list or not, with no marker of their own.
    chains = False
    # For noticing arguments that go on after the end of the call.
    punctuation = Punctuation()

    @property
    def raw_syntax(self) -> RawSyntax | None:
        """None if its strings have escapes, so that no marker in one can be taken for its end."""
        return None

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        """Return as soon as the call is whole, leaving any closer unread. Raises `Mismatch`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Either(CallSyntax):
    """`first` if the text begins with one of its leads, or else `second`."""

    first: CallSyntax
    second: CallSyntax

    @property
    def raw_syntax(self) -> RawSyntax | None:
        return self.first.raw_syntax or self.second.raw_syntax

    def read(self, cursor: Cursor, call: CallCandidate, closers: Markers) -> Reading[None]:
        is_first = yield from cursor.peek(cursor.markers(*self.first.leads))
        yield from (self.first if is_first else self.second).read(cursor, call, closers)


@dataclass(frozen=True, eq=False)
class Form:
    """One way of writing calls: `opener (call_opener body call_closer)+ closer`.

    Each marker is a string or a tuple of spellings, and whitespace may surround it. Closers may be missing.
    """

    body: CallSyntax
    opener: Spellings = ()
    closer: Spellings = ()
    _: KW_ONLY
    call_opener: Spellings = ()
    call_closer: Spellings = ()
    # Whether `call_opener` is plain text unless `opener` came first.
    needs_opener: bool = False
    # Whether the opener is common in prose, so that only a declared name makes a call.
    needs_declared: bool = False
    # Whether the calls must be in `[` and `]`.
    needs_list: bool = False
    # Characters that, first in a reply, may begin a call to a declared tool without any opener.
    unmarked: str = ""
    ids: IdRule = None
    # The list of calls may be the only member of an object, under this key.
    list_key: str = ""
    # Whether the model may write the calls and the closer a second time, which means nothing.
    echoes: bool = False
    # Whether it may write `tide_at.tide_at` for `tide_at`.
    doubles_names: bool = False
    # Whether whitespace after the opener shows that it is prose.
    touches_opener: bool = False
    # A name that the model calls to say that it calls nothing.
    no_call: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.body, CallSyntax):
            raise ValueError("body must be a JsonEnvelope, NameThenJson, TaggedValues or LiteralCall")
        check_markers(self, "opener", "closer", "call_opener", "call_closer", "list_key")
        if not (self.triggers or self.unmarked):
            raise ValueError("a form needs an opener, a call_opener or unmarked")
        if self.needs_list and not self.lists:
            raise ValueError("needs_list is for JSON envelopes and Python calls without a call_opener")
        if self.ids not in (None, "mistral", "kimi"):
            raise ValueError("ids must be None, 'mistral' or 'kimi'")

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        """The markers that begin this form in prose."""
        return spellings(self.opener, () if self.needs_opener else self.call_opener)

    @cached_property
    def openers(self) -> tuple[str, ...]:
        return spellings(self.opener, self.call_opener)

    @cached_property
    def call_openers(self) -> tuple[str, ...]:
        return spellings(self.call_opener)

    @cached_property
    def closers(self) -> Markers:
        return Markers(*spellings(self.call_closer, self.closer))

    @cached_property
    def sure_closers(self) -> tuple[str, ...]:
        """The closers that end a failed call. A code fence, which values often hold, is a last resort."""
        closers = spellings(self.call_closer, self.closer)
        return tuple(closer for closer in closers if closer.strip("`")) or closers

    @cached_property
    def wrapper(self) -> Lookahead | None:
        """What comes before the list of calls if that is in an object."""
        key = literally(f'"{self.list_key}"')
        return Lookahead((r"\{", SPACE, *key, SPACE, ":", SPACE, r"\[")) if self.list_key else None

    @cached_property
    def markup(self) -> Markup | None:
        syntax = self.body.raw_syntax
        return syntax and Markup(syntax, self.openers, self.closers.texts)

    @property
    def lists(self) -> bool:
        return self.body.chains and not self.call_openers


class Format:
    """All the ways in which one family of models writes calls and reasoning."""

    def __init__(
        self,
        name: str,
        *forms: Form,
        aliases: Spellings = (),
        reasoning: Iterable[tuple[str, str]] = (("<think>", "</think>"),),
        answer_tags: Spellings = (),
        end_of_turn: Spellings = (),
        framing: Spellings = (),
        no_reasoning: Spellings = (),
        always_splits: bool = False,
    ) -> None:
        """
        `reasoning` has the opener and closer of each kind of think block. `answer_tags` wrap the answer,
        and are dropped when reasoning is split off. `end_of_turn` is dropped where it follows a call,
        `framing` anywhere in the answer, and `no_reasoning` at the start of the reply. With `always_splits`,
        every reply has markup, so it is parsed even without tools, and its reasoning is split off.
        """
        pairs = tuple(reasoning)
        if not all(isinstance(form, Form) for form in forms):
            raise ValueError("a format takes a name and then one or more Form rows")
        if not all(isinstance(pair, tuple) and len(pair) == 2 and all(pair) for pair in pairs):
            raise ValueError("reasoning must be a list of (opener, closer) pairs")
        _check(aliases=aliases, answer_tags=answer_tags, end_of_turn=end_of_turn)
        _check(framing=framing, no_reasoning=no_reasoning)
        for pair in pairs:
            _check(reasoning=pair)
        self.name: Final = name
        self.forms: Final = forms
        self.aliases: Final = spellings(aliases)
        self.reasoning: Final = pairs
        self.answer_tags: Final = spellings(answer_tags)
        self.end_of_turn: Final = spellings(end_of_turn)
        self.framing: Final = spellings(framing)
        self.no_reasoning: Final = spellings(no_reasoning)
        self.always_splits: Final = always_splits

    def __repr__(self) -> str:
        return f"<Format {self.name}>"


class ChannelFormat(Format):
    """A format of harmony messages. A recipient that begins with `tool_prefix` is a client's tool."""

    def __init__(self, name: str, tool_prefix: str, aliases: Spellings = ()) -> None:
        super().__init__(name, aliases=aliases, always_splits=True)
        self.tool_prefix = tool_prefix


class MessageKind(Enum):
    """What a message holds. In `THINKING` and `PROSE`, a call's markup is not a call."""

    THINKING = auto()
    PROSE = auto()
    PROSE_AND_CALLS = auto()
    CALLS = auto()  # it is addressed to a tool, so without a call it is malformed


class Header(NamedTuple):
    """What begins one kind of message."""

    pattern: Lookahead
    kind: MessageKind
    body_opener: str = ""  # the end of the pattern, if that belongs to the body


class MessageFormat(Format):
    """A format whose reply is a run of messages. Each header but the first begins with one of `starts`."""

    def __init__(
        self,
        name: str,
        form: Form,
        headers: tuple[Header, ...],
        starts: Spellings,
        ends: Spellings,
        *,
        prompt_opens_call: bool = False,
        aliases: Spellings = (),
    ) -> None:
        super().__init__(name, form, aliases=aliases, reasoning=(), always_splits=True)
        self.headers = headers
        self.starts = spellings(starts)
        self.ends = spellings(ends)
        self.prompt_opens_call = prompt_opens_call  # the prompt ends with the form's opener


class AutoFormat(Format):
    """Many formats' forms at once."""

    def __init__(
        self,
        name: str,
        *forms: Form,
        by_opening: dict[Lookahead, Format],
        by_marker_after_name: dict[str, Format],
        framing_sign: Lookahead,
        **options: Any,
    ) -> None:
        super().__init__(name, *forms, **options)
        # A reply whose start matches one of these is read as that format.
        self.by_opening = by_opening
        # So is one that begins with a declared name and then one of these markers.
        self.by_marker_after_name = by_marker_after_name
        # `framing` is prose until this has matched at one of its markers, or at a think block's closer.
        self.framing_sign = framing_sign
