"""Asking again where the upstream is a real server, and how many generations a real SDK then costs."""

import openai
import pytest
from starlette.responses import JSONResponse

from guardmw import GuardMiddleware
from guardmw.testing import Call, Crash, Stall
from guardmw.transport import GuardTransport
from tests.harness import ChatView
from tests.recovering import GOOD, attempts, in_turn, request_for
from tests.servers import serve
from tests.transport.ways import in_every_way_at_once

PARSER_ERROR = JSONResponse({"error": {"message": "Failed to parse input at pos 12"}}, 500)
HALF = Call("rm", '{"path": "/srv')


class Upstream:
    app = None

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


@pytest.fixture(scope="module")
def upstream():
    upstream = Upstream()
    with serve(upstream, lifespan="off") as upstream.url:
        yield upstream


def test_a_transport_recovers_from_a_lost_upstream_a_stall_and_a_parser_error():
    def check(way):
        lost, stalled = attempts(["On it.", HALF, Crash()]), attempts(["On", Stall()])
        app = in_turn(PARSER_ERROR, lost, stalled, attempts(["On it.", Call(*GOOD)]))
        with serve(app, lifespan="off") as url, way.connect(url, retries=3, idle_timeout=0.6) as connection:
            reply = ChatView(connection.post(request_for("chat"))[1])
        assert (reply.content, reply.calls, reply.done, app.runs) == ("On it.", [GOOD], True, 4)

    in_every_way_at_once(check)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("app", [attempts([Call("rm", {})]), PARSER_ERROR], ids=["denied", "parser"])
def test_the_sdks_retries_do_not_multiply_the_guards(upstream, app, stream):
    upstream.app = GuardMiddleware(counted := in_turn(app), retries=2, deny_tools="rm")
    with (
        openai.OpenAI(base_url=f"{upstream.url}/v1", api_key="unused") as client,
        pytest.raises(openai.APIError),
    ):
        list(client.chat.completions.create(**request_for("chat", stream)))
    assert counted.runs == 3


async def silent(scope, receive, send):
    while (await receive())["type"] != "http.disconnect":
        pass


async def half_a_document(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b'{"id": "a", ', "more_body": True})
    raise ConnectionError


@pytest.mark.parametrize("in_client", [False, True], ids=["middleware", "transport"])
@pytest.mark.parametrize(("app", "stream"), [(silent, True), (half_a_document, False)], ids=["stall", "lost"])
def test_the_sdks_do_not_repeat_a_request_whose_retries_are_used_up(upstream, app, stream, in_client):
    counted, settings = in_turn(app), {"retries": 2, "first_token_timeout": 0.2}
    upstream.app = counted if in_client else GuardMiddleware(counted, **settings)
    http = openai.DefaultHttpxClient(transport=GuardTransport(**settings) if in_client else None)
    with (
        openai.OpenAI(base_url=f"{upstream.url}/v1", api_key="unused", http_client=http) as client,
        pytest.raises(openai.InternalServerError),
    ):
        client.chat.completions.create(**request_for("chat", stream))
    assert counted.runs == 3
