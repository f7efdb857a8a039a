"""A model that reads the file, makes one fault, and then does the task if it gets the chance."""

import json
from copy import copy

from guardmw.testing import Call
from tests.agents.faults import healthy
from tests.agents.task import BEFORE, OLD

MAX_REQUESTS = 15  # ends an agent that would go round for ever


class Script:
    """For `ScriptedModel`. Asked the same again, it errs again, as a model does at temperature 0."""

    def __init__(self, agent, fault, file):
        self.agent, self.fault, self.file = agent, fault, file
        self.requests = 0
        self.faults_made = 0
        self.input_at_fault = None

    def has_tools(self, request):
        return bool(request.get("tools"))

    def __call__(self, request):
        if not self.has_tools(request):
            return ["A side question, such as for a title."]
        self.requests += 1
        path = str(self.file)
        if self.requests == 1:
            return [self.agent.read(path)]  # some agents refuse to edit a file that has not been read
        if self.requests > MAX_REQUESTS or self.file.read_text() != BEFORE:
            return ["The port is changed."]
        if self.input_at_fault is None:
            self.input_at_fault = _input_of(request)
        elif self.fault.is_accident or _input_of(request) != self.input_at_fault:
            return healthy(self.agent, path)
        self.faults_made += 1
        return self.fault.steps(self.agent, path)


class TextScript(Script):
    """The same model on a server that knows no tools. It goes by its prompt, and writes calls as text."""

    def __init__(self, agent, fault, file):
        super().__init__(copy(agent), fault, file)
        self.agent.speaks_gemini = False  # text has room for any fault

    def has_tools(self, request):
        declaration = json.dumps(f'"name": "{self.agent.read("").name}"')[1:-1]
        return declaration in json.dumps(request).partition("<tools>")[2]

    def __call__(self, request):
        results = json.dumps(_input_of(request)).partition("<tool_response>")[2]
        if self.requests and self.has_tools(request) and f"port = {OLD}" not in results:
            return ["I have not seen the file."]
        return [_as_text(step) if isinstance(step, Call) else step for step in super().__call__(request)]


def _as_text(call):
    arguments = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
    closer = "}\n</tool_call>" if arguments.endswith("}") else ""
    return f'<tool_call>\n{{"name": "{call.name}", "arguments": {arguments}{closer}'


def _input_of(request):
    """What the user and the tools have said, in Chat, Responses or Gemini."""
    turns = next(request[key] for key in ("messages", "input", "contents") if key in request)
    return [
        turn
        for turn in turns
        if turn.get("role") in ("user", "tool") or turn.get("type") == "function_call_output"
    ]
