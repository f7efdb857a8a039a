"""Which dialect a path speaks, and which one a reply looks like."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass

from guardmw.dialects import DIALECTS, find_dialect
from guardmw.dialects.base import Dialect

_STANDARD = {
    "/chat/completions": "chat",
    "/completions": "completions",
    "/responses": "responses",
    "/messages": "messages",
    "/publishers/anthropic/models/*:rawpredict": "messages",
    "/publishers/anthropic/models/*:streamrawpredict": "messages",
    "/publishers/anthropic/models/count-tokens:rawpredict": "off",
    ":generatecontent": "gemini",
    ":streamgeneratecontent": "gemini",
    "/interactions": "interactions",
    "/api/chat": "ollama",
    "/api/generate": "ollama-generate",
}
# APIs that have no dialect, by what their replies begin with.
_OTHER_APIS = {
    "Bedrock's Converse": re.compile(rb'"output": ?\{\s*"message": ?\{'),
    "Cohere's chat": re.compile(rb'"type": ?"message-start"|"finish_reason": ?"(?:COMPLETE|TOOL_CALL)"'),
}
BEDROCK_STREAM = "application/vnd.amazon.eventstream"
_WILDCARD = re.compile(r"(\{\w+(?::\w+)?\}|\*+)")
_PAST_THE_PATH = re.compile(r"[#?;\x00-\x1f]")
SIGNATURE_BYTES = 4096  # at the start of a reply
_MATCHED_CHARACTERS = 512  # at the end of a path; this bounds what wildcards can cost


@dataclass(frozen=True)
class Route:
    """An entry of ROUTES. It has no dialect if it is switched off."""

    pattern: re.Pattern[str]
    dialect: Dialect | None


def compile_route(route: str) -> re.Pattern[str]:
    """`{name}` stands for one segment; `*` and `{name:path}`, for any text. Raises ValueError."""
    pattern = ""
    for position, piece in enumerate(_WILDCARD.split(route)):
        if position % 2:
            pattern += ".*" if piece.endswith(("*", ":path}")) else "[^/]+"
        elif re.search(r"[{}?#\s]", piece):
            raise ValueError(f"{route} can never match: expected a path, with {{name}} or * for what varies")
        else:
            pattern += re.escape(piece)
    return re.compile(rf"{pattern or '^'}\Z", re.DOTALL)


class Routes:
    """Matches the end of a path, so that any prefix or mount works. The most literal text wins."""

    def __init__(self, changes: Iterable[tuple[str, str]] = ()) -> None:
        names = _STANDARD | {route.rstrip("/").lower(): name for route, name in changes}
        ordered = sorted(names, key=lambda route: len(_WILDCARD.sub("", route)))[::-1]
        self._routes = [Route(compile_route(route), find_dialect(names[route])) for route in ordered]

    def match(self, path: str) -> Route | None:
        # Some server behind us would read `/responses#x`, `/responses%0A` or `/responses/.` as `/responses`.
        tidy = posixpath.normpath(_PAST_THE_PATH.split(path, 1)[0].rstrip() or "/")
        route = self._find(tidy)
        return route if (route and route.dialect) or tidy == path else self._find(path) or route

    def _find(self, path: str) -> Route | None:
        end = path.rstrip("/")[-_MATCHED_CHARACTERS:].lower()
        for route in self._routes:
            if route.pattern.search(end):
                return route
        return None


def is_below_a_route(path: str) -> bool:
    """Such as `/v1/responses/ID/cancel`, which only tells of a reply that was made earlier."""
    return any(f"{route}/" in path for route in _STANDARD if not route.startswith("/api/"))


def identify_reply(head: bytes) -> str | None:
    """The name of the dialect that a reply with these first bytes seems to speak."""
    signatures = ((name, dialect.signature) for name, dialect in DIALECTS.items())
    return next((name for name, signature in signatures if signature and signature.search(head)), None)


def identify_other_api(head: bytes) -> str | None:
    return next((name for name, signature in _OTHER_APIS.items() if signature.search(head)), None)
