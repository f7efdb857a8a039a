"""Writes a Responses reply: the events around its items, and both endings."""

import time

from guardmw.dialects.blocks.reader import JSON, Event, Reader, as_index
from guardmw.dialects.codec import NOTE_KEY, Note, new_id
from guardmw.dialects.jsonio import as_object, as_objects, as_text
from guardmw.dialects.responses.output import ItemWriter
from guardmw.dialects.responses.reader import SNAPSHOTS, TERMINALS
from guardmw.dialects.responses.shown import ShownItem
from guardmw.parts import Finish, Output, Request, Usage

_CUT = {"reason": "max_output_tokens"}


def _usage_member(usage: Usage) -> JSON:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt + usage.completion,
    }


def _last_telling(item: ShownItem) -> JSON:
    """The app's last word on an item may add members, and change any that the guard has no stake in."""
    source, shown = item.source, item.render()
    if source.call or source.is_text:
        return {**(source.final or {}), **shown}
    if source.final is None or not item.closed_by_app:
        return shown
    return {**shown, **source.final, **({"id": shown["id"]} if "id" in shown else {})}


class ResponsesWriter(ItemWriter):
    def __init__(self, request: Request, reader: Reader) -> None:
        super().__init__(request, reader)
        self._sequence_number = 0
        self._started = False

    def keeps_place(self, event: Event) -> bool:
        return not self.altered  # after that, each event needs a new number

    def number(self, kind: str, data: JSON) -> JSON:
        given = as_index(data.get("sequence_number"))
        if given is None and not self.reader.recognises(kind):
            return {}
        number = self._sequence_number if self.altered or given is None else given
        self._sequence_number = number + 1
        return {"sequence_number": number}

    def forward(self, event: Event, output: Output | None = None) -> None:
        if event.block:
            self.forward_to_item(event, output)
            return
        kind = event.kind
        changes: JSON = {}
        response = as_object(event.data.get("response"))
        if kind in TERMINALS:
            breach = output.breach if isinstance(output, Finish) else None
            completed = kind == "response.completed" and not breach
            changes = {"response": self._closed(response, "completed" if completed else "incomplete")}
            if breach:
                changes |= {"type": "response.incomplete", NOTE_KEY: breach.note()}
                changes["response"] = _cut(changes["response"])
        elif kind in SNAPSHOTS:
            self._started = True
            if response.get("output"):
                changes = {"response": {**response, "output": [item.render() for item in self.items]}}
        self.ended |= kind in TERMINALS
        self.pass_on(event, changes)

    def _closed(self, response: JSON, status: str) -> JSON:
        """Close what is still open, and give `response` with the output that the client has had."""
        for item in self.items:
            if item.open and item.source.type in ("message", "reasoning") and not self.ended:
                self.close_item(item, status)
            elif item.open:  # `output_item.done` would tell clients that the tool has run
                item.body = {**item.body, "status": "incomplete"}
        output = [_last_telling(item) for item in self.items]
        response = {**response, "output": output}
        if isinstance(response.get("output_text"), str):
            messages = (item for item in output if item.get("type") == "message")
            parts = (part for message in messages for part in as_objects(message.get("content")))
            response["output_text"] = "".join(as_text(part.get("text")) for part in parts)
        return response

    def end_softly(self, note: Note, usage: Usage | None) -> None:
        response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.request.model or "",
            "error": None,
            "output": [],
            "usage": None,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            **self.reader.envelope,
        }
        if not (self._started or self.items):
            self.emit("response.created", response={**response, "status": "in_progress"})
        response = _cut(self._closed(response, "incomplete"))
        if usage and not any(
            as_object(response["usage"]).get(key) for key in ("input_tokens", "output_tokens")
        ):
            response["usage"] = _usage_member(usage)
        self.emit("response.incomplete", response=response, **{NOTE_KEY: note})
        self.ended = True

    def end_with_error(self, message: str, note: Note) -> None:
        # The API's form is flat, but the SDKs raise only for a nested `error`.
        flat = {"code": note["reason"], "message": message, "param": None}
        self.emit("error", **flat, error={**flat, "type": "server_error"}, **{NOTE_KEY: note})
        self.ended = True

    def document(self) -> JSON:
        *_, last = self.queued()
        return as_object(last.get("response"))


def _cut(response: JSON) -> JSON:
    """The app's own word for a cut, such as `content_filter`, is kept if it gave one."""
    return {
        **response,
        "status": "incomplete",
        "incomplete_details": response.get("incomplete_details") or _CUT,
    }
