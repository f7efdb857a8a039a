"""Reads a Responses reply.

The API gives each text up to four times: in deltas, in `.done`, in `output_item.done` and in the last event.
Whatever a later copy adds is read as one more delta, so all of it passes the guard, and only once.
"""

from guardmw.buffer import TextBuffer
from guardmw.dialects.base import Binding
from guardmw.dialects.blocks.reader import CALL, CLOSING, OPENING, BlockCall, BlockReader, Part
from guardmw.dialects.body import RequestBody
from guardmw.dialects.responses.items import (
    CALL_TYPES,
    CONTENT_TYPES,
    ITEM_ADDED,
    ITEM_DONE,
    PART_ADDED,
    PART_DONE,
    REASONING_DELTAS,
    TERMINALS,
    TEXT_DELTA,
    TEXT_DONE,
    TOOL_ITEMS,
    AppItem,
    Items,
    is_call,
    is_snapshot,
    read_item_tools,
)
from guardmw.dialects.tools import ToolReader
from guardmw.events import (
    Activity,
    ArgumentsDelta,
    ArgumentsEnd,
    Call,
    Event,
    Finish,
    ReasoningDelta,
    StreamEnd,
    Withdrawal,
    refuses,
)
from guardmw.parsers.fingerprint import fingerprint
from guardmw.request import Request
from guardmw.states import CallState
from guardmw.wire.jsonio import (
    JSON,
    as_arguments,
    as_index,
    as_object,
    as_objects,
    as_text,
    dumps,
    is_placeholder,
    without,
)

_CALL_EVENTS = {
    f"{stem}.{step}": kind for kind, (stem, _) in CALL_TYPES.items() for step in ("delta", "done")
}
_CALL_ENDS = frozenset(kind for kind in _CALL_EVENTS if kind.endswith(".done"))
_CONTENT_EVENTS = {
    **dict.fromkeys((TEXT_DELTA, TEXT_DONE, "response.output_text.annotation.added"), "output_text"),
    **dict.fromkeys(("response.refusal.delta", "response.refusal.done"), "refusal"),
}
_PINGS = frozenset({"keepalive", "ping", "response.keep_alive"})
_MAX_SEPARATE_DELTAS = 256
_ADDRESS_KEYS = ("id", "call_id", "status", "item_id", "output_index", "sequence_number")


def is_responses_event(kind: str) -> bool:
    return kind.startswith("response.") or kind == "error"


def _name_of(call: JSON) -> str:
    """A built-in tool's call has none, and goes by its type."""
    kind = as_text(call.get("type"))
    is_named = kind in CALL_TYPES or not kind.endswith("_call")
    return as_text(call.get("name")) if is_named else kind.removesuffix("_call")


def _fingerprint_of(call: JSON) -> bytes:
    """Empty unless it is a function's call whose arguments look finished."""
    arguments = as_arguments(call.get("arguments"))
    is_finished = arguments.rstrip().endswith("}") and not is_placeholder(arguments)
    return fingerprint(_name_of(call), arguments) if is_finished else b""


def _is_placeholder(item: AppItem, text: str) -> bool:
    """True for a leading `{}` or `null`, which the real arguments may replace."""
    return not item.streamed and item.type == "function_call" and is_placeholder(text)


