"""Reloading and draining a real process, whatever its clients do."""

import asyncio
import json
import os
import signal
import socket
from contextlib import contextmanager, nullcontext

import aiohttp
import anyio
import httpx2
import pytest
from starlette.responses import Response, StreamingResponse

from guardmw.sidecar.stalls import WatchedProtocol
from guardmw.testing import Call, ScriptedModel, Stall
from tests.harness import DONE, ChatView, chunk
from tests.servers import free_port, is_listening, serve, serve_command, wait_until
from tests.sidecar.running import (
    ASK,
    CHAT,
    SERVE,
    create_app,
    log_records,
    metric,
    sidecar,
    sidecar_process,
    wait_for_workers,
    worker_ids,
)
from tests.thinning import sample

STREAMED = {**ASK, "stream": True}
BODY = json.dumps(STREAMED).encode()
HEAD = b"POST %b HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"


def count(server, event):
    return server.output().count(f'"event": "{event}"')


def reload(server, workers=1, event="guardmw.reloaded"):
    before = count(server, event)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: count(server, event) == before + workers, timeout=30)


def is_denied(server, **request):
    return "tool_denied" in httpx2.post(server.url + CHAT, json={**STREAMED, **request}, timeout=30).text


@contextmanager
def raw_client(url, data):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(30)
        client.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        client.sendall(data)
        yield client


class Flood:
    """An upstream that writes for as long as anyone reads."""

    def __init__(self):
        self.open = 0

    async def __call__(self, scope, receive, send):
        await StreamingResponse(self._chunks(), media_type="text/event-stream")(scope, receive, send)

    async def _chunks(self):
        self.open += 1
        try:
            while True:
                yield chunk(content=os.urandom(30_000).hex())
                await anyio.sleep(0)
        finally:
            self.open -= 1


@pytest.mark.parametrize("workers", [1, 2])
def test_many_streams_outlive_a_reload_and_a_drain(workers, tmp_path):
    """Half of them finish during the drain, and the guard ends the rest."""
    streams, drain_timeout = sample((20, "1500ms"), (200, "4s"))
    stage, config = [0], tmp_path / "guardmw.toml"
    config.write_text('ending = "finish"')

    async def events(finishes):
        for number in range(3):
            while stage[0] < number:
                await anyio.sleep(0.1)
            yield chunk(content=f"part {number}, ")
        if not finishes:
            await anyio.sleep_forever()
        yield chunk("stop") + DONE

    async def app(scope, receive, send):
        response = StreamingResponse(events(scope["query_string"] == b"1"), media_type="text/event-stream")
        await response(scope, receive, send)

    async def run_clients(server):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            requests = [session.post(f"{server.url}{CHAT}?{n % 2}", json=STREAMED) for n in range(streams)]
            responses = await asyncio.gather(*requests)
            config.write_text('total_timeout = "1ms"')  # which would end them, if it reached them
            await asyncio.to_thread(reload, server, workers)
            stage[0] = 1
            server.process.terminate()
            await asyncio.to_thread(wait_until, lambda: "Waiting for connections" in server.output())
            stage[0] = 2
            return await asyncio.gather(*(response.read() for response in responses))

    options = ["--workers", workers, "--drain-timeout", drain_timeout]
    with (
        serve(app, lifespan="off") as upstream,
        sidecar_process(upstream, *options, GUARDMW_CONFIG=str(config)) as server,
    ):
        wait_for_workers(server, workers)
        replies = [ChatView(body) for body in asyncio.run(run_clients(server))]
        assert server.process.wait(20) == 0
        logged = {
            record["request_id"] for record in log_records(server) if record.get("reason") == "shutdown"
        }
    assert {(reply.content, reply.done) for reply in replies} == {("part 0, part 1, part 2, ", True)}
    assert {reply.finish for reply in replies[1::2]} == {"stop"}
    assert {(reply.finish, reply.note["reason"]) for reply in replies[::2]} == {("length", "shutdown")}
    assert {reply.note["request_id"] for reply in replies[::2]} == logged


@pytest.mark.parametrize("workers", [1, 2])
def test_a_reload_reads_both_files_and_a_bad_one_changes_nothing(workers, tmp_path):
    config, env_file = tmp_path / "guardmw.toml", tmp_path / "guardmw.env"
    config.write_text("")
    env_file.write_text(f"GUARDMW_CONFIG={config}\n")
    with (
        serve(ScriptedModel(Call("rm", {}))) as upstream,
        sidecar_process(upstream, "--workers", workers, "--env-file", env_file) as server,
    ):
        wait_for_workers(server, workers)
        assert not is_denied(server)

        config.write_text('[models."strict*"]\ndeny_tools = "rm"\n')
        reload(server, workers)
        assert (is_denied(server), is_denied(server, model="strict-1")) == (False, True)

        env_file.write_text(f"GUARDMW_CONFIG={config}\nGUARDMW_DENY_TOOLS=r*\n")
        reload(server, workers)
        assert is_denied(server)

        config.write_text("idle_timeout = 'soon'\n")
        reload(server, 1, "guardmw.reload_failed")
        assert "idle_timeout" in log_records(server)[-1]["detail"]
        assert is_denied(server)

        if workers > 1:  # a worker that starts now gets the last good settings
            for pid in worker_ids(server):
                os.kill(pid, signal.SIGKILL)
            wait_for_workers(server, 2 * workers)
            assert is_denied(server)
        else:
            assert len(worker_ids(server)) == 1


