"""Runs a client's regular expressions with a timeout and without the GIL.

The `regex` package unrolls repeats as it compiles, so `(a{9999}){9999}` would take gigabytes. Each pattern
is therefore read here first, to size it and to write it out in a subset that `regex` can read only one
way. That leaves out the extensions that JSON Schema lacks too: recursion, fuzzy matching, verbose mode.
"""

import re
from itertools import count

import regex

from guardmw.guard.schemas.bounds import Cache, UnusableSchema, budget

MAX_LENGTH = 8192
MAX_SIZE = 50_000  # characters once unrolled, at up to a few hundred bytes each when compiled

_TOKEN = re.compile(
    r"""
      (?P<escape> \\ (?: [pPu]\{[\w=\ -]{1,64}\} | k<\w{1,64}> | c[A-Za-z] | . ) )
    | (?P<set>    \[ (?: \\. | [^\\\]] )*+ \] )
    | (?P<flags>  \(\?[imsu]{1,4}\) )
    | (?P<open>   \( (?: \? (?: [=!>] | <[=!] | P?<\w{1,64}> | [imsu-]{0,5}: ) | (?![?*]) ) )
    | (?P<close>  \) )
    | (?P<repeat> (?: [*+?] | \{ (?=,?[0-9]) (?P<least>[0-9]{0,9}) (?:,[0-9]{0,10})? \} ) [?+]? )
    | (?P<other>  . )
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_SET_MEMBER = re.compile(r"\\(?:u\{\w{1,6}\}|c[A-Za-z]|.)|\[", re.DOTALL)
_MULTILINE = re.compile(r"\(\?[isu]{0,3}m")
_EMPTY_SETS = {"[]": "(?!)", "[^]": "(?s:.)"}

_compilations = count(1)


def matches(pattern: str, text: str) -> bool:
    compiled = _compiled.get(pattern)
    timeout = min(budget.get().check_time(), 1e6)  # `regex` overflows on an infinite one
    return compiled.search(text, concurrent=True, timeout=timeout) is not None


def _compile(pattern: str) -> tuple["regex.Pattern[str]", int]:
    if next(_compilations) % 256 == 0:
        regex.purge()  # it remembers the text of every pattern, even with caching off
    try:
        translated, size = _translate(pattern)
        return regex.compile(translated, regex.VERSION0, cache_pattern=False), size
    except (regex.error, ValueError) as error:
        raise UnusableSchema(f"the schema's pattern {pattern!a:.60} is unusable: {error}") from None


_compiled = Cache(_compile, max_count=1024, max_size=2 * MAX_SIZE)


def _translate(pattern: str) -> tuple[str, int]:
    """Return an ECMAScript pattern in the syntax of `regex`, and its size with the repeats unrolled."""
    if len(pattern) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH} characters")
    # Python's `$` would let a final newline through.
    respelled = {"{": r"\{", "$": "$" if _MULTILINE.search(pattern) else r"\Z"}
    pieces = []
    group_starts = []
    size = repeatable = 0
    for token in _TOKEN.finditer(pattern):
        kind, text = token.lastgroup, token[0]
        if kind == "repeat":
            unrolled = repeatable * (1 if text[0] == "+" else int(token["least"] or 0))
            size += unrolled
            repeatable += unrolled
        elif kind == "open":
            group_starts.append(size)
        elif kind == "escape":
            text = _translate_escape(text)
        elif kind == "set":
            text = _translate_set(text)
        elif text in ("(", "["):
            raise ValueError(f"unsupported or unclosed {text} at position {token.start()}")
        size += len(token[0])
        if kind == "close" and group_starts:
            repeatable = size - group_starts.pop()
        elif kind not in ("repeat", "flags"):
            repeatable = len(token[0])
        if size > MAX_SIZE:
            raise ValueError("its repeats are too large")
        pieces.append(respelled.get(text, text))
    return "".join(pieces), size


def _translate_set(text: str) -> str:
    if text in _EMPTY_SETS:
        return _EMPTY_SETS[text]
    return "[" + _SET_MEMBER.sub(lambda member: _translate_escape(member[0]), text[1:])


def _translate_escape(text: str) -> str:
    if text.startswith("\\u{"):
        return f"\\U{int(text[3:-1], 16):08x}"
    if text.startswith("\\k<"):
        return f"(?P={text[3:-1]})"
    if text.startswith("\\c") and len(text) == 3:
        return f"\\x{ord(text[2]) % 32:02x}"
    return r"\[" if text == "[" else text
