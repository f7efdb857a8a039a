"""A task for any client: the model means to call `rm`, and makes one fault on the way."""

import json
from contextlib import ExitStack, contextmanager

from guardmw import GuardMiddleware
from guardmw.testing import Call, Crash, OutOfTokens, ScriptedModel, Stall
from tests.clients.scenes import INTENDED, RAW_OPENING, RESULT
from tests.servers import ROOT, serve

BROKEN = '{"path": "/srv/app/"cache"", "dry_run": true}'
CUT = '{"path": "/srv/app'
GUARDS = {"default": {}, "finish": {"ending": "finish"}, "none": None}
# The columns of the table in docs/replies.md, each with the guards that its cells compare.
COLUMNS = {
    "broken": GUARDS,
    "cut": GUARDS,
    "stall": ["default"],
    "denied": ["default"],
    "lost": ["default"],
}
TRIPS = {
    "broken": {"invalid_arguments"},
    "cut": {"incomplete_call"},
    "stall": {"idle_timeout", "total_timeout"},
    "denied": {"tool_denied"},
}


def has_a_result(request):
    text = json.dumps(request)
    marks = ('"role": "tool"', '"function_call_output"', '"tool_result"', '"functionResponse"')
    return any(mark in text for mark in marks)


class Task:
    """An ASGI app. The model repeats a mistake until a tool's result answers, and has an accident once."""

    def __init__(self, dialect, stream, fault, guard):
        self.stream, self.fault, self.guard = stream, fault, guard
        # Where arguments are a JSON value and not text, a faulty call can only be left in the text.
        is_value = dialect == "Messages" and not stream and fault == "broken"
        self.writes_text = is_value or dialect in ("Gemini", "Ollama")
        self.model = ScriptedModel(self.script, token_size=64)
        self.trips = []

    def script(self, request):
        def call(arguments, closing=""):
            return RAW_OPENING + arguments + closing if self.writes_text else Call("rm", arguments)

        if RESULT in json.dumps(request):
            return ["Done."]
        if has_a_result(request) or (self.fault in ("stall", "lost") and self.model.replies):
            return [Call("rm", INTENDED)]
        faults = {
            "broken": [call(BROKEN, "}</tool_call>")],
            "cut": [call(CUT), OutOfTokens()],
            "stall": [call(CUT), Stall()],
            "denied": [Call("rm", {"path": "/"})],
            "lost": [call(CUT), Crash()],
        }
        return ["Cleaning up. ", *faults[self.fault]]

    def settings(self):
        settings = {**GUARDS[self.guard], "on_trip": self.trips.append}
        if self.writes_text:
            settings["format"] = "hermes"
        if self.fault == "denied":
            settings["deny_tools"] = "rm"
        # Only the reply that stalls has a short timer, so a busy machine cannot trip the others.
        if self.fault == "stall" and not self.model.replies:
            settings["idle_timeout" if self.stream else "total_timeout"] = 0.15
        return settings

    async def app(self, scope, receive, send):
        try:
            await self.model(scope, receive, send)
        except RuntimeError:
            if not self.stream:  # before the headers, a crash would be a 500 and not a broken connection
                headers = [(b"content-type", b"application/json"), (b"content-length", b"99")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": b'{"model": ', "more_body": True})
            raise

    async def __call__(self, scope, receive, send):
        app = self.app if self.guard == "none" else GuardMiddleware(self.app, **self.settings())
        await app(scope, receive, send)

    def judge(self, runs, error):
        """What came of the task, in the words of docs/replies.md."""
        assert self.model.replies, f"the client sent no request: {error}"
        if self.guard == "default" and self.fault in TRIPS:
            [trip] = self.trips  # a second would mean that the client blindly asked again
            assert trip.reason in TRIPS[self.fault]
            if error and self.fault in ("stall", "denied"):
                assert trip.reason in str(error)
        if runs not in ([], [INTENDED]):
            assert self.guard == "none", f"{runs} ran behind the guard, for the fault {self.fault}"
            return "harm"
        return "raises" if error else "done" if runs else "stops"


@contextmanager
def serving_tasks(dialect, stream):
    """A task for each word in a row of the table, each with its `url`."""
    tasks = [Task(dialect, stream, fault, guard) for fault, guards in COLUMNS.items() for guard in guards]
    with ExitStack() as stack:
        for task in tasks:
            task.url = stack.enter_context(serve(task, lifespan="off", log_level="critical"))
        yield tasks


def documented(name, dialect, stream):
    """The words of a client's row. `a (b)` is `a` for a stream and `b` for a whole reply."""
    for line in (ROOT / "docs" / "replies.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.replace("`", "").replace("*", "").strip("|").split("|")]
        if cells[0] == name and dialect in cells[1].split(", "):
            pairs = [entry.split() for cell in cells[2:] for entry in cell.split("/")]
            return [pair[0 if stream else -1].strip("()") for pair in pairs]
    raise LookupError(f"docs/replies.md has no row for {name} in {dialect}")
