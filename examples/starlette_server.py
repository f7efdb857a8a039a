"""A Starlette model server that streams with sse-starlette, and looks into each trip.

uvicorn examples.starlette_server:app
"""

from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from examples import toy_model
from guardmw import GuardMiddleware, Trip


async def chat_completions(request: Request) -> Response:
    body = await request.json()
    if not body.get("stream"):
        return JSONResponse(await toy_model.complete(body))
    return EventSourceResponse(toy_model.stream(body))


def report(trip: Trip) -> None:
    print(f"{trip.reason} cut a call to {trip.tool}, which held {trip.partial_arguments!r:.40}", flush=True)


# The limits are tight so that you can watch them trip.
guard = Middleware(
    GuardMiddleware, format="hermes", max_tool_call_bytes="2KiB", idle_timeout="2s", on_trip=report
)
app = Starlette(
    routes=[Route("/v1/chat/completions", chat_completions, methods=["POST"])], middleware=[guard]
)
