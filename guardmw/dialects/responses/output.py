"""Builds the output items of a Responses reply."""

from guardmw.buffer import TextBuffer
from guardmw.dialects.base import new_id
from guardmw.dialects.blocks.builder import Builder
from guardmw.dialects.blocks.reader import Part, block_of
from guardmw.dialects.responses.items import (
    CALL_TYPES,
    CONTENT_TYPES,
    ITEM_ADDED,
    ITEM_DONE,
    PART_ADDED,
    PART_DONE,
    REASONING_DELTAS,
    TEXT_DELTA,
    AppItem,
)
from guardmw.dialects.responses.shown import ShownContent, ShownItem
from guardmw.events import RECORD_BYTES, Call, CallDelta, Event, ReasoningDelta
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_index, as_object, as_text

# The SDK's types for these items have no status `incomplete`.
_CUT_STATUS = {
    "image_generation_call": "failed",
    "apply_patch_call": "in_progress",
    "apply_patch_call_output": "failed",
}


def _own_content(item: JSON, content: JSON) -> AppItem:
    """Stands in for the app's content, where text or reasoning has none to go in."""
    parent = AppItem({}, is_text=True, body={**item, "status": "in_progress", "content": []})
    return AppItem({}, is_text=True, body=content, parent=parent)


# Every reply shares these two, so nothing may change them.
_OWN_TEXT = _own_content({"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []})
_OWN_REASONING = _own_content({"type": "reasoning", "summary": []}, {"type": "reasoning_text", "text": ""})


def _has(data: JSON, members: JSON) -> bool:
    return members.items() <= data.items()


class ItemBuilder(Builder):
    """Numbers the client's items without gaps, and keeps their text for the events that repeat it."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.items: list[ShownItem] = []
        self._shown: dict[AppItem | Call, ShownItem] = {}  # the latest item that the client saw for each
        self._own: ShownItem | None = None  # prose that we opened, and close when anything else opens
        self._earlier_ids: set[str] = set()  # of the items of failed attempts
        self._message: ShownItem | None = None  # the latest

    def keep_delta(self, part: Part) -> bool:
        """Keep the text of a delta to open content or reasoning. False if `part` cannot go out as it is."""
        app_item, event = part.block, part.event
        if part.kind == TEXT_DELTA and event:
            item = self._shown.get(app_item.parent)
            content = item and item.contents.get(app_item)
            if content and content.open and (not self.rewriting or _has(part.data, content.address)):
                self.held_bytes += content.text.write(part.data["delta"])
                return True
        elif isinstance(event, ReasoningDelta) and (item := self._shown.get(app_item)):
            if self.rewriting and not _has(part.data, item.address):
                return False
            self._keep_reasoning(item, part, event.text)
            return True
        return False

    def forward_to_item(self, part: Part, event: Event | None) -> None:
        app_item: AppItem = part.block
        if app_item.parent:
            self._forward_to_content(part, app_item, app_item.parent)
            return
        item = self._shown.get(app_item.call or app_item)
        if app_item.call and item is None:
            app_item.held_parts.append(part)
        elif part.kind == ITEM_ADDED:
            self._open_item(app_item, part)
        elif part.kind == ITEM_DONE:
            if item and item.open:
                self.close_item(item, part=part)
        elif part.kind:
            item = item or self._open_item(app_item)
            changes: JSON = item.address if "item_id" in part.data else {"output_index": item.index}
            if isinstance(event, ReasoningDelta):
                self._keep_reasoning(item, part, event.text)
                changes["delta"] = event.text
            elif isinstance(run := part.data.get("delta"), TextBuffer):
                changes["delta"] = run.read()
            elif item.app_item.type == "reasoning" and item.open:
                self._follow_reasoning(item, part)
            self.pass_on(part, changes)

    def _forward_to_content(self, part: Part, app_item: AppItem, parent: AppItem) -> None:
        kind = part.kind
        if kind == PART_ADDED:
            self._open_content(app_item, parent, part)
        elif not kind.endswith(".done"):
            content = self._content_for(app_item)
            if kind.endswith(".delta"):
                self._keep(content, as_text(part.data.get("delta")))
            else:
                content.annotations.append(part.data.get("annotation"))
            self.pass_on(part, dict(content.address))
        elif (item := self._shown.get(parent)) and (shown := item.contents.get(app_item)) and shown.open:
            if kind == PART_DONE:
                self._close_content(shown, part)
            else:
                self._close_text(shown, part)

    def _keep(self, content: ShownContent, text: str) -> None:
        self.held_bytes += content.text.write(text)

    def _keep_reasoning(self, item: ShownItem, part: Part, text: str) -> None:
        """The app's reasoning is kept only to repeat it in an ending of ours."""
        if item.app_item.type == "reasoning" and item.open:
            kind = REASONING_DELTAS[part.kind]
            key = kind, as_index(part.data.get(f"{CONTENT_TYPES[kind][2]}_index"))
            if key not in item.contents:
                self.held_bytes += RECORD_BYTES
                item.contents[key] = ShownContent({"type": kind}, {}, open=False)
            self._keep(item.contents[key], text)

    def _follow_reasoning(self, item: ShownItem, part: Part) -> None:
        """Note which of its content is open, for an ending of ours to close."""
        index = as_index(part.data.get("content_index"))
        key = "reasoning_text", index
        if part.kind == PART_ADDED:
            self.held_bytes += RECORD_BYTES
            address = {**item.address, "content_index": index}
            item.contents[key] = ShownContent({"type": "reasoning_text", "text": ""}, address)
        elif content := item.contents.get(key):
            content.text_done |= part.kind == "response.reasoning_text.done"
            content.open &= part.kind != PART_DONE

    def write_text(self, text: str, like: Part | None) -> None:
        content = self._content_for(like.block if like else _OWN_TEXT)
        self._keep(content, text)
        changes = {**content.address, "delta": text, "logprobs": []}
        self.pass_on(Part(TEXT_DELTA, like.data if like else {}), changes)

    def write_reasoning(self, text: str) -> None:
        self._interrupt_message()
        content = self._content_for(_OWN_REASONING)
        self._keep(content, text)
        self.emit("response.reasoning_text.delta", **content.address, delta=text)

    def write_call(self, delta: CallDelta) -> None:
        call = delta.call
        kind = "custom_tool_call" if call.free_text else "function_call"
        app_item = block_of(call, AppItem) or AppItem({}, body={"type": kind, "status": "in_progress"})
        withheld = block_of(call.stands_in_for, AppItem)
        if withheld and withheld.type == kind:  # OpenAI ties a reasoning item to the id of the next item
            app_item.body["id"] = withheld.body.get("id")
        if app_item.type not in CALL_TYPES:
            if delta.last:  # it has no arguments to follow, so it goes out whole or not at all
                self._close_call(self._open_call(call, app_item, app_item.body), {})
            return
        stem, key = CALL_TYPES[app_item.type]
        checked = {"name": call.tool, **({"namespace": call.namespace} if call.namespace else {})}
        if delta.first:
            if call.is_from_text:
                self._interrupt_message()
            known = {name: value for name, value in app_item.body.items() if value is not None}
            members = {"call_id": self.request.id_for(call), **checked, key: ""}
            self._open_call(call, app_item, {**(app_item.final or {}), **known, **members})
        item = self._shown[call]
        if delta.arguments:
            self.held_bytes += item.arguments.write(delta.arguments)
            part = Part(f"{stem}.delta", app_item.delta_members.take())
            self.pass_on(part, {**item.address, "delta": delta.arguments})
        if delta.last:
            arguments, item.arguments = item.arguments.read(), TextBuffer()
            name = {"name": call.tool} if app_item.type == "function_call" else {}
            part = Part(f"{stem}.done", app_item.latest.pop(f"{stem}.done", {}))
            self.pass_on(part, {**item.address, **name, key: arguments})
            self._close_call(item, {"call_id": item.body["call_id"], **checked, key: arguments})

    def _open_call(self, call: Call, app_item: AppItem, body: JSON) -> ShownItem:
        if not body.get("id") and (self.request.stream or call.is_from_text):
            body = {**body, "id": new_id("fc_")}
        if body.get("status") and app_item.type in CALL_TYPES:
            body = {**body, "status": "in_progress"}
        self._shown[call] = item = self._begin(app_item, Part(ITEM_ADDED, app_item.opening), body)
        for part in app_item.held_parts:
            self.forward_to_item(part, None)
        return item

    def _close_call(self, item: ShownItem, checked: JSON) -> None:
        """The app's closing item may change any member but those that the guard has `checked`."""
        app_item, body = item.app_item, item.body
        status = {"status": "completed"} if body.get("status") else {}
        known: JSON = {key: body[key] for key in ("id", "name", "server_label") if key in body}
        item.body, item.open = {**body, **status, **(app_item.final or {}), **known, **checked}, False
        closing = Part(ITEM_DONE, app_item.latest.pop(ITEM_DONE, {}))
        self.pass_on(closing, {"output_index": item.index, "item": item.body})

    def close_items(self, status: str) -> None:
        for item in self.items:
            if item.open and item.app_item.type in ("message", "reasoning") and not self.ended:
                self.close_item(item, status)
            elif item.open:  # `output_item.done` would tell clients that the tool has run
                item.body = {**item.body, "status": _CUT_STATUS.get(item.app_item.type, "incomplete")}

    def start_over(self, usage: JSON) -> None:
        self.close_items("completed")
        self._earlier_ids = {id for item in self.items if (id := as_text(item.body.get("id")))}

    def _interrupt_message(self) -> None:
        if self._message and self._message.open:
            self.close_item(self._message)

    def _open_item(self, app_item: AppItem, part: Part | None = None) -> ShownItem:
        body = app_item.body
        if app_item.is_text:
            body = {**body, "content": []}
            if app_item in self._shown or not (body.get("id") or (part and not self.request.stream)):
                body["id"] = new_id("rs_" if app_item.type == "reasoning" else "msg_")
        self._shown[app_item] = item = self._begin(app_item, part or Part(ITEM_ADDED, app_item.opening), body)
        if app_item.type == "message":
            self._message = item
        if part is None:
            self._own = item
        return item

    def _begin(self, app_item: AppItem, part: Part, body: JSON) -> ShownItem:
        if self._own and self._own.open:
            self.close_item(self._own)
        if (id := as_text(body.get("id"))) in self._earlier_ids:
            body = {**body, "id": new_id(id.partition("_")[0] + "_")}
        item = ShownItem(app_item, self.next_index(part.data.get("output_index")), body)
        self.items.append(item)
        self.held_bytes += RECORD_BYTES
        self.pass_on(part, {"output_index": item.index, "item": body})
        return item

    def _content_for(self, app_item: AppItem) -> ShownContent:
        """Text that goes on after a call gets a new item."""
        assert app_item.parent
        item = self._shown.get(app_item.parent)
        content = item.contents.get(app_item) if item else None
        return content if content and content.open else self._open_content(app_item, app_item.parent)

    def _open_content(self, app_item: AppItem, parent: AppItem, part: Part | None = None) -> ShownContent:
        item = self._shown.get(parent)
        body = app_item.body
        if app_item.is_text:
            stale = ("logprobs", "annotations") if item and app_item in item.contents else ("logprobs",)
            body = {**body, "text": "", **{key: [] for key in stale if body.get(key)}}
        if item and item.open and app_item in item.contents:
            self.close_item(item)
        if not (item and item.open):
            item = self._open_item(parent)
        content = ShownContent(body, {**item.address, "content_index": len(item.contents)})
        item.contents[app_item] = content
        self.pass_on(part or Part(PART_ADDED, app_item.opening), {**content.address, "part": body})
        return content

    def _close_text(self, content: ShownContent, part: Part | None = None) -> None:
        if content.text_done or content.type not in CONTENT_TYPES:
            return
        content.text_done = True
        stem, key, _ = CONTENT_TYPES[content.type]
        part = part or Part(f"{stem}.done", {})
        if content.type != "output_text" and not content.text.size:  # a refusal that came whole
            content.body = {**content.body, key: part.data.get(key) or content.body.get(key) or ""}
        changes = {**content.address, key: content.render()[key]}
        if content.type == "output_text" and changes[key] != part.data.get(key):
            changes["logprobs"] = []
        self.pass_on(part, changes)

    def _close_content(self, content: ShownContent, part: Part | None = None) -> None:
        if part:
            content.adopt(as_object(part.data.get("part")))
        self._close_text(content)
        content.open = False
        self.pass_on(part or Part(PART_DONE, {}), {**content.address, "part": content.render()})

    def close_item(self, item: ShownItem, status: str = "completed", part: Part | None = None) -> None:
        for content in item.contents.values():
            if content.open:
                self._close_content(content)
        if part:
            item.adopt(part.data["item"])
        elif item.body.get("status") or status != "completed":
            item.body = {**item.body, "status": status}
        item.open = False
        self.pass_on(part or Part(ITEM_DONE, {}), {"output_index": item.index, "item": item.render()})
