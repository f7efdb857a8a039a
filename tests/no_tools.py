"""A server that refuses any request with tools, calls or results in it, in every dialect."""

import json

from starlette.requests import Request
from starlette.responses import JSONResponse

MEMBERS = {
    *("tools", "tool_choice", "parallel_tool_calls", "functions", "toolConfig", "tool_config"),
    *("tool_calls", "function_call", "tool_call_id", "call_id", "functionCall", "functionResponse"),
}
KINDS = ("tool", "function", "tool_use", "tool_result", "tool_addition")


def has_tools(value):
    if isinstance(value, dict):
        is_about_tools = MEMBERS & value.keys() or value.get("role", value.get("type")) in KINDS
        return bool(is_about_tools) or any(map(has_tools, value.values()))
    return isinstance(value, list) and any(map(has_tools, value))


def knowing_no_tools(model, message="this model does not support tools"):
    async def app(scope, receive, send):
        if scope["type"] != "http":
            return await model(scope, receive, send)
        body = await Request(scope, receive).body()
        unread = [{"type": "http.request", "body": body}]

        async def replay():
            return unread.pop() if unread else await receive()

        refusal = JSONResponse({"error": {"message": message}}, 400)
        await (refusal if body and has_tools(json.loads(body)) else model)(scope, replay, send)

    return app
