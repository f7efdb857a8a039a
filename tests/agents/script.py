"""A model that reads the file, makes one fault, and then does the task if it gets the chance."""

from tests.agents.faults import healthy
from tests.agents.task import BEFORE

MAX_REQUESTS = 15  # ends an agent that would go round for ever


class Script:
    """For `ScriptedModel`. Asked the same again, it errs again, as a model does at temperature 0."""

    def __init__(self, agent, fault, file):
        self.agent, self.fault, self.file = agent, fault, file
        self.requests = 0
        self.input_at_fault = None

    def __call__(self, request):
        if not request.get("tools"):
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
        return self.fault.steps(self.agent, path)


def _input_of(request):
    """What the user and the tools have said, in Chat, Responses or Gemini."""
    turns = next(request[key] for key in ("messages", "input", "contents") if key in request)
    return [
        turn
        for turn in turns
        if turn.get("role") in ("user", "tool") or turn.get("type") == "function_call_output"
    ]
