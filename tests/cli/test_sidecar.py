"""`guardmw serve`: a faithful proxy, the guard in front of it, and the process around both."""

import asyncio
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import zlib
from contextlib import closing, contextmanager
from pathlib import Path

import aiohttp
import anthropic
import anyio
import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse

from guardmw.cli import build_parser
from guardmw.sidecar.app import Sidecar
from guardmw.sidecar.sources import SidecarSources
from guardmw.testing import Arguments, Call, Crash, RunAway, ScriptedModel, Sleep, Stall
from tests.servers import free_port, is_listening, serve, serve_command, wait_until

SERVE = [sys.executable, "-m", "guardmw.cli", "serve"]
CHAT = "/v1/chat/completions"
ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
RAW_CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>'
RUNAWAY = (Call("write", '{"text": "'), RunAway(Arguments("123 ")))


def create_app(upstream):
    return Sidecar(SidecarSources.read(os.environ.copy, upstream))


@contextmanager
def sidecar(app, prefix=""):
    with (
        serve(app, lifespan="off", proxy_headers=False) as upstream,
        serve(create_app(upstream + prefix)) as url,
    ):
        yield url


def sidecar_process(upstream, *options, **env):
    return serve_command(*SERVE, "--upstream", upstream, "--port", "{port}", *options, env=env)


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)


def anthropic_client(url):
    return anthropic.Anthropic(base_url=url, api_key="secret", max_retries=0)


def send_raw(url, method, target, headers=(), body=None):
    """Send exactly this request, which a friendlier client would tidy up."""
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=10)) as connection:
        connection.putrequest(method, target, skip_host=True, skip_accept_encoding=True)
        for name, value in [("host", "sidecar.test"), *headers]:
            connection.putheader(name, value)
        connection.endheaders(body)
        response = connection.getresponse()
        return response, response.read()


async def echo(scope, receive, send):
    body = await Request(scope, receive).body()
    seen = {
        "method": scope["method"],
        "target": (scope["raw_path"] + b"?" + scope["query_string"]).decode().removesuffix("?"),
        "headers": [[name.decode(), value.decode()] for name, value in scope["headers"]],
        "size": len(body),
        "checksum": zlib.crc32(body),
    }
    await JSONResponse(seen)(scope, receive, send)


@pytest.fixture(scope="module")
def echo_url():
    with sidecar(echo) as url:
        yield url


