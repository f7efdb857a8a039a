"""One reply, written in each dialect that has calls and read back, so that one test covers all three.

Unlike `ScriptedModel`, these write what no healthy server would. A number among tokens or parts is a pause.
"""

import json
from dataclasses import dataclass, field

import pytest

from tests import harness
from tests.dialects import blocks
from tests.harness import DONE, ENVELOPE, Exchange, chunk, guard, sending, sending_json, sse_events

FINISHES = ("stop", "calls", "cut")  # each dialect's `finishes` spells these


class Part:
    def __init__(self, *tokens, members=(), closing=()):
        self.tokens = tokens
        self.text = "".join(token for token in tokens if isinstance(token, str))
        self.members = dict(members)  # of its entry, block or item
        self.closing = dict(closing)  # of its `content_block_stop`

    def each(self, write):
        return [write(token) if isinstance(token, str) else token for token in self.tokens]


class Says(Part):
    pass


class Thinks(Part):
    pass


class Calls(Part):
    """`first` comes with the name. `final` replaces the tokens where the arguments are told whole."""

    def __init__(self, name, *tokens, id="call_1", first="", final=None, **options):
        super().__init__(*tokens, **options)
        self.name, self.id, self.first = name, id, first
        self.text = first + self.text if final is None else final


@dataclass
class Item:
    """Any other block or item. In Responses it may differ as it is added and in the last response."""

    body: dict
    events: list = field(default_factory=list)
    added: dict | None = None
    final: dict | None = None
    closing: dict = field(default_factory=dict)


@dataclass
class Seen:
    """What a strict client makes of a reply. `finish` is `stop`, `calls`, `cut` or `error`."""

    finish: str | None
    calls: list = field(default_factory=list)
    ids: list = field(default_factory=list)
    text: str = ""
    reasoning: str = ""


def pieces(text, size=5):
    return [text[start : start + size] for start in range(0, len(text), size)]


def is_pause(step):
    return isinstance(step, int | float)


def is_streamed(result):
    return "event-stream" in result.headers["content-type"]


def wire(steps):
    return b"".join(step for step in steps if not is_pause(step))


def payloads(body):
    return [json.loads(data) for _, data in sse_events(body) if data != "[DONE]"]


class Api:
    def exchange(self, stream=True, path=None, **members):
        return Exchange({**self.request, "stream": stream, **members}, path or self.path)

    def app(self, *parts, stream=True, finish=None):
        if stream:
            return sending(*self.stream(*parts, finish=finish))
        return sending_json(self.whole(*parts, finish=finish))

    def ask(self, *parts, stream=True, finish=None, request=(), **settings):
        app = self.app(*parts, stream=stream, finish=finish)
        return guard(app, self.exchange(stream, **dict(request)), **settings)

    def read(self, result):
        assert result.complete and result.error is None
        last = payloads(result.body)[-1] if is_streamed(result) else result.json
        if last.get("error") or last.get("type") in ("error", "response.failed"):
            return Seen("error")
        return self._read(result)

    def _finish(self, parts, finish):
        usual = "calls" if any(isinstance(part, Calls) for part in parts) else "stop"
        return dict(zip(FINISHES, self.finishes, strict=True)).get(finish or usual, finish)

    def _named(self, finish):
        return FINISHES[self.finishes.index(finish)] if finish in self.finishes else finish


