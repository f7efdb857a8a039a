"""Each example starts with the command in its docstring and serves the real SDK."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from examples import gateway
from examples.custom_parser import ReparsingParser
from guardmw import Arguments, CallEnd, CallStart, Text
from guardmw.testing import Call, RunAway, ScriptedModel, Stall
from tests.harness import sse_events
from tests.project.asking import TOOLS, assert_calls_the_weather, assert_trips, client_of, request
from tests.servers import free_port, serve, serve_command, wait_until


def example(name, **env):
    command = [sys.executable, "-m", "uvicorn", f"examples.{name}:app", "--port", "{port}"]
    return serve_command(*command, env=env, grace=0)


def test_the_fastapi_server_gives_what_the_readme_says():
    def chunks_of(prompt):
        return list(client.chat.completions.create(**request(prompt), stream=True))

    with (
        example("fastapi_server") as server,
        client_of(server.url) as client,
        ThreadPoolExecutor() as threads,
    ):
        stalled = threads.submit(chunks_of, "Now stall")
        assert_calls_the_weather(server.url)
        chunks = chunks_of("Count forever")
        with pytest.raises(openai.APIError, match="idle_timeout"):
            stalled.result()
        assert "Traceback" not in server.output()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Counting."
    (call,) = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ())
    assert call.function.name.startswith("guardmw_error_")
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].guardmw["reason"]) == (
        "length",
        "tool_call_bytes",
    )


def test_the_starlette_server():
    with example("starlette_server", GUARDMW_ENDING="finish") as server:
        assert_calls_the_weather(server.url)
        assert_trips(server.url, "Count forever", "tool_call_bytes")
        wait_until(lambda: "tool_call_bytes cut a call to write_file" in server.output())
        assert "1 2 3" in server.output()
        assert "Traceback" not in server.output()


def test_the_guard_bounds_the_custom_parser():
    with example("custom_parser") as server, client_of(server.url) as client:
        with pytest.raises(openai.APIError, match="parse_budget"):
            list(client.chat.completions.create(**request("Count forever"), stream=True))
        assert_calls_the_weather(server.url)


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_the_custom_parser_takes_any_chunking(size):
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    text = f"1 < 2{call}{call} <tool"
    parser = ReparsingParser(TOOLS)
    events = [event for i in range(0, len(text), size) for event in parser.feed(text[i : i + size])]
    events += parser.close()
    assert "".join(event.text for event in events if isinstance(event, Text)) == "1 < 2 <tool"
    assert [e for e in events if not isinstance(e, Text)] == [
        CallStart("f"),
        Arguments('{"a": 1}'),
        CallEnd(),
    ] * 2


class TestGateway:
    @staticmethod
    def script(request):
        return {
            "How is the weather?": ["Let me look.", Call("get_weather", {"city": "Paris"})],
            "Count forever": [
                "Counting.",
                '<tool_call>{"name": "write_file", "arguments": {"text": "',
                RunAway("123 "),
            ],
            "Now stall": ["Counting.", Call("write_file", '{"text": "'), Stall()],
        }[request["messages"][-1]["content"]]

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        settings = {
            "GUARDMW_FORMAT": "hermes",
            "GUARDMW_MAX_TOOL_CALL_BYTES": "256",
            "GUARDMW_IDLE_TIMEOUT": "1s",
            "GUARDMW_ENDING": "finish",
        }
        with (
            serve(model := ScriptedModel(cls.script, pace=0.02)) as upstream,
            example("gateway", UPSTREAM_URL=f"{upstream}/v1", **settings) as server,
        ):
            server.replies = model.replies
            yield server
            assert "Traceback" not in server.output()

    def test_it_forwards_and_a_trip_stops_its_upstream(self, server):
        assert_calls_the_weather(server.url)
        assert server.replies[-1].headers["authorization"] == "Bearer secret"

        assert_trips(server.url, "Count forever", "tool_call_bytes")
        assert server.replies[-1].wait().stopped
        assert server.replies[-1].pulled < 256 / 4 + 20

        assert_trips(server.url, "Now stall", "idle_timeout")
        assert server.replies[-1].wait().stopped

    def test_a_disconnect_while_a_call_is_held_stops_its_upstream(self, server):
        with client_of(server.url) as client:
            with client.chat.completions.create(**request("Count forever"), stream=True):
                reply = server.replies[-1]
                wait_until(lambda: reply.pulled > 20)
            pulled = reply.pulled
            assert reply.wait().stopped
        assert reply.pulled < pulled + 15

    def test_an_unreachable_upstream_is_a_502(self, monkeypatch):
        monkeypatch.setenv("UPSTREAM_URL", f"http://127.0.0.1:{free_port()}/v1")
        with (
            serve(gateway.app) as url,
            client_of(url) as client,
            pytest.raises(openai.InternalServerError, match="502"),
        ):
            client.chat.completions.create(**request("Hi"))


def test_the_agent_back_end():
    def script(request):
        last = request["messages"][-1]
        if last["role"] == "tool":
            return [last["content"]]
        return [
            Call("rm", {"path": "/tmp/draft.txt" if "refused" in last["content"] else "/srv/app/main.py"})
        ]

    def ask(question):
        return sse_events(httpx2.post(f"{server.url}/ask", params={"question": question}, timeout=60).content)

    with serve(ScriptedModel(script)) as url, example("agent_backend", UPSTREAM_URL=f"{url}/v1") as server:
        text = "".join(json.loads(data)["token"] for _, data in ask("Tidy up")[:-1])
        assert text == "These files are left: ['/srv/app/main.py']"
        assert "guardmw.unguarded" not in server.output()
