"""Claude on Vertex speaks Messages, on paths that name the model."""

import anthropic
import httpx2
import pytest

from guardmw.transport import GuardTransport
from tests.dialects.apis import MESSAGES, Calls, either_form, wire

ASK = {"model": "claude-x@2026", "messages": [{"role": "user", "content": "Tidy up."}]}
RM = Calls("rm", '{"path": "/srv"}')


def client(response, **settings):
    transport = GuardTransport(httpx2.MockTransport(lambda request: response), **settings)
    return anthropic.AnthropicVertex(
        base_url="http://127.0.0.1/v1",
        region="europe-west1",
        project_id="shop",
        access_token="unused",
        http_client=httpx2.Client(transport=transport),
    )


@either_form
def test_a_denied_call_is_refused(stream, records):
    content = {"content": wire(MESSAGES.stream(RM))} if stream else {"json": MESSAGES.whole(RM)}
    messages = client(httpx2.Response(200, **content), deny_tools="rm").messages
    with pytest.raises(anthropic.APIStatusError):
        list(messages.create(**ASK, max_tokens=50, stream=stream))
    assert [(trip.reason, trip.model) for trip in records("guardmw.trip")] == [("tool_denied", ASK["model"])]


def test_counting_tokens_is_no_reply():
    messages = client(httpx2.Response(200, json={"input_tokens": 9}), on_unknown="refuse").messages
    assert messages.count_tokens(**ASK).input_tokens == 9
