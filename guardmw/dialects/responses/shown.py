"""Output items as the client has seen them. Closing events are built from these, never from the app's."""

from msgspec import Struct, field

from guardmw.buffer import TextBuffer
from guardmw.dialects.responses.items import CONTENT_TYPES, AppItem
from guardmw.wire.jsonio import JSON, as_objects, as_text


class ShownContent(Struct, eq=False):
    """A content part, or a part of a summary, with the text that the client has had of it."""

    body: JSON
    address: JSON  # the members that point an event at it
    text: TextBuffer = field(default_factory=TextBuffer)
    annotations: list[object] = []  # from events of their own
    open: bool = True
    text_done: bool = False
    type: str = ""

    def __post_init__(self) -> None:
        self.type = as_text(self.body.get("type"))

    def render(self) -> JSON:
        body = self.body
        if self.annotations:
            body = {**body, "annotations": [*as_objects(body.get("annotations")), *self.annotations]}
        if self.type == "output_text" or (self.type in CONTENT_TYPES and self.text.size):
            return {**body, CONTENT_TYPES[self.type][1]: self.text.read()}
        return body

    def adopt(self, closing: JSON) -> None:
        """Take the members of the app's closing part, except those that describe other text than ours."""
        if closing.get("type") != self.type:
            return
        if self.type == "output_text" and closing.get("text") != self.text.read():
            closing = {key: value for key, value in closing.items() if key not in ("annotations", "logprobs")}
        if "annotations" in closing:
            self.annotations = []
        self.body = {**self.body, **closing}
        if self.type == "output_text":
            self.body["text"] = ""  # one copy is enough


class ShownItem(Struct, eq=False):
    """An output item. Text that goes on after a call makes several of these of one `app_item`."""

    app_item: AppItem
    index: int
    body: JSON
    contents: dict[object, ShownContent] = {}  # by whatever they stand for
    arguments: TextBuffer = field(default_factory=TextBuffer)
    open: bool = True
    closed_by_app: bool = False

    @property
    def address(self) -> JSON:
        return {"item_id": self.body.get("id"), "output_index": self.index}

    def render(self) -> JSON:
        groups: dict[str, list[JSON]] = {}
        for content in self.contents.values():
            groups.setdefault("summary" if content.type == "summary_text" else "content", []).append(
                content.render()
            )
        return {**self.body, **groups}

    def adopt(self, closing: JSON) -> None:
        """Take the members of the app's closing item, except for its id and a message's content."""
        self.closed_by_app = True
        kept = ("id", "content") if self.app_item.is_text else ("id",)
        self.body = {**self.body, **closing, **{key: self.body[key] for key in kept if key in self.body}}
        if not self.app_item.is_text:
            self.contents.clear()