class TestForwarding:
    @pytest.mark.parametrize(
        "target",
        [
            "/",
            "/health",
            "/metrics",
            "/v1/models/org%2Fname?b=2&a=1&a=%20+%7e&flag",
            "/a/../b/./c//",
            "//127.0.0.1:1/path",
            "/@127.0.0.1:1/",
            "/%zz%0A",
        ],
    )
    def test_the_target_arrives_as_it_was_sent(self, echo_url, target):
        assert json.loads(send_raw(echo_url, "GET", target)[1])["target"] == target

    @pytest.mark.parametrize(
        ("method", "target"), [("GET", "{other}/"), ("GET", "@{host}/"), ("CONNECT", "{host}")]
    )
    def test_no_target_chooses_another_host(self, echo_url, method, target):
        visits = []

        async def other_server(scope, receive, send):
            visits.append(scope)

        with serve(other_server, lifespan="off") as other:
            response, _ = send_raw(echo_url, method, target.format(other=other, host=other[len("http://") :]))
        # httptools reduces an absolute target to its path, where h11 passes it on.
        assert response.status in (200, 400)
        assert not visits

    def test_the_upstreams_own_path_is_a_prefix(self):
        with sidecar(echo, prefix="/team%20a/") as url:
            assert httpx2.get(f"{url}/v1/models?x=1").json()["target"] == "/team%20a/v1/models?x=1"

    def test_request_headers(self, echo_url):
        kept = [["authorization", "Bearer k"], ["cookie", "a=1; b"], ["x-tag", "1"], ["x-tag", "2"]]
        dropped = [("connection", "X-Hop"), ("x-hop", "1"), ("te", "trailers"), ("proxy-authorization", "p")]
        replaced = [("accept-encoding", "br"), ("x-forwarded-for", "client.test")]
        host, *rest, via = json.loads(send_raw(echo_url, "GET", "/", kept + dropped + replaced)[1])["headers"]
        assert re.fullmatch(r"127\.0\.0\.1:\d+", host[1])
        assert rest[:-1] == [*kept, ["accept-encoding", "identity"]]
        assert via == ["via", "1.1 guardmw"]
        assert rest[-1][1].startswith("client.test, ")

    @pytest.mark.parametrize("chunked", [False, True])
    @pytest.mark.parametrize(("method", "path"), [("PUT", "/v1/files"), ("DELETE", "/x"), ("POST", CHAT)])
    def test_a_large_body_arrives_whole(self, echo_url, method, path, chunked):
        body = json.dumps({**ASK, "padding": os.urandom(1 << 20).hex()}).encode()
        content = iter([body[:5], body[5:]]) if chunked else body
        headers = {"content-type": "application/json", "expect": "100-continue"}
        seen = httpx2.request(method, echo_url + path, content=content, headers=headers).json()
        assert (seen["method"], seen["size"], seen["checksum"]) == (method, len(body), zlib.crc32(body))

    def test_head_keeps_its_length(self):
        with sidecar(PlainTextResponse("hello")) as url:
            response, body = send_raw(url, "HEAD", "/")
        assert (response.status, response.headers["content-length"], body) == (200, "5", b"")

    def test_status_and_response_headers(self):
        reply = PlainTextResponse("slow down", 429, {"retry-after": "3", "connection": "x-hop", "x-hop": "1"})
        reply.set_cookie("a", "1")
        reply.set_cookie("b", "2" * 10_000)
        with sidecar(reply) as url:
            response = httpx2.post(url + CHAT, json=ASK)
        assert (response.status_code, response.text, response.headers["retry-after"]) == (
            429,
            "slow down",
            "3",
        )
        assert [cookie[:3] for cookie in response.headers.get_list("set-cookie")] == ["a=1", "b=2"]
        assert "x-hop" not in response.headers

    def test_one_clients_cookie_never_goes_out_for_another(self):
        async def app(scope, receive, send):
            response = JSONResponse(Request(scope).cookies)
            response.set_cookie("session", "first")
            await response(scope, receive, send)

        # By name, because a jar would ignore cookies from a bare address.
        with (
            serve(app, lifespan="off") as upstream,
            serve(create_app(upstream.replace("127.0.0.1", "localhost"))) as url,
        ):
            assert [httpx2.get(url).json() for _ in range(2)] == [{}, {}]

    @pytest.mark.parametrize(
        ("location", "expected"),
        [
            ("http://{host}/base/v1/x?y", "/v1/x?y"),
            ("/base/v1/x", "/v1/x"),
            ("http://127.0.0.1:1/base/x", "http://127.0.0.1:1/base/x"),
        ],
    )
    def test_a_redirect_is_not_followed_and_leads_back_through_the_guard(self, location, expected):
        async def app(scope, receive, send):
            headers = {"location": location.format(host=Request(scope).headers["host"])}
            await Response(status_code=307, headers=headers)(scope, receive, send)

        with sidecar(app, prefix="/base") as url:
            response = httpx2.get(url)
        assert (response.status_code, response.headers["location"]) == (307, expected)

    def test_proxy_variables_are_ignored(self, monkeypatch):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        with sidecar(echo) as url:
            assert send_raw(url, "GET", "/")[0].status == 200

    def test_a_body_that_breaks_off_is_not_passed_off_as_whole(self):
        async def chunks():
            yield b"half"
            await anyio.sleep(0.05)
            raise RuntimeError("the upstream died")

        with sidecar(StreamingResponse(chunks())) as url, pytest.raises(httpx2.RemoteProtocolError):
            httpx2.get(f"{url}/v1/files/1/content")

    def test_there_is_no_ceiling_on_connections(self):
        model = ScriptedModel(Stall())

        async def open_streams(url):
            connector = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(connector=connector) as session, asyncio.timeout(30):
                streams = [session.post(url + CHAT, json={**ASK, "stream": True}) for _ in range(150)]
                for response in await asyncio.gather(*streams):
                    response.close()

        with sidecar(model) as url:
            asyncio.run(open_streams(url))
            assert [reply.wait().stopped for reply in model.replies] == [True] * 150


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
    def test_a_trip_stops_the_upstream_within_a_few_events(self, path):
        model = ScriptedModel(*RUNAWAY, pace=0.02)
        request = {"model": "m", "input": "Hi"} if "responses" in path else {**ASK, "max_tokens": 99}
        with sidecar(model) as url:
            response = httpx2.post(url + path, json={**request, "stream": True})
            assert model.replies[0].wait().stopped
        assert '"tool_call_bytes"' in response.text
        assert "123 " not in response.text
        assert model.replies[0].pulled < 128 / 4 + 15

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

    def test_an_upstream_that_dies_in_a_call_is_an_error(self):
        model = ScriptedModel(Call("rm", '{"path": "/sr'), Sleep(0.1), Crash())
        chunks = []
        with sidecar(model) as url, openai_client(url) as client, pytest.raises(openai.APIError) as caught:
            chunks.extend(client.chat.completions.create(**ASK, stream=True))
        assert caught.value.code == "incomplete_call"
        assert not any(chunk.choices[0].delta.tool_calls for chunk in chunks)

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


def log_records(server):
    return [json.loads(line) for line in server.output().splitlines()]


def worker_ids(server):
    return [int(pid) for pid in re.findall(r"Started server process \[(\d+)\]", server.output())]


def wait_for_workers(server, count):
    wait_until(lambda: server.output().count("Application startup complete") >= count, timeout=60)


