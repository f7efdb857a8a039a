"""Which dialect a path speaks."""

from collections.abc import Iterable

from guardmw.dialects import DIALECTS
from guardmw.dialects.codec import Dialect

_STANDARD = {
    "/chat/completions": "chat",
    "/completions": "completions",
    "/responses": "responses",
    "/messages": "messages",
}


class Routes:
    """Matches the end of a path, so that any prefix or mount works. The longest match wins."""

    def __init__(self, changes: Iterable[tuple[str, str]] = ()) -> None:
        names = _STANDARD | {suffix.rstrip("/").lower(): name for suffix, name in changes}
        self._suffixes = [(suffix, DIALECTS.get(names[suffix])) for suffix in sorted(names, key=len)[::-1]]

    def match(self, path: str) -> Dialect | None:
        path = path.rstrip("/").lower()
        for suffix, dialect in self._suffixes:
            if path.endswith(suffix) if suffix else not path:
                return dialect
        return None
