"""Writes the output items of a Responses reply."""

from guardmw.buffer import TextBuffer, utf8_size
from guardmw.dialects.blocks.reader import JSON, Event, Reader, as_index
from guardmw.dialects.blocks.writer import Writer
from guardmw.dialects.codec import new_id
from guardmw.dialects.jsonio import as_object, as_objects, as_text
from guardmw.dialects.responses.items import (
    CARRIERS,
    CONTENTS,
    ITEM_ADDED,
    ITEM_DONE,
    PART_ADDED,
    PART_DONE,
    TEXT_DELTA,
    Source,
)
from guardmw.dialects.responses.reader import THOUGHT_DELTAS
from guardmw.dialects.responses.shown import ShownItem, ShownPart
from guardmw.parts import RECORD_BYTES, Call, Output, Release, Request, Thought


def _own_part(item: JSON, part: JSON) -> Source:
    parent = Source({}, is_text=True, body={**item, "status": "in_progress", "content": []})
    return Source({}, is_text=True, body=part, parent=parent)


class ItemWriter(Writer):
    def __init__(self, request: Request, reader: Reader) -> None:
        super().__init__(request, reader)
        self.items: list[ShownItem] = []
        self._shown: dict[Source | Call, ShownItem] = {}  # the latest item that the client saw for each
        self._own: ShownItem | None = None  # prose that we opened, and close when anything else opens
        self._message: ShownItem | None = None  # the latest
        self._text = _own_part(
            {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}
        )
        self._reasoning = _own_part(
            {"type": "reasoning", "summary": []}, {"type": "reasoning_text", "text": ""}
        )

    def forward_to_item(self, event: Event, output: Output | None) -> None:
        source: Source = event.block
        if source.parent:
            self._forward_to_part(event, source, source.parent)
            return
        item = self._shown.get(source.call or source)
        if source.call and item is None:
            source.waiting.append(event)
        elif event.kind == ITEM_ADDED:
            self._open_item(source, event)
        elif event.kind == ITEM_DONE:
            if item and item.open:
                self.close_item(item, event=event)
        elif event.kind:
            item = item or self._open_item(source)
            changes = {
                key: value for key, value in item.address.items() if key in (*event.data, "output_index")
            }
            if isinstance(output, Thought):
                self._keep_thought(item, event, output.text)
                changes["delta"] = output.text
            elif item.source.type == "reasoning" and item.open:
                self._follow_reasoning(item, event)
            self.pass_on(event, changes)

    def _forward_to_part(self, event: Event, source: Source, parent: Source) -> None:
        kind = event.kind
        if kind == PART_ADDED:
            self._open_part(source, parent, event)
        elif not kind.endswith(".done"):
            part = self._part_for(source)
            if kind.endswith(".delta"):
                self._keep(part, as_text(event.data.get("delta")))
            else:
                annotations = [*as_objects(part.body.get("annotations")), event.data.get("annotation")]
                part.body = {**part.body, "annotations": annotations}
            self.pass_on(event, part.address)
        elif (item := self._shown.get(parent)) and (shown := item.parts.get(source)) and shown.open:
            if kind == PART_DONE:
                self._close_part(shown, event)
            else:
                self._close_text(shown, event)

    def _keep(self, part: ShownPart, text: str) -> None:
        part.text.write(text)
        self.held += utf8_size(text)

    def _keep_thought(self, item: ShownItem, event: Event, text: str) -> None:
        """The app's reasoning is kept only to tell it again in an ending of ours."""
        if item.source.type == "reasoning" and item.open:
            kind = THOUGHT_DELTAS[event.kind]
            key = kind, as_index(event.data.get(f"{CONTENTS[kind][2]}_index"))
            if key not in item.parts:
                self.held += RECORD_BYTES
                item.parts[key] = ShownPart({"type": kind}, {}, open=False)
            self._keep(item.parts[key], text)

    def _follow_reasoning(self, item: ShownItem, event: Event) -> None:
        """Note which of its parts are open, for an ending of ours to close."""
        index = as_index(event.data.get("content_index"))
        key = "reasoning_text", index
        if event.kind == PART_ADDED:
            self.held += RECORD_BYTES
            address = {**item.address, "content_index": index}
            item.parts[key] = ShownPart({"type": "reasoning_text", "text": ""}, address)
        elif part := item.parts.get(key):
            part.text_done |= event.kind == "response.reasoning_text.done"
            part.open &= event.kind != PART_DONE

    def write_text(self, text: str, like: Event | None) -> None:
        part = self._part_for(like.block if like else self._text)
        self._keep(part, text)
        changes = {**part.address, "delta": text, "logprobs": []}
        self.pass_on(Event(TEXT_DELTA, like.data if like else {}), changes)

    def write_thought(self, text: str) -> None:
        self._interrupt_message()
        part = self._part_for(self._reasoning)
        self._keep(part, text)
        self.emit("response.reasoning_text.delta", **part.address, delta=text)

    def write_call(self, release: Release) -> None:
        call = release.call
        source: Source = call.origin or Source({}, body={"type": "function_call", "status": "in_progress"})
        if source.type not in CARRIERS:
            if release.last:  # it has no arguments to follow, so it goes out whole or not at all
                self.close_item(self._open_call(call, source, {**source.body, **(source.final or {})}))
            return
        stem, key = CARRIERS[source.type]
        if release.first:
            if call.origin is None:
                self._interrupt_message()
            known = {name: value for name, value in source.body.items() if value is not None}
            members = {"call_id": call.id or new_id("call_"), "name": call.name, key: ""}
            self._open_call(call, source, {**(source.final or {}), **known, **members})
        item = self._shown[call]
        if release.arguments:
            item.arguments.write(release.arguments)
            self.held += utf8_size(release.arguments)
            self.emit(f"{stem}.delta", **item.address, delta=release.arguments)
        if release.last:
            item.body = {**item.body, key: item.arguments.read()}
            item.arguments = TextBuffer()
            name = {"name": item.body["name"]} if source.type == "function_call" else {}
            self.emit(f"{stem}.done", **item.address, **name, **{key: item.body[key]})
            self.close_item(item)

    def _open_call(self, call: Call, source: Source, body: JSON) -> ShownItem:
        if not body.get("id") and (self.request.stream or call.origin is None):
            body = {**body, "id": new_id("fc_")}
        if body.get("status"):
            body = {**body, "status": "in_progress"}
        self._shown[call] = item = self._begin(source, Event(ITEM_ADDED, source.opening), body)
        for event in source.waiting:
            self.forward_to_item(event, None)
        return item

    def _interrupt_message(self) -> None:
        if self._message and self._message.open:
            self.close_item(self._message)

    def _open_item(self, source: Source, event: Event | None = None) -> ShownItem:
        body = source.body
        if source.is_text:
            body = {**body, "content": []}
            if source in self._shown or not (body.get("id") or (event and not self.request.stream)):
                body["id"] = new_id("rs_" if source.type == "reasoning" else "msg_")
        self._shown[source] = item = self._begin(source, event or Event(ITEM_ADDED, source.opening), body)
        if source.type == "message":
            self._message = item
        if event is None:
            self._own = item
        return item

    def _begin(self, source: Source, event: Event, body: JSON) -> ShownItem:
        if self._own and self._own.open:
            self.close_item(self._own)
        item = ShownItem(source, self.next_index(event.data.get("output_index")), body)
        self.items.append(item)
        self.held += RECORD_BYTES
        self.pass_on(event, {"output_index": item.index, "item": body})
        return item

    def _part_for(self, source: Source) -> ShownPart:
        """Text that goes on after a call gets a new item."""
        assert source.parent
        item = self._shown.get(source.parent)
        part = item.parts.get(source) if item else None
        return part if part and part.open else self._open_part(source, source.parent)

    def _open_part(self, source: Source, parent: Source, event: Event | None = None) -> ShownPart:
        item = self._shown.get(parent)
        body = source.body
        if source.is_text:
            stale = ("logprobs", "annotations") if item and source in item.parts else ("logprobs",)
            body = {**body, "text": "", **{key: [] for key in stale if body.get(key)}}
        if item and item.open and source in item.parts:
            self.close_item(item)
        if not (item and item.open):
            item = self._open_item(parent)
        item.parts[source] = part = ShownPart(body, {**item.address, "content_index": len(item.parts)})
        self.pass_on(event or Event(PART_ADDED, source.opening), {**part.address, "part": body})
        return part

    def _close_text(self, part: ShownPart, event: Event | None = None) -> None:
        if part.text_done or part.type not in CONTENTS:
            return
        part.text_done = True
        stem, key, _ = CONTENTS[part.type]
        event = event or Event(f"{stem}.done", {})
        if part.type != "output_text" and not part.text.size:  # a refusal that came whole
            part.body = {**part.body, key: event.data.get(key) or part.body.get(key) or ""}
        changes = {**part.address, key: part.render()[key]}
        if part.type == "output_text" and changes[key] != event.data.get(key):
            changes["logprobs"] = []
        self.pass_on(event, changes)

    def _close_part(self, part: ShownPart, event: Event | None = None) -> None:
        if event:
            part.adopt(as_object(event.data.get("part")))
        self._close_text(part)
        part.open = False
        self.pass_on(event or Event(PART_DONE, {}), {**part.address, "part": part.render()})

    def close_item(self, item: ShownItem, status: str = "completed", event: Event | None = None) -> None:
        for part in item.parts.values():
            if part.open:
                self._close_part(part)
        if event:
            item.adopt(event.data["item"])
        elif item.body.get("status") or status != "completed":
            item.body = {**item.body, "status": status}
        item.open = False
        self.pass_on(event or Event(ITEM_DONE, {}), {"output_index": item.index, "item": item.render()})
