"""Each dialect, given events that are lost, repeated, out of order or misshapen: no fault of ours."""

import json
import re

from fuzz import scripts
from fuzz.dice import Dice

_VALUES = (
    *(None, True, 0, 1, -1, 7, 10**30, 0.5, "", "x", "{", "\ud800", [], [None], [[]], [{}], {}, {"type": []}),
    *("error", "length", "max_tokens", "incomplete", "tool_use", "text", "thinking", "message", "reasoning"),
    *("function_call", "custom_tool_call", "shell_call", "refusal", "output_text", "response.failed"),
    *("response.completed", "response.output_item.done", "response.custom_tool_call_input.delta"),
    *("response.reasoning_summary_text.delta", "response.output_text.annotation.added", "ping"),
)
_KEYS = (
    "type",
    "id",
    "index",
    "name",
    "error",
    "usage",
    "custom",
    "function_call",
    "delta",
    "content",
    "other",
)
_JSON = re.compile(rb"\{.*\}")

seeds = scripts.seeds


def _places(value):
    """Each (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _reshaped(dice, text):
    try:
        root = [json.loads(text)]
    except ValueError:
        return text
    places = list(_places(root))
    container, key = dice.pick(*places)
    other, other_key = dice.pick(*places)
    value = json.loads(json.dumps(dice.pick(dice.pick(*_VALUES), dice.pick(*_VALUES), other[other_key])))
    action = dice.below(4) if isinstance(container, dict) else 0
    if action == 3:
        del container[key]
    else:
        container[dice.pick(*_KEYS) if action == 2 else key] = value
    return json.dumps(root[0]).encode()


def _mutate(dice, events):
    at, other = dice.below(len(events)), dice.below(len(events))
    match dice.below(8):
        case 0:
            events[at] = b""
        case 1:
            events.insert(other, events[at])
        case 2:
            events.insert(other, events.pop(at))
        case 3:
            cut = dice.below(len(events[at]) + 1)
            events[at] = events[at][:cut] + bytes([dice.below(256)]) + events[at][cut + dice.below(3) :]
        case _:
            events[at] = _JSON.sub(lambda found: _reshaped(dice, found[0]), events[at], count=1)


def check(data):
    dice = Dice(data)
    scene = scripts.Scene.drawn(dice, streamed=dice.pick(True, True, False))
    for _ in range(1 + dice.below(4)):
        _mutate(dice, scene.events)
    fate, events = scripts.draw_fate(dice, scene.events)
    reply, output = scene.play(events, fate)
    if reply.ended and reply.streamed:
        assert not output or output.endswith((b"\n", b"\r"))
    elif reply.ended or not (reply.streamed or output == b"".join(events)):
        assert isinstance(json.loads(output), dict)
