"""Earlier turns, as each dialect's requests have them."""

import json

USER = {"role": "user", "content": "Hi"}


def turn(dialect, *calls):
    """The messages of one turn. Each call is a name, its arguments and its result."""
    numbered = [(f"c{number}", *call) for number, call in enumerate(calls)]
    if dialect == "chat":
        entries = [
            {"id": id, "function": {"name": n, "arguments": json.dumps(a)}} for id, n, a, _ in numbered
        ]
        results = [{"role": "tool", "tool_call_id": id, "content": result} for id, _, _, result in numbered]
        return [{"role": "assistant", "content": "Let me see.", "tool_calls": entries}, *results]
    if dialect == "messages":
        uses = [{"type": "tool_use", "id": id, "name": n, "input": a} for id, n, a, _ in numbered]
        results = [
            {"type": "tool_result", "tool_use_id": id, "content": result} for id, _, _, result in numbered
        ]
        return [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    if dialect == "ollama":
        entries = [{"function": {"name": name, "arguments": arguments}} for name, arguments, _ in calls]
        results = [{"role": "tool", "tool_name": name, "content": result} for name, _, result in calls]
        return [{"role": "assistant", "tool_calls": entries}, *results]
    if dialect == "gemini":
        made = [{"functionCall": {"name": name, "args": arguments}} for name, arguments, _ in calls]
        results = [{"functionResponse": {"name": name, "response": {"result": r}}} for name, _, r in calls]
        return [{"role": "model", "parts": made}, {"role": "user", "parts": results}]
    if dialect == "interactions":
        made = [{"type": "function_call", "id": id, "name": n, "arguments": a} for id, n, a, _ in numbered]
        results = [{"type": "function_result", "call_id": id, "result": r} for id, _, _, r in numbered]
        return [{"type": "thought"}, {"type": "model_output"}, *made, *results]
    items = [
        {"type": "function_call", "call_id": id, "name": n, "arguments": json.dumps(a)}
        for id, n, a, _ in numbered
    ]
    outputs = [
        {"type": "function_call_output", "call_id": id, "output": result} for id, _, _, result in numbered
    ]
    return [{"type": "reasoning"}, {"role": "assistant", "content": "Let me see."}, *items, *outputs]
