"""A model that answers each attempt differently, and what a strict client makes of the reply."""

import json
from dataclasses import dataclass

import anyio
import pytest

from guardmw.testing import Call, ScriptedModel
from tests.harness import Exchange, guarded, hermes
from tests.reliability.readers import read, split_events, whole_calls
from tests.reliability.streams import PATHS, WITH_STRUCTURED_CALLS, request_in

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "depth": {"type": "integer"}},
    "required": ["path"],
}
GOOD = ("ls", {"path": "/tmp"})

every_dialect = pytest.mark.parametrize("dialect", WITH_STRUCTURED_CALLS)
both_forms = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
both_kinds_of_call = pytest.mark.parametrize("call", [hermes, Call], ids=["raw", "structured"])


def attempts(*scripts, **options):
    """Follows one script for each attempt, and the last from then on."""
    model = ScriptedModel(lambda request: scripts[min(len(model.replies), len(scripts) - 1)], **options)
    return model


def request_for(dialect, stream=True, **members):
    request = request_in(dialect, stream=stream, **members)
    for tool in request["tools"]:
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
    exchange = Exchange(request or request_for(dialect), PATHS[dialect], **dict(client))
    await guarded(app, exchange, **{"format": "hermes", **settings})
    if exchange.status != 200:
        return Outcome(exchange, calls=[], stop="error")
    if "event-stream" not in exchange.headers["content-type"]:
        return Outcome(exchange, *_read_whole(dialect, exchange.json), _usage([exchange.json]))
    view = read(dialect, exchange.body)
    events = [json.loads(data) for _, data in split_events(exchange.body)[0] if data != "[DONE]"]
    stop = "error" if view.ending == "error" else view.ending and view.first.stop
    return Outcome(exchange, view.first.text, whole_calls(view), stop, _usage(events))


def ask(dialect, app, request=None, client=(), **settings):
    return anyio.run(lambda: asking(dialect, app, request, client, **settings))


def _usage(events):
    usage = {}
    for event in events:
        reply = event if "error" in event else event.get("response") or event.get("message") or event
        usage |= reply.get("usage") or {}
    if not usage:
        return None
    keys = (
        ("prompt_tokens", "completion_tokens")
        if "prompt_tokens" in usage
        else ("input_tokens", "output_tokens")
    )
    return tuple(usage[key] for key in keys)


def _read_whole(dialect, reply):
    if dialect == "chat":
        [choice] = reply["choices"]
        calls = [entry["function"] for entry in choice["message"].get("tool_calls") or ()]
        text, is_cut = choice["message"]["content"] or "", choice["finish_reason"] == "length"
    elif dialect == "responses":
        calls = [item for item in reply["output"] if item["type"] == "function_call"]
        parts = [part for item in reply["output"] if item["type"] == "message" for part in item["content"]]
        text, is_cut = "".join(part["text"] for part in parts), reply["status"] == "incomplete"
    else:
        calls = [block for block in reply["content"] if block["type"] == "tool_use"]
        text = "".join(block["text"] for block in reply["content"] if block["type"] == "text")
        is_cut = reply["stop_reason"] == "max_tokens"
    decoded = [
        (call["name"], call["input"] if "input" in call else json.loads(call["arguments"])) for call in calls
    ]
    return text, decoded, "cut" if is_cut else "normal"
