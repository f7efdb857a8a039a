"""Reads a Responses reply.

The API says everything up to four times: in deltas, in `.done`, in `output_item.done` and in the last event.
Whatever a later telling adds is read as one more delta, so all of it passes the guard, and only once.
"""

from guardmw.dialects.blocks.reader import JSON, Reader, Role, as_index
from guardmw.dialects.jsonio import as_arguments, as_object, as_objects, as_text, dumps
from guardmw.dialects.responses.items import (
    CARRIERS,
    CONTENTS,
    ITEM_ADDED,
    ITEM_DONE,
    PART_ADDED,
    PART_DONE,
    TEXT_DELTA,
    TEXT_DONE,
    Items,
    Source,
    is_call,
)
from guardmw.parts import Call, CallClosed, Failure, Finish, Fragment, Terminator, Thought

SNAPSHOTS = frozenset({"response.created", "response.queued", "response.in_progress"})
TERMINALS = frozenset({"response.completed", "response.incomplete", "response.failed"})
THOUGHT_DELTAS = {f"{CONTENTS[kind][0]}.delta": kind for kind in ("reasoning_text", "summary_text")}

_CALL_EVENTS = {f"{stem}.{step}": kind for kind, (stem, _) in CARRIERS.items() for step in ("delta", "done")}
_PART_EVENTS = {
    **dict.fromkeys((TEXT_DELTA, TEXT_DONE, "response.output_text.annotation.added"), "output_text"),
    **dict.fromkeys(("response.refusal.delta", "response.refusal.done"), "refusal"),
}
_DELTAS = {TEXT_DELTA, *THOUGHT_DELTAS, *(f"{stem}.delta" for stem, _ in CARRIERS.values())}
_PINGS = frozenset({"keepalive", "ping", "response.keep_alive"})


