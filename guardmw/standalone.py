"""The parsers and the token counter, for programs that have no ASGI app."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, cast

from guardmw import tokens
from guardmw.dialects.body import Body
from guardmw.dialects.jsonio import dumps
from guardmw.dialects.prompts import request_texts
from guardmw.dialects.tools import read_tools
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import ParserEvent
from guardmw.parsers.registry import find_format
from guardmw.parts import Schemas
from guardmw.settings import Settings


class BuiltInParser(Protocol):
    """What `create_parser` returns: a `FormatParser` that reports only the public events."""

    def feed(self, text: str, /) -> list[ParserEvent]: ...

    def close(self, cut: bool = False) -> list[ParserEvent]: ...


def create_parser(
    format: str,
    tools: Iterable[Mapping[str, Any]] = (),
    *,
    reasoning: str = "keep",
    starts_in_reasoning: bool = False,
) -> BuiltInParser:
    """A built-in parser for one reply, with `feed(text)` and `close(cut=False)`, which return events.

    `tools` is a request's list of tools, in any dialect. The rest are as the settings of those names.
    """
    settings = Settings(reasoning=reasoning, starts_in_reasoning=starts_in_reasoning)
    parser = FormatParser(
        find_format(format),
        Schemas(read_tools(Body(dumps({"tools": list(tools)}), ("tools",)))),
        split_reasoning=settings.reasoning == "split",
        starts_in_reasoning=settings.starts_in_reasoning,
    )
    return cast(BuiltInParser, parser)  # without `measured`, it returns no `CallStats`


def count_tokens(
    prompt: str | Iterable[str] | Mapping[str, Any],
    tokenizer: tokens.TokenizerSpec,
    *,
    limit: int | None = None,
) -> int:
    """Count the tokens of a text, of several texts, or of a request body as MAX_PROMPT_TOKENS does.

    `tokenizer` is as the setting of that name. It is loaded once, and `ValueError` says why if it cannot
    be. With `limit`, counting stops early, so a result above the limit is only a lower bound.
    """
    texts = request_texts(prompt) if isinstance(prompt, Mapping) else prompt
    return tokens.count_tokens(texts, tokenizer, limit=limit)
