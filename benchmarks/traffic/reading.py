"""What a client makes of a reply in each dialect."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from benchmarks.traffic import wire

NORMAL_STOPS = {
    *("stop", "tool_calls", "function_call"),
    *("end_turn", "tool_use", "stop_sequence", "pause_turn"),
    "completed",
}
# The Responses items that a client runs, each with the member that says what to do.
CALL_ITEMS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "computer_call": "action",
    "shell_call": "action",
    "local_shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}


@dataclass
class Call:
    """`arguments` is text as it arrived. It is free text if `is_json` is false."""

    choice: int = 0
    id: str = ""
    name: str = ""
    arguments: str = ""
    is_json: bool = True
    # Whether only the stop reason can show it whole, as when the server itself wrote out the arguments.
    unproven: bool = False
    members: dict = field(default_factory=dict)  # all its others, such as a signature to send back

    @property
    def value(self):
        """What the tool would get, or None if the arguments cannot be read."""
        if not self.is_json:
            return self.arguments
        return {} if self.arguments.strip() in ("", "null") else wire.json_object(self.arguments)


@dataclass
class Reading:
    """`text`, `reasoning` and `stops` are by choice. A dialect without choices has only choice 0."""

    dialect: str = "other"
    text: dict = field(default_factory=lambda: defaultdict(str))
    reasoning: dict = field(default_factory=lambda: defaultdict(str))
    calls: list = field(default_factory=list)
    final_calls: list = field(default_factory=list)  # as the last event of a Responses stream repeats them
    order: list = field(default_factory=list)  # the types of the blocks or items
    stops: dict = field(default_factory=dict)
    usage: dict | None = None
    error: object = None

    def stopped_normally(self, choice):
        return self.stops.get(choice) in NORMAL_STOPS

    def broken_calls(self):
        """The calls that were cut, or whose arguments are not a JSON object for another reason."""
        last = {call.choice: call for call in self.calls}
        return [
            call
            for call in self.calls
            if call.value is None
            or (
                call is last[call.choice]
                and (call.unproven or not call.arguments.strip())
                and not self.stopped_normally(call.choice)
            )
        ]


def read(body):
    """The dialect is told from the reply itself, so any route works."""
    events = wire.objects(body)
    reading = Reading(next(filter(None, map(_dialect_of, events)), "other"))
    open_calls = {}
    for event in events:
        reading.error = reading.error or event.get("error") or event.get("type") == "error" or None
        if "usage" in event or "choices" in event:  # the OpenAI SDK keeps only the last chunk's
            reading.usage = event.get("usage")
        if reading.dialect in _READERS:
            _READERS[reading.dialect](reading, open_calls, event)
    if reading.dialect == "chat" and b"[DONE]" in body[-32:] and not reading.error:
        for call in reading.calls:  # some servers send no finish reason
            reading.stops.setdefault(call.choice, "stop")
    reading.calls = sorted(reading.calls or reading.final_calls, key=lambda call: call.choice)
    return reading


def _dialect_of(event):
    kind = _string(event, "type")
    if choices := _objects(event, "choices"):
        return (
            "chat" if choices[0].keys() & {"delta", "message"} or "text" not in choices[0] else "completions"
        )
    if kind in ("message", "message_start", "content_block_start"):
        return "messages"
    if kind.startswith("response.") or event.get("object") == "response":
        return "responses"
    return None


def _read_choices(reading, open_calls, event):
    for choice in _objects(event, "choices"):
        index = _number(choice, "index")
        delta = _object(choice, "delta") or _object(choice, "message")
        parts = _objects(delta, "content")
        reading.text[index] += _string(delta, "content") + _string(delta, "refusal") + _string(choice, "text")
        reading.text[index] += "".join(_string(part, "text") for part in parts)
        reading.reasoning[index] += _string(delta, "reasoning_content") or _string(delta, "reasoning")
        for position, entry in enumerate(_objects(delta, "tool_calls")):
            if _object(choice, "delta"):  # there `index` only joins the fragments
                position, entry = _number(entry, "index", position), _others(entry, "index")
            _read_fragment(reading, open_calls, (index, position), entry)
        _read_fragment(reading, open_calls, (index, "legacy"), {"function": delta.get("function_call")})
        if stop := _string(choice, "finish_reason"):
            reading.stops[index] = stop


def _read_fragment(reading, open_calls, slot, entry):
    is_custom = any(_object(entry, "custom").values())
    body = _object(entry, "custom" if is_custom else "function")
    call_id, name = _string(entry, "id"), _string(body, "name")
    if not (call_id or any(body.values())):
        return
    call = open_calls.get(slot)
    if call is None or (name and call_id and call.id not in ("", call_id)):  # some servers reuse an index
        call = open_calls[slot] = Call(slot[0], is_json=not is_custom, unproven=is_custom)
        reading.calls.append(call)
    call.id = call.id or call_id
    call.members |= _others(entry, "id", "function", "custom")
    if name != call.name:  # some servers repeat the name in every fragment
        call.name += name
    call.arguments += _as_text(body.get("input" if is_custom else "arguments"))


def _read_messages(reading, open_calls, event):
    index, delta = _number(event, "index"), _object(event, "delta")
    message = _object(event, "message") or event
    opened = [(index, block)] if (block := _object(event, "content_block")) else []
    for position, block in opened or enumerate(_objects(message, "content")):
        open_calls.pop(position, None)
        reading.order.append(block.get("type"))
        reading.text[0] += _string(block, "text")
        reading.reasoning[0] += _string(block, "thinking") + _string(block, "signature")
        if block.get("type") == "tool_use":
            arguments = _as_text(block.get("input"))
            open_calls[position] = Call(
                0, _string(block, "id"), _string(block, "name"), arguments, unproven=True
            )
            open_calls[position].members = _others(block, "id", "name", "input")
            reading.calls.append(open_calls[position])
    reading.text[0] += _string(delta, "text")
    reading.reasoning[0] += _string(delta, "thinking") + _string(delta, "signature")
    if (call := open_calls.get(index)) and (fragment := _string(delta, "partial_json")):
        if call.unproven:  # fragments replace the input that the block opened with
            call.arguments, call.unproven = "", False
        call.arguments += fragment
    if stop := _string(delta or message, "stop_reason"):
        reading.stops[0] = stop


def _read_responses(reading, open_calls, event):
    kind, index = _string(event, "type"), _number(event, "output_index")
    if item := _object(event, "item"):
        if kind.endswith(".added"):
            open_calls.pop(index, None)
            reading.order.append(item.get("type"))
        if call := _call_of(item, is_done=kind.endswith(".done")):
            if index in open_calls:
                vars(open_calls[index]).update(vars(call))
            else:
                open_calls[index] = call
                reading.calls.append(call)
    elif kind in ("response.output_text.delta", "response.refusal.delta"):
        reading.text[0] += _string(event, "delta")
    elif kind.startswith("response.reasoning"):
        reading.reasoning[0] += _string(event, "delta")
    elif index in open_calls:
        open_calls[index].arguments += _string(event, "delta")
    elif not kind:  # not streamed
        for item in _objects(event, "output"):
            reading.order.append(item.get("type"))
            texts = reading.reasoning if item.get("type") == "reasoning" else reading.text
            parts = _objects(item, "summary") + _objects(item, "content")
            texts[0] += "".join(_string(part, "text") + _string(part, "refusal") for part in parts)
    response = _object(event, "response") if kind else event
    if _string(response, "status") not in ("", "queued", "in_progress"):
        reading.stops[0], reading.usage = response["status"], response.get("usage")
        reading.final_calls = list(filter(None, map(_call_of, _objects(response, "output"))))


def _call_of(item, is_done=True):
    kind = _string(item, "type")
    if kind not in CALL_ITEMS:
        return None
    is_json = kind != "custom_tool_call"
    is_complete = is_done and item.get("status") == "completed"
    return Call(
        id=_string(item, "call_id"),
        name=_string(item, "name") or kind,
        arguments=_as_text(item.get(CALL_ITEMS[kind], item.get("actions"))),
        is_json=is_json and "actions" not in item,
        unproven=kind != "function_call" and not is_complete,
        members=_others(item, "call_id", "name", CALL_ITEMS[kind]),
    )


_READERS = {
    "chat": _read_choices,
    "completions": _read_choices,
    "messages": _read_messages,
    "responses": _read_responses,
}


# A member of the wrong type reads as absent, since recordings hold whatever a server sent.


def _object(parent, key):
    return value if isinstance(value := parent.get(key), dict) else {}


def _objects(parent, key):
    values = parent.get(key)
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def _string(parent, key):
    return value if isinstance(value := parent.get(key), str) else ""


def _number(parent, key, default=0):
    return value if isinstance(value := parent.get(key), int) else default


def _others(parent, *keys):
    return {key: value for key, value in parent.items() if key not in keys and value not in (None, "")}


def _as_text(value):
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, sort_keys=True)