class Chat(Api):
    name, path, request = "chat", harness.CHAT, harness.chat_request()
    finishes = ("stop", "tool_calls", "length")
    tool = staticmethod(harness.tool)

    def stream(self, *parts, finish=None):
        steps, index = [chunk(role="assistant", content="")], 0
        for part in parts:
            if isinstance(part, Calls):
                steps += self._call(part, index)
                index += 1
            elif isinstance(part, Part):
                steps += self._prose(part)
            else:
                steps.append(part)
        return [*steps, chunk(self._finish(parts, finish)), DONE]

    def whole(self, *parts, finish=None):
        message = {"role": "assistant", "content": None}
        for part in parts:
            if isinstance(part, Calls):
                message.setdefault("tool_calls", []).append(self._entry(part, part.text))
            else:
                message[self._key(part)] = (message.get(self._key(part)) or "") + part.text
        choice = {"index": 0, "message": message, "finish_reason": self._finish(parts, finish)}
        return {**ENVELOPE, "object": "chat.completion", "choices": [choice]}

    def _key(self, part):
        return "content" if isinstance(part, Says) else "reasoning_content"

    def _prose(self, part):
        return part.each(lambda token: chunk(**{self._key(part): token}))

    def _entry(self, call, arguments):
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function, **call.members}

    def _call(self, call, index):
        opening = chunk(tool_calls=[{"index": index, **self._entry(call, call.first)}])
        return [opening, *call.each(lambda text: chunk(tool_calls=[self._fragment(index, text)]))]

    def _fragment(self, index, text):
        return {"index": index, "function": {"arguments": text}}

    def _read(self, result):
        view = result.chat
        ids = [entry["id"] for entry in view.entries]
        return Seen(self._named(view.finish), view.calls, ids, view.content, view.reasoning)


class Blocks(Api):
    def _seen(self, finish, items, id_key):
        seen = Seen(finish)
        for item, line in zip(items, blocks.outline(items), strict=True):
            if item["type"] in ("text", "message"):
                seen.text += line
            elif item["type"] in ("thinking", "reasoning"):
                seen.reasoning += line[1]
            elif isinstance(line, tuple):
                seen.calls.append(line)
                seen.ids.append(item[id_key])
        return seen


class Messages(Blocks):
    name, path, request = "messages", "/v1/messages", blocks.MESSAGES
    finishes = ("end_turn", "tool_use", "max_tokens")

    def tool(self, name, **schema):
        return {"name": name, "input_schema": {"type": "object", **schema}}

    def stream(self, *parts, finish=None):
        events, index = [{"type": "message_start", "message": self.whole() | {"stop_reason": None}}], 0
        for part in parts:
            if is_pause(part):
                events.append(part)
                continue
            block, deltas = self._opening(part)
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            at = {"type": "content_block_delta", "index": index}
            events += [delta if is_pause(delta) else {**at, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index, **part.closing})
            index += not part.closing.get("incomplete")
        delta = {"stop_reason": self._finish(parts, finish), "stop_sequence": None}
        events.append({"type": "message_delta", "delta": delta, "usage": {"output_tokens": 9}})
        return [step if is_pause(step) else blocks.sse(step) for step in [*events, {"type": "message_stop"}]]

    def whole(self, *parts, finish=None):
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": "m",
            "content": [self._block(part) for part in parts],
            "stop_reason": self._finish(parts, finish),
            "stop_sequence": None,
            "usage": {"input_tokens": 3, "output_tokens": 1},
        }

    def _block(self, part):
        if isinstance(part, Item):
            return part.body
        block, _ = self._opening(part)
        if isinstance(part, Calls):
            return block | {"input": json.loads(part.text)}
        return block | {block["type"]: part.text}

    def _opening(self, part):
        if isinstance(part, Item):
            return part.body, part.events
        if isinstance(part, Calls):
            block = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            kind, key = "input_json_delta", "partial_json"
            part = Part(*filter(None, [part.first]), *part.tokens, members=part.members)
        elif isinstance(part, Says):
            block, kind, key = {"type": "text", "text": ""}, "text_delta", "text"
        else:
            block = {"type": "thinking", "thinking": "", "signature": "c2ln"}
            kind, key = "thinking_delta", "thinking"
        return block | part.members, part.each(lambda token: {"type": kind, key: token})

    def reply(self, result):
        if not is_streamed(result):
            return result.json
        return blocks.read_message(blocks.Answer(chunks=result.chunks))

    def _read(self, result):
        message = self.reply(result)
        return self._seen(self._named(message["stop_reason"]), message["content"], "id")


