"""A capture holds no credentials, and all that a replay needs."""

import json

import pytest

from guardmw.runtime.captures.credentials import blank, blank_reply
from tests.harness import Exchange, guard

MCP = {
    "type": "mcp",
    "server_label": "tides",
    "server_url": "https://tides.test/opal/mcp",
    "authorization": 'op"al\\opal',
    "headers": {"X-Team": "opal"},
}
FETCH = {
    "type": "function",
    "name": "fetch",
    "parameters": {"type": "object", "properties": {"headers": {"type": "object"}}},
}


@pytest.mark.parametrize("log_arguments", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_repeats_the_tools(tmp_path, stream, log_arguments):
    call = {"type": "function_call", "id": "f", "call_id": "c", "name": "fetch", "arguments": "{}"}
    reply = {"object": "response", "status": "completed", "tools": [MCP, FETCH], "output": [call]}
    event = json.dumps({"type": "response.completed", "response": reply})
    sent = f"data: {event}\n\n".encode() if stream else json.dumps(reply, indent=1).encode()
    kind = b"text/event-stream" if stream else b"application/json"

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
        await send({"type": "http.response.body", "body": sent})

    request = Exchange({"model": "m", "stream": stream, "input": "Hi", "tools": [MCP, FETCH]}, "/responses")
    result = guard(app, request, deny_tools="fetch", capture_dir=tmp_path, log_arguments=log_arguments)
    assert result.reasons == ["tool_denied"]
    saved_request, saved_reply = (path.read_bytes() for path in sorted(tmp_path.iterdir()))
    assert b"opal" not in saved_request + saved_reply
    assert json.loads(saved_request)["tools"][1] == FETCH
    assert len(saved_reply) == len(sent)
    assert b'"tides"' in saved_reply


@pytest.mark.parametrize(
    "body",
    [
        {"mcp_servers": [{"url": "https://a.test/?k=opal", "authorization_token": "opal"}]},
        {"tools": [{"mcpServers": [{"streamableHttpTransport": {"url": "opal", "headers": {"a": "opal"}}}]}]},
        {"input": [{"type": "additional_tools", "tools": [{"authorization": "opal"}]}]},
        {"tools": [{"environment": {"network_policy": {"domain_secrets": [{"value": "opal"}]}}}]},
        {"data_sources": [{"parameters": {"authentication": {"key": "opal"}}}]},
        {"api_key": "opal", "extra_headers": {"a": ["opal"]}, "aws_secret_access_key": "opal"},
    ],
)
def test_the_credentials_of_other_apis(body):
    text = json.dumps({**body, "user": "ann"})
    blanked = blank(text.encode())
    assert b"opal" not in blanked
    assert json.loads(blanked)["user"] == "ann"


def test_what_the_model_wrote_stays():
    arguments = {"headers": {"Authorization": "x"}, "password": "y"}
    for part in [{"input": arguments}, {"args": arguments}, {"arguments": json.dumps(arguments)}]:
        assert blank(event := json.dumps(part).encode()) == event


def test_a_stream_may_be_cut_and_split_anywhere():
    stream = b'data: {"input": {"cut\r\n\r\ndata: {"headers": {"a": "@@@"}, "n": "1"}\n\ndata: "end"\n\n'
    expected = stream.replace(b"@", b"*")
    for at in range(len(stream)):
        assert b"@" not in b"".join(blank_reply([stream[:at]]))
        assert b"".join(blank_reply([stream[:at], stream[at:]])) == expected


@pytest.mark.parametrize(
    "body",
    [
        {"mcpServers": {"tides": {"command": "run opal", "args": ["--key", "opal"], "env": {"K": "opal"}}}},
        {"bearer_token": "opal", "azure_ad_token": "opal", "hf_token": "opal"},
        {"data_sources": [{"parameters": {"key": "opal", "connection_string": "opal"}}]},
        {"api_base": "https://ada:op@l-opal@a.test/v1"},
    ],
)
def test_the_credentials_that_a_gateway_takes(body):
    kept = {"content": "db://ada:jade@a.test", "args": {"url": "db://ada:jade@a.test"}, "max_tokens": 9}
    sent = json.dumps(body | kept).encode()
    saved = blank(sent)
    assert b"opal" not in saved and len(saved) == len(sent)
    assert kept.items() <= json.loads(saved).items()
