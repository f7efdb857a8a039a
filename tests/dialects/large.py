"""Large replies and requests, for test_large_events.py and `benchmarks.stalls`."""

import json

from guardmw import Deny
from tests.dialects.apis import CHAT, MESSAGES, RESPONSES, Calls, Item, Says
from tests.harness import Exchange, sending

MIB = 2**20
RM = Calls("rm", '{"path": "/secret"}')
BULK = "BULK"  # a value that `swollen` replaces
LOGPROB = b'{"token":"a","logprob":-1.5,"bytes":[97]}'


def array(item, size):
    return b"[%b]" % ((item + b",") * (size // (len(item) + 1)))[:-1]  # `join` takes 80 bytes an item


def swollen(data, bulk):
    assert b'"BULK"' in data
    return data.replace(b'"BULK"', bulk)


def with_logprobs(api, size, *parts, text="Hi."):
    document = api.whole(Says(text, members={"logprobs": BULK}), *parts)
    if api is CHAT:
        document["choices"][0]["logprobs"] = {"content": BULK}
    return swollen(json.dumps(document).encode(), array(LOGPROB, size))


def whole(body):
    return sending(body, content_type="application/json")


def in_input(item):
    return {"tools": [], "input": [{"role": "user", "content": "Hi"}, item]}


# Each place where a request lists tools.
PLACES = {
    "chat": (CHAT, {"tools": BULK}),
    "functions": (CHAT, {"tools": None, "functions": BULK}),
    "messages": (MESSAGES, {"tools": BULK}),
    "responses": (RESPONSES, {"tools": BULK}),
    "namespace": (RESPONSES, {"tools": [{"type": "namespace", "name": "all", "tools": BULK}]}),
    "additional_tools": (
        RESPONSES,
        in_input({"type": "additional_tools", "role": "developer", "tools": BULK}),
    ),
    "tool_search_output": (RESPONSES, in_input({"type": "tool_search_output", "tools": BULK})),
    "configuration_update": (RESPONSES, in_input({"type": "configuration_update", "tools": {"add": BULK}})),
}


def listing(api, members, tools):
    request = json.dumps({**api.request, "stream": True, **members}).encode()
    return Exchange(swollen(request, tools), api.path)


def images(count, size):
    image = {"type": "image_generation_call", "status": "completed", "result": None}
    added = [{**image, "id": f"ig_{n}"} for n in range(count)]
    return [Item({**item, "result": "QUJD" * (size // 4)}, added=item) for item in added]


def with_vendor_member(api, carrier, bulk):
    """A stream of text and a call, with `bulk` in the first event that holds `carrier`."""
    steps = api.stream(Says("Hello"), Calls("rm", first=RM.text))
    position = next(n for n, step in enumerate(steps) if carrier in step)
    steps[position] = steps[position].replace(b"data: {", b'data: {"vendor": %b, ' % bulk, 1)
    return steps


def beside_an_image(api, value, size):
    """A request with `value`, as JSON text, in one turn and an image in the next."""
    turns = [{"role": "user", "content": content} for content in (BULK, "QUJD" * (size // 4))]
    return listing(api, {turns_of(api): turns}, value)


def turns_of(api):
    return "input" if api is RESPONSES else "messages"


def with_bulk_in(api, place, size):
    """A request with many small values in one of the places that recovery reads."""
    turn = {"role": "user", "content": "Hi"}
    if place == "keys":
        keys = b",".join(b'"%d":0' % number for number in range(size // 10))
        return listing(api, {turns_of(api): [turn], "vendor": BULK}, b"0," + keys)
    members = {
        "turns": {turns_of(api): BULK},
        "message": {turns_of(api): [{**turn, "content": BULK}]},
        "schema": {turns_of(api): [turn], "tools": [api.tool("rm", examples=BULK)]},
    }
    return listing(api, members[place], array(b"{}", size))


BULK_PLACES = ("keys", "turns", "message", "schema")
RECOVERY = {"repair": "on", "retries": 1, "max_repeated_turns": 2, "on_call": lambda call: Deny()}