class ResponsesReader(BlockReader):
    """Follows the app's output items and their content parts."""

    def __init__(self, request: Request, streamed: bool) -> None:
        super().__init__(streamed)
        self._request = request
        self._items = Items()
        self._response_keys: set[str] = set()
        self._snapshot_calls: set[tuple[str, str, bytes]] = set()  # each one's name, id and fingerprint
        self._call_cut = False
        self._is_stored = False
        self._reasoning_kind = ""  # of the latest delta

    def binding(self) -> Binding | None:
        if any(item.type.endswith("_call") and not item.call for item in self._items):
            return Binding.SERVER_TOOL
        if not self._streamed:  # the client gets only the last attempt, under that attempt's id
            return None
        if self._is_stored:
            return Binding.STORED
        return Binding.SIGNED_REASONING if any(map(self._is_hidden_reasoning, self._items)) else None

    def _is_hidden_reasoning(self, item: AppItem) -> bool:
        """Whether it is encrypted, or stands for what the server keeps.

        OpenAI takes such an item back only with the item that followed it.
        """
        body = item.final or item.body
        is_plain = body.get("content") or self._reasoning_kind == "response.reasoning_text.delta"
        is_all_there = is_plain or (item.closed and self._request.forbids_storing)
        return item.type == "reasoning" and bool(body.get("encrypted_content") or not is_all_there)

    def recognises(self, kind: str) -> bool:
        return is_responses_event(kind)

    def read_event(self, kind: str, data: JSON) -> None:
        if kind in _CONTENT_EVENTS:
            self._read_content(kind, data)
        elif kind in _CALL_EVENTS:
            self._read_arguments(kind, data)
        elif kind in REASONING_DELTAS and (reasoning := as_text(data.get("delta"))):
            self._reasoning_kind = kind
            self.add_after_guard(kind, data, self._item_of(data), ReasoningDelta(0, reasoning))
        elif kind == ITEM_ADDED and isinstance(data.get("item"), dict):
            self._open_item(data)
        elif kind == ITEM_DONE and isinstance(data.get("item"), dict):
            self.count_record()
            item = self._items.find_closing(data["item"], as_index(data.get("output_index")))
            self._close_item(item or self._spell_out(data["item"], data.get("output_index")), data)
        elif kind in (PART_ADDED, PART_DONE) and (message := self._items.find(data, "message")):
            self._read_part(kind, data, message)
        elif is_snapshot(kind, data):
            self._read_snapshot(kind, data)
        elif kind in TERMINALS:
            self._read_terminal(kind, data, self._read_response(data))
        elif kind == "error":
            self.add_error(kind, data)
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

    def read_end(self) -> list[Event]:
        """Some servers change ids between events, so a snapshot's call is also known by its arguments."""
        if not self._snapshot_calls:
            return []
        known: set[tuple[str, str | bytes | None]] = set()
        for item in self._items:
            if call := item.call:
                known.update((call.name, mark) for mark in (call.id, _fingerprint_of(item.final or {}), b""))
        lost = {
            (name, arguments)
            for name, id, arguments in self._snapshot_calls
            if name and (name, id) not in known and (name, arguments) not in known
        }
        return [Withdrawal(0, Call(0, name), "the app had it only in a snapshot") for name, _ in sorted(lost)]

    def _read_snapshot(self, kind: str, data: JSON) -> None:
        """The last event repeats its items, and they are read then. A call must not slip out here first."""
        bodies = as_objects(self._read_response(data).get("output"))
        if calls := {
            (_name_of(body), as_text(body.get("call_id")), _fingerprint_of(body))
            for body in filter(is_call, bodies)
        }:
            for _ in calls - self._snapshot_calls:
                self.count_record()
            self._snapshot_calls |= calls
            self.add("", {}, CALL)
        self.add(kind, data)

    def _read_response(self, data: JSON) -> JSON:
        response = as_object(data.get("response"))
        self._is_stored |= response.get("store") is True
        if not response.keys() <= self._response_keys:  # the builder keeps the latest value of each
            self._response_keys.update(response)
            self.count_record()
        # The reply echoes the request, and the client must find there what it sent itself.
        for key, value in self._request.replaced_members.items():
            if key in response:
                response[key] = value
                self.frame.rewrite()
        return response

    def _read_terminal(self, kind: str, data: JSON, response: JSON) -> None:
        completed = kind == "response.completed" and response.get("status") in ("completed", None)
        bodies = as_objects(response.get("output"))
        for body, item in zip(bodies, self._items.pair(bodies), strict=True):
            if item and item.closed:
                added = (
                    {**body, "namespace": item.call.namespace}
                    if item.call and body.get("namespace")
                    else body
                )
                item.final = {**(item.final or {}), **added}
                self._read_built_in(item, item.final)
                if item.call and item.call.state is not CallState.SENT and not item.streamed:
                    self._read_copy_of_call(item, body)  # the arguments may come only now
            else:
                self._close_item(item or self._spell_out(body, None), {"item": body}, completed)
        if kind == "response.failed":
            self.add_error(kind, data)
            return
        # Nothing in free text shows that it is whole, so the app has to have said so.
        unclosed = any(item.call and item.call.free_text and not item.closed for item in self._items)
        reason = as_text(as_object(response.get("incomplete_details")).get("reason"))
        cut = self._call_cut or unclosed or not completed
        self.add_after_guard(kind, data, event=Finish(0, cut, is_refusal=bool(reason) and refuses(reason)))
        self.events.append(StreamEnd())

    def _item_of(self, data: JSON) -> AppItem | None:
        return self._items.find(data) if "item_id" in data or "output_index" in data else None

    def _read_other(self, kind: str, data: JSON) -> None:
        item = self._item_of(data)
        is_built_in = item and item.call and item.type not in CALL_TYPES
        if item and is_built_in and kind.endswith(".delta") and isinstance(data.get("delta"), str):
            self._read_built_in_delta(kind, data, item)
        elif item and item.type == "reasoning" and kind.endswith(".done"):
            self.add(kind, data, block=item)
        else:
            if item and is_built_in:
                self._measure_built_in(item, without(data, "type"))
            self.add_after_guard(kind, data, item)

    # Items

    def _new_item(self, opening: JSON) -> AppItem:
        self.count_record()
        body = opening["item"]
        item = AppItem(opening, is_text=body.get("type") == "message", body=body)
        self._items.add(item, as_index(opening.get("output_index")))
        if is_call(body):
            call = BlockCall(0, _name_of(body), as_text(body.get("call_id")) or None)
            call.free_text = item.type != "function_call"
            call.namespace = as_text(body.get("namespace") or body.get("server_label")) or None
            self.add_call(item, call)
        return item

    def _unannounced(self, data: JSON, body: JSON) -> AppItem:
        """Stands in for an item that an event is about, though none opened it."""
        body = {"id": data.get("item_id"), "status": "in_progress", **body}
        return self._new_item({"output_index": data.get("output_index"), "item": body})

    def _open_item(self, data: JSON) -> AppItem:
        item = self._new_item(data)
        if item.call:
            # Deltas may replace a placeholder, and may repeat free text.
            if not (item.call.free_text or is_placeholder(as_arguments(item.body.get("arguments")))):
                self._read_copy_of_call(item, item.body)
            self._read_built_in(item, item.body)
        elif item.is_text:
            self.add(ITEM_ADDED, data, OPENING, item)
            for index, part in enumerate(as_objects(item.body.get("content"))):
                self._open_part(item, index, {"part": part})
        else:
            self.add_after_guard(
                ITEM_ADDED, data, item, Activity(begins=True, is_answer=item.type.endswith("_call"))
            )
            if item.type == "reasoning":
                self.events.append(ReasoningDelta(0, ""))
        return item

    def _spell_out(self, body: JSON, index: int | None) -> AppItem:
        """Open an item that came whole, and read its reasoning. `_close_item` reads the rest."""
        opening = {**body, "status": "in_progress"} if body.get("status") else body
        if body.get("type") in ("message", "reasoning"):
            opening = {**opening, **{key: [] for key in ("content", "summary") if body.get(key)}}
        item = self._open_item({"output_index": index, "item": opening})
        for delta, kind in REASONING_DELTAS.items() if item.type == "reasoning" else ():
            group = CONTENT_TYPES[kind][2]
            for position, part in enumerate(as_objects(body.get(group))):
                if text := as_text(part.get("text")):
                    address = {"item_id": body.get("id"), f"{group}_index": position}
                    self.add_after_guard(delta, {**address, "delta": text}, item, ReasoningDelta(0, text))
                    self.add_after_guard("", {}, item)  # keeps this reasoning apart from the next part's
        return item

    def _close_item(self, item: AppItem, data: JSON, completed: bool | None = None) -> None:
        """`completed` is how the reply ends, if that is known yet."""
        body = data["item"]
        if item.call:
            if item.final is None:
                item.latest[ITEM_DONE] = data
                self._close_call(item, item.call, body, completed)
            else:
                body = item.final  # the first copy is the one that was checked
        elif item.is_text:
            for index, part in enumerate(as_objects(body.get("content")) if not item.closed else ()):
                child = item.children.get(index) or self._open_part(item, index, {"part": part})
                if not child.closed:
                    self._close_part(child, {"part": part})
            self.add(ITEM_DONE, data, CLOSING, item)
        elif item.type == "reasoning":
            self.add(ITEM_DONE, data, block=item)
        else:
            if item.type in TOOL_ITEMS:  # such as those that the server's own search has found
                read_item_tools(RequestBody(body), ToolReader(self._request))
            self.add_after_guard(ITEM_DONE, data, item)
        item.final, item.closed = body, True

    # Calls

    def _read_arguments(self, kind: str, data: JSON) -> None:
        item_type = _CALL_EVENTS[kind]
        item = self._items.find(data, item_type) or self._unannounced(data, {"type": item_type})
        if kind in _CALL_ENDS:
            item.latest[kind] = data
            self.count_record()
            self._read_copy_of_call(item, data)
            if item.call and item.call.free_text:
                item.closed = True
                self.events.append(ArgumentsEnd(item.call))
            return
        self.held_bytes += item.delta_members.add(data)
        if item.call and (delta := as_arguments(data.get("delta"))):
            if item.streamed or not _is_placeholder(item, delta):
                item.record_delta(delta)
            self.events.append(ArgumentsDelta(item.call, delta))

    def _read_copy_of_call(self, item: AppItem, copy: JSON) -> None:
        """Take what `copy` adds to a call's name and arguments. What the guard has seen is never replaced."""
        call = item.call
        if call and item.type in CALL_TYPES:
            known = call.name, call.namespace
            call.name = call.name or as_text(copy.get("name"))
            call.namespace = call.namespace or as_text(copy.get("namespace")) or None
            call.id = call.id or as_text(copy.get("call_id")) or None
            is_closed = call.is_finished and item.streamed
            text = as_arguments(copy.get(CALL_TYPES[item.type][1]))
            news = "" if is_closed else text if _is_placeholder(item, text) else item.take_unseen(text)
            if news or known != (call.name, call.namespace):
                self.events.append(ArgumentsDelta(call, news))
        elif call and not call.namespace and (label := as_text(copy.get("server_label"))):
            call.namespace = label
            self.events.append(ArgumentsDelta(call, ""))

    def _close_call(self, item: AppItem, call: Call, body: JSON, completed: bool | None) -> None:
        opening_input = {"input": item.body.get("input")} if not (item.streamed or body.get("input")) else {}
        self._read_copy_of_call(item, body | opening_input)
        self._read_built_in(item, {**item.body, **body})
        status = body.get("status")
        cut = status == "incomplete" or (call.free_text and status == "in_progress")
        self._call_cut |= cut
        # Servers say `completed` of a call that they cut after its name, so only the reply's end closes one.
        is_blank = not (call.free_text or item.streamed or body.get("arguments"))
        if cut or (not is_blank if completed is None else completed):
            self.events.append(ArgumentsEnd(call, cut))

    def _read_built_in(self, item: AppItem, body: JSON) -> None:
        if item.call and item.type not in CALL_TYPES:
            item.call.item = without({**item.body, **body}, *_ADDRESS_KEYS)
            self._measure_built_in(item, body)

    def _measure_built_in(self, item: AppItem, copy: JSON) -> None:
        """Any copy of a built-in call may reach the client, so the largest counts toward the size cap."""
        if item.call and item.type not in CALL_TYPES:
            text = dumps(without(copy, *_ADDRESS_KEYS)).decode()
            if len(text) > item.measured:
                self.events.append(ArgumentsDelta(item.call, text[item.measured :]))
                item.measured = len(text)

    def _read_built_in_delta(self, kind: str, data: JSON, item: AppItem) -> None:
        """A long run of deltas, such as a patch's, is kept as one."""
        assert item.call
        text, run = item.record_delta(data["delta"]), item.latest.get(kind)
        is_next = (
            run and item.held_parts[-1].data is run and run.get("command_index") == data.get("command_index")
        )
        if not (run and is_next and len(item.held_parts) > _MAX_SEPARATE_DELTAS):
            self.count_record()
            run = item.latest[kind] = {"delta": TextBuffer()}
            item.held_parts.append(Part(kind, run, block=item))
        run["delta"].write(text)
        run |= {**data, "delta": run["delta"]}
        self.held_bytes += len(text)
        news = text[max(0, len(text) + item.measured - item.streamed) :]
        item.measured += len(news)
        self.events.append(ArgumentsDelta(item.call, news))

    # The content of messages

    def _read_content(self, kind: str, data: JSON) -> None:
        message = self._items.find(data, "message")
        if message is None:
            message = self._unannounced(data, {"type": "message", "role": "assistant", "content": []})
        index, part_type = data.get("content_index"), _CONTENT_EVENTS[kind]
        index = index if isinstance(index, int) else 0
        part = message.children.get(index)
        if part is None or part.type != part_type:
            body = (
                {"type": part_type, "annotations": []} if part_type == "output_text" else {"type": part_type}
            )
            part = self._new_part(message, index, {"part": body})
        if kind == TEXT_DELTA:
            text = data.get("delta")
            self.add_text(kind, data, part, part.record_delta(text) if type(text) is str else "")
        elif kind == TEXT_DONE:
            self._read_copy_of_text(part, data)
            self.add(kind, data, CLOSING, part)
        elif part.is_text:  # an annotation
            self.count_record()
            self.add(kind, data, block=part)
        else:
            self.add_after_guard(kind, data, part)

    def _read_part(self, kind: str, data: JSON, message: AppItem) -> None:
        self.count_record()
        index = as_index(data.get("content_index"))
        if kind == PART_ADDED:
            self._open_part(message, len(message.children) if index is None else index, data)
        else:
            index = next(reversed(message.children), 0) if index is None else index
            implied = {"part": data.get("part")}
            self._close_part(message.children.get(index) or self._open_part(message, index, implied), data)

    def _new_part(self, message: AppItem, index: int, opening: JSON) -> AppItem:
        self.count_record()
        body = as_object(opening.get("part"))
        part = AppItem(opening, is_text=body.get("type") == "output_text", body=body, parent=message)
        message.children[index] = part
        return part

    def _open_part(self, message: AppItem, index: int, data: JSON) -> AppItem:
        part = self._new_part(message, index, data)
        if part.is_text:
            self.add(PART_ADDED, data, OPENING, part)
            self._read_copy_of_text(part, part.body)
        else:
            self.add_after_guard(PART_ADDED, data, part, Activity(is_answer=part.type == "refusal"))
        return part

    def _close_part(self, part: AppItem, data: JSON) -> None:
        if part.is_text:
            self._read_copy_of_text(part, as_object(data.get("part")))
        part.closed = True
        self.add(PART_DONE, data, CLOSING, part)

    def _read_copy_of_text(self, part: AppItem, copy: JSON) -> None:
        if text := part.take_unseen(as_text(copy.get("text"))):
            self.add_text(TEXT_DELTA, {"delta": text, "logprobs": []}, part, text)
