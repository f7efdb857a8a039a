"""Strict clients for each dialect. They share no code with the guard, and fail on anything out of place."""

import json
import re
from dataclasses import dataclass, field

from tests.reliability import readers_of_whole_calls

DONE = "[DONE]"
STAND_IN = "guardmw_error_"


@dataclass
class Seen:
    """What a client has of one choice."""

    text: str = ""
    thought: str = ""
    calls: list = field(default_factory=list)  # [name, arguments as text]
    stop: str | None = None  # "normal" or "cut", once the reply has said


@dataclass
class View:
    choices: list = field(default_factory=list)
    ending: str | None = None  # "terminator" or "error"
    reasons: set = field(default_factory=set)  # in the guard's notes
    tail: bytes = b""  # an event that was never finished

    @property
    def first(self):
        return self.choices[0] if self.choices else Seen()

    def choice(self, index=0):
        assert 0 <= index <= len(self.choices), "a gap in the choices"
        if index == len(self.choices):
            self.choices.append(Seen())
        return self.choices[index]


def split_events(body):
    """The (name, data) of each event, and whatever follows the last."""
    events, name, data, end = [], None, [], 0
    for line in re.finditer(rb"([^\r\n]*+)(?:\r\n|\r|\n)", body[: max(map(body.rfind, b"\r\n")) + 1]):
        key, _, value = line[1].decode().partition(":")
        if key == "data":
            data.append(value.removeprefix(" "))
        elif key == "event":
            assert name is None, "two events have run together"
            name = value.removeprefix(" ")
        elif line[1]:
            assert not key, f"a line that is no field: {line[1]!r}"
        else:
            assert data or name is None, "an event without data"
            events += [(name, "\n".join(data))] if data else []
            name, data = None, []
        if name is None and not data:
            end = line.end()
    return events, body[end:]


def split_frames(dialect, body):
    if dialect != "ollama":
        assert dialect != "gemini" or not re.search(rb"^:", body, re.MULTILINE), (
            "google-genai raises at a comment"
        )
        # Gemini's error may come once more, as bare JSON.
        return split_events(re.sub(rb'(data: (\{"error".*\n)\n)\2\Z', rb"\1", body))
    *lines, tail = body.split(b"\n")
    return [(None, line.decode()) for line in lines], tail.strip()


def read(dialect, body):
    events, tail = split_frames(dialect, body)
    view = View(tail=tail)
    reader = _READERS[dialect](view)
    for name, data in events:
        assert view.ending is None, f"an event after the ending: {data}"
        reader.take(name, data)
    assert not (view.ending and tail), "bytes after the ending"
    return view


class _JsonReader:
    def __init__(self, view):
        self.view = view

    def take(self, name, text):
        data = json.loads(text)
        assert name == data.get("type")
        if "guardmw" in data:
            assert set(data["guardmw"]) - {"request_id"} == {"reason", "limit", "seen", "tool"}
            self.view.reasons.add(data["guardmw"]["reason"])
        if "error" in data:
            assert data["error"]["message"] and data["error"]["type"]
            assert data["error"]["code"] in (data["guardmw"]["reason"], "invalid_prompt")
            self.view.ending = "error"
        else:
            self.take_json(name, data)


class _Completions(_JsonReader):
    kind = "text_completion"
    id = None

    def take(self, name, text):
        if text != DONE:
            return super().take(name, text)
        assert self.view.choices and all(seen.stop for seen in self.view.choices), "an unfinished choice"
        self.view.ending = "terminator"

    def take_json(self, name, chunk):
        self.id = self.id or chunk["id"]
        assert (chunk["id"], chunk["object"]) == (self.id, self.kind)
        for choice in chunk["choices"]:
            first = choice["index"] == len(self.view.choices)
            seen = self.view.choice(choice["index"])
            assert seen.stop is None, "a chunk after the finish"
            self.take_choice(seen, choice, first)
            if reason := choice["finish_reason"]:
                assert reason in ("length", "tool_calls" if seen.calls else "stop")
                seen.stop = "cut" if reason == "length" else "normal"

    def take_choice(self, seen, choice, first):
        seen.text += choice["text"]


class _Chat(_Completions):
    kind = "chat.completion.chunk"

    def take_choice(self, seen, choice, first):
        delta = choice["delta"]
        assert delta.get("role") == ("assistant" if first else None)
        seen.text += delta.get("content", "")
        seen.thought += delta.get("reasoning_content", "")
        for entry in delta.get("tool_calls", ()):
            if entry["index"] == len(seen.calls):
                assert entry["id"] and entry["type"] == "function"
                seen.calls.append([entry["function"]["name"], ""])
            else:
                assert "id" not in entry and "name" not in entry["function"], "an id or a name came twice"
            seen.calls[entry["index"]][1] += entry["function"]["arguments"]