def metric(server, name):
    families = text_string_to_metric_families(httpx2.get(f"{server.url}/guardmw/metrics", timeout=30).text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


@contextmanager
def paused(pid):
    """Keep one worker from accepting, so that the other gets the requests."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class TestProcess:
    @pytest.mark.parametrize("workers", [1, 2])
    def test_sigterm_drains(self, workers):
        go_on = []

        async def events():
            async for event in ScriptedModel("Hello").events(ASK):
                yield event
                while not go_on:
                    await anyio.sleep(0.01)

        app = StreamingResponse(events(), media_type="text/event-stream")
        with (
            serve(app, lifespan="off") as upstream,
            sidecar_process(upstream, "--workers", workers) as server,
        ):
            wait_for_workers(server, workers)
            with openai_client(server.url) as client, client.chat.completions.stream(**ASK) as stream:
                server.process.terminate()
                wait_until(lambda: "Waiting for connections to close" in server.output())
                wait_until(lambda: not is_listening(int(server.url.rpartition(":")[2])))
                go_on.append(True)
                assert stream.get_final_completion().choices[0].message.content == "Hello"
            assert server.process.wait(20) == 0
            assert {record["level"] for record in log_records(server)} == {"info"}

    def test_metrics_add_up_under_two_workers(self, tmp_path):
        settings = tmp_path / "guardmw.env"
        settings.write_text("GUARDMW_METRICS=true\nGUARDMW_MAX_TOOL_CALL_BYTES=64\n")
        options = ["--workers", 2, "--env-file", settings]
        with (
            serve(ScriptedModel(*RUNAWAY)) as upstream,
            sidecar_process(upstream, *options, TMPDIR=str(tmp_path)) as server,
        ):
            wait_for_workers(server, 2)
            for pid, requests in zip(worker_ids(server), (2, 3), strict=True):
                with paused(pid):
                    for _ in range(requests):
                        assert (
                            "tool_call_bytes"
                            in httpx2.post(server.url + CHAT, json={**ASK, "stream": True}).text
                        )
            wait_until(lambda: metric(server, "guardmw_streams_total") == 5)
            for pid in worker_ids(server):
                with paused(pid):
                    assert metric(server, "guardmw_trips_total") == 5
            trips = [record for record in log_records(server) if record["event"] == "guardmw.trip"]
            assert [(trip["reason"], trip["level"]) for trip in trips] == [("tool_call_bytes", "warning")] * 5
            assert list(tmp_path.glob("guardmw-metrics-*"))
        assert list(tmp_path.iterdir()) == [settings]

    def test_a_killed_workers_held_bytes_are_forgotten(self):
        with (
            serve(
                ScriptedModel(Call("write", '{"text": "' + "a" * 9000), Stall(), token_size=9000)
            ) as upstream,
            sidecar_process(upstream, "--workers", 2, GUARDMW_METRICS="true") as server,
        ):
            wait_for_workers(server, 2)
            with httpx2.stream("POST", server.url + CHAT, json={**ASK, "stream": True}):
                wait_until(lambda: metric(server, "guardmw_held_bytes") > 0)
                for pid in worker_ids(server):
                    os.kill(pid, signal.SIGKILL)
            wait_for_workers(server, 4)
            wait_until(lambda: metric(server, "guardmw_held_bytes") == 0)

    @pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    def test_the_soft_limit_on_open_files_is_raised(self):
        command = [*SERVE, "--upstream", "http://127.0.0.1:1", "--port", "{port}"]
        with serve_command("sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *command) as server:
            limits = Path(f"/proc/{server.process.pid}/limits").read_text()
        soft, hard = re.search(r"open files +(\d+) +(\d+)", limits).groups()
        assert soft == hard

    @pytest.mark.parametrize("workers", ["1", "2"])
    @pytest.mark.parametrize(
        ("name", "value"), [("IDLE_TIMEOUT", "soon"), ("FORMAT", "absent.module:Parser")]
    )
    def test_a_bad_setting_stops_it(self, name, value, workers):
        result = subprocess.run(
            [*SERVE, "--upstream", "http://127.0.0.1:1", "--port", "0", "--workers", workers],
            env={**os.environ, f"GUARDMW_{name}": value},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == 2
        assert f"GUARDMW_{name}" in result.stderr
        assert "Traceback" not in result.stderr

    def test_it_listens_on_loopback_by_default(self):
        assert build_parser().parse_args(["serve", "--upstream", "http://[::1]:8000"]).host == "127.0.0.1"

    @pytest.mark.parametrize(
        ("option", "value", "message"),
        [
            ("--upstream", "localhost:8000", "http or https URL"),
            ("--upstream", "http://localhost:port", "http or https URL"),
            ("--upstream", "http://user:key@localhost", "leave out credentials"),
            ("--upstream", "http://localhost?key=1", "leave out credentials"),
            ("--port", "65536", "a port from 0 to 65535"),
            ("--workers", "0", "at least 1"),
        ],
    )
    def test_a_bad_option_is_explained(self, option, value, message, capsys):
        with pytest.raises(SystemExit):
            build_parser().parse_args(["serve", "--upstream", "http://localhost", option, value])
        assert message in capsys.readouterr().err
