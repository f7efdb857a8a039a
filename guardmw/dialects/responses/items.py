"""The app's output items: their kinds, and telling which one an event is about."""

from collections import deque
from collections.abc import Iterator
from zlib import crc32

from msgspec import field

from guardmw.dialects.blocks.reader import Block
from guardmw.dialects.body import RequestBody
from guardmw.dialects.kept import DeltaMembers
from guardmw.dialects.tools import BUILT_IN_TOOLS, ToolReader, declarations
from guardmw.wire.jsonio import JSON, as_index, as_object, as_text

ITEM_ADDED, ITEM_DONE = "response.output_item.added", "response.output_item.done"
PART_ADDED, PART_DONE = "response.content_part.added", "response.content_part.done"
TEXT_DELTA, TEXT_DONE = "response.output_text.delta", "response.output_text.done"
SNAPSHOTS = frozenset({"response.created", "response.queued", "response.in_progress"})
TERMINALS = frozenset({"response.completed", "response.incomplete", "response.failed"})

# For each type of call that has arguments: the stem of its events' types, and the member that holds them.
# Any other call is for a built-in tool, and the whole item is its input.
CALL_TYPES = {
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}

# The same for each type of content, with the list of its item that it goes in.
CONTENT_TYPES = {
    "output_text": ("response.output_text", "text", "content"),
    "refusal": ("response.refusal", "refusal", "content"),
    "reasoning_text": ("response.reasoning_text", "text", "content"),
    "summary_text": ("response.reasoning_summary_text", "text", "summary"),
}
REASONING_DELTAS = {f"{CONTENT_TYPES[kind][0]}.delta": kind for kind in ("reasoning_text", "summary_text")}

TOOL_ITEMS = ("additional_tools", "tool_search_output", "configuration_update")


def read_item_tools(item: RequestBody, tools: ToolReader) -> None:
    """Read the tools that an item declares. An update has them in `add` or `replace`."""
    if item.text("type") in TOOL_ITEMS:
        tools.read_list(item, "tools")
        if update := item.child("tools"):
            tools.read_list(update, "add")
            tools.read_list(update, "replace")


def only_declarations(item: RequestBody) -> JSON:
    """Of one of the `TOOL_ITEMS`."""
    update = item.child("tools")
    tools = {name: declarations(update, name) for name in ("add", "replace")} if update else None
    return {"type": item.text("type"), "tools": tools or declarations(item, "tools")}


def is_snapshot(kind: str, data: JSON) -> bool:
    """Whether an event other than the last has a copy of the response, as `response.created` does."""
    return kind in SNAPSHOTS or (kind not in TERMINALS and "output" in as_object(data.get("response")))


def is_call(item: JSON) -> bool:
    """Whether the client is meant to run `item`, or to let the server run it."""
    kind = as_text(item.get("type"))
    if kind in CALL_TYPES or not kind.endswith("_call"):
        return kind in CALL_TYPES or kind == "mcp_approval_request"
    if item.get("execution") or kind == "tool_search_call":
        return item.get("execution") == "client"
    environment = item.get("environment")
    hosted = isinstance(environment, dict) and as_text(environment.get("type")).startswith("container")
    return kind.removesuffix("_call") in BUILT_IN_TOOLS and not hosted


class AppItem(Block):
    """An output item, or with a `parent` one content part of a message."""

    body: JSON = field(default_factory=dict)  # the item or part, as it opened
    type: str = ""
    final: JSON | None = None  # as it closed
    parent: "AppItem | None" = None
    children: dict[int, "AppItem"] = field(default_factory=dict)
    closed: bool = False
    latest: dict[str, JSON] = field(default_factory=dict)  # of a call: the app's last event of each type
    delta_members: DeltaMembers = field(default_factory=lambda: DeltaMembers("delta"))  # of a call
    streamed: int = 0  # characters of its text or arguments that came in deltas
    measured: int = 0  # characters of a built-in call that the guard has been given
    _checksum: int = 0

    def __post_init__(self) -> None:
        self.type = as_text(self.body.get("type"))

    def record_delta(self, text: str) -> str:
        self.streamed += len(text)
        self._checksum = crc32(text.encode("utf-8", "surrogatepass"), self._checksum)
        return text

    def take_unseen(self, whole: str) -> str:
        """What the whole text in a closing event adds to the deltas. Nothing, if it contradicts them."""
        if len(whole) <= self.streamed:
            return ""
        told = whole[: self.streamed].encode("utf-8", "surrogatepass")
        return self.record_delta(whole[self.streamed :]) if crc32(told) == self._checksum else ""


class Items:
    """The app's items. Servers leave out indexes, change ids between events, and give all the same id."""

    def __init__(self) -> None:
        self._all: list[AppItem] = []
        self._by_id: dict[str, AppItem] = {}
        self._by_index: dict[int | None, AppItem] = {}

    def __iter__(self) -> Iterator[AppItem]:
        return iter(self._all)

    def add(self, item: AppItem, index: int | None) -> None:
        self._all.append(item)
        self._by_index[index] = item
        for key in ("call_id", "id"):
            if name := as_text(item.body.get(key)):
                self._by_id[name] = item

    def find(self, data: JSON, kind: str | None = None) -> AppItem | None:
        """The item that an event is about, if it is of type `kind`."""
        index, name = data.get("output_index"), data.get("item_id")
        found = self._by_index.get(index) if isinstance(index, int) else None
        if found is None or found.body.get("id") != name:
            index, name = as_index(index), as_text(name)
            found = self._by_id.get(name) or self._by_index.get(index)
            if found is None and index is None and not name and self._all:
                found = self._all[-1]
        return found if found and (found.type == kind or kind is None) else None

    def find_closing(self, body: JSON, index: int | None) -> AppItem | None:
        """The item that an `output_item.done` closes, or closes again."""
        placed = self._by_index.get(index)
        return self._named(body) or (
            placed if placed and not placed.closed and _alike(placed, body) else None
        )

    def pair(self, bodies: list[JSON]) -> list[AppItem | None]:
        """The item behind each of a response's. vLLM gives them new ids there, so order counts too."""
        unpaired = dict.fromkeys(self._all)
        pairs: list[AppItem | None] = []
        for body in bodies:
            named = self._named(body)
            pairs.append(named if named in unpaired else None)
            if named:
                unpaired.pop(named, None)
        by_type: dict[str, deque[AppItem]] = {}
        for item in unpaired:
            by_type.setdefault(item.type, deque()).append(item)
        for position, body in enumerate(bodies):
            candidates = by_type.get(as_text(body.get("type")))
            if pairs[position] is None and candidates and _alike(candidates[0], body):
                pairs[position] = candidates.popleft()
        return pairs

    def _named(self, body: JSON) -> AppItem | None:
        call_id = body.get("call_id")
        for key in ("call_id", "id"):
            item = self._by_id.get(as_text(body.get(key)))
            if item and _alike(item, body) and item.body.get("call_id") in (call_id, None, ""):
                return item
        return None


def _alike(item: AppItem, body: JSON) -> bool:
    return item.type == body.get("type") and bool(item.call) == is_call(body)
