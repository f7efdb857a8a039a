"""Tells the tags that a raw value quotes from those that end it, given the rest of the reply.

Raw values have no escapes, so a file about tool calls looks like the calls themselves. But what a file
quotes is mostly in pairs, and a value that is ended too early leaves its real closers over.
"""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

from guardmw.parsers.cursor import MAX_NAME_CHARACTERS, Mismatch
from guardmw.parsers.lookahead import SPACE, WORD
from guardmw.parsers.parameters import Parameters, Tools

AMBIGUOUS = "a value quotes markup, and its end cannot be told"
# All of them are read in one step at the end of the reply.
_MAX_TAGS = 10_000
# How far from a tag to look for a key, or for the backticks around it.
_NEAR = 80
_NEVER = "(?!)"
_NAME = rf"""["']?+(?P<name>[\w$@.:/-]{{1,{MAX_NAME_CHARACTERS}}}+)"""
_first_word = re.compile(rf"""{SPACE}["']?+({WORD})""").match
_ends_in_quote = re.compile(r"""["'`](?:<[^<>]*+>|\\n)*+\Z""").search
_words_before_tags = re.compile(rf"""({WORD})["'<>]""").findall


def any_of(markers: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(markers, key=len, reverse=True))) or _NEVER})"


class RawSyntax(NamedTuple):
    """How a body with raw values is written, as regular expressions."""

    initials: str  # not a pattern: the characters that its tags can begin with
    after_name: str  # up to the first argument
    last_closer: str  # ends the last value
    opener: str = _NEVER  # begins a value. A group named `key` is where its key begins
    closer: str = _NEVER
    mention: str = _NEVER  # a marker in a place where it can end no value
    before_name: str = ""


class _Kind(Enum):
    """What a tag, or a run of tags, may mean."""

    EMPTY = auto()  # a whole call with no arguments
    START = auto()  # a call, up to its first argument
    STOP = auto()  # the closers of a value and of its call
    LOOSE_STOP = auto()  # a call's closers without the value's, before another call or the end
    OPENER = auto()
    CLOSER = auto()
    MENTION = auto()
    CALL = auto()  # from a `START` to its stop


EMPTY, START, STOP, LOOSE_STOP, OPENER, CLOSER, MENTION, CALL = _Kind


class _Tag(NamedTuple):
    """One tag, or a run of them, and its place in the text."""

    kind: _Kind
    start: int
    end: int
    name: str = ""  # of the tool, or the key
    inside: tuple["_Tag", ...] = ()  # a `CALL` has its tags, the stop included


class Markup:
    """The tags of one form."""

    def __init__(self, syntax: RawSyntax, openers: tuple[str, ...], closers: tuple[str, ...]) -> None:
        self._syntax = syntax
        self._initials = syntax.initials + "".join(marker[0] for marker in (*openers, *closers))
        self._opener = any_of(openers)
        self._closer = any_of(closers)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Slow to compile, and seldom needed."""
        syntax, opener, closer = self._syntax, self._opener, self._closer
        head = f"{opener}{SPACE}{syntax.before_name}{_NAME}{syntax.after_name}"
        closers = f"{closer}(?:{SPACE}{closer}){{0,3}}+"
        any_head, any_key = head.replace("?P<name>", ""), syntax.opener.replace("?P<key>", "")
        first_key = "" if any_key == _NEVER else f"(?={any_key})"
        next_call = f"(?:{opener}{SPACE})?{any_head}(?:{first_key}|{closer})"
        patterns = {
            EMPTY: any_head + closers,
            START: head + first_key,
            STOP: rf"{syntax.last_closer}{SPACE}(?:{closers}|\Z)",
            LOOSE_STOP: rf"(?<=\n){closer}\n{closers}|{closers}(?={SPACE}(?:{next_call}|\Z))",
            OPENER: syntax.opener,
            CLOSER: syntax.closer,
            MENTION: f"{closer}|{syntax.mention}",
        }
        any_tag = "|".join(f"(?P<{kind.name}>{text})" for kind, text in patterns.items())
        # Testing the first character passes over plain text several times faster.
        return re.compile(f"(?=[{re.escape(self._initials)}])(?:{any_tag})")

    def tags(self, text: str) -> Iterator[_Tag]:
        for found in self._pattern.finditer(text):
            kind, name = _Kind[found.lastgroup or ""], found["name"] or ""
            if kind is OPENER and found["key"] is not None and (key := _first_word(text, found.start("key"))):
                name = key[1]
            yield _Tag(kind, found.start(), found.end(), name)

    def prose_after_call(self, text: str) -> str:
        """For a reply that was cut: the text after the call's stop, up to the next call."""
        tags = _paired(list(islice(self.tags(text), _MAX_TAGS)))
        stop = next((tag for tag in reversed(tags) if tag.kind is STOP), None)
        prose = text[stop.end :] if stop and _is_prose(text[stop.end :]) else ""
        return prose[: opener.start()] if (opener := re.search(self._opener, prose)) else prose


