"""The guard in front of the proxy."""

import json
import zlib

import anthropic
import httpx2
import openai
import pytest
from starlette.responses import Response, StreamingResponse

from guardmw.testing import Call, Crash, ScriptedModel, Sleep, Stall
from tests.reliability.streams import PATHS, request_in
from tests.servers import free_port, serve, wait_until
from tests.sidecar.running import (
    ASK,
    CHAT,
    RAW_CALL,
    RUNAWAY,
    TOOLS,
    anthropic_client,
    create_app,
    echo,
    openai_client,
    send_raw,
    sidecar,
)


class TestGuarding:
    @pytest.fixture(autouse=True)
    def settings(self, monkeypatch):
        monkeypatch.setenv("GUARDMW_FORMAT", "hermes")
        monkeypatch.setenv("GUARDMW_MAX_TOOL_CALL_BYTES", "128")

    def test_the_openai_sdk(self):
        model = ScriptedModel(RAW_CALL)
        tools = [{"type": "function", "name": "weather", "parameters": {}}]
        with sidecar(model) as url, openai_client(url) as client:
            with client.chat.completions.stream(**ASK, tools=TOOLS) as stream:
                calls = [stream.get_final_completion().choices[0].message.tool_calls[0].function]
            calls.append(
                client.chat.completions.create(**ASK, tools=TOOLS).choices[0].message.tool_calls[0].function
            )
            with client.responses.stream(model="m", input="Hi", tools=tools) as stream:
                calls.append(stream.get_final_response().output[-1])
        assert [(call.name, json.loads(call.arguments)) for call in calls] == [
            ("weather", {"city": "Paris"})
        ] * 3
        assert model.replies[0].headers["authorization"] == "Bearer secret"

    def test_the_anthropic_sdk(self):
        model = ScriptedModel(RAW_CALL)
        request = {
            **ASK,
            "max_tokens": 99,
            "tools": [{"name": "weather", "input_schema": {"type": "object"}}],
        }
        with sidecar(model) as url, anthropic_client(url) as client:
            messages = [client.messages.create(**request)]
            with client.messages.stream(**request) as stream:
                messages.append(stream.get_final_message())
        for message in messages:
            assert (message.stop_reason, message.content[-1].input) == ("tool_use", {"city": "Paris"})
        assert model.replies[0].headers["authorization"] == "Bearer secret"

    @pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
    def test_a_trip_stops_the_upstream_within_a_few_events(self, path, monkeypatch):
        monkeypatch.setenv("GUARDMW_MAX_TOOL_CALL_BYTES", "48")
        model = ScriptedModel(*RUNAWAY, pace=0.02)
        request = {"model": "m", "input": "Hi"} if "responses" in path else {**ASK, "max_tokens": 99}
        with sidecar(model) as url:
            response = httpx2.post(url + path, json={**request, "stream": True})
            assert model.replies[0].wait().stopped
        assert '"tool_call_bytes"' in response.text
        assert "123 " not in response.text
        assert model.replies[0].pulled < 48 / 4 + 15

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_disconnect_stops_a_silent_upstream(self, stream):
        model = ScriptedModel(Call("write", '{"text": "'), Stall())
        with sidecar(model) as url:
            with pytest.raises(httpx2.ReadTimeout):
                httpx2.post(url + CHAT, json={**ASK, "stream": stream}, timeout=httpx2.Timeout(5, read=0.3))
            assert wait_until(lambda: model.replies)[0].wait().stopped

    def test_a_timeout_before_the_headers_stops_the_upstream(self, monkeypatch):
        monkeypatch.setenv("GUARDMW_TOTAL_TIMEOUT", "500ms")
        model = ScriptedModel(Stall())
        with sidecar(model) as url:
            assert "total_timeout" in httpx2.post(url + CHAT, json=ASK).text
            assert model.replies[0].wait().stopped

    def test_an_upstream_that_dies_in_a_call_is_an_error(self, monkeypatch):
        monkeypatch.setenv("GUARDMW_ENDING", "finish")
        model = ScriptedModel(Call("rm", '{"path": "/sr'), Sleep(0.1), Crash())
        chunks = []
        with sidecar(model) as url, openai_client(url) as client, pytest.raises(openai.APIError) as caught:
            chunks.extend(client.chat.completions.create(**ASK, stream=True))
        assert caught.value.code == "incomplete_call"
        assert not any(chunk.choices[0].delta.tool_calls for chunk in chunks)

    def test_geminis_error_comes_again_as_bare_json(self, monkeypatch):
        monkeypatch.setenv("GUARDMW_DENY_TOOLS", "rm")
        model = ScriptedModel("Hi", Call("rm", {}), Stall())
        with sidecar(model) as url:
            body = httpx2.post(url + PATHS["gemini"] + "?alt=sse", json=request_in("gemini")).content
            assert model.replies[0].wait().stopped
        *_, framed, bare = body.split(b"\n\n")
        assert framed + b"\n" == b"data: " + bare and json.loads(bare)["error"]["code"] == 400

    @pytest.mark.parametrize(("encoding", "window"), [("gzip", 31), ("deflate", 15)])
    def test_a_compressed_stream_is_still_guarded(self, encoding, window):
        model = ScriptedModel(RAW_CALL)

        async def compressed():
            compressor = zlib.compressobj(wbits=window)
            async for event in model.events(ASK):
                yield compressor.compress(event) + compressor.flush(zlib.Z_SYNC_FLUSH)
            yield compressor.flush()

        app = StreamingResponse(
            compressed(), headers={"content-encoding": encoding}, media_type="text/event-stream"
        )
        with (
            sidecar(app) as url,
            openai_client(url) as client,
            client.chat.completions.stream(**ASK, tools=TOOLS) as stream,
        ):
            assert stream.get_final_completion().choices[0].message.tool_calls[0].function.name == "weather"

    def test_a_compressed_body_loses_its_stale_length(self):
        with sidecar(
            Response(zlib.compress(b"a" * 9000, wbits=31), headers={"content-encoding": "gzip"})
        ) as url:
            assert send_raw(url, "GET", "/")[1] == b"a" * 9000

    def test_an_unreachable_upstream_is_a_502_in_the_clients_dialect(self):
        with serve(create_app(f"http://127.0.0.1:{free_port()}")) as url:
            with openai_client(url) as client, pytest.raises(openai.InternalServerError) as chat:
                client.chat.completions.create(**ASK, stream=True)
            with anthropic_client(url) as client, pytest.raises(anthropic.InternalServerError) as messages:
                client.messages.create(**ASK, max_tokens=9)
            other = httpx2.get(f"{url}/v1/models")
            health = httpx2.get(f"{url}/guardmw/health")
        assert (chat.value.status_code, chat.value.code) == (502, "upstream_unreachable")
        assert (messages.value.status_code, messages.value.body["type"]) == (502, "error")
        assert messages.value.body["error"]["type"] == "api_error"
        assert (other.status_code, other.json()["error"]["code"]) == (502, "upstream_unreachable")
        assert (health.status_code, health.json()) == (200, {"status": "ok"})


@pytest.mark.parametrize(
    "given", [[], [("x-request-id", "")], [("request-id", "a")], [("x-request-id", "voilà")]]
)
def test_the_upstream_and_the_client_get_one_id(given):
    headers = [(name, value.encode()) for name, value in given]
    with sidecar(echo) as url:
        response = httpx2.post(url + CHAT, json=ASK, headers=headers)
    (sent,) = [value for name, value in response.json()["headers"] if name == "x-request-id"]
    assert sent == response.headers["x-request-id"] == (dict(given).get("x-request-id") or sent) != ""


def test_a_guard_that_only_watches_adds_no_id(monkeypatch):
    monkeypatch.setenv("GUARDMW_SHADOW", "all")
    with sidecar(echo) as url:
        response = httpx2.post(url + CHAT, json=ASK)
    assert "x-request-id" not in {*response.headers, *dict(response.json()["headers"])}
