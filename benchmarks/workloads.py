"""The prose and the arguments that the benchmarks have a model write."""

import json

from tests.parsers.writing import render, tokens

TOOL = "write_file"
# Some formats write no types, and leave them to the schema.
_ROW = {
    "id": {"type": "integer"},
    "name": {"type": "string"},
    "price": {"type": "number"},
    "open": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "content": {"type": "string"},
        "rows": {"type": "array", "items": {"type": "object", "properties": _ROW}},
    },
}

_FUNCTION = '''def total_{n}(orders, limit={n}):
    """Add up the orders that are still "open"."""
    names = [order['name'] for order in orders if order.count < limit]
    print(f"{{len(names)}} orders:\\t" + ", ".join(names), end="\\n")
    return sum(order.price * order.count for order in orders)


'''
_SENTENCE = "On day {n} the tide turned early, so the ferry waited at the outer quay until noon.\n"


def _repeat(template, size):
    return "".join(template.format(n=n) for n in range(size // len(template.format(n=0)) + 1))[:size]


def prose(size):
    return _repeat(_SENTENCE, size)


def code(size):
    """One string of source text."""
    return {"path": "orders.py", "content": _repeat(_FUNCTION, size)}


def rows(size):
    """An array of small objects, about `size` characters long as JSON."""
    items = [
        {"id": 1000 + n % 9000, "name": f"item {n % 90 + 10}", "price": n % 9 + 0.25, "open": n % 3 == 0}
        for n in range(size // 62)
    ]
    return {"path": "orders.json", "rows": items}


def parameters(size):
    """Many short parameters."""
    return {f"key_{n:06}": f"value {n:06}" for n in range(size // 30)}


def agent_request():
    """70 KB, as a coding agent sends on every turn: long instructions, many tools, and its calls so far."""

    def tool(number):
        properties = {
            f"option_{at}": {"type": kind, "description": prose(140)}
            for at, kind in enumerate(("string", "string", "integer", "boolean", "string"))
        }
        parameters = {"type": "object", "properties": properties}
        function = {"name": f"tool_{number}", "description": prose(1000), "parameters": parameters}
        return {"type": "function", "function": function}

    messages = [{"role": "system", "content": prose(15_000)}, {"role": "user", "content": "Mend the tests."}]
    for number in range(6):
        function = {"name": f"tool_{number}", "arguments": json.dumps({"option_0": f"orders_{number}.py"})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "I will read it.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": code(1700)["content"]})
    return {"model": "a-model", "stream": True, "messages": messages, "tools": list(map(tool, range(20)))}


def call_tokens(format, arguments):
    return tokens(render(format, [(TOOL, arguments)]))
