"""The app's output items: their kinds, and telling which one an event is about."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from zlib import crc32

from guardmw.dialects.blocks.reader import JSON, Block, as_index
from guardmw.dialects.jsonio import as_text

ITEM_ADDED, ITEM_DONE = "response.output_item.added", "response.output_item.done"
PART_ADDED, PART_DONE = "response.content_part.added", "response.content_part.done"
TEXT_DELTA, TEXT_DONE = "response.output_text.delta", "response.output_text.done"

# For each type of call that has arguments: the stem of its events, and the member that holds them.
CARRIERS = {
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}

# The same for each type of content, with the list of its item that it goes in.
CONTENTS = {
    "output_text": ("response.output_text", "text", "content"),
    "refusal": ("response.refusal", "refusal", "content"),
    "reasoning_text": ("response.reasoning_text", "text", "content"),
    "summary_text": ("response.reasoning_summary_text", "text", "summary"),
}

# Tools without a name that the client runs, by type, and the name that limits and policy know them by.
BUILT_IN_TOOLS = {
    "computer_use_preview": "computer",
    **{name: name for name in ("computer", "shell", "local_shell", "apply_patch", "tool_search")},
}


def is_call(item: JSON) -> bool:
    """Whether the client is meant to run `item`."""
    kind = as_text(item.get("type"))
    if kind in CARRIERS or not kind.endswith("_call"):
        return kind in CARRIERS
    if item.get("execution") or kind == "tool_search_call":
        return item.get("execution") == "client"
    environment = item.get("environment")
    hosted = isinstance(environment, dict) and as_text(environment.get("type")).startswith("container")
    return kind.removesuffix("_call") in BUILT_IN_TOOLS and not hosted


def _checksum(text: str, start: int = 0) -> int:
    return crc32(text.encode("utf-8", "surrogatepass"), start)


@dataclass(eq=False, slots=True)
class Source(Block):
    """An output item, or with a `parent` one content part of a message."""

    body: JSON = field(default_factory=dict)  # the item or part, as it opened
    final: JSON | None = None  # as it closed
    parent: "Source | None" = None
    children: dict[int, "Source"] = field(default_factory=dict)
    closed: bool = False
    streamed: int = 0  # characters of its text or arguments
    _checksum: int = 0

    @property
    def type(self) -> str:
        return as_text(self.body.get("type"))

    def count(self, text: str) -> str:
        self.streamed += len(text)
        self._checksum = _checksum(text, self._checksum)
        return text

    def news_in(self, whole: str) -> str:
        """What a closing event adds to the deltas. Nothing, if it tells another story than they did."""
        if len(whole) <= self.streamed or _checksum(whole[: self.streamed]) != self._checksum:
            return ""
        return self.count(whole[self.streamed :])


class Items:
    """Servers leave out indexes, change ids between events, and give all their items the same id."""

    def __init__(self) -> None:
        self._all: list[Source] = []
        self._by_id: dict[str, Source] = {}
        self._by_index: dict[int | None, Source] = {}

    def __iter__(self) -> Iterator[Source]:
        return iter(self._all)

    def add(self, source: Source, index: int | None) -> None:
        self._all.append(source)
        self._by_index[index] = source
        for key in ("call_id", "id"):
            if name := as_text(source.body.get(key)):
                self._by_id[name] = source

    def find(self, data: JSON, kind: str | None = None) -> Source | None:
        """The item that an event is about, if it is of type `kind`."""
        index, name = as_index(data.get("output_index")), as_text(data.get("item_id"))
        found = self._by_index.get(index)
        if not (found and index is not None and found.body.get("id") == name):
            found = self._by_id.get(name) or found
        if found is None and index is None and not name and self._all:
            found = self._all[-1]
        return found if found and kind in (None, found.type) else None

    def find_closing(self, item: JSON, index: int | None) -> Source | None:
        """The item that an `output_item.done` closes, or closes again."""
        placed = self._by_index.get(index)
        return self._named(item) or (
            placed if placed and not placed.closed and _alike(placed, item) else None
        )

    def pair(self, items: list[JSON]) -> list[Source | None]:
        """The item behind each of a response's. vLLM gives them new ids there, so order counts too."""
        unpaired = dict.fromkeys(self._all)
        pairs: list[Source | None] = []
        for item in items:
            named = self._named(item)
            pairs.append(named if named in unpaired else None)
            if named:
                unpaired.pop(named, None)
        by_type: dict[str, list[Source]] = {}
        for source in unpaired:
            by_type.setdefault(source.type, []).append(source)
        for position, item in enumerate(items):
            candidates = by_type.get(as_text(item.get("type")), [])
            if pairs[position] is None and candidates and _alike(candidates[0], item):
                pairs[position] = candidates.pop(0)
        return pairs

    def _named(self, item: JSON) -> Source | None:
        call_id = item.get("call_id")
        for key in ("call_id", "id"):
            source = self._by_id.get(as_text(item.get(key)))
            if source and _alike(source, item) and source.body.get("call_id") in (call_id, None, ""):
                return source
        return None


def _alike(source: Source, item: JSON) -> bool:
    return source.type == item.get("type") and bool(source.call) == is_call(item)
