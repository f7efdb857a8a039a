"""The switches by which a Chat, Messages or Responses request turns the model's thinking on or off."""

from guardmw.dialects.body import RequestBody
from guardmw.wire.jsonio import JSON

# Each member and the switches in it. The first one that is set wins, as in vLLM and SGLang.
_SWITCHES = {
    "chat_template_kwargs": ("enable_thinking", "thinking", "thinking_mode", "reasoning_effort"),
    "thinking": ("type", "effort"),
    "reasoning": ("effort", "enabled"),
}
THINKING_MEMBERS = (*_SWITCHES, "reasoning_effort", "enable_thinking", "think")
_OFF = (False, "none", "off", "disabled", "between_tools")


def read_thinking(body: RequestBody) -> bool | None:
    """None if the request leaves the choice to the server."""
    values: list[object] = []
    for member, names in _SWITCHES.items():
        if switches := body.child(member):
            values += map(switches.option, names)
    values += (value for value in map(body.option, THINKING_MEMBERS) if isinstance(value, bool | str))
    return next((value not in _OFF for value in values if value is not None), None)


def only_switches(body: RequestBody) -> JSON:
    """These members without the rest of what they hold, since a template's arguments may be prompts."""
    found = {member: body.child(member) for member in _SWITCHES}
    return {member: switches.only(_SWITCHES[member]) for member, switches in found.items() if switches}
