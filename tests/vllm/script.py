"""What the engine is to generate. It travels in the prompt, which every route hands to the engine."""

import base64
import json
import re
import uuid
from dataclasses import asdict, dataclass, field

# The server answers to each of these names, so that one server can stand for models of several formats.
CALLS = {
    "hermes": '<tool_call>\n{"name": "tides", "arguments": {"days": 2, "port": "PORT"}}\n</tool_call>',
    "qwen3_coder": (
        "<tool_call>\n<function=tides>\n<parameter=days>\n2\n</parameter>\n"
        "<parameter=port>\nPORT\n</parameter>\n</function>\n</tool_call>"
    ),
    "mistral": '[TOOL_CALLS]tides[ARGS]{"days": 2, "port": "PORT"}',
}


@dataclass(frozen=True)
class Script:
    model: str
    text: str
    hangs: bool = False  # after the text, so that only an abort ends the request
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def prompt(self):
        # Encoded, so that no parser sees the text's markers in the prompt.
        return f"script({base64.b64encode(json.dumps(asdict(self)).encode()).decode()})"

    @classmethod
    def find(cls, prompt):
        found = re.search(r"script\((.*?)\)", prompt)
        return found and cls(**json.loads(base64.b64decode(found[1])))
