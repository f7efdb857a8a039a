"""Drives the middleware for the Messages and Responses tests, and reads its output as a strict client."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anthropic
import anyio
import httpx2
import openai

from guardmw import GuardMiddleware
from guardmw.testing import Replay, ScriptedModel

CAPTURES = Path(__file__).parent.parent / "data" / "captures"
SCHEMA = {"type": "object"}
MESSAGES = {
    "model": "m",
    "max_tokens": 99,
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"name": name, "input_schema": SCHEMA} for name in ("rm", "ls")],
}
RESPONSES = {
    "model": "m",
    "input": "Hi",
    "tools": [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("rm", "ls")],
}


def hermes(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def sse(*events):
    """With the spaces of `json.dumps`, so that an event that we rewrote differs from the app's."""
    return b"".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events)


def replay(*events):
    return Replay(sse(*events))


def events_in(body):
    events = []
    for name, data in re.findall(rb"(?m)^(?:event: (.*)\n)?data: (\{.*)\n\n", body):
        events.append(json.loads(data))
        assert events[-1]["type"] == name.decode()
    return events


@dataclass
class Answer:
    status: int = 0
    chunks: list = field(default_factory=list)
    trips: list = field(default_factory=list)

    @property
    def body(self):
        return b"".join(self.chunks)

    @property
    def events(self):
        return events_in(self.body)

    def json(self):
        return json.loads(self.body)


def post(app, path, request, guard=True, **settings):
    answer = Answer()
    if guard:
        app = GuardMiddleware(app, on_trip=lambda trip: answer.trips.append(trip.reason), **settings)
    unread = [{"type": "http.request", "body": json.dumps(request).encode()}]

    async def receive():
        return unread.pop() if unread else await anyio.sleep_forever()

    async def send(message):
        answer.status = message.get("status", answer.status)
        if message.get("body"):
            answer.chunks.append(message["body"])

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers, "query_string": b""}
    with suppress(Crashed):
        anyio.run(_expecting_a_crash, app, scope, receive, send)
    return answer


class Crashed(Exception):
    pass


async def _expecting_a_crash(app, scope, receive, send):
    try:
        await app(scope, receive, send)
    except RuntimeError as error:
        raise Crashed if "scripted model crashed" in str(error) else error from None


def asker(path, default_request):
    def ask(*steps, stream=True, token_size=4, request=None, **settings):
        model = ScriptedModel(*steps, token_size=token_size)
        return post(model, path, {**default_request, "stream": stream, **(request or {})}, **settings)

    return ask


def _serving(body):
    response = httpx2.Response(200, content=body, headers={"content-type": "text/event-stream"})
    client = httpx2.Client(transport=httpx2.MockTransport(lambda request: response), trust_env=False)
    return {"base_url": "http://127.0.0.1:9", "api_key": "unused", "http_client": client}


def anthropic_message(body):
    with anthropic.Anthropic(**_serving(body)) as client, client.messages.stream(**MESSAGES) as stream:
        return stream.get_final_message()


def openai_events(body):
    with openai.OpenAI(**_serving(body)) as client, client.responses.stream(**RESPONSES) as stream:
        return list(stream)


def read_message(answer):
    """Add up a Messages stream, and fail on anything out of place."""
    first, *middle, last = [event for event in answer.events if event["type"] != "ping"]
    assert (first["type"], last["type"]) == ("message_start", "message_stop")
    message, blocks, inputs, unclosed = first["message"], first["message"]["content"], {}, set()
    for event in middle:
        index = event.get("index")
        assert message["stop_reason"] is None
        if event["type"] == "content_block_start":
            assert index == len(blocks)
            blocks.append(event["content_block"])
            unclosed.add(index)
        elif event["type"] == "content_block_delta":
            assert index in unclosed
            delta, block = event["delta"], blocks[index]
            if delta["type"] == "input_json_delta":
                inputs[index] = inputs.get(index, "") + delta["partial_json"]
            elif delta["type"] == "citations_delta":
                block.setdefault("citations", []).append(delta["citation"])
            elif (key := delta["type"].removesuffix("_delta")) in ("text", "thinking", "signature"):
                block[key] += delta[key]
        elif event["type"] == "content_block_stop":
            unclosed.remove(index)
        elif event["type"] == "message_delta":
            assert not unclosed
            message |= event["delta"] | {"guardmw": event.get("guardmw")}
            message["usage"] |= event["usage"]
    assert message["stop_reason"]
    for index, text in inputs.items():
        if blocks[index]["type"] == "tool_use":
            blocks[index]["input"] = json.loads(text)
    return message


def _contents(item):
    parts = [*(item.get("summary") or ()), *(item.get("content") or ())]
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)


def _told(item):
    return item.get("arguments") or item.get("input") or _contents(item)


def read_response(answer):
    """Give a Responses stream's last response, once every telling of each item is seen to agree."""
    first, *middle, last = events = answer.events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert first["type"] == "response.created"
    assert last["type"] == f"response.{last['response']['status']}"
    assert last["response"]["id"] == first["response"]["id"]
    items, texts, unclosed = [], [], set()
    for event in middle:
        kind, index = event["type"], event.get("output_index")
        if kind == "response.output_item.added":
            assert index == len(items)
            items.append(event["item"])
            texts.append({})
            unclosed.add(index)
        elif index is not None:
            assert index in unclosed
            assert event.get("item_id", items[index]["id"]) == items[index]["id"]
            place = event.get("content_index"), event.get("summary_index")
            if "command_index" in event:  # a shell's deltas are optional
                pass
            elif kind.endswith(".delta"):
                texts[index][place] = texts[index].get(place, "") + event["delta"]
            elif kind == "response.output_item.done":
                unclosed.remove(index)
                assert event["item"]["id"] == items[index]["id"]
                assert _told(event["item"]) == "".join(texts[index].values())
                items[index] = event["item"]
            elif kind.endswith(".done"):
                assert _told({**event, "content": [event.get("part", event)]}) == texts[index].get(place, "")
    output = last["response"]["output"]
    assert [(item["id"], _told(item)) for item in output] == [(item["id"], _told(item)) for item in items]
    assert len({item["id"] for item in output}) == len(output)
    assert all(output[index]["status"] == "incomplete" for index in unclosed)
    return {**last["response"], "guardmw": last.get("guardmw")}


def outline(blocks):
    """Blocks or items, each as its text, `("thinking", text)`, `(name, arguments)` or its type."""
    lines = []
    for block in blocks:
        match block["type"]:
            case "text" | "message":
                lines.append(block.get("text") or _contents(block))
            case "thinking" | "reasoning":
                lines.append(("thinking", block.get("thinking") or _contents(block)))
            case "tool_use" | "custom_tool_call":
                lines.append((block["name"], block["input"]))
            case "function_call":
                lines.append((block["name"], json.loads(block["arguments"])))
            case kind:
                lines.append(kind)
    return lines