class Responses(Blocks):
    name, path, request = "responses", "/v1/responses", blocks.RESPONSES
    finishes = ("completed", "completed", "incomplete")

    def tool(self, name, **schema):
        return {"type": "function", "name": name, "parameters": {"type": "object", **schema}}

    def stream(self, *parts, finish=None):
        events = [{"type": "created", "response": self.whole(finish="in_progress")}]
        kept = []
        for part in parts:
            if is_pause(part):
                events.append(part)
                continue
            at, item = {"output_index": len(kept)}, self._item(part, len(kept))
            kept.append(part)
            events.append({"type": "output_item.added", **at, "item": item.added or item.body})
            events += [e if is_pause(e) else {**e, **at, "item_id": item.body["id"]} for e in item.events]
            events.append({"type": "output_item.done", **at, "item": item.body})
        response = self.whole(*kept, finish=finish)
        events.append({"type": response["status"], "response": response})
        numbers = iter(range(len(events)))
        return [event if is_pause(event) else self._event(event, next(numbers)) for event in events]

    def whole(self, *parts, finish=None):
        items = [self._item(part, index) for index, part in enumerate(parts)]
        return {
            "id": "resp_1",
            "object": "response",
            "created_at": 1,
            "model": "m",
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "status": self._finish(parts, finish),
            "incomplete_details": {"reason": "max_output_tokens"} if finish == "cut" else None,
            "output": [item.final or item.body for item in items],
        }

    def _event(self, event, number):
        return blocks.sse({**event, "type": f"response.{event['type']}", "sequence_number": number})

    def _item(self, part, index):
        if isinstance(part, Item):
            return part
        head = {"id": f"item_{index}", "status": "completed"}
        if isinstance(part, Calls):
            body = {**head, "type": "function_call", "call_id": part.id, "name": part.name, **part.members}
            events = part.each(lambda token: {"type": "function_call_arguments.delta", "delta": token})
            events.append({"type": "function_call_arguments.done", "name": part.name, "arguments": part.text})
            added = {**body, "status": "in_progress", "arguments": part.first}
            return Item({**body, "arguments": part.text}, events, added)
        if isinstance(part, Says):
            body, more = {**head, "type": "message", "role": "assistant"}, {"logprobs": []}
            content = {"type": "output_text", "text": part.text, "annotations": [], **part.members}
        else:
            body, more = {**head, "type": "reasoning", "summary": []}, {}
            content = {"type": "reasoning_text", "text": part.text}
        kind = content["type"]
        events = [
            {"type": "content_part.added", "part": {"type": kind, "text": "", "annotations": []}},
            *part.each(lambda token: {"type": f"{kind}.delta", "delta": token, **more}),
            *(
                {"type": "output_text.annotation.added", "annotation_index": n, "annotation": annotation}
                for n, annotation in enumerate(content.get("annotations", ()))
            ),
            {"type": f"{kind}.done", "text": part.text, **more},
            {"type": "content_part.done", "part": content},
        ]
        events = [event if is_pause(event) else {**event, "content_index": 0} for event in events]
        return Item({**body, "content": [content]}, events, {**body, "status": "in_progress", "content": []})

    def reply(self, result):
        if not is_streamed(result):
            return result.json
        blocks.openai_events(result.body)
        return blocks.read_response(blocks.Answer(chunks=result.chunks))

    def _read(self, result):
        response = self.reply(result)
        seen = self._seen(self._named(response["status"]), response["output"], "call_id")
        if seen.calls and seen.finish == "stop":
            seen.finish = "calls"
        return seen


CHAT, MESSAGES, RESPONSES = APIS = Chat(), Messages(), Responses()


def each_api(*apis):
    return pytest.mark.parametrize("api", apis or APIS, ids=lambda api: api.name)


either_form = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
each_release = pytest.mark.parametrize("release", ["call", "reply", "stream"])
each_delivery = pytest.mark.parametrize(
    "delivery",
    [{"release": "call"}, {"release": "reply"}, {"release": "stream"}, {"stream": False}],
    ids=["call", "reply", "stream", "whole"],
)