def test_a_reload_can_change_the_upstream_and_says_what_needs_a_restart(tmp_path):
    config = tmp_path / "guardmw.toml"
    with serve(Response("one"), lifespan="off") as one, serve(Response("two"), lifespan="off") as two:
        config.write_text(f'upstream = "{one}"')
        with serve_command(
            *SERVE, "--port", "{port}", env={"GUARDMW_CONFIG": str(config)}, grace=0
        ) as server:
            assert httpx2.get(server.url).text == "one"
            config.write_text(f'upstream = "{two}"\nmax_workers = 9')
            reload(server)
            assert httpx2.get(server.url).text == "two"
            assert "GUARDMW_MAX_WORKERS takes effect at the next start" in log_records(server)[-1]["detail"]
            assert log_records(server)[-1]["changed"] == ["max_workers", "upstream"]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_reload_waits_for_the_start_and_no_worker_outlives_a_killed_supervisor(workers, tmp_path):
    """The hook's module sends SIGHUP, while the settings are being loaded."""
    (tmp_path / "hanging_up.py").write_text(
        "import os, signal\nos.kill(os.getpid(), signal.SIGHUP)\nhook = print"
    )
    env = {"GUARDMW_ON_CALL": "hanging_up:hook", "PYTHONPATH": str(tmp_path)}
    with sidecar_process("http://127.0.0.1:1", "--workers", workers, **env) as server:
        wait_until(lambda: count(server, "guardmw.reloaded") >= workers, timeout=60)
        assert "died" not in server.output()

        if workers > 1:
            wait_for_workers(server, workers)
            server.process.kill()
            server.process.wait()
            wait_until(lambda: server.output().count("Finished server process") == workers, timeout=20)
            wait_until(lambda: not is_listening(int(server.url.rpartition(":")[2])))


@pytest.mark.parametrize(
    ("options", "env"),
    [(["--drain-timeout", "300ms"], {}), ([], {"GUARDMW_SEND_TIMEOUT": "1s"})],
    ids=["drain timeout", "send timeout"],
)
def test_no_client_keeps_it_from_stopping(options, env):
    with (
        serve(flood := Flood(), lifespan="off") as upstream,
        sidecar_process(upstream, *options, **env) as server,
        raw_client(server.url, HEAD % (CHAT.encode(), len(BODY) + 1) + BODY),
        raw_client(server.url, b"POST /v1/chat/comp"),
        raw_client(server.url, HEAD % (CHAT.encode(), len(BODY)) + BODY),
        raw_client(server.url, HEAD % (b"/not/guarded", len(BODY)) + BODY),
    ):
        wait_until(lambda: flood.open == 2)
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.output()


def test_a_stalled_upload_gets_a_408(monkeypatch):
    monkeypatch.setenv("GUARDMW_SEND_TIMEOUT", "200ms")
    with (
        sidecar(ScriptedModel("Hello")) as url,
        raw_client(url, HEAD % (CHAT.encode(), len(BODY) + 1) + BODY) as client,
    ):
        assert client.recv(99).startswith(b"HTTP/1.1 408")


def test_a_request_whose_headers_never_end_is_dropped(monkeypatch):
    monkeypatch.setenv("GUARDMW_SEND_TIMEOUT", "100ms")
    monkeypatch.setattr("guardmw.sidecar.app._SWEEP_SECONDS", 0.05)
    with (
        serve(create_app("http://127.0.0.1:1"), http=WatchedProtocol) as url,
        raw_client(url, b"POST / HTTP/1.1\r\ncontent-ty") as client,
    ):
        assert client.recv(99) == b""


@pytest.mark.parametrize(
    ("path", "shadow", "is_dropped"),
    [(CHAT, "none", True), (CHAT, "send_timeout", False), ("/x", "none", False)],
)
def test_only_an_enforced_timeout_drops_a_reader(path, shadow, is_dropped, monkeypatch, records):
    monkeypatch.setenv("GUARDMW_SEND_TIMEOUT", "100ms")
    monkeypatch.setenv("GUARDMW_SHADOW", shadow)
    monkeypatch.setattr("guardmw.sidecar.app._SWEEP_SECONDS", 0.05)
    with (
        serve(flood := Flood(), lifespan="off") as upstream,
        serve(create_app(upstream), http=WatchedProtocol) as url,
        raw_client(url, HEAD % (path.encode(), len(BODY)) + BODY),
    ):
        with nullcontext() if is_dropped else pytest.raises(TimeoutError):
            wait_until(lambda: records("guardmw.client_stalled"), timeout=20 if is_dropped else 0.6)
        wait_until(lambda: flood.open == (0 if is_dropped else 1))


def test_a_reply_that_has_not_begun_gets_a_503_that_sdks_retry():
    model = ScriptedModel(Stall())
    with (
        serve(model) as upstream,
        sidecar_process(upstream, "--drain-timeout", "0") as server,
        raw_client(
            server.url, HEAD % (CHAT.encode(), len(body := json.dumps(ASK).encode())) + body
        ) as client,
    ):
        wait_until(lambda: model.replies)
        server.process.terminate()
        response = client.makefile("rb").read()
    assert response.startswith(b"HTTP/1.1 503")
    assert b'"shutdown"' in response
    assert b"x-should-retry" not in response


@pytest.mark.parametrize(("status", "expected"), [(200, 200), (401, 200), (503, 503), (None, 503)])
def test_ready_asks_the_upstream(status, expected):
    with (
        serve(Response(status_code=status or 200), lifespan="off") as upstream,
        serve(create_app(upstream if status else f"http://127.0.0.1:{free_port()}")) as url,
    ):
        assert httpx2.get(f"{url}/guardmw/ready").status_code == expected


def test_the_upstreams_failures_are_counted():
    with sidecar_process(f"http://127.0.0.1:{free_port()}", GUARDMW_METRICS="true") as server:
        response = httpx2.post(server.url + CHAT, json=ASK)
        assert metric(server, "guardmw_upstream_failures_total") == 1
        assert log_records(server)[-1]["request_id"] == response.headers["x-request-id"]
