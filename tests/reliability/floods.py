"""Streams that never end, each with something new in every event for the guard to remember."""

import json
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from tests.harness import ENVELOPE, chunk, event, hermes, piece

FILL = "x" * 200
COUNTING = "".join(map(str, range(5000)))  # long, and no repetition


class Flood(NamedTuple):
    dialect: str
    opening: bytes
    nth: Callable[[int], bytes]
    kept: bool

    def events(self):
        yield self.opening
        yield from map(self.nth, count(1))


def typed(kind, /, **members):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), json.dumps({"type": kind, **members}).encode())


def key(n):
    return f"{FILL}{n}"


def _chat_floods():
    held = piece('{"a": "', "rm", id="call_1")
    fragment = {"tool_calls": [{"index": 0, "function": {"arguments": "a"}}]}
    return {
        "empty choices": (b"", lambda n: chunk(index=n)),
        "choices": (b"", lambda n: chunk(index=n, content="a")),
        "finished choices": (b"", lambda n: chunk("stop", index=n)),
        "calls": (b"", lambda n: piece(f'{{"a": {n}}}', "rm", index=n)),
        "open calls": (b"", lambda n: piece("", "rm", index=n)),
        "broken calls": (b"", lambda n: piece(f"[{n}]", "rm", index=n)),
        "argument of a broken call": (piece("]", "rm"), lambda n: piece(key(n))),
        "raw calls": (b"", lambda n: chunk(content=hermes("rm", {"a": n}))),
        "malformed calls": (b"", lambda n: chunk(content=hermes("rm", f"{{{n}}}"))),
        "ids": (held, lambda n: piece(id=key(n))),
        "indexes": (b"", lambda n: piece(index=key(n) * 99, id="call_1")),
        "indexes without a call": (held, lambda n: piece(index=key(n))),
        "keys of a call": (held, lambda n: piece(**{key(n): 1})),
        "empty keys of a call": (held, lambda n: piece(**{key(n): 0})),
        "keys of a chunk": (held, lambda n: chunk(top={key(n): 1}, **fragment)),
        "keys of a delta": (held, lambda n: chunk(**{key(n): 1})),
        "usage": (held, lambda n: event({**ENVELOPE, "choices": [], "usage": {key(n): 1}})),
        "comments": (held, lambda n: b": %d\n" % n),
    }


def _completions_floods():
    def text(index, text):
        return event({**ENVELOPE, "choices": [{"index": index, "text": text}]})

    return {"empty choices": (b"", lambda n: text(n, "")), "choices": (b"", lambda n: text(n, "a"))}


def _messages_floods():
    def start(index, kind, **members):
        return typed("content_block_start", index=index, content_block={"type": kind, **members})

    def delta(index, kind, **members):
        return typed("content_block_delta", index=index, delta={"type": kind, **members})

    def stop(index):
        return typed("content_block_stop", index=index)

    def message(*content):
        return typed("message_start", message={"id": "msg_1", "content": content, "usage": {}})

    held = start(0, "tool_use", name="rm") + delta(0, "input_json_delta", partial_json='{"a": "')
    marker = start(0, "text") + delta(0, "text_delta", text="<tool")
    floods = {
        "open blocks": (b"", lambda n: start(n, "text", text="a")),
        "closed blocks": (b"", lambda n: start(n, "thinking") + stop(n)),
        "blocks at one index": (b"", lambda n: start(0, "unknown")),
        "unannounced text": (b"", lambda n: delta(n, "text_delta", text="a")),
        "unannounced calls": (b"", lambda n: delta(n, "input_json_delta", partial_json="{")),
        "calls": (b"", lambda n: start(n, "tool_use", name="rm", input={"a": n}) + stop(n)),
        "broken calls": (
            b"",
            lambda n: (
                start(n, "tool_use", name="rm")
                + delta(n, "input_json_delta", partial_json=f"[{n}]")
                + stop(n)
            ),
        ),
        "names": (b"", lambda n: start(n, "tool_use", name=key(n), id=key(n) * 9)),
        "raw calls": (b"", lambda n: delta(0, "text_delta", text="a" + hermes("rm", {"a": n}))),
        "events about a call": (held, lambda n: delta(0, "unknown")),
        "events behind a marker": (marker, lambda n: delta(0, "citations_delta", citation=key(n))),
        "starts": (b"", lambda n: message({"type": "text", "text": "a"}, {"type": "unknown", "a": key(n)})),
        "usage": (b"", lambda n: typed("message_delta", delta={}, usage={key(n): 1})),
    }
    return {name: (message() + opening, nth) for name, (opening, nth) in floods.items()}


