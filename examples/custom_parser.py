"""A parser of the kind that model servers ship, and the guard keeping it within bounds.

    uvicorn examples.custom_parser:app

It reads the whole call again on every token, so its cost grows with the square of the call's size.
The guard runs it off the event loop, and ends any reply on which it has spent `parse_budget`.
"""

import json
from typing import Any

import partial_json_parser
from fastapi import FastAPI

from examples.fastapi_server import chat_completions
from guardmw import Arguments, CallEnd, CallStart, GuardMiddleware, Text

OPEN, CLOSE = "<tool_call>", "</tool_call>"

Event = Text | CallStart | Arguments | CallEnd


class ReparsingParser:
    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self.buffer = ""
        self.announced = False

    def feed(self, text: str) -> list[Event]:
        self.buffer += text
        events: list[Event] = []
        while True:
            events += self.take_text()
            if not self.buffer.startswith(OPEN):
                return events
            body, closed, rest = self.buffer.removeprefix(OPEN).partition(CLOSE)
            events += self.announce(body)
            if not closed:
                return events
            # If the model wrote bad JSON this raises, and the guard ends this one reply with `parser_error`.
            events += [Arguments(json.dumps(json.loads(body)["arguments"])), CallEnd()]
            self.buffer, self.announced = rest, False

    def close(self) -> list[Event]:
        # A call that was announced and never ended is reported by the guard, as `incomplete_call`.
        return [Text(self.buffer)] if self.buffer and not self.announced else []

    def take_text(self) -> list[Event]:
        """Release what comes before a marker, or before what may yet become one."""
        end = self.buffer.find(OPEN)
        if end < 0:
            end = next(i for i in range(len(self.buffer) + 1) if OPEN.startswith(self.buffer[i:]))
        text, self.buffer = self.buffer[:end], self.buffer[end:]
        return [Text(text)] if text else []

    def announce(self, body: str) -> list[Event]:
        try:
            call = partial_json_parser.loads(body)  # the quadratic step
        except ValueError:
            return []
        if self.announced or "arguments" not in call:
            return []
        self.announced = True
        return [CallStart(call["name"])]


app = FastAPI()
app.add_middleware(GuardMiddleware, format="examples.custom_parser:ReparsingParser", parse_budget="500ms")
app.add_api_route("/v1/chat/completions", chat_completions, methods=["POST"])
