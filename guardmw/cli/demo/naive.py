"""The demo's unguarded server. It finds calls such as `[get_weather(city="Paris")]` with a regex."""

import ast
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from guardmw.testing import ScriptedModel

# Right for every call, and exponential for a near miss: `.*` can also swallow the arguments after its own.
CALL = re.compile(r"\[\w+\((?:\w+=.*,\s*)*(?:\w+=.*)?\)\]")


def near_miss(seconds: float) -> str:
    """Text on which `CALL` backtracks for between `seconds` and twice that, on this machine."""

    def text(arguments: int) -> str:
        return "[plot(" + ", ".join(f"y{n}={n}" for n in range(arguments)) + ", and so on]"

    arguments, took = 8, 0.0
    while took < 0.03:
        arguments += 1
        start = time.process_time()
        CALL.fullmatch(text(arguments))
        took = time.process_time() - start
    while took < seconds:  # each further argument doubles the time
        arguments, took = arguments + 1, took * 2
    return text(arguments)


def parse(text: str) -> dict[str, Any]:
    if not CALL.fullmatch(text):
        return {"content": text}
    call = ast.parse(text[1:-1], mode="eval").body
    assert isinstance(call, ast.Call)
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    function = {"name": ast.unparse(call.func), "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"index": 0, "id": "call_0", "type": "function", "function": function}]}


class NaiveServer:
    """Gathers the model's text, and parses it on the event loop when the model has finished."""

    def __init__(self, model: ScriptedModel) -> None:
        self.model = model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = self.events(await Request(scope, receive).json())
        await StreamingResponse(events, media_type="text/event-stream")(scope, receive, send)

    async def events(self, request: dict[str, Any]) -> AsyncIterator[str]:
        tokens = []
        async with aclosing(self.model.events(request)) as events:
            async for event in events:
                chunk = json.loads(event.removeprefix(b"data: "))
                choice = chunk["choices"][0]
                if choice["finish_reason"]:
                    break
                tokens.append(choice["delta"]["content"])
        choice["delta"] = parse("".join(tokens))
        if "tool_calls" in choice["delta"]:
            choice["finish_reason"] = "tool_calls"
        yield f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
