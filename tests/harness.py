"""A hand-written ASGI server and client, which check the protocol as they go."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from guardmw import GuardMiddleware

DATA = Path(__file__).parent / "data"
CHAT = "/v1/chat/completions"
DONE = b"data: [DONE]\n\n"
ENVELOPE = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}


def tool(name, **schema):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", **schema}}}


def chat_request(**members):
    messages = [{"role": "user", "content": "Hello"}]
    return {"model": "m", "stream": True, "messages": messages, "tools": [tool("rm"), tool("ls")], **members}


def hermes(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return f'<tool_call>{{"name": "{name}", "arguments": {text}}}</tool_call>'


def event(data):
    return b"data: %b\n\n" % json.dumps(data).encode()


def chunk(finish=None, index=0, choice=(), top=(), **delta):
    choices = [{"index": index, "delta": delta, "finish_reason": finish, **dict(choice)}]
    return event({**ENVELOPE, "choices": choices, **dict(top)})


def piece(arguments="", name=None, index=0, id=None, **members):
    """A chunk with one fragment of a structured call."""
    entry = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **members}
    return chunk(tool_calls=[{key: value for key, value in entry.items() if value is not None}])


def sending(*chunks, content_type="text/event-stream", status=200, headers=()):
    """An app that sends these chunks, and sleeps at any number among them."""

    async def app(scope, receive, send):
        start = [(b"content-type", content_type.encode()), *headers]
        await send({"type": "http.response.start", "status": status, "headers": start})
        for item in chunks:
            if isinstance(item, int | float):
                await anyio.sleep(item)
            else:
                await send({"type": "http.response.body", "body": item, "more_body": True})
        await send({"type": "http.response.body"})

    return app


def sending_json(document, **options):
    body = json.dumps(document).encode()
    length = [(b"content-length", b"%d" % len(body))]
    return sending(body, content_type="application/json", headers=length, **options)


@dataclass(repr=False)  # asyncio takes the repr of a task's result, which may be megabytes
class Exchange:
    """One request. `stop_reading_after` and `leave_after` count the body messages that the client takes."""

    request: object = field(default_factory=chat_request)
    path: str = CHAT
    method: str = "POST"
    request_headers: tuple = ((b"content-type", b"application/json"),)
    spec_version: str = "2.3"
    stop_reading_after: int | None = None
    leave_after: int | None = None
    read_delay: float = 0

    status: int | None = None
    headers: dict = field(default_factory=dict)
    chunks: list = field(default_factory=list)
    others: list = field(default_factory=list)
    complete: bool = False
    error: Exception | None = None
    trips: list = field(default_factory=list)

    async def run(self, app):
        request = json.dumps(self.request).encode() if isinstance(self.request, dict) else self.request
        self._unsent = list(request) if isinstance(request, list) else [request]
        self._over = anyio.Event()
        self._writing = False
        self.scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": self.spec_version},
            "http_version": "1.1",
            "method": self.method,
            "path": self.path,
            "query_string": b"",
            "headers": list(self.request_headers),
        }
        with anyio.fail_after(60):
            try:
                await app(self.scope, self._receive, self._send)
            except AssertionError:
                raise
            except Exception as error:
                self.error = error
        return self

    def leave(self):
        self._over.set()

    async def _receive(self):
        if self._unsent:
            return {"type": "http.request", "body": self._unsent.pop(0), "more_body": bool(self._unsent)}
        await self._over.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        if message["type"] == "http.response.start":
            assert self.status is None, "a second start"
            self.status = message["status"]
            self.headers = {name.decode(): value.decode() for name, value in message.get("headers", ())}
        elif message["type"] == "http.response.body":
            assert self.status and not self.complete and not self._writing
            await self._take(message)
        else:
            self.others.append(message)

    async def _take(self, message):
        if self._over.is_set():
            if self.spec_version == "2.4":
                raise OSError("the client has left")
            return
        self._writing = True
        try:
            if len(self.chunks) == self.stop_reading_after:
                await anyio.sleep_forever()
            if self.read_delay:
                await anyio.sleep(self.read_delay)
        finally:
            self._writing = False
        self.chunks.append(bytes(message.get("body", b"")))
        self.complete = not message.get("more_body")
        if self.complete and "content-length" in self.headers:
            assert int(self.headers["content-length"]) == len(self.body)
        if self.complete or len(self.chunks) == self.leave_after:
            self.leave()

    @property
    def body(self):
        return b"".join(self.chunks)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def reasons(self):
        return [trip.reason for trip in self.trips]

    @property
    def chat(self):
        return (
            ChatView(self.body) if "event-stream" in self.headers["content-type"] else ChatView.of(self.json)
        )


async def guarded(app, exchange=None, **settings):
    exchange = Exchange(exchange) if isinstance(exchange, dict) else exchange or Exchange()
    return await exchange.run(GuardMiddleware(app, **{"on_trip": exchange.trips.append, **settings}))


def guard(app, exchange=None, **settings):
    """Put a request to `app` behind the guard. `exchange` may be just the request's body."""
    return anyio.run(lambda: guarded(app, exchange, **settings))


def sse_events(body):
    """The (name, data) of each event that a client would dispatch."""
    events, name, data = [], None, []
    for line in re.split(r"\r\n|\r|\n", body.decode("utf-8-sig"))[:-1]:
        key, _, value = line.partition(":")
        if key == "data":
            data.append(value.removeprefix(" "))
        elif key == "event":
            name = value.strip()
        elif not line:
            events += [(name, "\n".join(data))] if data else []
            name, data = None, []
    return events


@dataclass
class ChoiceView:
    content: str = ""
    reasoning: str = ""
    entries: list = field(default_factory=list)
    finish: str | None = None

    @property
    def calls(self):
        return [
            (entry["function"]["name"], json.loads(entry["function"]["arguments"])) for entry in self.entries
        ]


def _accumulate(target, source):
    for key, value in source.items():
        if isinstance(value, dict):
            _accumulate(target.setdefault(key, {}), value)
        elif key != "index":
            target[key] = target[key] + value if key in target else value


class ChatView:
    """A Chat reply as an SDK's accumulator sees it: strings are joined, and indexes are list positions."""

    def __init__(self, body=b""):
        self.choices, self.chunks = [], []
        self.error = self.note = self.usage = None
        self.done = False
        for _, data in sse_events(body):
            assert not self.done and not self.error, "an event after the ending"
            self.done = data == "[DONE]"
            if not self.done:
                self._take(json.loads(data), "delta")

    @classmethod
    def of(cls, document):
        view = cls()
        view._take(document, "message")
        return view

    def _take(self, data, member):
        self.chunks.append(data)
        self.error = data.get("error")
        self.note = data.get("guardmw", self.note)
        self.usage = data.get("usage") or self.usage
        for choice in data.get("choices", ()):
            if choice["index"] == len(self.choices):
                self.choices.append(ChoiceView())
            view, delta = self.choices[choice["index"]], choice.get(member, {})
            view.content += delta.get("content") or ""
            view.reasoning += delta.get("reasoning_content") or ""
            if choice.get("finish_reason"):
                assert view.finish is None, "a second finish"
                view.finish = choice["finish_reason"]
            for entry in delta.get("tool_calls") or ():
                position = entry["index"] if member == "delta" else len(view.entries)
                if position == len(view.entries):
                    view.entries.append({})
                _accumulate(view.entries[position], entry)

    def __getattr__(self, name):
        return getattr(self.choices[0] if self.choices else ChoiceView(), name)