class ResponsesReader(Reader):
    noise_keys = (b"sequence_number", b"obfuscation")
    keeps_tokens = True

    def __init__(self) -> None:
        super().__init__()
        self._items = Items()
        self._call_cut = False

    def recognises(self, kind: str) -> bool:
        return kind.startswith("response.") or kind == "error"

    def token_key(self, kind: str) -> bytes | None:
        return b'"delta"' if kind in _DELTAS else None

    def read_event(self, kind: str, data: JSON) -> None:
        if kind in _PART_EVENTS:
            self._read_content(kind, data)
        elif kind in _CALL_EVENTS:
            self._read_arguments(kind, data)
        elif kind == ITEM_ADDED and isinstance(data.get("item"), dict):
            self._open_item(data)
        elif kind == ITEM_DONE and isinstance(data.get("item"), dict):
            self.keep()
            source = self._items.find_closing(data["item"], as_index(data.get("output_index")))
            self._close_item(source or self._spell_out(data["item"], data.get("output_index")), data)
        elif kind in (PART_ADDED, PART_DONE) and (message := self._items.find(data, "message")):
            self._read_part(kind, data, message)
        elif kind in SNAPSHOTS:
            self._note_envelope(data)
            self._read_snapshot(kind, data)
        elif kind in TERMINALS:
            self._note_envelope(data)
            self._read_terminal(kind, data)
        elif kind == "error":
            self.add_echo(kind, data, part=Failure())
        elif kind in _PINGS or kind in (ITEM_ADDED, ITEM_DONE):  # without an item, these say nothing
            self.add(kind, data)
        else:
            self._read_other(kind, data)

    def read_document(self, document: JSON) -> bool:
        if not isinstance(document.get("output"), list):
            return False
        status = document.get("status") or "completed"
        kind = f"response.{status if status in ('completed', 'failed') else 'incomplete'}"
        self.read_event(kind, {"response": document})
        return True

    def _note_envelope(self, data: JSON) -> None:
        if as_object(data.get("response")).keys() - self.envelope.keys():
            self.keep()
        identity = {"id": self.envelope["id"]} if self.envelope.get("id") else {}
        self.envelope = {**self.envelope, **as_object(data.get("response")), **identity, "output": []}

    def _read_snapshot(self, kind: str, data: JSON) -> None:
        # The last event repeats these items, and they are read then. A call must not slip out here first.
        if any(map(is_call, as_objects(as_object(data.get("response")).get("output")))):
            self.add("", {}, Role.CALL)
        self.add(kind, data)

    def _read_terminal(self, kind: str, data: JSON) -> None:
        response = as_object(data.get("response"))
        items = as_objects(response.get("output"))
        for item, source in zip(items, self._items.pair(items), strict=True):
            if source and source.closed:
                source.final = {**(source.final or {}), **item}
            else:
                self._close_item(source or self._spell_out(item, None), {"item": item})
        if kind == "response.failed":
            self.add_echo(kind, data, part=Failure())
            return
        # Nothing in free text shows that it is whole, so the app has to have said so.
        unclosed = any(item.call and item.call.free_text and not item.closed for item in self._items)
        completed = kind == "response.completed" and response.get("status") in ("completed", None)
        self.add_echo(kind, data, part=Finish(0, cut=self._call_cut or unclosed or not completed))
        self.parts.append(Terminator())

    def _read_other(self, kind: str, data: JSON) -> None:
        source = self._items.find(data) if "item_id" in data or "output_index" in data else None
        delta = as_text(data.get("delta"))
        if source and source.call and source.type not in CARRIERS and kind.endswith(".delta"):
            self.parts.append(Fragment(source.call, source.count(delta)))
        elif kind in THOUGHT_DELTAS and delta:
            self.add_echo(kind, data, source, Thought(0, delta))
        elif source and source.type == "reasoning" and kind.endswith(".done"):
            self.add(kind, data, block=source)
        else:
            self.add_echo(kind, data, source)

    def _new_item(self, opening: JSON) -> Source:
        self.keep()
        item = opening["item"]
        source = Source(opening, is_text=item.get("type") == "message", body=item)
        self._items.add(source, as_index(opening.get("output_index")))
        if is_call(item):
            kind = source.type
            name = as_text(item.get("name")) if kind in CARRIERS else kind.removesuffix("_call")
            call = Call(0, name, as_text(item.get("call_id")) or None, free_text=kind != "function_call")
            call.namespace = as_text(item.get("namespace")) or None
            self.add_call(source, call)
        return source

    def _unannounced(self, data: JSON, item: JSON) -> Source:
        """Stands in for an item that an event is about, though none opened it."""
        item = {"id": data.get("item_id"), "status": "in_progress", **item}
        return self._new_item({"output_index": data.get("output_index"), "item": item})

    def _open_item(self, data: JSON) -> Source:
        source = self._new_item(data)
        if source.call:
            if as_arguments(source.body.get("arguments")).strip() != "{}":  # some servers' placeholder
                self._take_call(source, source.body)
        elif source.is_text:
            self.add(ITEM_ADDED, data, Role.OPENING, source)
            for index, part in enumerate(as_objects(source.body.get("content"))):
                self._open_part(source, index, {"part": part})
        else:
            self.add_echo(ITEM_ADDED, data, source)
        return source

    def _spell_out(self, item: JSON, index: int | None) -> Source:
        """Open an item that came whole, and read its reasoning. `_close_item` reads the rest."""
        opening = {**item, "status": "in_progress"} if item.get("status") else item
        if item.get("type") in ("message", "reasoning"):
            opening = {**opening, **{key: [] for key in ("content", "summary") if item.get(key)}}
        source = self._open_item({"output_index": index, "item": opening})
        for delta, kind in THOUGHT_DELTAS.items() if source.type == "reasoning" else ():
            group = CONTENTS[kind][2]
            for position, part in enumerate(as_objects(item.get(group))):
                if text := as_text(part.get("text")):
                    address = {"item_id": item.get("id"), f"{group}_index": position}
                    self.add_echo(delta, {**address, "delta": text}, source, Thought(0, text))
                    self.add_echo("", {}, source)  # keeps this thought apart from the next
        return source

    def _close_item(self, source: Source, data: JSON) -> None:
        item = data["item"]
        if source.call:
            if source.final is None:
                self._close_call(source, source.call, item)
        elif source.is_text:
            for index, part in enumerate(as_objects(item.get("content")) if not source.closed else ()):
                child = source.children.get(index) or self._open_part(source, index, {"part": part})
                if not child.closed:
                    self._close_part(child, {"part": part})
            self.add(ITEM_DONE, data, Role.CLOSING, source)
        elif source.type == "reasoning":
            self.add(ITEM_DONE, data, block=source)
        else:
            self.add_echo(ITEM_DONE, data, source)
        source.final, source.closed = item, True

    def _close_call(self, source: Source, call: Call, item: JSON) -> None:
        self._take_call(source, item)
        if source.type not in CARRIERS:  # the whole item stands for its input, less what the deltas counted
            work = {key: value for key, value in item.items() if key not in ("id", "call_id", "status")}
            self.parts.append(Fragment(call, dumps(work).decode()[source.streamed :]))
        status = item.get("status")
        call.cut = status == "incomplete" or (call.free_text and status == "in_progress")
        self._call_cut |= call.cut
        self.parts.append(CallClosed(call))

    def _take_call(self, source: Source, telling: JSON) -> None:
        """Take what is new in one more telling of a call. What the guard has seen is never replaced."""
        call = source.call
        if call and source.type in CARRIERS:
            unnamed = not call.name
            call.name = call.name or as_text(telling.get("name"))
            call.id = call.id or as_text(telling.get("call_id")) or None
            news = "" if call.whole else source.news_in(as_arguments(telling.get(CARRIERS[source.type][1])))
            if news or unnamed:
                self.parts.append(Fragment(call, news))

    def _read_arguments(self, kind: str, data: JSON) -> None:
        item_type = _CALL_EVENTS[kind]
        source = self._items.find(data, item_type) or self._unannounced(data, {"type": item_type})
        if kind.endswith(".done"):
            self._take_call(source, data)
            source.closed |= item_type == "custom_tool_call"
        elif source.call and (delta := as_arguments(data.get("delta"))):
            self.parts.append(Fragment(source.call, source.count(delta)))

    def _read_content(self, kind: str, data: JSON) -> None:
        message = self._items.find(data, "message")
        message = message or self._unannounced(data, {"type": "message", "role": "assistant", "content": []})
        index, part_type = as_index(data.get("content_index")) or 0, _PART_EVENTS[kind]
        part = message.children.get(index)
        if part is None or part.body.get("type") != part_type:
            body = (
                {"type": part_type, "annotations": []} if part_type == "output_text" else {"type": part_type}
            )
            part = self._new_part(message, index, {"part": body})
        if kind == TEXT_DELTA:
            self.add_text(kind, data, part, part.count(as_text(data.get("delta"))))
        elif kind == TEXT_DONE:
            self._take_text(part, data)
            self.add(kind, data, Role.CLOSING, part)
        elif part.is_text:  # an annotation
            self.keep()
            self.add(kind, data, block=part)
        else:
            self.add_echo(kind, data, part)

    def _read_part(self, kind: str, data: JSON, message: Source) -> None:
        self.keep()
        index = as_index(data.get("content_index"))
        if kind == PART_ADDED:
            self._open_part(message, len(message.children) if index is None else index, data)
        else:
            index = max(message.children, default=0) if index is None else index
            implied = {"part": data.get("part")}
            self._close_part(message.children.get(index) or self._open_part(message, index, implied), data)

    def _new_part(self, message: Source, index: int, opening: JSON) -> Source:
        self.keep()
        body = as_object(opening.get("part"))
        part = Source(opening, is_text=body.get("type") == "output_text", body=body, parent=message)
        message.children[index] = part
        return part

    def _open_part(self, message: Source, index: int, data: JSON) -> Source:
        part = self._new_part(message, index, data)
        if part.is_text:
            self.add(PART_ADDED, data, Role.OPENING, part)
            self._take_text(part, part.body)
        else:
            self.add_echo(PART_ADDED, data, part)
        return part

    def _close_part(self, part: Source, data: JSON) -> None:
        if part.is_text:
            self._take_text(part, as_object(data.get("part")))
        part.closed = True
        self.add(PART_DONE, data, Role.CLOSING, part)

    def _take_text(self, part: Source, telling: JSON) -> None:
        if text := part.news_in(as_text(telling.get("text"))):
            self.add_text(TEXT_DELTA, {"delta": text, "logprobs": []}, part, text)
