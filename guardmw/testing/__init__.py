"""A model that follows a script, for testing what stands in front of a real one.

    model = ScriptedModel("Let me look. ", Call("get_weather", {"city": "Paris"}))

It shares no code with the guard, so a fault in one cannot hide the same fault in the other.
"""

from guardmw.testing._model import Reply, ScriptedModel
from guardmw.testing._steps import (
    Arguments,
    Call,
    Crash,
    Drop,
    OutOfTokens,
    Replay,
    RunAway,
    Sleep,
    Stall,
    Step,
    Think,
)

__all__ = [
    "Arguments",
    "Call",
    "Crash",
    "Drop",
    "OutOfTokens",
    "Replay",
    "Reply",
    "RunAway",
    "ScriptedModel",
    "Sleep",
    "Stall",
    "Step",
    "Think",
]
