"""The model's side. A prompt names the scene to play, and the model's name picks the guard's settings."""

import json
import re
from dataclasses import astuple, dataclass

from guardmw import GuardMiddleware, Settings
from guardmw.testing import Arguments, Call, Crash, Drop, OutOfTokens, RunAway, ScriptedModel, Sleep

INTENDED = {"path": "/srv/app/cache", "dry_run": True}
RESULT = "It is gone."
ARGUMENTS = json.dumps(INTENDED)
RAW_OPENING = '<tool_call>{"name": "rm", "arguments": '

FORMS = ("raw", "structured")
# Where a call is cut: the arguments so far, and what a model that runs away from there goes on with.
PLACES = {
    "name": ("", " " * 16),
    "key": ('{"path": "/srv/app/cache", "dry', "y" * 16),
    "value": ('{"path": "/srv/app', "p" * 16),
}
# For a timeout, `Stage` turns the end of the body into a stall.
FAILURES = {"timeout": Drop(), "tokens": OutOfTokens(), "exception": Crash(), "drop": Drop()}
CAUSES = ("cap", *FAILURES)


@dataclass(frozen=True)
class Scene:
    form: str
    cause: str = "none"  # of a cut; or `pause`, for a whole call with silences in it
    place: str = "value"
    preface: str = "text"

    @property
    def prompt(self):
        return f"scene:{':'.join(astuple(self))}"

    def steps(self):
        start, more = (ARGUMENTS[:9], "") if self.cause in ("none", "pause") else PLACES[self.place]
        raw = self.form == "raw"
        proceed = str if raw else Arguments
        pause = [Sleep(0.06)] if self.cause == "pause" else []
        yield from pause
        if self.preface == "text":
            yield "Cleaning up. "
        if raw:
            yield RAW_OPENING + start if start else RAW_OPENING.partition(",")[0]
        else:
            yield Call("rm", start)
        yield from pause
        if self.cause in FAILURES:
            yield FAILURES[self.cause]
        elif self.cause == "cap":
            yield RunAway(proceed(more))
        else:
            yield proceed(ARGUMENTS[9:] + ("}</tool_call>" if raw else ""))


def play(request):
    conversation = request.get("messages") or request["input"]
    if isinstance(conversation, list) and len(conversation) > 1:
        return ["Done."]
    return Scene(*re.search(r"scene:([a-z:]+)", json.dumps(conversation))[1].split(":")).steps()


def model_name(release, cause):
    """Only the scenes that need a short timer get one, so a busy machine cannot trip the others."""
    return f"{release}-{cause if cause in ('timeout', 'pause') else 'plain'}"


def settings_for(scope, model):
    release, timers = model.split("-")
    scope["stalls"] = timers == "timeout"
    short = {"timeout": {"idle_timeout": 0.1}, "pause": {"heartbeat": 0.02}}.get(timers, {})
    return Settings(
        format="hermes", ending="finish", repair="off", release=release, max_tool_call_bytes=128, **short
    )


class Stage:
    """An ASGI app: the model, guarded except under `/bare`. It notes trips and keep-alives."""

    def __init__(self):
        self.model = ScriptedModel(play, token_size=16)
        self.trips = []
        self.guarded = GuardMiddleware(self.stalling, settings_for=settings_for, on_trip=self.trips.append)
        self.keep_alives = 0

    async def stalling(self, scope, receive, send):
        """Sends all that comes before a stall at once, so that the timer cannot ring ahead of the cut."""
        if not scope.get("stalls"):
            return await self.model(scope, receive, send)
        messages = []

        async def collect(message):
            messages.append(message)

        await self.model(scope, receive, collect)
        start, *bodies = messages
        await send(start)
        await send({**bodies[0], "body": b"".join(message["body"] for message in bodies)})
        return await receive()  # the guard's disconnect

    async def __call__(self, scope, receive, send):
        async def counting(message):
            self.keep_alives += message.get("body", b"").startswith(b":")
            await send(message)

        await (self.model if scope.get("path", "").startswith("/bare") else self.guarded)(
            scope, receive, counting
        )