class _Messages(_JsonReader):
    def __init__(self, view):
        super().__init__(view)
        self.count = 0
        self.open = {}  # each block's type, and its call

    def take_json(self, name, data):
        assert (name == "message_start") == (not self.view.choices)
        seen = self.view.choice()
        assert (name == "message_stop") == (seen.stop is not None)
        if name == "message_start":
            assert data["message"]["content"] == [] and "output_tokens" in data["message"]["usage"]
        elif name == "content_block_start":
            assert data["index"] == self.count, "a gap in the blocks"
            block, self.count = data["content_block"], self.count + 1
            if block["type"] == "tool_use":
                assert block["id"] and block["input"] == {}
                seen.calls.append([block["name"], ""])
            self.open[data["index"]] = block["type"], seen.calls[-1:]
        elif name == "content_block_delta":
            self.take_delta(seen, *self.open[data["index"]], data["delta"])
        elif name == "content_block_stop":
            del self.open[data["index"]]
        elif name == "message_delta":
            reason = data["delta"]["stop_reason"]
            assert not self.open and "output_tokens" in data["usage"]
            assert reason in ("max_tokens", "tool_use" if seen.calls else "end_turn")
            seen.stop = "cut" if reason == "max_tokens" else "normal"
        elif name != "ping":
            assert name == "message_stop", name
            self.view.ending = "terminator"

    def take_delta(self, seen, kind, calls, delta):
        match kind, delta["type"]:
            case "text", "text_delta":
                seen.text += delta["text"]
            case "thinking", "thinking_delta":
                seen.thought += delta["thinking"]
            case "tool_use", "input_json_delta":
                calls[0][1] += delta["partial_json"]
            case other:
                assert other == ("thinking", "signature_delta")


class _Interactions:
    def __init__(self, view):
        self.view = view
        self.count, self.id, self.status, self.failed = 0, None, None, False
        self.open = {}  # each step's type, and its call

    def take(self, name, text):
        if text == DONE:
            assert name == "done" and self.status, "a client would resume a stream that has no last status"
            self.view.ending = "error" if self.failed else "terminator"
            return
        data = json.loads(text)
        assert name == data["event_type"] and "type" not in data
        self.view.reasons |= {data["guardmw"]["reason"]} if "guardmw" in data else set()
        if name == "error":
            assert data["error"]["message"] and data["error"]["code"] == data["guardmw"]["reason"]
            self.failed = True
        elif self.failed:
            self.status = data["interaction"]["status"]
            assert (name, self.status) == ("interaction.completed", "failed")
        else:
            assert (name == "interaction.created") == (self.id is None) and not self.status
            self.take_json(self.view.choice(), name, data)

    def take_json(self, seen, name, data):
        if name == "interaction.created":
            self.id = data["interaction"]["id"]
        elif name == "step.start":
            assert data["index"] == self.count, "a gap in the steps"
            step, self.count = data["step"], self.count + 1
            if step["type"] == "function_call":
                assert step["id"] and step["arguments"] == {}
                seen.calls.append([step["name"], ""])
            self.open[data["index"]] = step["type"], seen.calls[-1:]
        elif name == "step.delta":
            self.take_delta(seen, *self.open[data["index"]], data["delta"])
        elif name == "step.stop":
            del self.open[data["index"]]
        elif name == "interaction.completed":
            self.status = data["interaction"]["status"]
            assert not self.open and data["interaction"]["id"] == self.id
            assert self.status in ("incomplete", "requires_action" if seen.calls else "completed")
            seen.stop = "cut" if self.status == "incomplete" else "normal"
        else:
            assert name == "interaction.status_update"
            assert (data["interaction_id"], data["status"]) == (self.id, "in_progress")

    def take_delta(self, seen, kind, calls, delta):
        match kind, delta["type"]:
            case "model_output", "text":
                seen.text += delta["text"]
            case "thought", "thought_summary":
                seen.thought += delta["content"]["text"]
            case "function_call", "arguments_delta":
                calls[0][1] += delta["arguments"]
            case other:
                assert other == ("thought", "thought_signature")


@dataclass
class _Item:
    id: str
    type: str
    call: list | None = None
    told: str = ""
    parts: list = field(default_factory=list)  # whether each is open
    open: bool = True

    def check(self, item):
        """Each telling of an item agrees with its deltas."""
        told = item["arguments"] if self.call else "".join(part["text"] for part in item["content"])
        assert (item["id"], item["type"], told) == (self.id, self.type, self.told)