def _is_prose(gap: str) -> bool:
    """Whether the text after a call is more than whitespace, and begins with no marker."""
    return gap.lstrip()[:1] not in ("", "<", "]")


def _paired(tags: list[_Tag]) -> list[_Tag]:
    """Each start, its stop and the tags between them become one `CALL`."""
    paired: list[_Tag] = []
    starts: list[int] = []
    for tag in tags:
        paired.append(tag)
        if tag.kind is START:
            starts.append(len(paired) - 1)
        elif tag.kind in (STOP, LOOSE_STOP) and starts:
            start, *inside = paired[(first := starts.pop()) :]
            paired[first:] = [_Tag(CALL, start.start, tag.end, start.name, tuple(inside))]
    return paired


class Quotations:
    """The stretches of `text` in which tags are data. The text begins after the name of a call.

    Raises `Mismatch` if there are two readings, of which one would cut a value or run an example.
    """

    def __init__(self, markup: Markup, text: str, name: str, tools: Tools) -> None:
        self._text = text
        self._tools = tools
        self.spans: list[tuple[int, int]] = []
        tags = list(islice(markup.tags(text), _MAX_TAGS + 1))
        if len(tags) > _MAX_TAGS:
            raise Mismatch(AMBIGUOUS)
        self._read_calls(name, tags)
        self.spans.sort()

    def _is_declared(self, call: _Tag) -> bool:
        return call.kind in (START, CALL) and (not self._tools or bool(self._tools.declared_name(call.name)))

    def _is_blank(self, before: _Tag, after: _Tag) -> bool:
        return not self._text[before.end : after.start].strip()

    def _read_calls(self, name: str, tags: list[_Tag]) -> None:
        paired = _paired(tags)
        stops = [at for at, tag in enumerate(paired) if tag.kind in (STOP, LOOSE_STOP)]
        if not stops:
            self._read_unpaired(name, tags)
            return
        end = max((at for at in stops if paired[at].kind is STOP), default=stops[0])
        # Closers that are left over may be a later call's, or a stutter.
        is_stutter = end - 1 in stops and self._is_blank(paired[end - 1], paired[end])
        if is_stutter or any(map(self._is_declared, paired[stops[0] : end])):
            raise Mismatch(AMBIGUOUS)
        self._read_values(name, paired[: end + 1])
        for before, tag in pairwise(paired[end:]):
            if tag.kind not in (START, CALL):
                continue
            # After prose, a call to no known tool is as likely an example that lacks its closers.
            if not self._is_declared(tag) and _is_prose(self._text[before.end : tag.start]):
                raise Mismatch(AMBIGUOUS)
            if tag.kind is START:
                self._read_unpaired(tag.name, [later for later in tags if later.start > tag.start])
                return
            self._read_values(tag.name, list(tag.inside))

    def _read_unpaired(self, name: str, tags: list[_Tag]) -> None:
        """The call has no stop: it is unfinished, or an example without closers has taken its stop."""
        if not any(tag.kind is START for tag in tags):
            return
        if tags[-1].kind is not STOP or len(self._text[tags[-1].end :].split()) > 1:
            self.spans.append((next(tag.start for tag in tags if tag.kind is START), len(self._text)))
            return
        mentioned = [tag._replace(kind=MENTION) if self._is_an_example(tag) else tag for tag in tags]
        if mentioned == tags:  # the model may have begun again
            raise Mismatch(AMBIGUOUS)
        self._read_calls(name, mentioned)

    def _is_an_example(self, tag: _Tag) -> bool:
        before = self._text[max(0, tag.start - _NEAR) : tag.start]
        return tag.kind is START and (not self._is_declared(tag) or _ends_in_quote(before) is not None)

    def _read_values(self, name: str, tags: list[_Tag]) -> None:
        """`tags` are those of one call, and the last is its stop."""
        keys = _Keys(self._tools.parameters(name))
        depth = 0
        for tag in tags:
            depth = max(0, depth + (tag.kind is OPENER) - (tag.kind is CLOSER))
        is_balanced = depth <= 1
        quoted: list[_Tag] = []  # in the open value
        openers: list[_Tag] = []  # the value's own, and then those in it that are not closed
        for tag, following in pairwise(tags):
            if tag.kind is OPENER:
                keys.used.add("" if openers else tag.name)
                openers.append(tag)
            elif tag.kind is not CLOSER:
                quoted.append(tag)
            elif len(openers) > 1 and (is_balanced or not any(map(keys.is_due, (openers[-1], following)))):
                quoted += (openers.pop(), tag)
            elif self._ends_value(tag, following, keys, bool(quoted)):
                self._end_value(quoted, openers[1:], keys)
                quoted, openers = [], []
            else:
                quoted.append(tag)
        self._end_value(quoted, openers[1:], keys)

    def _ends_value(self, closer: _Tag, following: _Tag, keys: "_Keys", has_quoted: bool) -> bool:
        """Judge a closer that has no opener in the value. A slip after one is for the reader to find."""
        if keys.is_due(following):
            return True
        if self._is_inline_code(closer):
            return False
        if has_quoted:
            if following.kind is OPENER and self._is_blank(closer, following):
                raise Mismatch(AMBIGUOUS)
            return False
        ahead = self._text[closer.end : min(closer.end + _NEAR, following.end)]
        return ahead.lstrip().startswith("<") or any(map(keys.is_unused, _words_before_tags(ahead)))

    def _is_inline_code(self, tag: _Tag) -> bool:
        before = self._text[max(0, tag.start - _NEAR) : tag.start].rpartition("\n")[2]
        after = self._text[tag.end : tag.end + _NEAR].partition("\n")[0]
        return before.count("`") % 2 == 1 and after.count("`") % 2 == 1

    def _end_value(self, quoted: list[_Tag], unclosed: list[_Tag], keys: "_Keys") -> None:
        """An opener without a closer shows a lost closer, unless the value quotes other tags too."""
        for opener in unclosed:
            if self._is_inline_code(opener) or (quoted and not keys.is_due(opener)):
                quoted.append(opener)
            elif quoted:
                raise Mismatch(AMBIGUOUS)
            else:
                keys.used.add(opener.name)
        self.spans += ((tag.start, tag.end) for tag in quoted)


class _Keys:
    """Which of a tool's parameters a call has yet to give."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.used: set[str] = set()

    def is_unused(self, key: str) -> bool:
        is_known = self._parameters.may_declare(key) or not self._parameters.declares_any
        return bool(key) and key not in self.used and is_known

    def is_due(self, tag: _Tag) -> bool:
        return tag.kind is OPENER and self.is_unused(tag.name)
