"""ASGI middleware that parses, repairs and bounds a language model's tool calls, so that agents finish.

These names, and those of `guardmw.transport`, `guardmw.formats` and `guardmw.testing`, are the public API.
"""

from guardmw.asgi.middleware import GuardMiddleware
from guardmw.hook import Deny, ToolCall
from guardmw.parsers.events import (
    Arguments,
    CallEnd,
    CallStart,
    IncompleteCall,
    MalformedCall,
    Reasoning,
    Text,
)
from guardmw.settings import Settings, SettingsError
from guardmw.standalone import count_tokens, create_parser
from guardmw.telemetry.metrics import metrics_app
from guardmw.transport._instrument import Instrumentation, instrument
from guardmw.violations import Reason, Trip

__all__ = [
    "Arguments",
    "CallEnd",
    "CallStart",
    "Deny",
    "GuardMiddleware",
    "IncompleteCall",
    "Instrumentation",
    "MalformedCall",
    "Reason",
    "Reasoning",
    "Settings",
    "SettingsError",
    "Text",
    "ToolCall",
    "Trip",
    "count_tokens",
    "create_parser",
    "instrument",
    "metrics_app",
]
