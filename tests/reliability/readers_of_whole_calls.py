"""Strict clients for the dialects in which a call goes out whole. `readers.py` has the rest."""

import json


class _Reader:
    def __init__(self, view):
        self.view, self.seen = view, view.choice()

    def note(self, holder):
        if "guardmw" in holder:
            assert {"reason", "limit", "seen", "tool"} <= set(holder["guardmw"])
            self.view.reasons.add(holder["guardmw"]["reason"])

    def add_call(self, name, arguments, takes_any_json=False):
        assert name and (isinstance(arguments, dict) or takes_any_json)
        self.seen.calls.append([name, json.dumps(arguments)])

    def finish(self, is_cut):
        self.seen.stop, self.view.ending = "cut" if is_cut else "normal", "terminator"


class Gemini(_Reader):
    id = None

    def take(self, name, text):
        self.note(reply := json.loads(text))
        if "error" in reply:
            assert next(iter(reply)) == "error" and {"code", "message", "status"} == set(reply["error"])
            self.view.ending = "error"
            return
        self.id = self.id or reply.get("responseId")
        [candidate] = reply["candidates"]
        assert name is None and reply.get("responseId") == self.id
        assert candidate["content"]["role"] == "model" and candidate["content"]["parts"]
        for part in candidate["content"]["parts"]:
            if "functionCall" in part:
                self.add_call(part["functionCall"]["name"], part["functionCall"]["args"])
            elif part.get("thought"):
                self.seen.thought += part["text"]
            else:
                self.seen.text += part["text"]
        if "finishReason" in candidate:
            self.finish({"STOP": False, "MAX_TOKENS": True}[candidate["finishReason"]])


class Ollama(_Reader):
    def take(self, name, text):
        self.note(line := json.loads(text))
        if "error" in line:
            assert isinstance(line["error"], str)
            self.view.ending = "error"
            return
        message = line["message"]
        assert line["model"] and message["role"] == "assistant"
        self.seen.text += message["content"]
        self.seen.thought += message.get("thinking", "")
        for call in message.get("tool_calls", ()):
            self.add_call(call["function"]["name"], call["function"]["arguments"])
        assert ("done_reason" in line) == line["done"]
        if line["done"]:
            self.finish({"stop": False, "length": True}[line["done_reason"]])


class _FrontEnd(_Reader):
    def __init__(self, view):
        super().__init__(view)
        self.open, self.called = set(), set()

    def follow(self, move, key):
        assert (key in self.open) == (move != "start"), f"{move} of {key} out of turn"
        self.open = self.open - {key} if move == "end" else self.open | {key}


class Vercel(_FrontEnd):
    has_failed = False

    def take(self, name, text):
        if text == "[DONE]":
            assert self.seen.stop or self.has_failed
            self.view.ending = "error" if self.has_failed else "terminator"
            return
        self.note(part := json.loads(text))
        assert name is None and not self.has_failed and (part["type"] == "error" or not self.seen.stop)
        match part["type"].split("-"):
            case [("text" | "reasoning") as kind, move]:
                self.follow(move, (kind, part["id"]))
                self.seen.text += part.get("delta", "") * (kind == "text")
                self.seen.thought += part.get("delta", "") * (kind == "reasoning")
            case [move, "step"]:
                self.follow("start" if move == "start" else "end", "step")
            case ["tool", "input", "start"]:
                self.follow("start", part["toolCallId"])
            case ["tool", "input", "available"]:
                self.open.discard(part["toolCallId"])
                self.called.add(part["toolCallId"])
                self.add_call(part["toolName"], part["input"], takes_any_json=True)
            case ["tool", "input", "error"]:
                self.open.discard(part["toolCallId"])
                self.called.add(part["toolCallId"])
            case ["tool", "output", _]:
                assert part["toolCallId"] in self.called, "a result for a call that the client never saw"
            case ["finish"]:
                assert not self.open
                self.seen.stop = "cut" if part["finishReason"] == "length" else "normal"
            case ["error"]:
                self.has_failed = bool(part["errorText"])
            case other:
                assert other == ["start"]


class AgUi(_FrontEnd):
    has_started = False

    def take(self, name, text):
        event = json.loads(text)
        self.note(event.get("metadata", {}))
        kind, _, move = event["type"].lower().rpartition("_")
        assert name is None and "guardmw" not in event
        assert move == "error" or self.has_started == (event["type"] != "RUN_STARTED")
        self.has_started = True
        if move == "error":
            assert event["message"]
            self.view.ending = "error"
        elif kind == "run":
            assert event["threadId"] and event["runId"] and not self.open
            if move == "finished":
                self.finish(is_cut=bool(self.view.reasons))
        elif move != "result":
            self.follow(move, (kind, event.get("toolCallId") or event["messageId"]))
            self.take_content(kind, move, event)

    def take_content(self, kind, move, event):
        if (kind, move) == ("tool_call", "start"):
            self.seen.calls.append([event["toolCallName"], ""])
        elif move == "args":
            self.seen.calls[-1][1] += event["delta"]
        elif (kind, move) == ("tool_call", "end"):
            assert isinstance(json.loads(self.seen.calls[-1][1]), dict)
        elif move == "content":
            self.seen.text += event["delta"] * (kind == "text_message")
            self.seen.thought += event["delta"] * (kind == "reasoning_message")
