"""One conversation in each dialect, and a server that is as particular about it as any."""

import json
import re

from starlette.requests import Request
from starlette.responses import JSONResponse

from guardmw.testing import Call, ScriptedModel
from tests.recovering import GOOD, request_for

MEMBERS = {"chat": "messages", "responses": "input", "messages": "messages"}


def written(dialect, steps):
    """A step is `(role, text)`, `("call", id, arguments)` or `("result", id, text)`. JSON stays as it is."""
    items, last = [], None
    for step in steps:
        kind, *values = step if isinstance(step, tuple) else (None, step)
        if kind not in ("call", "result"):
            items.append({"role": kind, "content": values[0]} if kind else step)
        elif dialect == "responses":
            items.append(_responses_item(kind, *values))
        elif dialect == "chat" and kind == "result":
            items.append({"role": "tool", "tool_call_id": values[0], "content": values[1]})
        else:
            member = "tool_calls" if dialect == "chat" else "content"
            if kind != last:
                items.append({"role": "assistant" if kind == "call" else "user", member: []})
            items[-1][member].append(_chat_call(*values) if dialect == "chat" else _block(kind, *values))
        last = kind
    return items


def _chat_call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": "ls", "arguments": arguments}}


def _responses_item(kind, id, value):
    if kind == "call":
        return {"type": "function_call", "call_id": id, "name": "ls", "arguments": value}
    return {"type": "function_call_output", "call_id": id, "output": value}


def _block(kind, id, value):
    if kind == "call":
        return {"type": "tool_use", "id": id, "name": "ls", "input": {} if value == "{}" else value}
    return {"type": "tool_result", "tool_use_id": id, "content": value}


def request_with(dialect, steps, stream=True, **members):
    return request_for(dialect, stream) | {MEMBERS[dialect]: written(dialect, steps)} | members


def steps_of(request):
    """The reverse of `written`, with one step for each message's text."""
    steps = [("system", request["system"])] if "system" in request else []
    for item in request.get("messages") or request["input"]:
        content, role = item.get("content") or "", item.get("role")
        if "call_id" in item:
            kind, member = ("call", "arguments") if "arguments" in item else ("result", "output")
            steps.append((kind, item["call_id"], item.get(member)))
            continue
        if role == "tool":
            steps.append(("result", item["tool_call_id"], content))
            continue
        blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
        calls = [("call", one["id"], one["function"]["arguments"]) for one in item.get("tool_calls", ())]
        calls += [("call", one["id"], json.dumps(one["input"])) for one in blocks if "input" in one]
        results = [("result", one["tool_use_id"], one["content"]) for one in blocks if "tool_use_id" in one]
        text = "\n\n".join(block["text"] for block in blocks if "text" in block)
        steps += [*results, *([(role, text)] if role and (text or not (calls or results)) else []), *calls]
    return steps


def objection(steps):
    """Why a strict server would refuse, or None."""
    order = "".join({"assistant": "a", "developer": "s"}.get(step[0], step[0][0]) for step in steps)
    calls, results = ([step for step in steps if step[0] == kind] for kind in ("call", "result"))
    if not all(
        re.fullmatch(r"\{.*\}", arguments, re.DOTALL) and json.loads(arguments) is not None
        for *_, arguments in calls
    ):
        return "the template raised"
    is_paired = [call[1] for call in calls] == [result[1] for result in results] and all(
        len(run[1]) == len(run[2]) for run in re.finditer("(c+)(r*)", order)
    )
    is_in_order = re.fullmatch("s?(u(a?c+r+)*a)*u(a?c+r+)*", order)
    if not (is_paired and is_in_order and all(step[1].strip() for step in steps if step[0] == "assistant")):
        return "the template raised"
    return None


class Server:
    """Refuses a request for which `judge` gives a message. Otherwise it follows the next of the scripts."""

    def __init__(self, *scripts, judge=lambda request: objection(steps_of(request)), status=400):
        scripts = scripts or ([Call(*GOOD)],)
        self.model = ScriptedModel(lambda _: scripts[min(len(self.model.replies), len(scripts) - 1)])
        self.judge, self.status = judge, status
        self.bodies, self.headers = [], []

    @property
    def asked(self):
        return [json.loads(body) for body in self.bodies]

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        self.bodies.append(body := await request.body())
        self.headers.append(request.headers)
        if message := self.judge(json.loads(body)):
            error = {"error": {"message": message, "request": len(self.bodies)}}
            return await JSONResponse(error, self.status)(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def replay():
            return unread.pop() if unread else await receive()

        await self.model(scope, replay, send)