class _Responses(_JsonReader):
    def __init__(self, view):
        super().__init__(view)
        self.count, self.id, self.items, self.error = 0, None, [], None

    def take(self, name, text):
        assert json.loads(text)["sequence_number"] == self.count, "a gap in the sequence numbers"
        self.count += 1
        if name == "response.failed":
            assert self.error and json.loads(text)["response"]["error"]["message"] == self.error["message"]
            self.view.ending = "error"
        elif name == "error":  # the API's last event must follow
            super().take(name, text)
            self.error, self.view.ending = json.loads(text), None
        else:
            assert not self.error
            super().take(name, text)

    def take_json(self, name, data):
        assert (name == "response.created") == (self.id is None)
        seen = self.view.choice()
        if "response" in data:
            self.take_response(seen, name.removeprefix("response."), data["response"])
        elif name == "response.output_item.added":
            assert data["output_index"] == len(self.items), "a gap in the items"
            assert data["item"]["id"] not in [item.id for item in self.items]
            self.items.append(item := _Item(data["item"]["id"], data["item"]["type"]))
            if item.type == "function_call":
                assert data["item"]["call_id"]
                item.call = [data["item"]["name"], ""]
                seen.calls.append(item.call)
            item.check(data["item"])
        else:
            item = self.items[data["output_index"]]
            assert item.open and data.get("item_id", item.id) == item.id
            self.take_item_event(seen, item, name.removeprefix("response."), data)

    def take_response(self, seen, kind, response):
        self.id = self.id or response["id"]
        assert response["id"] == self.id
        for item, telling in zip(self.items, response["output"], strict=True):
            item.check(telling)
            assert not item.open or kind == telling["status"] != "completed"
        if kind not in ("created", "in_progress"):  # the second is also the keep-alive
            assert response["status"] == kind and bool(response["incomplete_details"]) == (
                kind != "completed"
            )
            seen.stop = {"completed": "normal", "incomplete": "cut"}[kind]
            self.view.ending = "terminator"

    def take_item_event(self, seen, item, kind, data):
        if kind == "content_part.added":
            assert data["content_index"] == len(item.parts), "a gap in the parts"
            item.parts.append(True)
        elif not (item.call or kind == "output_item.done"):
            assert item.parts[data["content_index"]], "an event for a closed part"
        match item.type, kind:
            case "message", "output_text.delta":
                seen.text += data["delta"]
            case "reasoning", "reasoning_text.delta":
                seen.thought += data["delta"]
            case "function_call", "function_call_arguments.delta":
                item.call[1] += data["delta"]
            case "function_call", "function_call_arguments.done":
                assert data["arguments"] == item.told
            case ("message", "output_text.done") | ("reasoning", "reasoning_text.done"):
                assert data["text"] == item.told
            case _, "content_part.done":
                assert data["part"]["text"] == item.told
                item.parts[data["content_index"]] = False
            case _, "output_item.done":
                assert not any(item.parts)
                item.check(data["item"])
                item.open = False
            case _:
                assert kind == "content_part.added"
        item.told += data.get("delta", "")


class _Text:
    """Its trip event is an ending, though the app's own `[DONE]` may still follow."""

    def __init__(self, view):
        self.view, self.seen = view, view.choice()

    def take(self, name, data):
        seen = self.seen
        if (name, data) == (None, DONE):
            seen.stop, self.view.ending = seen.stop or "normal", "terminator"
            return
        assert seen.stop is None, "an event after the trip"
        if name == "guardmw.trip":
            self.view.reasons.add(json.loads(data)["reason"])
            seen.stop = "cut"
        elif name == "tool_call":
            call = json.loads(data)
            assert call["id"]
            seen.calls.append([call["name"], json.dumps(call["arguments"])])
        elif name == "reasoning":
            seen.thought += data
        else:
            assert name is None
            seen.text += data


_READERS = {
    "chat": _Chat,
    "completions": _Completions,
    "responses": _Responses,
    "messages": _Messages,
    "interactions": _Interactions,
    "text": _Text,
    "gemini": readers_of_whole_calls.Gemini,
    "ollama": readers_of_whole_calls.Ollama,
    "vercel": readers_of_whole_calls.Vercel,
    "ag-ui": readers_of_whole_calls.AgUi,
}


def has_ended(dialect, view):
    return bool(view.ending or (dialect == "text" and view.reasons))


def whole_calls(view, seen=None):
    """A choice's calls, decoded. Half a call is allowed only in a reply that no client would act on."""
    calls = []
    for name, arguments in (seen or view.first).calls:
        try:
            calls.append((name, json.loads(arguments)))
        except ValueError:
            assert view.ending != "terminator" and not (seen or view.first).stop, "half a call is runnable"
    return calls


def without_stand_ins(calls, tools):
    """The model's own calls. A stand-in may hold only a declared name and a sentence of the guard's."""
    for name, arguments in calls:
        if name.startswith(STAND_IN):
            assert set(arguments) == {"tool", "error"} and arguments["tool"] in (None, *tools)
            assert re.fullmatch(r"[A-Za-z,.' ]+", arguments["error"]), "a stand-in quotes the model"
    return [call for call in calls if not call[0].startswith(STAND_IN)]