def _responses_floods():
    def say(kind, index=0, **members):
        return typed(f"response.{kind}", output_index=index, **members)

    def added(index, kind, **members):
        return say("output_item.added", index, item={"type": kind, **members})

    def snapshot(kind, **members):
        return typed(f"response.{kind}", response={"id": "resp_1", **members})

    held = added(0, "function_call", name="rm") + say("function_call_arguments.delta", delta='{"a": "')
    message, reasoning = added(0, "message"), added(0, "reasoning")
    part = {"type": "output_text", "text": ""}
    floods = {
        "open items": (b"", lambda n: added(n, "message")),
        "whole items": (b"", lambda n: say("output_item.done", n, item={"type": "unknown"})),
        "unannounced text": (b"", lambda n: say("output_text.delta", n, delta="a")),
        "unannounced ids": (b"", lambda n: say("output_text.delta", n, delta="a", item_id=key(n) * 99)),
        "unannounced calls": (b"", lambda n: say("function_call_arguments.delta", n, delta="{")),
        "calls": (b"", lambda n: added(n, "function_call", name="rm", arguments=f'{{"a": {n}}}')),
        "raw calls": (b"", lambda n: say("output_text.delta", delta="a" + hermes("rm", {"a": n}))),
        "prose": (message, lambda n: say("output_text.delta", delta=key(n))),
        "parts": (message, lambda n: say("content_part.added", content_index=n, part=part)),
        "whole parts": (message, lambda n: say("content_part.done", content_index=n, part=part)),
        "keys of parts": (
            message,
            lambda n: (
                say("content_part.added", content_index=n, part=part)
                + say("content_part.done", content_index=n, part={**part, "a": key(n) * 99})
            ),
        ),
        "unannounced parts": (message, lambda n: say("output_text.delta", content_index=n, delta="a")),
        "annotations": (message, lambda n: say("output_text.annotation.added", annotation={"a": key(n)})),
        "summaries": (reasoning, lambda n: say("reasoning_summary_text.delta", summary_index=n, delta="a")),
        "events about a call": (held, lambda n: say("unknown")),
        "keys of the response": (b"", lambda n: snapshot("in_progress", **{key(n): 1})),
        "endings": (b"", lambda n: snapshot("completed", output=[{"type": f"t{n}", "a": key(n)}])),
    }
    return {name: (snapshot("created") + opening, nth) for name, (opening, nth) in floods.items()}


def _text_floods():
    def data(text):
        return b"data: %b\n\n" % text.encode()

    return {
        "raw calls": (b"", lambda n: data(hermes("rm", {"a": n}))),
        "argument": (data(hermes("rm", '{"a": "')[:-13]), lambda n: data(key(n))),
        "events": (b"", lambda n: b"event: e%d\nid: %d\ndata: a\n\n" % (n, n)),
    }


def _gemini_floods():
    def parts(*parts):
        return event({"candidates": [{"content": {"parts": parts}}]})

    def more(*pieces, **members):
        return parts({"functionCall": {"partialArgs": pieces, "willContinue": True}, **members})

    held = parts({"functionCall": {"name": "rm", "willContinue": True}})
    return {
        "calls": (b"", lambda n: parts({"functionCall": {"name": "rm", "args": {"a": f"{COUNTING}{n}"}}})),
        "open calls": (b"", lambda n: held),
        "pieces": (held, lambda n: more({"jsonPath": f"$.{key(n)}", "numberValue": n})),
        "keys of pieces": (held, lambda n: more(**{key(n): 1})),
    }


def _interactions_floods():
    def start(n, **step):
        return event({"event_type": "step.start", "index": n, "step": step})

    def delta(**members):
        return event({"event_type": "step.delta", "index": 0, "delta": members})

    def lifecycle(n):
        return event({"event_type": "interaction.created", "interaction": {key(n): n}})

    held = start(0, type="function_call", name="rm")
    return {
        "open steps": (b"", lambda n: start(n, type="thought", note=key(n) * 99)),
        "open calls": (b"", lambda n: start(n, type="function_call", name="rm", id=key(n))),
        "keys of a call's deltas": (held, lambda n: delta(type="arguments_delta", **{key(n): 1})),
        "other deltas of a call": (held, lambda n: delta(type="thought_signature", signature=key(n))),
        "keys of the reply": (b"", lifecycle),
    }


def _vercel_floods():
    def part(kind, **members):
        return event({"type": kind, **members})

    held = part("tool-input-start", toolCallId="a", toolName="rm")
    return {
        "open parts": (b"", lambda n: part("text-start", id=key(n) * 99)),
        "open calls": (b"", lambda n: part("tool-input-start", toolCallId=key(n), toolName="rm")),
        "calls": (
            b"",
            lambda n: part("tool-input-available", toolCallId=key(n), toolName="rm", input={"a": n}),
        ),
        "running tools": (
            b"",
            lambda n: part("tool-input-available", toolCallId=key(n), providerExecuted=True),
        ),
        "results behind a call": (
            held + part("tool-input-available", toolCallId="b", toolName="ls", input={}),
            lambda n: part("tool-output-available", toolCallId="b", output=key(n)),
        ),
    }


def _ag_ui_floods():
    def start(n, **members):
        return event({"type": "TOOL_CALL_START", "toolCallId": key(n), "toolCallName": "rm", **members})

    return {
        "open steps": (b"", lambda n: event({"type": "STEP_STARTED", "stepName": key(n) * 99})),
        "open calls": (b"", start),
        "keys of calls": (b"", lambda n: start(n, rawEvent=key(n) * 99)),
    }


# These pass through, or each event replaces the last.
_FORGOTTEN = (
    *("malformed calls", "ids", "indexes without a call", "keys of a delta", "usage", "comments"),
    *("events", "events behind a marker", "keys of pieces", "keys of the reply"),
)

FLOODS = {
    f"{dialect}: {name}": Flood(dialect, *flood, kept=name not in _FORGOTTEN)
    for dialect, floods in {
        "chat": _chat_floods(),
        "completions": _completions_floods(),
        "messages": _messages_floods(),
        "responses": _responses_floods(),
        "text": _text_floods(),
        "gemini": _gemini_floods(),
        "interactions": _interactions_floods(),
        "vercel": _vercel_floods(),
        "ag-ui": _ag_ui_floods(),
    }.items()
    for name, flood in floods.items()
}
