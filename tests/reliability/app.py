"""The app that the server tests run. A request's `model` chooses its script, and tests ask how it ended."""

from fastapi import FastAPI, Request
from fastapi.responses import Response, StreamingResponse

from guardmw import GuardMiddleware, Settings
from guardmw.testing import Crash, RunAway, ScriptedModel, Stall
from tests.harness import CHAT, hermes

PROSE = "Long enough to be compressed. " * 30
OPENING = hermes("rm", {"path": "/srv/app"})[:-15]
ENDLESS = [OPENING, RunAway("/cache")]
SMALL_CAP = {"max_tool_call_bytes": 100, "ending": "finish"}
UNSCANNED = {"format": "none", "max_repetition_bytes": None}  # so that the socket's buffers fill quickly

# The script and the settings of each.
MODELS = {
    "healthy": ([PROSE, OPENING, '"}}</tool_call>'], {}),
    "oversized": ([PROSE, OPENING, "/cache" * 99, '"}}</tool_call>'], SMALL_CAP),
    "capped": (ENDLESS, SMALL_CAP),
    "stalled": ([OPENING, Stall()], {"idle_timeout": 0.2, "ending": "finish"}),
    "slow": ([Stall()], {"total_timeout": 0.2}),
    "endless": (ENDLESS, {}),
    "crashing": ([OPENING, Crash()], {"ending": "finish"}),
    "flooding": ([RunAway("".join(map(str, range(9999))))], {"send_timeout": 0.3, **UNSCANNED}),
}


def make_app(inner=None, outer=None):
    """`inner` and `outer` add middleware on either side of the guard."""
    app, replies, trips = FastAPI(), {}, {}

    @app.post(CHAT)
    async def chat(request: Request):
        body = await request.json()
        script, _ = MODELS[body["model"]]
        token_size = 10**5 if body["model"] == "flooding" else 24
        model = ScriptedModel(*script, token_size=token_size, pace=0.005 if script is ENDLESS else 0)
        replies[request.headers["x-request-id"]] = model.replies
        if body["stream"]:
            return StreamingResponse(model.events(body), media_type="text/event-stream")
        return _Whole(model, await request.body())

    @app.get("/outcome/{request_id}")
    async def outcome(request_id: str):
        pulled = sum(reply.pulled for reply in replies.get(request_id, ()))
        stopped = any(reply.stopped for reply in replies.get(request_id, ()))
        return {"pulled": pulled, "stopped": stopped, "trips": trips.get(request_id, [])}

    async def on_trip(trip):
        trips.setdefault(trip.request_id, []).append(trip.reason)

    def settings_for(scope, model):
        return Settings(**{"format": "hermes", **MODELS[model][1]})

    if inner:
        inner(app)
    app.add_middleware(GuardMiddleware, on_trip=on_trip, settings_for=settings_for)
    if outer:
        outer(app)
    return app


class _Whole(Response):
    """Lets the model answer a request whose body the endpoint has already read."""

    def __init__(self, model, request):
        super().__init__()
        self._model, self._unread = model, [{"type": "http.request", "body": request}]

    async def __call__(self, scope, receive, send):
        async def replay():
            return self._unread.pop() if self._unread else await receive()

        await self._model(scope, replay, send)


app = make_app()
