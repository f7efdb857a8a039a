"""The transport sends a refused request again, as the middleware does."""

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
