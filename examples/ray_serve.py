"""Two replicas under Ray Serve. Each has a guard of its own, and they share nothing.

serve run examples.ray_serve:deployment
"""

from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse, StreamingResponse
from ray import serve

from examples import toy_model
from guardmw import GuardMiddleware

app = FastAPI()
# Keywords travel with the app to every machine. GUARDMW_* variables are read on each replica's own.
app.add_middleware(GuardMiddleware, format="hermes", max_tool_call_bytes="2KiB", idle_timeout="2s")


# Ray's default of 5 ongoing requests is meant for short ones.
@serve.deployment(num_replicas=2, max_ongoing_requests=256, ray_actor_options={"num_cpus": 0.5})
@serve.ingress(app)
class Model:
    @app.post("/v1/chat/completions")
    async def chat_completions(self, request: dict[str, Any]) -> Response:
        headers = {"x-replica": serve.get_replica_context().replica_id.unique_id}
        if not request.get("stream"):
            return JSONResponse(await toy_model.complete(request), headers=headers)
        events = (f"data: {data}\n\n" async for data in toy_model.stream(request))
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")


deployment = Model.bind()
