"""The transport sends a refused request again, as the middleware does."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from tests.conversations import Server, request_with
from tests.harness import ChatView, hermes
from tests.recovering import GOOD
from tests.servers import serve
from tests.transport.ways import WAYS

BROKEN = request_with("chat", [("user", "Look."), ("call", "a", "{}"), ("user", "Stop.")])


def judge(request):
    if request.get("tool_choice") != "none":
        return '"auto" tool choice requires --enable-auto-tool-choice'
    return "never" if request["model"] == "never" else Server().judge(request)


@pytest.fixture(scope="module")
def url():
    with serve(Server([hermes(*GOOD)], judge=judge), lifespan="off") as url:
        yield url


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_request_is_rewritten_and_mended(way, url):
    with way.connect(url, backend="vllm", format="hermes", retries=1) as connection:
        assert ChatView(connection.post(BROKEN)[1]).finish == "tool_calls"
        response, body = connection.post(BROKEN | {"model": "never"})
        assert response.status_code == 400 and b'"never"' in body
    with way.connect(url) as connection:
        response, body = connection.post(BROKEN)
        assert response.status_code == 400 and b"--enable-auto-tool-choice" in body


def test_a_kept_request_counts_as_held_before_its_head():
    has_arrived, may_answer, server = threading.Event(), threading.Event(), Server(judge=lambda _: None)

    async def app(scope, receive, send):
        if not has_arrived.is_set():
            has_arrived.set()
            await anyio.to_thread.run_sync(may_answer.wait, 10)
        await server(scope, receive, send)

    large, smaller = (request_with("chat", [("user", "x" * size)]) for size in (30_000, 20_000))
    options = {"retries": 1, "max_held_bytes": len(json.dumps(large)) + 10_000}
    with serve(app, lifespan="off") as url, WAYS[0].connect(url, **options) as connection:
        with ThreadPoolExecutor() as pool:
            first = pool.submit(connection.post, large)
            has_arrived.wait(10)
            connection.post(smaller)
            may_answer.set()
        assert b"held_bytes" in first.result()[1]
