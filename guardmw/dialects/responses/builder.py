"""Builds the client's side of a Responses reply: the events around its items, and both endings."""

import time

from guardmw.dialects.base import DETAILS_KEY, new_id, openai_error
from guardmw.dialects.blocks.reader import Part
from guardmw.dialects.responses.items import SNAPSHOTS, TERMINALS, is_snapshot
from guardmw.dialects.responses.output import ItemBuilder
from guardmw.dialects.responses.reader import is_responses_event
from guardmw.dialects.responses.shown import ShownItem
from guardmw.events import Ending, Event, Finish, Usage
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_index, as_object, as_objects, as_text

_NUMBER = "sequence_number"
_FINAL_CODE = "invalid_prompt"  # Codex and opencode retry an error with any other code


class ResponsesBuilder(ItemBuilder):
    """Numbers the events, and puts into each copy of the response the items that the client has had."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._response: JSON = {}  # the app's latest members, without the output
        self._started = False
        self._is_continued = False  # by a later attempt, whose opening the client does not need
        self._earlier_usage: JSON = {}
        self._last_number = -1  # that the client has had
        self._app_number = -1  # the app's latest, if the client may resume

    def note(self, part: Part) -> None:
        if part.kind in SNAPSHOTS or part.kind in TERMINALS:
            identity = {"id": self._response["id"]} if self._response.get("id") else {}
            self._response = {
                **self._response,
                **as_object(part.data.get("response")),
                **identity,
                "output": [],
            }
        if self.request.resumable:
            self._app_number = max(self._app_number, as_index(part.data.get(_NUMBER)) or 0)

    def try_append(self, part: Part) -> bool:
        number = part.data.get(_NUMBER)
        if (self.rewriting and number != self._last_number + 1) or not self.keep_delta(part):
            return False
        self._last_number = number if type(number) is int else self._last_number + 1
        return True

    def may_repeat(self, part: Part) -> bool:
        return not self.rewriting and type(part.data.get(_NUMBER)) is int

    def drop_queue(self) -> None:
        for kind, data, _, frame in self.queue:
            if frame and (_NUMBER in data or is_responses_event(kind)):
                number = data.get(_NUMBER)
                self._last_number = number if type(number) is int else self._last_number + 1
        self.queue.clear()

    def number_queue(self) -> None:
        entries = [
            (data, changes)
            for kind, data, changes, _ in self.queue
            if _NUMBER in data or is_responses_event(kind)
        ]
        if self.request.resumable:
            self._keep_the_apps_numbers(entries)
            return
        for _, changes in entries:
            changes[_NUMBER] = self._last_number = self._last_number + 1

    def _keep_the_apps_numbers(self, entries: list[tuple[JSON, JSON]]) -> None:
        """`starting_after=N` fetches the app's own events, so N must mean the same to the client and the app.

        An event that we add is numbered one below the app's next event, in place of one that we dropped.
        """
        following = self._app_number + 1
        for data, changes in reversed(entries):
            given = as_index(changes.get(_NUMBER, data.get(_NUMBER)))
            changes[_NUMBER] = following = following - 1 if given is None else given
        for _, changes in entries:
            changes[_NUMBER] = self._last_number = max(changes[_NUMBER], self._last_number, 0)

    def forward(self, part: Part, event: Event | None = None) -> None:
        if part.block:
            self.forward_to_item(part, event)
            return
        kind = part.kind
        changes: JSON = {}
        response = as_object(part.data.get("response"))
        if kind in TERMINALS and self.rewriting:
            violation = event.violation if isinstance(event, Finish) else None
            is_cut = isinstance(event, Finish) and event.cut and violation
            status = "completed" if kind == "response.completed" and not is_cut else "incomplete"
            changes = {"response": self._closed(response, status, by_app=True)}
            if is_cut:
                changes = {"type": "response.incomplete", "response": _cut(changes["response"])}
            if violation:
                changes[DETAILS_KEY] = violation.wire_details()
        elif is_snapshot(kind, part.data):
            if self._is_continued:
                return
            self._started = True
            if response.get("output"):
                changes = {"response": _with_output(response, [item.render() for item in self.items])}
        self.ended |= kind in TERMINALS
        self.pass_on(part, changes)

    def _closed(self, response: JSON, status: str, by_app: bool) -> JSON:
        """Close what is still open, and give `response` with the output that the client has had."""
        self.close_items(status)
        output = [_with_final_members(item) if by_app else item.render() for item in self.items]
        return _with_output(response, output)

    def start_over(self, usage: JSON) -> None:
        super().start_over(usage)
        self._is_continued, self._earlier_usage = self._started, usage

    def write_keep_alive(self) -> None:
        if self._started:
            # The JavaScript SDK takes this for all that has come, and throws at the next event if it is not.
            output = [item.render() for item in self.items]
            response = _with_output({**self._response, "status": "in_progress"}, output)
            self.emit("response.in_progress", response=response, **{_NUMBER: self._last_number})

    def write_ending(self, ending: Ending) -> None:
        details, response = ending.details, self._final_response(ending)
        if ending.error:
            # The SDKs raise only at an `error` event with a nested `error`. Codex reads only the response.
            is_final = ending.status < 500
            code = _FINAL_CODE if is_final else details["reason"]
            flat = {"code": code, "message": ending.error, "param": None}
            self.emit("error", **flat, **openai_error(ending.status, code, ending.error, details))
            error = {"code": code if is_final else "server_error", "message": ending.error}
            failed = {**response, "status": "failed", "error": error}
            self.emit("response.failed", response=failed, **{DETAILS_KEY: details})
        else:
            self.emit("response.incomplete", response=_cut(response), **{DETAILS_KEY: details})
        self._app_number = max(self._app_number, self._last_number + len(self.queue))

    def _final_response(self, ending: Ending) -> JSON:
        """The response for an ending of ours. Before a soft one, whatever is open gets its closing events."""
        usage = ending.usage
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
            **self._response,
        }
        if ending.error:  # a call of which the client has seen a part must not be in it
            shown = (item for item in self.items if not (item.open and item.body.get("call_id")))
            response = _with_output(response, [item.render() for item in shown])
        else:
            if not (self._started or self.items):
                self.emit("response.created", response={**response, "status": "in_progress"})
            response = self._closed(response, "incomplete", by_app=False)
        if usage and not any(
            as_object(response["usage"]).get(key) for key in ("input_tokens", "output_tokens")
        ):
            response["usage"] = usage_member(usage)
        elif self._earlier_usage and not response["usage"]:
            response["usage"] = self._earlier_usage
        return response

    def document(self) -> JSON:
        *_, last = self.queued()
        return as_object(last.get("response"))


def _with_output(response: JSON, output: list[JSON]) -> JSON:
    """Some servers repeat the text in `output_text`, where a withheld call would show."""
    response = {**response, "output": output}
    if isinstance(response.get("output_text"), str):
        messages = (item for item in output if item.get("type") == "message")
        contents = (content for message in messages for content in as_objects(message.get("content")))
        response["output_text"] = "".join(as_text(content.get("text")) for content in contents)
    return response


def _with_final_members(item: ShownItem) -> JSON:
    """The app's last copy of an item may add members, and change any that the guard has not checked."""
    app_item, shown = item.app_item, item.render()
    if app_item.call or app_item.is_text:
        return {**(app_item.final or {}), **shown}
    if app_item.final is None or not item.closed_by_app:
        return shown
    return {**shown, **app_item.final, **({"id": shown["id"]} if "id" in shown else {})}


def _cut(response: JSON) -> JSON:
    """The app's own word for a cut, such as `content_filter`, is kept if it gave one."""
    details = response.get("incomplete_details") or {"reason": "max_output_tokens"}
    return {**response, "status": "incomplete", "incomplete_details": details}


def usage_member(usage: Usage) -> JSON:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt + usage.completion,
    }
