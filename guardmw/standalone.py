"""The parsers and the token counter, for programs that have no ASGI app."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, cast

from guardmw import tokens
from guardmw.dialects import DIALECTS, read_any_tools
from guardmw.dialects.completions import count_ids
from guardmw.dialects.prompts import message_texts, tool_texts
from guardmw.parsers.engine import FormatParser
from guardmw.parsers.events import ParserEvent
from guardmw.parsers.repair.parser import RepairingParser
from guardmw.request import ToolSchemas
from guardmw.settings import Settings
from guardmw.settings.formats import load_format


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
    repair: Any = "off",
) -> BuiltInParser:
    """A built-in parser for one reply, with `feed(text)` and `close(cut=False)`, which return events.

    `tools` is a request's list of tools, in any dialect. The rest are as the settings of those names.
    """
    settings = Settings(reasoning=reasoning, starts_in_reasoning=starts_in_reasoning, repair=repair)
    schemas = ToolSchemas(read_any_tools(list(tools)))
    parser = FormatParser(
        load_format(format),
        schemas,
        split_reasoning=settings.reasoning == "split",
        starts_in_reasoning=settings.starts_in_reasoning,
        measured=bool(settings.repair),
        repair=settings.repair,
    )
    if settings.repair:
        return RepairingParser(parser, schemas, settings.repair)
    return cast(BuiltInParser, parser)  # without `measured`, it returns only those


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
    loaded = tokens.load_tokenizer(tokenizer)
    if not isinstance(prompt, Mapping):
        return tokens.count_until(loaded, [prompt] if isinstance(prompt, str) else prompt, limit)
    ids = count_ids(items) if isinstance(items := prompt.get("prompt"), list | tuple) else 0
    return ids + tokens.count_until(loaded, _request_texts(prompt), limit)


def _request_texts(request: Mapping[str, Any]) -> Iterator[str]:
    """The texts of a decoded request of any dialect."""
    prompts = dict.fromkeys(member for dialect in DIALECTS.values() for member in dialect.prompt_members)
    tools = dict.fromkeys(member for dialect in DIALECTS.values() for member in dialect.tool_members)
    if all(request.get(member) is None for member in prompts):
        raise ValueError("a request has messages, input or prompt, and this has none of them")
    yield from message_texts(request.get(member) for member in prompts)
    for declared in filter(None, map(request.get, tools)):
        yield from tool_texts([declared] if isinstance(declared, Mapping) else declared)
