"""Output items as the client has seen them. Closing events are built from these, never from the app's."""

from dataclasses import dataclass, field

from guardmw.buffer import TextBuffer
from guardmw.dialects.blocks.reader import JSON
from guardmw.dialects.jsonio import as_text
from guardmw.dialects.responses.items import CONTENTS, Source


@dataclass(eq=False, slots=True)
class ShownPart:
    body: JSON
    address: JSON  # the members that point an event at it
    text: TextBuffer = field(default_factory=TextBuffer)
    open: bool = True
    text_done: bool = False

    @property
    def type(self) -> str:
        return as_text(self.body.get("type"))

    def render(self) -> JSON:
        if self.type == "output_text" or (self.type in CONTENTS and self.text.size):
            return {**self.body, CONTENTS[self.type][1]: self.text.read()}
        return self.body

    def adopt(self, closing: JSON) -> None:
        """Take the members of the app's closing part, except those that describe other text than ours."""
        if closing.get("type") != self.type:
            return
        if self.type == "output_text" and closing.get("text") != self.text.read():
            closing = {key: value for key, value in closing.items() if key not in ("annotations", "logprobs")}
        self.body = {**self.body, **closing}
        if self.type == "output_text":
            self.body["text"] = ""  # one copy is enough


@dataclass(eq=False, slots=True)
class ShownItem:
    source: Source
    index: int
    body: JSON
    parts: dict[object, ShownPart] = field(default_factory=dict)  # by whatever they stand for
    arguments: TextBuffer = field(default_factory=TextBuffer)
    open: bool = True
    closed_by_app: bool = False

    @property
    def address(self) -> JSON:
        return {"item_id": self.body.get("id"), "output_index": self.index}

    def render(self) -> JSON:
        groups: dict[str, list[JSON]] = {}
        for part in self.parts.values():
            groups.setdefault("summary" if part.type == "summary_text" else "content", []).append(
                part.render()
            )
        return {**self.body, **groups}

    def adopt(self, closing: JSON) -> None:
        """Take the members of the app's closing item, except for its id and a message's content."""
        self.closed_by_app = True
        kept = ("id", "content") if self.source.is_text else ("id",)
        self.body = {**self.body, **closing, **{key: self.body[key] for key in kept if key in self.body}}
        if not self.source.is_text:
            self.parts.clear()
