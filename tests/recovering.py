"""A model that answers each attempt differently, and what a strict client makes of the reply."""

import json
from dataclasses import dataclass

import anyio
import pytest

from guardmw.testing import Call, ScriptedModel
from tests.harness import Exchange, event, guarded, hermes
from tests.reliability.readers import read, split_frames, whole_calls
from tests.reliability.streams import (
    OF_MODELS,
    ROUTES,
    WITH_STRUCTURED_CALLS,
    WITH_WHOLE_CALLS,
    media_type_of,
    path_of,
    request_in,
)

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "depth": {"type": "integer"}},
    "required": ["path"],
}
GOOD = ("ls", {"path": "/tmp"})
_USAGE_KEYS = [
    ("prompt_tokens", "completion_tokens"),
    ("input_tokens", "output_tokens"),
    ("promptTokenCount", "candidatesTokenCount"),
    ("total_input_tokens", "total_output_tokens"),
    ("prompt_eval_count", "eval_count"),
]

every_dialect = pytest.mark.parametrize("dialect", OF_MODELS)
with_calls_in_pieces = pytest.mark.parametrize("dialect", WITH_STRUCTURED_CALLS)
both_forms = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
both_kinds_of_call = pytest.mark.parametrize("call", [hermes, Call], ids=["raw", "structured"])


def attempts(*scripts, **options):
    """Follows one script for each attempt, and the last from then on."""
    model = ScriptedModel(lambda request: scripts[min(len(model.replies), len(scripts) - 1)], **options)
    return model


def in_turn(*apps):
    """Runs one app for each attempt, and the last from then on. `runs` counts the attempts."""

    async def app(scope, receive, send):
        app.runs += 1
        await apps[min(app.runs, len(apps)) - 1](scope, receive, send)

    app.runs = 0
    return app


def request_for(dialect, stream=True, **members):
    request = request_in(dialect, stream=stream, **members)
    for tool in request["tools"][0].get("functionDeclarations", request["tools"]):
        tool = tool.get("function", tool)
        tool["input_schema" if dialect == "messages" else "parameters"] = SCHEMA
    return request


@dataclass
class Outcome:
    exchange: Exchange
    text: str = ""
    calls: list = ()
    stop: str | None = None  # "normal", "cut" or "error"
    usage: tuple | None = None  # input and output tokens

    @property
    def summary(self):
        return self.text, self.calls, self.stop, self.exchange.reasons


async def asking(dialect, app, request=None, client=(), **settings):
    request = request or request_for(dialect)
    path = path_of(dialect, request if isinstance(request, dict) else {})
    exchange = Exchange(request, path, **dict(client))
    await guarded(app, exchange, **{"format": "hermes", "routes": ROUTES, **settings})
    if exchange.status != 200:
        return Outcome(exchange, calls=[], stop="error")
    body = exchange.body
    if media_type_of(dialect) not in exchange.headers["content-type"]:
        if dialect not in WITH_WHOLE_CALLS:
            return Outcome(exchange, *_read_whole(dialect, exchange.json), _usage([exchange.json]))
        body = event(exchange.json) if dialect == "gemini" else body + b"\n"  # it has the shape of an event
    view = read(dialect, body)
    events = [json.loads(data) for _, data in split_frames(dialect, body)[0] if data != "[DONE]"]
    stop = "error" if view.ending == "error" else view.ending and view.first.stop
    return Outcome(exchange, view.first.text, whole_calls(view), stop, _usage(events))


def ask(dialect, app, request=None, client=(), **settings):
    return anyio.run(lambda: asking(dialect, app, request, client, **settings))


def _usage(events):
    usage = {}
    for one in events:
        is_flat = "error" in one or "done" in one or one.get("type") == "RUN_ERROR"
        reply = one if is_flat else one.get("response") or one.get("message") or one.get("interaction") or one
        usage |= reply if "done" in reply else reply.get("usage") or reply.get("usageMetadata") or {}
    return next((tuple(usage[key] for key in keys) for keys in _USAGE_KEYS if keys[0] in usage), None)


def _read_whole(dialect, reply):
    if dialect == "chat":
        [choice] = reply["choices"]
        calls = [entry["function"] for entry in choice["message"].get("tool_calls") or ()]
        text, is_cut = choice["message"]["content"] or "", choice["finish_reason"] == "length"
    elif dialect == "responses":
        calls = [item for item in reply["output"] if item["type"] == "function_call"]
        parts = [part for item in reply["output"] if item["type"] == "message" for part in item["content"]]
        text, is_cut = "".join(part["text"] for part in parts), reply["status"] == "incomplete"
    elif dialect == "interactions":
        calls = [{**step, "input": step["arguments"]} for step in reply["steps"] if "arguments" in step]
        text = "".join(part["text"] for step in reply["steps"] for part in step.get("content", ()))
        is_cut = reply["status"] == "incomplete"
    else:
        calls = [block for block in reply["content"] if block["type"] == "tool_use"]
        text = "".join(block["text"] for block in reply["content"] if block["type"] == "text")
        is_cut = reply["stop_reason"] == "max_tokens"
    decoded = [
        (call["name"], call["input"] if "input" in call else json.loads(call["arguments"])) for call in calls
    ]
    return text, decoded, "cut" if is_cut else "normal"
